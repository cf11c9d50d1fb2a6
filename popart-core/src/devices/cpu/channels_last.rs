//! Convolution and pooling in NHWC, which is channels last.
//!
//! Each takes a transposed view and gives one back. Maps keep the order of their operands, so between two windows the
//! transposes cancel, and only the first image of a network is copied.

use popart_kernels::conv::ConvSpec;
use popart_kernels::conv::nhwc::{Algorithm, MIN_CHANNELS};

use crate::fusion::{Candidate, FusionGraph, View, before_rounding};
use crate::primitives::{PadAxis, Primitive, Reduction, WindowAxis};
use crate::program::{Operation, WindowOp};
use crate::runtime::kernels::conv_spec;
use crate::types::{DataType, Dims, TensorInfo};

/// A primitive that slides a window, if the NHWC kernels suit it. Halves are widened for them.
pub fn channels_last(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let spec = geometry(graph, (primitive, operands, info)).filter(|spec| suits(primitive, spec))?;
    let data_type = spec.data_type;
    // Columns that lie in planes are folded in less time than they are transposed.
    if matches!(primitive, Primitive::Fold { .. }) && data_type == DataType::F32 && operands[0].layout.is_contiguous() {
        return None;
    }
    let bf16_products = data_type == DataType::BF16 || (graph.options.bf16_products && data_type == DataType::F32);
    let wide = if data_type.is_half() { DataType::F32 } else { data_type };
    let is_product =
        matches!(primitive, Primitive::Conv { .. } | Primitive::ConvTranspose { .. } | Primitive::ConvWeights { .. });
    let widen = |it| before_rounding(graph, it).filter(|_| is_product).unwrap_or_else(|| graph.cast(it, wide));
    let operands: Vec<_> = operands.iter().map(widen).collect();
    let mut nhwc = Nhwc { graph, spec: ConvSpec { data_type: wide, ..spec }, bf16_products };
    let (x, rank) = (&operands[0], info.rank());
    let result = match primitive {
        Primitive::Conv { .. } => {
            let operands = [nhwc.images(x), operands[1].transposed(&order([], 2..rank, [1, 0]))];
            to_nchw(&nhwc.convolution(nhwc.spec.clone(), operands))
        }
        Primitive::ConvTranspose { .. } => to_nchw(&nhwc.input_gradient(x, &operands[1])),
        Primitive::ConvWeights { .. } => {
            let operands = [nhwc.images(x), nhwc.images(&operands[1])];
            let filters = nhwc.window(WindowOp::ConvWeights, operands, &nhwc.spec.filters_shape());
            filters.transposed(&order([rank - 1, rank - 2], 0..rank - 2, []))
        }
        Primitive::Pool { reduction, .. } => {
            let operands = [nhwc.images(x)];
            to_nchw(&nhwc.window(WindowOp::Pool(*reduction), operands, &nhwc.spec.output_shape()))
        }
        Primitive::Unpool { .. } => {
            let operands = [nhwc.images(x), nhwc.images(&operands[1])];
            to_nchw(&nhwc.window(WindowOp::Unpool, operands, &nhwc.spec.input_shape()))
        }
        _ => to_nchw(&nhwc.fold(&x.transposed(&order([0], 3..rank + 1, [2, 1])))),
    };
    Some(graph.cast(&result, data_type))
}

/// Adds the nodes for one convolution, or for something with its geometry.
struct Nhwc<'a, 'g> {
    graph: &'a mut FusionGraph<'g>,
    spec: ConvSpec,
    bf16_products: bool,
}

impl Nhwc<'_, '_> {
    /// `[batch, channels, spatial…]` as all of a node of `[batch, spatial…, channels]`.
    fn images(&mut self, view: &View) -> View {
        self.graph.contiguous(&to_nhwc(view))
    }

    /// Takes contiguous images, and a view of `[taps…, channels / groups, filters]`.
    fn convolution(&mut self, spec: ConvSpec, operands: [View; 2]) -> View {
        let (info, bf16_products) = (TensorInfo::new(DataType::F32, spec.output_shape()), self.bf16_products);
        self.graph.add(Operation::Conv { spec, algorithm: Algorithm::Direct, bf16_products }, operands, info)
    }

    fn window(&mut self, op: WindowOp, operands: impl IntoIterator<Item = View>, shape: &[usize]) -> View {
        self.graph.add(Operation::Window(op, self.spec.clone()), operands, TensorInfo::new(self.spec.data_type, shape))
    }

    /// col2im of `[batch, positions…, taps, channels]`.
    fn fold(&mut self, unfolded: &View) -> View {
        let operands = [self.graph.contiguous(unfolded)];
        self.window(WindowOp::Fold, operands, &self.spec.input_shape())
    }

