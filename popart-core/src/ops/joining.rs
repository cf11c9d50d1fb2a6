//! Ops that put tensors together, take them apart, repeat them and pad them.

use super::prelude::*;
use super::views::expand_dims_shape;
use crate::declaration::Sections;
use crate::primitives::PadAxis;

/// Tensors joined along an axis that they have. NumPy's `concatenate`.
#[custom_op(signature = (parts: Vec<_>) -> _, rule = concat_shape, advice = "the parts are one list: `concat([a, b], axis = 1)`")]
#[doc(alias = "cat", alias = "concatenate")]
pub struct Concat {
    /// The axis along which their lengths add up.
    #[default(0)]
    axis: i64,
}

const fn concat_shape(parts: Value, named: Value) -> Ruling {
    let (mut result, mut index) = (parts.item(0).shape(), 1);
    let axis = check!(shape::axis(result, named));
    let mut length = length_of(result, axis);
    while index < known_count(parts) {
        let part = parts.item(index).shape();
        result = check!(agree_beside(result, part, axis)).with_type(check!(shape::same_type(result, part)));
        length = length.plus(length_of(part, axis));
        index += 1;
    }
    Accept(resized(result, axis, length))
}

impl Expand for Concat {
    fn expand(&self, parts: Vec<Tensor>) -> Tensor {
        concatenate(&parts, resolve_axis(parts[0], self.axis))
    }
}

/// Tensors of one shape, joined along a new axis.
#[custom_op(signature = (parts: Vec<_>) -> _, rule = stack_shape, advice = "the parts are one list: `stack([a, b], axis = 1)`")]
pub struct Stack {
    /// The result's axis that is new.
    #[default(0)]
    axis: i64,
}

const fn stack_shape(parts: Value, axis: Value) -> Ruling {
    let (mut each, mut index) = (parts.item(0).shape(), 1);
    while index < known_count(parts) {
        let part = parts.item(index).shape();
        let Accept(merged) = shape::conform("", part, each) else { refuse!("parts differ: ", each, " and ", part) };
        (each, index) = (merged, index + 1);
    }
    let Value::Int(_) = axis else { return Accept(each.without_dims()) };
    let result = check!(expand_dims_shape(each, axis.listed()));
    Accept(resized(result, check!(shape::axis(result, axis)), Dim::Known(index)))
}

impl Expand for Stack {
    fn expand(&self, parts: Vec<Tensor>) -> Tensor {
        let parts: Vec<_> = parts.into_iter().map(|part| expand_dims(part, self.axis)).collect();
        Concat { axis: self.axis }.apply(parts)
    }
}

/// `x` cut along an axis. In `graph!` a pattern takes the parts: `let [a, b] = split(x, 2, axis = 1)`.
#[custom_op(signature = (x) -> Vec<_>)]
pub struct Split {
    /// How many parts of one length, as in NumPy, or a list of the parts' lengths, as in PyTorch.
    sections: Sections,
    /// The axis to cut.
    #[default(0)]
    axis: i64,
}

impl Expand for Split {
    fn expand(&self, x: Tensor) -> Vec<Tensor> {
        let (axis, info) = (resolve_axis(x, self.axis), x.info());
        let length = x.dims()[axis];
        let sizes = match &self.sections {
            &Sections::Equal(count) if length.checked_rem(count) == Some(0) => vec![length / count; count],
            Sections::Sizes(sizes)
                if sizes.iter().try_fold(length, |left, &size| left.checked_sub(size)) == Some(0) =>
            {
                sizes.clone()
            }
            Sections::Equal(count) => {
                return vec![fail(Error::new(format!("axis {axis} of {info} has no {count} equal parts")))];
            }
            Sections::Sizes(sizes) => {
                return vec![fail(Error::new(format!("the sizes {sizes:?} don't add up to axis {axis} of {info}")))];
            }
        };
        let starts = sizes.iter().scan(0, |next, size| Some(std::mem::replace(next, *next + size)));
        starts.zip(&sizes).map(|(start, &size)| sliced(x, axis, start, size)).collect()
    }
}

/// `x` moved along an axis, with what leaves at one end coming in at the other.
#[custom_op(signature = (x) -> _, rule = along_axis(x, self.axis))]
pub struct Roll {
    /// How many places towards the end.
    shift: i64,
    /// The axis. `None` moves through all the elements in row-major order.
    axis: Option<i64>,
}

impl Expand for Roll {
    fn expand(&self, x: Tensor) -> Tensor {
        let (lines, axis) = along_or_flat(x, self.axis);
        let length = lines.dims()[axis];
        let moved = self.shift.rem_euclid(length.max(1) as i64) as usize;
        let parts = [sliced(lines, axis, length - moved, moved), sliced(lines, axis, 0, length - moved)];
        reshaped(concatenate(&parts, axis), &x.dims())
    }
}

/// Copies of the whole of `x`, side by side.
#[custom_op(signature = (x) -> _, rule = tile_shape)]
pub struct Tile {
    /// How many along each of the last axes. A list longer than the rank adds axes in front.
    reps: Vec<usize>,
}

const fn tile_shape(mut x: Shape, reps: Value) -> Ruling {
    check!(expect_at_least("reps", reps, 0));
    let (reps, mut back) = (reps.dims(), 0);
    let (Some(_), Some(count)) = (x.rank(), reps.rank()) else { return Accept(x.without_dims()) };
    while back < count {
        if back == x.count() {
            x = x.insert(0, Dim::Known(1));
        }
        x = x.with_dim(x.count() - 1 - back, x.dim_from_end(back).times(reps.dim_from_end(back)));
        back += 1;
    }
    Accept(x)
}

