//! Products and convolutions of dequantised bytes, as products of the bytes.
//!
//! [`product`] makes an [`Operation::IntegerConv`], and the other rewrites fold into it what follows, one map at a time: a
//! bias, a conversion to floats, their scale, and quantising them again.

use popart_kernels::Layout;
use popart_kernels::conv::ConvSpec;
use popart_kernels::matmul::quantized::Sums;

use super::channels_last::{is_modest, order, to_nchw, to_nhwc};
use crate::fusion::{Candidate, Dequantized, FusionGraph, Op, Quantize, View};
use crate::primitives::{Function, Primitive, WindowAxis, broadcast_shapes};
use crate::program::Operation;
use crate::runtime::kernels::conv_spec;
use crate::types::{DataType, Dims, Origin, TensorData, TensorInfo};

/// So many products of two centred bytes can't overflow an `i32`.
const MAX_I32_TERMS: usize = i32::MAX as usize / (255 * 255);
/// So many have a sum that `f32` holds exactly.
const MAX_F32_TERMS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);
const ONE_TAP: WindowAxis = WindowAxis { size: 1, stride: 1, dilation: 1, before: 0, after: 0 };

/// An [`Operation::IntegerConv`] that can still be changed.
struct Product {
    spec: ConvSpec,
    sums: Sums,
    /// The images, the filters, and the zero points of each.
    operands: [View; 4],
    bias: View,
    scale: View,
    shift: View,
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
    let (rank, taps) = (info.rank(), window.iter().map(|axis| axis.size).product::<usize>());
    if spec.is_depthwise() && spec.groups > 1 && taps <= MAX_F32_TERMS {
        // With one channel to a filter there are no four bytes to multiply, and floats are as quick.
        let operands = [left, right].map(|it| (info.data_type() == DataType::I32).then(|| as_floats(graph, it))?);
        let floats = graph.infer_and_push(primitive, &[operands[0].clone()?, operands[1].clone()?]);
        return Some(graph.cast(&floats, DataType::I32));
    }
    let by_group = [&[spec.groups, spec.filters / spec.groups], &right.layout.shape()[1..]].concat();
    if window.len() > 2 || !is_modest(&spec) {
        return unfolded(graph, (&x, right), spec, info);
    }
    let filters = View { node: right.node, layout: right.layout.reshaped(&by_group)? };
    let (filters, shape) = (filters.transposed(&order([0], 3..rank + 1, [2, 1])), spec.output_shape());
    Some(to_nchw(&Product::new(graph, (&x, to_nhwc(&x.codes)), &filters, spec, &shape)?.add(graph)))
}

/// Centred `i32`s as `f32`s.
fn as_floats(graph: &mut FusionGraph<'_>, view: &View) -> Option<View> {
    let x = Dequantized::of(graph, view).filter(|x| x.scale.is_none())?;
    let zero = zero_point(graph, &x)?;
    let operands = [x.codes, zero].map(|it| cast_once(graph, &it, DataType::F32));
    Some(graph.map(Function::Sub, &operands))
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
        let [left_zero, right_zeros] = [zero_point(graph, x)?, zero_point(graph, &w)?];
        let zeros = [single(&left_zero)?, per_filter(graph, &right_zeros)?].map(|it| graph.cast(&it, DataType::I32));
        let mut scale = match &w.scale {
            Some(scale) => per_filter(graph, scale)?,
            None => graph.scalar(1f32),
        };
        if let Some(left) = &x.scale {
            scale = graph.map(Function::Mul, &[single(left)?, scale]);
        }
        let [left_zero, right_zeros] = zeros;
        Some(Self {
            spec: ConvSpec { data_type: graph.data_type(&images), ..spec },
            sums: if is_exact { Sums::Exact } else { Sums::Scaled },
            operands: [graph.contiguous(&images), w.codes, left_zero, right_zeros],
            bias: graph.scalar(0i32),
            scale,
            shift: graph.scalar(0f32),
            shape: shape.into(),
            origin: graph.origin.clone(),
        })
    }

    /// The product that a view is all of, if nothing else reads it.
    fn of(graph: &FusionGraph<'_>, view: &View) -> Option<Self> {
        let node = graph.sole_producer(view)?;
        let (Op::Compute(Operation::IntegerConv { spec, sums, .. }), [operands @ .., bias, scale, shift]) =
            (&node.op, node.operands.as_array::<7>()?.clone())
        else {
            return None;
        };
        let (shape, origin) = (node.info.shape().into(), node.origin.clone());
        Some(Self { spec: spec.clone(), sums: *sums, operands, bias, scale, shift, shape, origin })
    }

    fn add(self, graph: &mut FusionGraph<'_>) -> View {
        let Self { spec, sums, operands: [images, filters, zeros @ ..], bias, scale, shift, shape, origin } = self;
        let lists = zeros.into_iter().chain([bias, scale, shift]).map(|list| graph.contiguous(&list));
        let operands: Vec<_> = [images, filters].into_iter().chain(lists).collect();
        let operation = Operation::IntegerConv { spec, sums, packed: None };
        // Its time is still that of the op which multiplies.
        let outer = std::mem::replace(&mut graph.origin, origin);
        let result = graph.add(operation, operands, TensorInfo::new(sums.data_type(), shape));
        graph.origin = outer;
        result
    }

    /// The operand of a map after it as a list, if that has one number for all columns or one for each.
    fn per_column(&self, view: &View) -> Option<View> {
        let columns = self.spec.filters;
        let rows = View { node: view.node, layout: view.layout.reshaped(&[view.layout.count() / columns, columns])? };
        Some(rows.unbroadcast()).filter(|it| it.layout.axes[0].length == 1).map(|it| it.transposed(&[1]))
    }
}

