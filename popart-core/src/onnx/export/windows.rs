//! Sliding windows that ONNX's convolutions and pools can't express, as gathers, scatters and matrix products.

use crate::ir::{Attributes, Slots, Tensor};
use crate::ops::basis::*;
use crate::ops::{ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
use crate::primitives::{Function, Primitive, Reduction, Window, WindowAxis};
use crate::trace::{Op, apply, primitive};
use crate::types::{DataType, TensorInfo};

/// What replaces a primitive that has a window, unless ONNX has it as it is.
pub fn replace(original: &Primitive, inputs: &[Tensor], result: &TensorInfo) -> Option<Tensor> {
    let (x, last) = (inputs[0], inputs[inputs.len() - 1]);
    let is_common = |window: &Window| {
        let is_inside = |axis: &WindowAxis| (0..axis.size as isize).contains(&axis.before.max(axis.after));
        let is_pool = matches!(original, Primitive::Pool { .. });
        let is_plain = |axis: &WindowAxis| axis.before.min(axis.after) >= 0 && (!is_pool || is_inside(axis));
        let has_type = x.data_type().is_float() && x.data_type() != DataType::F64;
        has_type && window.len() <= 3 && window.iter().all(is_plain) && x.info().elements() > 0
    };
    let product = |left, right| primitive(Primitive::MatMul, &[left, right]);
    let zero = || scalar(x.data_type(), 0.0);
    let replacement = match original {
        Primitive::ConvTranspose { window, groups, spatial }
            if is_common(window) && x.data_type() != DataType::BF16 =>
        {
            return Some(transposed_convolution(x, last, window, *groups, spatial));
        }
        Primitive::Unfold { window } => im2col(x, last, window),
        Primitive::Fold { window, .. } => col2im(x, window, result.shape()),
        Primitive::Pool { window, reduction } if !is_common(window) => {
            let padding = if *reduction == Reduction::Max { scalar(x.data_type(), f64::NEG_INFINITY) } else { zero() };
            reduced(im2col(x, padding, window), *reduction, &[2])
        }
        Primitive::Conv { window, groups } if !is_common(window) => {
            product(filters(last, *groups), grouped(im2col(x, zero(), window), 2, *groups))
        }
        Primitive::ConvTranspose { window, groups, .. } if !is_common(window) => {
            col2im(product(swapped(filters(last, *groups), 1, 2), grouped(x, 1, *groups)), window, result.shape())
        }
        Primitive::Unpool { window } => {
            let taps = im2col(x, scalar(x.data_type(), f64::NEG_INFINITY), window);
            let first = primitive(Primitive::ArgReduce { largest: true, axis: 2, last: false }, &[taps]);
            let is_first = map(Function::Equal, [first, iota(DataType::I64, taps.dim(2), 1)]);
            col2im(map(Function::Select, [is_first, reshaped(last, &first.dims()), zero()]), window, result.shape())
        }
        Primitive::ConvWeights { window, groups } => {
            let columns = grouped(im2col(x, zero(), window), 2, *groups);
            summed(product(grouped(last, 1, *groups), swapped(columns, 2, 3)), &[0])
        }
        _ => return None,
    };
    Some(reshaped(replacement, result.shape()))
}

/// The standard op, whose attributes stay the same from size to size, as `spatial` doesn't.
fn transposed_convolution(x: Tensor, weights: Tensor, window: &Window, groups: usize, spatial: &[usize]) -> Tensor {
    let unreached = |(axis, &length): (&WindowAxis, &usize)| {
        (length + (axis.before + axis.after) as usize - (axis.size - 1) * axis.dilation - 1) % axis.stride
    };
    let each = |field: fn(&WindowAxis) -> usize| window.iter().map(field).collect::<Vec<_>>();
    let attributes = Attributes::new()
        .with("stride", &each(|axis| axis.stride))
        .with("padding", &Vec::from_iter(window.iter().flat_map(|axis| [axis.before, axis.after])))
        .with("output_padding", &Vec::from_iter(window.iter().zip(spatial).map(unreached)))
        .with("dilation", &each(|axis| axis.dilation))
        .with("groups", &groups);
    let schema = [ConvTranspose1d::schema, ConvTranspose2d::schema, ConvTranspose3d::schema][window.len() - 1]();
    Slots::from_list(apply(schema, attributes, vec![Some(x), Some(weights), None]))
}

/// Weights as `[groups, filters / groups, the rest]`.
fn filters(weights: Tensor, groups: usize) -> Tensor {
    let shape = weights.dims();
    reshaped(weights, &[groups, shape[0] / groups, shape[1..].iter().product()])
}

/// `x` as `[batch, groups, a group's share of the next few axes, the rest]`.
fn grouped(x: Tensor, axes: usize, groups: usize) -> Tensor {
    let shape = x.dims();
    let (shared, rest) = shape[1..].split_at(axes);
    reshaped(x, &[shape[0], groups, shared.iter().product::<usize>() / groups, rest.iter().product()])
}

/// What each tap of the window reads, as `[batch, channels, taps, positions]`.
fn im2col(x: Tensor, padding: Tensor, window: &Window) -> Tensor {
    let shape = x.dims();
    let (planes, places) = (shape[0] * shape[1], places(window, &shape[2..]));
    let padding = broadcasted(reshaped(padding, &[]), &[planes, 1, 1]);
    let table = concatenate(&[reshaped(x, &[planes, shape[2..].iter().product(), 1]), padding], 1);
    let rows = gather_rows(table, reshaped(places, &[1, places.info().elements(), 1]), false);
    reshaped(rows, &[&shape[..2], &places.dims()].concat())
}

/// The transpose of [`im2col`]: each tap is added to the element that it came from.
fn col2im(columns: Tensor, window: &Window, shape: &[usize]) -> Tensor {
    let (planes, area, places) =
        (shape[0] * shape[1], shape[2..].iter().product::<usize>(), places(window, &shape[2..]));
    let count = places.info().elements();
    let zeros = filled(&columns.info().with_shape([planes, area + 1, 1]), 0.0);
    let operands = [zeros, reshaped(places, &[1, count, 1]), reshaped(columns, &[planes, count, 1])];
    sliced(primitive(Primitive::Scatter { wrap: false, reduction: Some(Reduction::Sum) }, &operands), 1, 0, area)
}

/// For each tap and position, where in a plane it reads. Padding is one past the plane's end.
fn places(window: &Window, spatial: &[usize]) -> Tensor {
    let taps = window.iter().map(|axis| axis.size).product();
    let positions = window.iter().zip(spatial).map(|(axis, &length)| axis.positions(length)).product();
    constant_from_fn(TensorInfo::new(DataType::I64, [taps, positions]), |index| {
        let (mut tap, mut position, mut place, mut stride) = (index / positions, index % positions, Some(0), 1);
        for (axis, &length) in window.iter().zip(spatial).rev() {
            let count = axis.positions(length);
            let at =
                (position % count * axis.stride + tap % axis.size * axis.dilation).checked_add_signed(-axis.before);
            place = place.zip(at.filter(|at| *at < length)).map(|(place, at)| place + at * stride);
            (tap, position, stride) = (tap / axis.size, position / count, stride * length);
        }
        place.unwrap_or(stride) as f64
    })
}
