//! Products and convolutions of dequantised bytes, as products of the bytes.

use popart_kernels::Layout;
use popart_kernels::conv::ConvSpec;
use popart_kernels::conv::nhwc::IntegerDepthwise;
use popart_kernels::matmul::quantized::Sums;

use super::channels_last::{is_modest, order, to_nchw, to_nhwc};
use crate::fusion::{Candidate, Dequantized, FusionGraph, Op, View};
use crate::primitives::{Function, Primitive, WindowAxis, broadcast_shapes};
use crate::program::Operation;
use crate::runtime::kernels::conv_spec;
use crate::types::{DataType, Dims, Origin, TensorInfo};

/// So many products of two centred bytes can't overflow an `i32`.
pub const MAX_I32_TERMS: usize = i32::MAX as usize / (255 * 255);
const ONE_TAP: WindowAxis = WindowAxis { size: 1, stride: 1, dilation: 1, before: 0, after: 0 };

/// An [`Operation::IntegerConv`] that can still be changed.
pub struct Product {
    pub spec: ConvSpec,
    pub sums: Sums,
    /// The images, the filters, and the zero points of each.
    pub operands: [View; 4],
    pub bias: View,
    pub scale: View,
    pub shift: View,
    /// The bytes that the sums' [`Residual`](popart_kernels::matmul::quantized::Residual) adds.
    pub residual: Option<View>,
    shape: Dims,
    origin: Origin,
}

/// A matrix product or a convolution whose operands are both bytes, with one zero point and scale for the left one, and one for
/// each column of the right.
pub fn product(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let (Primitive::MatMul | Primitive::Conv { .. }, [left, right]) = (primitive, operands) else { return None };
    let bytes = |view: &View| {
        Dequantized::of(graph, view).filter(|it| graph.data_type(&it.codes).is_integer() && view.layout.count() > 0)
    };
    let (x, _) = (bytes(left).filter(|_| info.elements() > 0)?, bytes(right)?);
    let Primitive::Conv { window, groups } = primitive else { return matrices(graph, [left, right], info) };
    let spec = conv_spec(&graph.info(left), info, window, *groups);
    let rank = info.rank();
    let by_group = [&[spec.groups, spec.filters / spec.groups], &right.layout.shape()[1..]].concat();
    if window.len() > 3 || !is_modest(&spec) {
        return unfolded(graph, (&x, right), spec, info);
    }
    let filters = View { node: right.node, layout: right.layout.reshaped(&by_group)? };
    let (filters, shape) = (filters.transposed(&order([0], 3..rank + 1, [2, 1])), spec.output_shape());
    Some(to_nchw(&Product::new(graph, (&x, to_nhwc(&x.codes)), &filters, spec, &shape)?.add(graph)))
}

/// A batch of products is a convolution of one tap, with a group for each right operand.
fn matrices(graph: &mut FusionGraph<'_>, [left, right]: [&View; 2], info: &TensorInfo) -> Option<View> {
    let (x, rank, shape) = (Dequantized::of(graph, left)?, info.rank(), info.shape());
    let (depth, columns, right_shape) = (left.layout.inner().length, shape[rank - 1], right.layout.shape());
    let batch = broadcast_shapes([&right_shape[..right.rank() - 2], &vec![1; rank - 2]])?;
    // The axes along which the right operand stays the same make more rows.
    let (groups, rows): (Dims, Dims) = (0..rank - 1).partition(|&axis| axis < rank - 2 && batch[axis] > 1);
    let axes: Dims = rows.iter().chain(&groups).copied().chain([rank - 1]).collect();
    let [rows, groups] = [rows, groups].map(|axes| axes.iter().map(|&axis| shape[axis]).product::<usize>());
    let images = x.codes.broadcast(&[&shape[..rank - 1], &[depth]].concat()).transposed(&axes);
    let filters = View { node: right.node, layout: right.layout.reshaped(&[groups, depth, columns])? };
    let spec = pointwise(rows, groups, [depth, columns]);
    let result = Product::new(graph, (&x, images), &filters, spec, &[rows, groups * columns])?.add(graph);
    let result = graph.reshaped(&result, &axes.iter().map(|&axis| shape[axis]).collect::<Dims>());
    Some(result.transposed(&crate::ops::basis::invert_order(&axes)))
}

/// A convolution that the kernel can't slide, as a product with its im2col matrix.
fn unfolded(
    graph: &mut FusionGraph<'_>,
    (x, weights): (&Dequantized, &View),
    spec: ConvSpec,
    info: &TensorInfo,
) -> Option<View> {
    let (groups, rank, depth) = (spec.groups, info.rank(), weights.layout.count() / spec.filters);
    let filters =
        View { node: weights.node, layout: weights.layout.reshaped(&[groups, spec.filters / groups, depth])? };
    let zero = zero_point(graph, x).and_then(|zero| single(&zero))?;
    let operands = [x.codes.clone(), graph.cast(&zero, graph.data_type(&x.codes))];
    let windows = graph.infer_and_push(&Primitive::Unfold { window: spec.window.clone() }, &operands);
    let images = windows.transposed(&order([0], 3..rank + 1, [1, 2]));
    let product = pointwise(info.elements() / spec.filters, groups, [depth, spec.filters / groups]);
    let product = Product::new(graph, (x, images), &filters.transposed(&[0, 2, 1]), product, &spec.output_shape())?;
    Some(to_nchw(&product.add(graph)))
}

fn pointwise(rows: usize, groups: usize, [depth, columns]: [usize; 2]) -> ConvSpec {
    let (channels, filters, window) = (groups * depth, groups * columns, [ONE_TAP][..].into());
    ConvSpec { data_type: DataType::U8, batch: 1, channels, filters, groups, spatial: vec![rows], window }
}