/// A bias for exact sums, their conversion to `f32`, or a scale for those.
pub fn scaling(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let &Primitive::Map(function @ (Function::Add | Function::Mul | Function::Cast(DataType::F32))) = primitive else {
        return None;
    };
    let (side, mut product) = operands.iter().enumerate().find_map(|(side, x)| Some((side, Product::of(graph, x)?)))?;
    let other = || operands.get(1 - side).filter(|it| it.node != operands[side].node);
    match (function, product.sums) {
        (Function::Add, Sums::Exact) if is_zero(graph, &product.bias) => product.bias = product.per_column(other()?)?,
        (Function::Cast(_), Sums::Exact) => product.sums = Sums::Scaled,
        (Function::Mul, Sums::Scaled) if graph.number(&product.scale) == Some(1.0) => {
            product.scale = product.per_column(other()?)?
        }
        _ => return None,
    }
    let result = product.add(graph);
    Some(graph.reshaped(&result, info.shape()))
}

/// Quantising scaled sums, perhaps after a bias and a clamp.
pub fn requantizing(graph: &mut FusionGraph<'_>, candidate: Candidate<'_>) -> Option<View> {
    let Quantize { x, data_type, scale, zero } = Quantize::of(graph, candidate)?;
    let (mut x, mut range) = (&x, range_of(data_type));
    // From the outside in, each limit is clamped by those that are applied after it.
    let limit = |x| {
        [Function::Max, Function::Min].iter().zip(0..).find_map(|(&it, end)| Some((graph.unshared_by(it, x)?, end)))
    };
    while let Some(((inner, limit), end)) = limit(x).filter(|((_, limit), _)| !limit.is_nan()) {
        let code = f64::from((limit as f32 / scale as f32).round_ties_even()) + zero;
        (x, range[end]) = (inner, code.clamp(range[0], range[1]));
    }
    let biased = graph.operands_of(Function::Add, x).filter(|_| graph.sole_producer(x).is_some());
    let mut product = Product::of(graph, biased.map_or(x, |it| &it[0])).filter(|it| it.sums == Sums::Scaled)?;
    if let Some([_, bias]) = biased {
        product.shift = product.per_column(bias)?;
        if let Some((whole, rest)) = split_bias(graph, &product) {
            (product.bias, product.shift) = (graph.literal(whole), graph.literal(rest));
        }
    }
    if scale != 1.0 {
        let divisor = graph.scalar(scale as f32);
        [product.scale, product.shift] =
            [product.scale, product.shift].map(|it| graph.map(Function::Div, &[it, divisor.clone()]));
    }
    product.sums = Sums::Requantized { data_type, zero: zero as i32, least: range[0] as i32, most: range[1] as i32 };
    let result = product.add(graph);
    Some(graph.reshaped(&result, candidate.2.shape()))
}

/// A known shift as a bias for the exact sums, in the columns where it is a multiple of their scale, and as what is left.
///
/// QDQ graphs hold a bias so, and other runtimes add it so.
fn split_bias(graph: &FusionGraph<'_>, product: &Product) -> Option<(TensorData, TensorData)> {
    let terms = product.operands[1].layout.count() / product.spec.filters;
    let room = (MAX_I32_TERMS.checked_sub(terms).filter(|_| is_zero(graph, &product.bias))? * 255 * 255) as f64;
    let [shifts, scales] = [&product.shift, &product.scale].map(|it| numbers(graph, it, product.spec.filters));
    let split = |(shift, scale): (f64, f64)| {
        let (exact, whole) = (shift / scale, (shift / scale).round());
        let is_whole = (exact - whole).abs() <= exact.abs() * 4.0 * f64::from(f32::EPSILON);
        if is_whole && whole.abs() <= room { (whole as i32, 0.0) } else { (0, shift as f32) }
    };
    let (whole, rest): (Vec<_>, Vec<_>) = shifts?.into_iter().zip(scales?).map(split).unzip();
    Some((ndarray::Array1::from(whole).into(), ndarray::Array1::from(rest).into()))
}

/// The elements of a list of constants, or of products of those, repeated to this length.
fn numbers(graph: &FusionGraph<'_>, list: &View, length: usize) -> Option<Vec<f64>> {
    if let Some([a, b]) = graph.through(Function::Mul, list) {
        return Some(numbers(graph, &a, length)?.iter().zip(numbers(graph, &b, length)?).map(|(a, b)| a * b).collect());
    }
    let (all, Layout { offset, axes }) = (graph.constant(list)?.to_f64s().ok()?, list.layout.broadcast(&[length]));
    Some((0..length as isize).map(|index| all[offset.wrapping_add_signed(index * axes[0].stride)]).collect())
}

fn is_zero(graph: &FusionGraph<'_>, integers: &View) -> bool {
    graph.element(integers) == Some(&[0; 4])
}

fn range_of(bytes: DataType) -> [f64; 2] {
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

/// A cast that doesn't repeat itself where the view is broadcast.
fn cast_once(graph: &mut FusionGraph<'_>, view: &View, to: DataType) -> View {
    graph.cast(&view.unbroadcast(), to).broadcast(&view.layout.shape())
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
