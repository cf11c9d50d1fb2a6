//! Ops that rearrange elements and compute nothing.

use super::prelude::*;
use crate::primitives::broadcast_shapes;

operators! {
    Shape 1 (x) [start: i64 = 0, end: Option<i64>] => {
        let axes = range(x.rank(), Some(start), end, 1);
        integers(&x.dims()[axes.start..][..axes.length].iter().map(|&length| length as i64).collect::<Vec<_>>())?
    };
    Size 1 (x) => Tensor::from(x.info().elements()).typed(None);

    Reshape 1 (x) [shape: Vec<i64>] => reshape_copying_zeros(x, shape)?;
    Reshape 5 (x, shape: Vec<i64>) [allowzero: bool = false] => {
        if allowzero { reshape(x, shape) } else { reshape_copying_zeros(x, shape)? }
    };
    Flatten 1 (x) [axis: i64 = 1] => as_matrix(x, axis);
    Squeeze 1 (x) [axes: Option<Vec<i64>>] => Squeeze::new().axis(axes.filter(|axes| !axes.is_empty())).apply(x);
    Squeeze 13 (x, axes: Option<Vec<i64>>) => Squeeze::new().axis(axes).apply(x);
    Unsqueeze 1 (x) [axes: Vec<i64>] => expand_dims(x, axes);
    Unsqueeze 13 (x, axes: Vec<i64>) => expand_dims(x, axes);
    Transpose 1 (x) [perm: Option<Vec<i64>>] => Transpose::new().axes(perm).apply(x);
    Expand 8 (x, shape: Vec<usize>) => match broadcast_shapes([&x.dims()[..], &shape]) {
        Some(shape) => broadcasted(x, &shape),
        None => bail!("{} doesn't broadcast with {shape:?}", x.info()),
    };
    Tile 1 (x, tiles: f64, axis: f64) => {
        let axis = resolve_axis(x, axis as i64);
        tile(x, (0..x.rank()).map(|other| if other == axis { tiles as usize } else { 1 }).collect::<Vec<_>>())
    };
    Tile 6 (x, repeats: Vec<usize>) => {
        ensure!(repeats.len() == x.rank(), "there are {} repeats for {}", repeats.len(), x.info());
        tile(x, repeats)
    };
    DepthToSpace 1 (x) [blocksize: u16, mode: Blocks = Blocks::DepthFirst] => depth_to_space(x, blocksize.into(), mode)?;
    SpaceToDepth 1 (x) [blocksize: u16, mode: Blocks = Blocks::DepthFirst] => space_to_depth(x, blocksize.into(), mode);

    Concat 1 (parts: Vec<Tensor>) [axis: i64 = 1] => joined(parts, axis);
    Concat 4 (parts: Vec<Tensor>) [axis: i64] => joined(parts, axis);
    Split 1 (node: Node, x, given: Option<Vec<f64>>) [axis: i64 = 0, split: Option<Vec<usize>>] => {
        let given = given.map(|lengths| lengths.into_iter().map(|length| length as usize).collect());
        cut(x, axis, given.or(split), node.output_count())?
    };
    Split 13 (node: Node, x, split: Option<Vec<usize>>) [axis: i64 = 0, num_outputs: Option<usize>] => {
        let count = node.output_count();
        ensure!(num_outputs.is_none_or(|given| given == count), "`num_outputs` isn't its {count} outputs");
        cut(x, axis, split, count)?
    };
    Slice 1 (node: Node, x) [starts: Vec<i64>, ends: Vec<i64>, axes: Option<Vec<i64>>] => {
        slice_of(node, x, &starts, &ends, axes, None)?
    };
    Slice 10 (node: Node, x, starts: Vec<i64>, ends: Vec<i64>, axes: Option<Vec<i64>>, steps: Option<Vec<i64>>) => {
        slice_of(node, x, &starts, &ends, axes, steps)?
    };

    Pad 1 (x) [paddings: Vec<i64>, mode: String = "constant".into(), value: f64 = 0.0] => {
        extended(x, &paddings, None, &mode, scalar(x.data_type(), value))?
    };
    Pad 2 (x) [pads: Vec<i64>, mode: String = "constant".into(), value: f64 = 0.0] => {
        extended(x, &pads, None, &mode, scalar(x.data_type(), value))?
    };
    Pad 11 (x, pads: Vec<i64>, value: Option<Setting>, axes: Option<Vec<i64>>) [mode: String = "constant".into()] => {
        let value = value.map(|value| value.0).filter(|value| value.info().elements() > 0);
        extended(x, &pads, axes.as_deref(), &mode, value.unwrap_or_else(|| scalar(x.data_type(), 0.0)))?
    };
    CenterCropPad 18 (x, shape: Vec<usize>) [axes: Option<Vec<i64>>] => {
        let growth = distinct_axes(x, axes.as_deref())?.into_iter().zip(shape).map(|(axis, to)| to as i64 - x.dims()[axis] as i64);
        let (before, after): (Vec<_>, Vec<_>) = growth.map(|growth| (growth / 2, growth - growth / 2)).unzip();
        extended(x, &[before, after].concat(), axes.as_deref(), "constant", scalar(x.data_type(), 0.0))?
    };
}

choices!(Blocks: DepthFirst = "DCR", ChannelFirst = "CRD");

/// A length of 0 is that of the same axis of `x`.
pub fn reshape_copying_zeros(x: Tensor, mut shape: Vec<i64>) -> Result<Tensor> {
    for (axis, length) in shape.iter_mut().enumerate().filter(|(_, length)| **length == 0) {
        *length = at_least_rank(x, axis + 1)?[axis] as i64;
    }
    Ok(reshape(x, shape))
}