impl Expand for Tile {
    fn expand(&self, x: Tensor) -> Tensor {
        let x = reshape_axes(x, 0, 0, &vec![1; self.reps.len().saturating_sub(x.rank())]);
        (0..x.rank()).rev().zip(self.reps.iter().rev()).fold(x, |x, (axis, &copies)| repeated(x, axis, copies, 0))
    }
}

/// Each element of `x` several times in a row. NumPy's `repeat`.
#[custom_op(signature = (x) -> _, rule = repeat_shape)]
pub struct RepeatInterleave {
    /// How many times.
    repeats: usize,
    /// The axis that grows. `None` gives a vector.
    axis: Option<i64>,
}

const fn repeat_shape(x: Shape, repeats: Value, axis: Value) -> Ruling {
    check!(expect_at_least("repeats", repeats, 0));
    let (x, axis) = check!(axis_or_flat(x, axis));
    Accept(resized(x, axis, length_of(x, axis).times(repeats.dim())))
}

impl Expand for RepeatInterleave {
    fn expand(&self, x: Tensor) -> Tensor {
        let (x, axis) = along_or_flat(x, self.axis);
        repeated(x, axis, self.repeats, 1)
    }
}

/// `x` with an axis lengthened by copies: of the whole axis if `offset` is 0, and of each element if it is 1.
fn repeated(x: Tensor, axis: usize, copies: usize, offset: usize) -> Tensor {
    if copies == 1 {
        return x;
    }
    let once = reshape_axes(collapse_around(x, axis), 1 + offset, 0, &[1]);
    let all = broadcasted(once, once.info().with_length(1 + offset, copies).shape());
    reshaped(all, x.info().with_length(axis, x.dims()[axis].saturating_mul(copies)).shape())
}

/// `x` with more elements around it: `pad(x, [[0, 0], [1, 2]])`.
#[custom_op(signature = (x) -> _, rule = pad_shape(x, self.widths, self.mode))]
pub struct Pad {
    /// How many elements go before and after each axis. One pair serves all axes.
    widths: Vec<[usize; 2]>,
    /// Which elements, as in NumPy: `"constant"`, `"edge"`, `"reflect"`, `"symmetric"` or `"wrap"`.
    #[default("constant")]
    mode: String,
    /// The constant.
    #[default(0.0)]
    value: f64,
}

const fn pad_shape(x: Shape, widths: Value, mode: Value) -> Ruling {
    check!(expect_choice("mode", mode, r#""constant", "edge", "reflect", "symmetric" or "wrap""#));
    let (Some(rank), Value::List(pairs)) = (x.rank(), widths) else { return Accept(x.without_lengths()) };
    if pairs.len() != 1 && pairs.len() != rank {
        refuse!("`widths` has ", pairs.len(), " pairs, but ", x, " has ", rank, " axes");
    }
    let (mut result, mut axis) = (x, 0);
    while axis < rank {
        let pair = pairs[axis % pairs.len()];
        check!(expect_at_least("widths", pair, 0));
        result = result.with_dim(axis, x.dim(axis).plus(pair.item(0).dim()).plus(pair.item(1).dim()));
        axis += 1;
    }
    Accept(result)
}

impl Pad {
    fn along(&self, axis: usize) -> PadAxis {
        let [before, after] = self.widths[axis % self.widths.len()];
        PadAxis { before, after, between: 0 }
    }

    /// The position along an axis of `length` elements whose element goes at `place`, which may be outside it.
    fn source(&self, place: i64, length: i64) -> i64 {
        let bounced = |period: i64, turn: i64| place.rem_euclid(period).min(turn - place.rem_euclid(period));
        match &*self.mode {
            "reflect" if length > 1 => bounced(2 * length - 2, 2 * length - 2),
            "symmetric" => bounced(2 * length, 2 * length - 1),
            "wrap" => place.rem_euclid(length),
            _ => place.clamp(0, length - 1),
        }
    }

    fn extended(&self, x: Tensor, axis: usize) -> Tensor {
        let (PadAxis { before, after, .. }, length) = (self.along(axis), x.dims()[axis]);
        match (before.saturating_add(after), length) {
            (0, _) => x,
            (_, 0) => fail(Error::new(format!("axis {axis} of {} has no elements to pad with", x.info()))),
            _ => {
                let margin = |first: i64, count: usize| {
                    let source = |place| self.source(first + place as i64, length as i64) as f64;
                    take_axis(x, constant_from_fn(TensorInfo::new(DataType::I64, [count]), source), axis, false)
                };
                concatenate(&[margin((before as i64).wrapping_neg(), before), x, margin(length as i64, after)], axis)
            }
        }
    }
}

impl Expand for Pad {
    fn expand(&self, x: Tensor) -> Tensor {
        match &*self.mode {
            "constant" => padded(x, exact_scalar(x.data_type(), self.value), |axis| self.along(axis)),
            mode if self.value != 0.0 => fail(Error::new(format!("`value` means nothing in mode \"{mode}\""))),
            _ => (0..x.rank()).fold(x, |x, axis| self.extended(x, axis)),
        }
    }
}
