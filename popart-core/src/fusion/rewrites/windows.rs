//! Poolings and transposed convolutions that are quicker in another form.

use popart_kernels::conv::nhwc::MIN_CHANNELS;

use crate::fusion::graph::{Candidate, FusionGraph, View};
use crate::ops::basis::invert_order;
use crate::primitives::{Primitive, Window, WindowAxis};
use crate::types::{DataType, Dims, Precision};

/// A window of one tap that stays in place.
const STILL: WindowAxis = WindowAxis { size: 1, stride: 1, dilation: 1, before: 0, after: 0 };

/// A pooling whose only window is the whole image, as a reduction.
pub fn global_pool(graph: &mut FusionGraph<'_>, (primitive, operands, _): Candidate<'_>) -> Option<View> {
    let (Primitive::Pool { window, reduction }, shape) = (primitive, operands.first()?.layout.shape()) else {
        return None;
    };
    let covers = |(axis, &size): (&WindowAxis, _)| *axis == WindowAxis { size, stride: axis.stride, ..STILL };
    let reduce = Primitive::Reduce { reduction: *reduction, axes: (2..shape.len()).collect() };
    window.iter().zip(&shape[2..]).all(covers).then(|| graph.infer_and_push(&reduce, operands))
}

/// A pooling by large windows that overlap, as one along the last axis and then one along the others.
pub fn separable_pool(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    /// A pass over the image takes about as long as this many taps.
    const PASS_TAPS: usize = 16;
    let Primitive::Pool { window, reduction } = primitive else { return None };
    let (last, others) = window.split_last()?;
    let rest = others.iter().fold(1, |taps: usize, axis| taps.saturating_mul(axis.size));
    let is_dense = window.iter().all(|axis| axis.stride == 1) && info.data_type() == DataType::F32;
    let is_strict = graph.origin.marks.precision == Some(Precision::Strict);
    if !is_dense
        || is_strict
        || rest.saturating_mul(last.size) <= rest.saturating_add(last.size).saturating_add(PASS_TAPS)
    {
        return None;
    }
    let passes: [Window; 2] =
        [others.iter().map(|_| STILL).chain([*last]).collect(), others.iter().copied().chain([STILL]).collect()];
    let pool = |x, window| graph.infer_and_push(&Primitive::Pool { window, reduction: *reduction }, &[x]);
    Some(passes.into_iter().fold(operands[0].clone(), pool))
}

/// A transposed convolution as a plain one that gives a stride's worth of pixels at each position: the polyphase, or
/// sub-pixel, form. It needs no col2im, which is slow for signals and for few channels.
pub fn polyphase(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let (&Primitive::ConvTranspose { ref window, groups, ref spatial }, [x, weights]) = (primitive, operands) else {
        return None;
    };
    let (shape, axes) = (x.layout.shape(), window.len());
    let (depth, channels) = (shape[1] / groups, info.shape()[1] / groups);
    let is_strided = window.iter().any(|axis| axis.stride > 1);
    let pays = groups * channels < 2 * MIN_CHANNELS
        || (is_strided && if groups == 1 { axes == 1 } else { depth * channels > 1 });
    let divides = |axis: &WindowAxis| axis.stride == 1 || (axis.dilation == 1 && axis.size.is_multiple_of(axis.stride));
    let is_float = info.data_type() == DataType::F32 || info.data_type().is_half();
    if !(pays && is_float && window.iter().all(divides) && info.elements() > 0 && x.layout.count() > 0) {
        return None;
    }
    // Along each axis: the window over `x`, its positions, and the first of their pixels that is kept.
    let along = |axis: usize| {
        let WindowAxis { size, stride, dilation, before, .. } = window[axis];
        let (skipped, start) = (before.div_euclid(stride as isize), before.rem_euclid(stride as isize) as usize);
        let (taps, positions) = (size / stride, (start + spatial[axis]).div_ceil(stride));
        let (before, after) =
            (((taps - 1) * dilation) as isize - skipped, positions as isize - shape[2 + axis] as isize + skipped);
        (WindowAxis { size: taps, stride: 1, dilation, before, after }, positions, start)
    };
    let along = Vec::from_iter((0..axes).map(along));
    let (taps, strides): (Dims, Dims) = along.iter().zip(window).map(|(new, old)| (new.0.size, old.stride)).unzip();

    // The taps run backwards. The filters are copied in HWIO order, which a device may pack in one step.
    let split = taps.iter().zip(&strides).flat_map(|(&taps, &stride)| [taps, stride]);
    let filters = graph.reshaped(weights, &[groups, depth, channels].into_iter().chain(split).collect::<Dims>());
    let [of_taps, of_phases] = [3, 4].map(|first| (0..axes).map(move |axis| first + 2 * axis));
    let mut filters = filters.transposed(&of_taps.chain([1, 0]).chain(of_phases).chain([2]).collect::<Dims>());
    for (axis, &taps) in taps.iter().enumerate() {
        filters.layout = filters.layout.sliced(axis, taps - 1, taps, -1);
    }
    let filters = graph
        .reshaped(&filters, &[&taps[..], &[depth, groups * strides.iter().product::<usize>() * channels]].concat());
    let filters = filters.transposed(&[axes + 1, axes].into_iter().chain(0..axes).collect::<Dims>());
    let conv = Primitive::Conv { window: along.iter().map(|it| it.0).collect(), groups };
    let y = graph.infer_and_push(&conv, &[x.clone(), filters]);

    // Each phase goes after its position, and the channels stay on the side where they are.
    let is_planar = graph.is_whole(&y);
    let positions = along.iter().map(|it| it.1);
    let by_phase: Dims =
        [shape[0], groups].into_iter().chain(strides.iter().copied()).chain([channels]).chain(positions).collect();
    let (pixels, of_channels) = ((0..axes).flat_map(|axis| [3 + axes + axis, 2 + axis]), [1, 2 + axes]);
    let (order, layout): (Dims, Dims) = match is_planar {
        true => ([0].into_iter().chain(of_channels).chain(pixels).collect(), (0..axes + 2).collect()),
        false => (
            [0].into_iter().chain(pixels).chain(of_channels).collect(),
            [0].into_iter().chain(2..axes + 2).chain([1]).collect(),
        ),
    };
    let length = |&axis: &usize| if axis < 2 { info.shape()[axis] } else { along[axis - 2].1 * strides[axis - 2] };
    let y = graph.reshaped(&y, &by_phase).transposed(&order);
    let mut y = graph.reshaped(&y, &layout.iter().map(length).collect::<Dims>()).transposed(&invert_order(&layout));
    for (axis, it) in along.iter().enumerate() {
        y.layout = y.layout.sliced(2 + axis, it.2, spatial[axis], 1);
    }
    Some(y)
}