/// The axes before `axis` as rows, and the others as columns.
pub fn as_matrix(x: Tensor, axis: i64) -> Tensor {
    let shape = x.dims();
    let (rows, columns) = shape.split_at(if axis == shape.len() as i64 { shape.len() } else { resolve_axis(x, axis) });
    reshaped(x, &[rows.iter().product(), columns.iter().product()])
}

pub fn depth_to_space(x: Tensor, size: usize, mode: Blocks) -> Result<Tensor> {
    let [_, channels, _, _] = lengths("x", x)?;
    ensure!(channels.checked_rem(size * size) == Some(0), "{} has no whole blocks of {size}", x.info());
    Ok(pixel_shuffle(if mode == Blocks::DepthFirst { interleaved(x, size * size) } else { x }, size))
}

fn space_to_depth(x: Tensor, size: usize, mode: Blocks) -> Tensor {
    let y = pixel_unshuffle(x, size);
    if mode == Blocks::DepthFirst { interleaved(y, x.dim(1).max(1)) } else { y }
}

/// The channels as the first of each of so many groups, then the second of each, and so on.
fn interleaved(x: Tensor, groups: usize) -> Tensor {
    reshaped(swapped(reshape_axes(x, 1, 1, &[groups, x.dim(1) / groups]), 1, 2), &x.dims())
}

/// A part that has no elements needn't have the others' shape, as in onnxruntime.
pub fn joined(mut parts: Vec<Tensor>, axis: i64) -> Tensor {
    let is_empty = |part: &Tensor| part.info().elements() == 0;
    if parts.iter().any(is_empty) {
        let model = parts.iter().copied().find(|part| !is_empty(part)).unwrap_or(parts[0]);
        let across = |part: &Tensor| part.info().with_length(resolve_axis(model, axis), 0);
        parts.retain(|part| !is_empty(part) || (part.rank() == model.rank() && across(part) == across(&model)));
    }
    Concat::new().axis(axis).apply(parts)
}

/// Without lengths, the parts are equal, except that the last ones may be shorter.
fn cut(x: Tensor, axis: i64, lengths: Option<Vec<usize>>, count: usize) -> Result<Vec<Tensor>> {
    let axis = resolve_axis(x, axis);
    let total = x.dims()[axis];
    let each = total.div_ceil(count.max(1));
    let equal = || (0..count).map(|part| total.saturating_sub(part * each).min(each)).collect();
    let lengths = lengths.filter(|lengths| !lengths.is_empty()).unwrap_or_else(equal);
    let sum = lengths.iter().copied().fold(0, usize::saturating_add);
    ensure!(sum == total && lengths.len() == count, "{lengths:?} doesn't cut axis {axis} of {} in {count}", x.info());
    let part = |start: &mut usize, length| Some(sliced(x, axis, std::mem::replace(start, *start + length), length));
    Ok(lengths.into_iter().scan(0, part).collect())
}

pub fn slice_of(
    node: Node<'_>,
    x: Tensor,
    starts: &[i64],
    ends: &[i64],
    axes: Option<Vec<i64>>,
    steps: Option<Vec<i64>>,
) -> Result<Tensor> {
    let axes = distinct_axes(x, Some(&axes.unwrap_or_else(|| (0..starts.len() as i64).collect())))?;
    let steps = steps.unwrap_or_else(|| vec![1; starts.len()]);
    let is_even = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
    ensure!(is_even, "the starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} differ in number");
    ensure!(!steps.contains(&0), "a step can't be 0");
    Ok(strided_slice(x, |axis, length| {
        let at = axes.iter().position(|other| *other == axis)?;
        // Unlike Python's, a start before the first element is that element, even going backwards.
        let (start, end) = (Some(starts[at].max(-(length as i64))), Some(ends[at]));
        // What lies between two clamped bounds can grow and shrink again, so a range of lengths must watch each.
        node.note_lengths([range(length, start, None, steps[at]).length, range(length, None, end, steps[at]).length]);
        Some(range(length, start, end, steps[at]))
    }))
}

/// Negative padding crops.
fn extended(x: Tensor, pads: &[i64], axes: Option<&[i64]>, mode: &str, value: Tensor) -> Result<Tensor> {
    let axes = distinct_axes(x, axes)?;
    ensure!(pads.len() == 2 * axes.len(), "there are {} pads for {} axes", pads.len(), axes.len());
    let (mut x, mut widths) = (x, vec![[0; 2]; x.rank()]);
    for (at, &axis) in axes.iter().enumerate() {
        let sides = [pads[at], pads[at + axes.len()]];
        let (length, [before, after]) = (x.dims()[axis], sides.map(|pad| pad.min(0).unsigned_abs() as usize));
        let Ok(total) = usize::try_from(length as i128 + sides[0] as i128 + sides[1] as i128) else {
            bail!("the pads {pads:?} crop more than there is");
        };
        let kept = length.saturating_sub(before.saturating_add(after));
        x = sliced(x, axis, before.min(length), kept);
        // A crop that goes past the other end takes from the padding there.
        widths[axis] = sides.map(|pad| (pad.max(0) as usize).min(total - kept));
    }
    Ok(match mode {
        "constant" => padded(x, value, |axis| PadAxis { before: widths[axis][0], after: widths[axis][1], between: 0 }),
        _ => Pad::new(widths).mode(mode).apply(x),
    })
}