impl Product {
    /// The convolution of `images`, which hold the codes of `x`, by `[groups, taps…, depth, columns]`.
    fn new(
        graph: &mut FusionGraph<'_>,
        (x, images): (&Dequantized, View),
        filters: &View,
        spec: ConvSpec,
        shape: &[usize],
    ) -> Option<Self> {
        let (w, is_exact) = (Dequantized::of(graph, filters)?, graph.data_type(filters) == DataType::I32);
        let fits = filters.layout.count() / spec.filters <= MAX_I32_TERMS;
        (if is_exact { x.scale.is_none() && w.scale.is_none() } else { fits }).then_some(())?;
        let [left, right] = [zero_point(graph, x)?, zero_point(graph, &w)?];
        let [left_zero, right_zeros] =
            [single(&left)?, per_filter(graph, &right)?].map(|it| graph.cast(&it, DataType::I32));
        let mut scale = match &w.scale {
            Some(scale) => per_filter(graph, scale)?,
            None => graph.scalar(1f32),
        };
        if let Some(left) = &x.scale {
            scale = graph.map(Function::Mul, &[single(left)?, scale]);
        }
        let filters = if IntegerDepthwise::suits(&spec) {
            let by_channel = order([], 1..filters.rank(), [0]);
            let operands = [w.codes, right].map(|it| graph.cast(&it.transposed(&by_channel), DataType::F32));
            let centred = graph.map(Function::Sub, &operands);
            graph.contiguous(&centred)
        } else {
            w.codes
        };
        Some(Self {
            spec: ConvSpec { data_type: graph.data_type(&images), ..spec },
            sums: if is_exact { Sums::Exact } else { Sums::Scaled },
            operands: [graph.contiguous(&images), filters, left_zero, right_zeros],
            bias: graph.scalar(0i32),
            scale,
            shift: graph.scalar(0f32),
            residual: None,
            shape: shape.into(),
            origin: graph.origin.clone(),
        })
    }

    /// The product that a view is all of, if nothing else reads it and it has no residual.
    pub fn of(graph: &FusionGraph<'_>, view: &View) -> Option<Self> {
        let node = graph.sole_producer(view)?;
        let (Op::Compute(Operation::IntegerConv { spec, sums, .. }), [operands @ .., bias, scale, shift]) =
            (&node.op, node.operands.as_array::<7>()?.clone())
        else {
            return None;
        };
        let (shape, origin) = (node.info.shape().into(), node.origin.clone());
        Some(Self { spec: spec.clone(), sums: *sums, operands, bias, scale, shift, residual: None, shape, origin })
    }

    /// Adds its node.
    pub fn add(self, graph: &mut FusionGraph<'_>) -> View {
        let Self { spec, sums, operands: [images, filters, zeros @ ..], bias, scale, shift, residual, shape, origin } =
            self;
        let lists = zeros.into_iter().chain([bias, scale, shift]).chain(residual).map(|list| graph.contiguous(&list));
        let operands: Vec<_> = [images, filters].into_iter().chain(lists).collect();
        let operation = Operation::IntegerConv { spec, sums, packed: None };
        // Its time is still that of the op which multiplies.
        let outer = std::mem::replace(&mut graph.origin, origin);
        let result = graph.add(operation, operands, TensorInfo::new(sums.data_type(), shape));
        graph.origin = outer;
        result
    }

    /// The operand of a map after it as a list, if that has one number for all columns or one for each.
    pub fn per_column(&self, view: &View) -> Option<View> {
        let columns = self.spec.filters;
        let rows = View { node: view.node, layout: view.layout.reshaped(&[view.layout.count() / columns, columns])? };
        Some(rows.unbroadcast()).filter(|it| it.layout.axes[0].length == 1).map(|it| it.transposed(&[1]))
    }
}

/// The least and the most that bytes of a type can be.
pub fn range_of(bytes: DataType) -> [f64; 2] {
    if bytes == DataType::I8 { [-128.0, 127.0] } else { [0.0, 255.0] }
}

/// The zero point, of any type, if it is sure to be one of the codes.
fn zero_point(graph: &mut FusionGraph<'_>, x: &Dequantized) -> Option<View> {
    let Some(zero) = &x.zero else { return Some(graph.scalar(0i32).broadcast(&x.codes.layout.shape())) };
    let (data_type, [least, most]) = (graph.data_type(&x.codes), range_of(graph.data_type(&x.codes)));
    let is_code = |number: &f64| number.fract() == 0.0 && (least..=most).contains(number);
    let is_safe = match graph.through(Function::Cast(graph.data_type(zero)), zero) {
        Some([narrow]) => graph.data_type(&narrow) == data_type,
        None => graph.constant(zero)?.to_f64s().ok()?.iter().all(is_code),
    };
    is_safe.then(|| zero.clone())
}

/// The one element that a view repeats, as a list.
fn single(view: &View) -> Option<View> {
    let layout = Layout { offset: view.layout.offset, ..Layout::contiguous(&[1]) };
    view.layout.is_uniform().then_some(View { node: view.node, layout })
}

/// A view of `[groups, …, columns]` as a list, if it varies along no other axis.
fn per_filter(graph: &mut FusionGraph<'_>, view: &View) -> Option<View> {
    let (last, distinct) = (view.rank() - 1, view.unbroadcast().layout.shape());
    let filters = view.transposed(&[0, last]);
    let is_match = distinct[1..last].iter().all(|&length| length == 1);
    single(view).or_else(|| is_match.then(|| graph.reshaped(&filters, &[filters.layout.count()])))
}
