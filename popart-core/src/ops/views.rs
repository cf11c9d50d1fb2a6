//! Ops that rearrange elements and compute nothing.

use super::prelude::*;
use crate::types::MAX_RANK;

/// The same elements, in row-major order, with another shape.
#[custom_op(signature = (x) -> _, rule = reshape_shape, advice = "the shape is one list, such as `[8, -1]`")]
pub struct Reshape {
    /// The new lengths. One may be -1, for whatever makes the count the same.
    shape: Vec<i64>,
}

const fn reshape_shape(x: Shape, lengths: Value) -> Ruling {
    let result = lengths.dims().with_type(x.data_type());
    let Some(rank) = result.rank() else {
        if let Some(count) = lengths.count() {
            refuse!(lengths, " has ", count, " dimensions, and the limit is ", MAX_RANK);
        }
        return Accept(result);
    };
    let (mut blank, mut axis) = (None, 0);
    while axis < rank {
        match lengths.item(axis).int() {
            Some(-1) if blank.is_none() => blank = Some(axis),
            Some(..0) => refuse!("lengths can't be negative, but for one -1: ", x, " to ", lengths),
            _ => {}
        }
        axis += 1;
    }
    let Some(blank) = blank else {
        // Named lengths cancel only if they aren't zero, and a function that needs them to be is a mistake.
        if let Some((from, to)) = uncancelled(x, result)
            && from != to
        {
            refuse!("element counts differ: ", x, " to ", lengths);
        }
        return Accept(result);
    };
    match uncancelled(x, result.remove(blank)) {
        Some((from, to)) if to == 0 || from % to != 0 => refuse!("no length fits the -1: ", x, " to ", lengths),
        Some((from, to)) => Accept(result.with_dim(blank, Dim::Known(from / to))),
        None => Accept(result),
    }
}

/// The element counts of two shapes, less the named lengths that both have, if that leaves only numbers.
const fn uncancelled(mut a: Shape, mut b: Shape) -> Option<(usize, usize)> {
    let mut in_a = 0;
    while in_a < a.count() {
        let mut in_b = 0;
        while in_b < b.count() {
            if a.dim(in_a).known().is_none() && a.dim(in_a).equals(b.dim(in_b)) {
                (a, b) = (a.with_dim(in_a, Dim::Known(1)), b.with_dim(in_b, Dim::Known(1)));
            }
            in_b += 1;
        }
        in_a += 1;
    }
    if let (Dim::Known(from), Dim::Known(to)) = (a.elements(), b.elements()) { Some((from, to)) } else { None }
}

impl Expand for Reshape {
    fn expand(&self, x: Tensor) -> Tensor {
        let given = self.shape.iter().filter_map(|&length| usize::try_from(length).ok()).fold(1, usize::saturating_mul);
        let length = |length: &i64| usize::try_from(*length).unwrap_or_else(|_| x.info().elements() / given);
        reshaped(x, &self.shape.iter().map(length).collect::<Dims>())
    }
}

/// `x` with a run of axes merged into one.
#[custom_op(signature = (x) -> _, rule = flatten_shape)]
pub struct Flatten {
    /// The first axis of the run.
    #[default(0)]
    start: i64,
    /// The last axis of the run.
    #[default(-1)]
    end: i64,
}

const fn flatten_shape(x: Shape, start: Value, end: Value) -> Ruling {
    let x = if matches!(x.rank(), Some(0)) { x.push(Dim::Known(1)) } else { x };
    let (Some(first), Some(last)) = (check!(shape::axis(x, start)), check!(shape::axis(x, end))) else {
        return Accept(x.without_dims());
    };
    if first > last {
        refuse!("axis ", start, " of ", x, " comes after axis ", end);
    }
    let rank = x.count();
    Accept(x.trim(0, rank - first).push(x.trim(first, rank - last - 1).elements()).extend(x.trim(last + 1, 0)))
}

impl Expand for Flatten {
    fn expand(&self, x: Tensor) -> Tensor {
        let x = if x.rank() == 0 { reshaped(x, &[1]) } else { x };
        let (first, last) = (resolve_axis(x, self.start), resolve_axis(x, self.end));
        reshape_axes(x, first, last + 1 - first, &[x.dims()[first..=last].iter().product()])
    }
}

/// `x` without some axes of length 1.
#[custom_op(signature = (x) -> _, rule = squeeze_shape)]
pub struct Squeeze {
    /// An axis or a list of them. `None` is all that have length 1.
    axis: Option<Vec<i64>>,
}

const fn squeeze_shape(x: Shape, list: Value) -> Ruling {
    let Some(axes) = check!(shape::axes(x, list)) else { return Accept(x.without_dims()) };
    let (mut result, mut axis) = (Shape::scalar(x.data_type()), 0);
    while axis < x.count() {
        match (x.dim(axis), axes.contains(axis), list.is_none()) {
            (Dim::Known(1), true, _) => {}
            (dim, false, _) | (dim @ Dim::Known(_), true, true) => result = result.push(dim),
            (Dim::Known(length), true, false) => refuse!("axis ", axis, " of ", x, " has length ", length, ", not 1"),
            (_, true, true) => return Accept(x.without_dims()),
            (_, true, false) => {}
        }
        axis += 1;
    }
    Accept(result)
}