    /// The gradient of the input, from that of the output and the weights, both as the primitive takes them.
    fn input_gradient(&mut self, output: &View, weights: &View) -> View {
        let (rank, mut output, spec) = (weights.rank(), to_nhwc(output), self.spec.clone());
        let is_strided = spec.window.iter().any(|axis| axis.stride > 1);
        // A GEMM and col2im multiply none of the zeros that a strided output would be dilated with.
        if is_strided && spec.groups == 1 {
            let weights = weights.transposed(&order([0], 2..rank, [1]));
            let rows = self.graph.reshaped(&output, &[output.layout.count() / spec.filters, spec.filters]);
            let weights = self.graph.reshaped(&weights, &[spec.filters, weights.layout.count() / spec.filters]);
            let unfolded = self.graph.infer_and_push(&Primitive::MatMul, &[rows, weights]);
            return self.fold(&unfolded);
        }
        if is_strided && spec.is_depthwise() {
            let filters = weights.transposed(&order([], 2..rank, [1, 0]));
            let operands = [&output, &filters].map(|operand| self.graph.contiguous(operand));
            return self.window(WindowOp::ConvTranspose, operands, &spec.input_shape());
        }
        if is_strided {
            output = self.dilated(&output);
        }
        // Each group's channels and filters change places, and the taps run backwards.
        let by_group = [&[spec.groups, spec.filters / spec.groups], &weights.layout.shape()[1..]].concat();
        let mut filters = self.graph.reshaped(weights, &by_group).transposed(&order([], 3..rank + 1, [1, 0, 2]));
        for (axis, WindowAxis { size, .. }) in spec.window.iter().enumerate() {
            filters.layout = filters.layout.sliced(axis, size - 1, *size, -1);
        }
        let spec = reversed(&spec, &output.layout.shape()[1..rank - 1]);
        let operands = [self.graph.contiguous(&output), self.graph.reshaped(&filters, &spec.filters_shape())];
        self.convolution(spec, operands)
    }

    /// An output with zeros between its positions, so that they are as far apart as their windows.
    fn dilated(&mut self, output: &View) -> View {
        let between = [0].into_iter().chain(self.spec.window.iter().map(|axis| axis.stride - 1)).chain([0]);
        let pad = Primitive::Pad(between.map(|between| PadAxis { between, ..PadAxis::default() }).collect());
        let zero = self.graph.scalar(0f32);
        self.graph.infer_and_push(&pad, &[output.clone(), zero])
    }
}

/// The convolution that a primitive computes or is a gradient of. Pooling and folding count as depthwise.
pub fn geometry(graph: &FusionGraph<'_>, (primitive, operands, result): Candidate<'_>) -> Option<ConvSpec> {
    use Primitive::*;
    let operand = |index: usize| graph.info(&operands[index]);
    Some(match primitive {
        Conv { window, groups } => conv_spec(&operand(0), result, window, *groups),
        ConvTranspose { window, groups, .. } => conv_spec(result, &operand(0), window, *groups),
        ConvWeights { window, groups } => conv_spec(&operand(0), &operand(1), window, *groups),
        Pool { window, .. } => conv_spec(&operand(0), result, window, result.shape()[1]),
        Unpool { window } | Fold { window, .. } => conv_spec(result, result, window, result.shape()[1]),
        _ => return None,
    })
}

/// Whether the padding, which is written out, is in proportion to the image.
pub fn is_modest(spec: &ConvSpec) -> bool {
    fits(spec, |length| length.saturating_mul(2))
}

/// Whether a primitive's kernel can do without writing the padding out.
fn skips_padding(primitive: &Primitive, spec: &ConvSpec) -> bool {
    match primitive {
        Primitive::ConvWeights { .. } => spec.is_depthwise(),
        Primitive::ConvTranspose { .. } => spec.window.iter().all(|axis| axis.stride == 1),
        _ => true,
    }
}

/// Whether no distance in the window exceeds its size by more than a `limit` for the length of that axis.
fn fits(spec: &ConvSpec, limit: impl Fn(usize) -> usize) -> bool {
    spec.window.iter().zip(&spec.spatial).all(|(axis, &length)| {
        let limit = limit(length).saturating_add(axis.size);
        axis.before.unsigned_abs().max(axis.after.unsigned_abs()).max(axis.stride).max(axis.dilation) <= limit
    })
}

fn suits(primitive: &Primitive, spec: &ConvSpec) -> bool {
    let has_kernel = match spec.data_type {
        DataType::U8 | DataType::I8 => matches!(primitive, Primitive::Pool { reduction: Reduction::Max, .. }),
        other => other == DataType::F32 || other.is_half(),
    };
    let is_wide = || match spec.is_depthwise() {
        true => spec.channels >= MIN_CHANNELS,
        false => spec.channels.max(spec.filters) / spec.groups >= MIN_CHANNELS,
    };
    has_kernel
        && spec.window.len() <= 3
        && (is_modest(spec) || (skips_padding(primitive, spec) && fits(spec, |_| 1 << 24)))
        && !(spec.input_shape().contains(&0) || spec.output_shape().contains(&0))
        && (is_wide() || matches!(primitive, Primitive::Conv { .. }))
}

/// The convolution of stride 1 that takes an output, dilated to size `spatial`, back to the input.
fn reversed(spec: &ConvSpec, spatial: &[usize]) -> ConvSpec {
    let window = spec.window.iter().zip(&spec.spatial).zip(spatial).map(|((axis, &input), &output)| {
        let before = ((axis.size - 1) * axis.dilation) as isize - axis.before;
        WindowAxis { stride: 1, before, after: input as isize - output as isize + axis.before, ..*axis }
    });
    let (channels, filters) = (spec.filters, spec.channels);
    ConvSpec { channels, filters, spatial: spatial.into(), window: window.collect(), ..*spec }
}

pub fn order<const M: usize, const N: usize>(
    first: [usize; M],
    middle: std::ops::Range<usize>,
    last: [usize; N],
) -> Dims {
    first.into_iter().chain(middle).chain(last).collect()
}

pub fn to_nhwc(view: &View) -> View {
    view.transposed(&order([0], 2..view.rank(), [1]))
}

pub fn to_nchw(view: &View) -> View {
    view.transposed(&order([0, view.rank() - 1], 1..view.rank() - 1, []))
}