impl Expand for Squeeze {
    fn expand(&self, x: Tensor) -> Tensor {
        let mut axes = resolve_axes(x, self.axis.as_deref());
        axes.retain(|axis| x.dims()[*axis] == 1);
        squeezed(x, &axes)
    }
}

/// `x` with more axes of length 1.
#[custom_op(signature = (x) -> _, rule = expand_dims_shape)]
#[doc(alias = "unsqueeze")]
pub struct ExpandDims {
    /// The result's axis, or a list of them, that is new.
    axis: Vec<i64>,
}

pub(super) const fn expand_dims_shape(x: Shape, list: Value) -> Ruling {
    let (Some(rank), Some(count)) = (x.rank(), list.count()) else { return Accept(x.without_dims()) };
    let mut larger = x.without_lengths();
    if rank + count > MAX_RANK {
        refuse!(x, " would have ", rank + count, " dimensions, and the limit is ", MAX_RANK);
    }
    while larger.count() < rank + count {
        larger = larger.push(Dim::Unknown);
    }
    let Accept(axes) = shape::axes(larger, list) else {
        refuse!("new axes must differ, and be in range for rank ", rank + count, ": ", list, " for ", x);
    };
    let Some(axes) = axes else { return Accept(larger) };
    let (mut result, mut axis) = (x, 0);
    while axis < rank + count {
        if axes.contains(axis) {
            result = result.insert(axis, Dim::Known(1));
        }
        axis += 1;
    }
    Accept(result)
}

impl Expand for ExpandDims {
    fn expand(&self, x: Tensor) -> Tensor {
        let rank = (x.rank() + self.axis.len()) as i64;
        let mut axes: Dims = self.axis.iter().map(|axis| axis.rem_euclid(rank) as usize).collect();
        axes.sort_unstable();
        let mut shape = x.dims();
        axes.into_iter().for_each(|axis| shape.insert(axis, 1));
        reshaped(x, &shape)
    }
}

/// `x` with its axes in another order.
#[custom_op(signature = (x) -> _, rule = transpose_shape, advice = "to exchange two axes, write `swapaxes(x, 0, 1)`")]
pub struct Transpose {
    /// For each axis of the result, the axis of `x` that it is. `None` reverses them.
    axes: Option<Vec<i64>>,
}

const fn transpose_shape(x: Shape, axes: Value) -> Ruling {
    let Some(rank) = x.rank() else { return Accept(x.without_dims()) };
    if matches!(axes.count(), Some(count) if count != rank) {
        refuse!("`axes` is ", axes, ", but ", x, " has ", rank, " axes");
    }
    check!(shape::axes(x, axes));
    let (mut result, mut axis) = (x, 0);
    while axis < rank {
        let from = if axes.is_none() { Some(rank - 1 - axis) } else { check!(shape::axis(x, axes.item(axis))) };
        result = result.with_dim(axis, length_of(x, from));
        axis += 1;
    }
    Accept(result)
}

impl Expand for Transpose {
    fn expand(&self, x: Tensor) -> Tensor {
        let order: Dims = match &self.axes {
            Some(axes) => axes.iter().map(|&axis| resolve_axis(x, axis)).collect(),
            None => (0..x.rank()).rev().collect(),
        };
        permuted(x, &order)
    }
}

/// `x` with two axes exchanged.
#[custom_op(signature = (x) -> _, rule = swapaxes_shape)]
pub struct Swapaxes {
    /// One axis.
    axis1: i64,
    /// The other.
    axis2: i64,
}

const fn swapaxes_shape(x: Shape, first: Value, second: Value) -> Ruling {
    Accept(match (check!(shape::axis(x, first)), check!(shape::axis(x, second))) {
        (Some(first), Some(second)) => x.with_dim(first, x.dim(second)).with_dim(second, x.dim(first)),
        _ => x.without_lengths(),
    })
}

impl Expand for Swapaxes {
    fn expand(&self, x: Tensor) -> Tensor {
        swapped(x, resolve_axis(x, self.axis1), resolve_axis(x, self.axis2))
    }
}

/// `x` repeated along new leading axes, and along those of length 1.
#[custom_op(signature = (x) -> _, rule = broadcast_to_shape)]
pub struct BroadcastTo {
    /// The result's shape.
    shape: Vec<usize>,
}

const fn broadcast_to_shape(x: Shape, lengths: Value) -> Ruling {
    expect_broadcast_to("x", x, check!(listed(lengths, x.data_type())))
}

impl Expand for BroadcastTo {
    fn expand(&self, x: Tensor) -> Tensor {
        broadcasted(x, &self.shape)
    }
}

/// `x` backwards along some axes.
#[custom_op(signature = (x) -> _, rule = flip_shape)]
pub struct Flip {
    /// An axis or a list of them. `None` is all.
    axis: Option<Vec<i64>>,
}

const fn flip_shape(x: Shape, axes: Value) -> Ruling {
    check!(shape::axes(x, axes));
    Accept(x)
}

impl Expand for Flip {
    fn expand(&self, x: Tensor) -> Tensor {
        flipped(x, &resolve_axes(x, self.axis.as_deref()))
    }
}
