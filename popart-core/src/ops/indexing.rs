//! Ops that read or replace the elements at some positions.
//!
//! Indices may be of any integer type. A negative one counts from the end, and one out of range is an error of the run.

use super::prelude::*;
use crate::primitives::SliceAxis;
use crate::types::TensorData;

/// Python's `x[start:stop:step]` along an axis. `graph!` has subscripts for this: `x[.., 1..3]`.
#[custom_op(signature = (x) -> _, rule = slice_shape)]
pub struct Slice {
    /// The first position. `None` is the end that the step leads away from.
    start: Option<i64>,
    /// The position to stop before. `None` is beyond the other end.
    stop: Option<i64>,
    /// The distance from each position to the next, which may be negative.
    #[default(1)]
    step: i64,
    /// The axis to slice.
    #[default(0)]
    axis: i64,
}

const fn slice_shape(x: Shape, start: Value, stop: Value, step: Value, axis: Value) -> Ruling {
    let axis = check!(shape::axis(x, axis));
    let length = match (length_of(x, axis), start, stop, step) {
        (_, _, _, Value::Int(0)) => refuse!("the step through ", x, " can't be 0"),
        (Dim::Known(length), Value::None | Value::Int(_), Value::None | Value::Int(_), Value::Int(step)) => {
            Dim::Known(range(length, start.int(), stop.int(), step).length)
        }
        _ => Dim::Unknown,
    };
    Accept(resized(x, axis, length))
}

/// What Python's `start:stop:step` takes of `length` elements. The step isn't zero.
pub(crate) const fn range(length: usize, start: Option<i64>, stop: Option<i64>, step: i64) -> SliceAxis {
    /// A bound as a distance from the end that the step leads away from.
    const fn distance(bound: Option<i64>, otherwise: usize, length: usize, is_backwards: bool) -> usize {
        let (Some(bound), length) = (bound, length as i128) else { return otherwise };
        let place = if bound < 0 { bound as i128 + length } else { bound as i128 };
        match if is_backwards { length - 1 - place } else { place } {
            ..0 => 0,
            distance => (if distance < length { distance } else { length }) as usize,
        }
    }
    let (first, end) = (distance(start, 0, length, step < 0), distance(stop, length, length, step < 0));
    let count = end.saturating_sub(first).div_ceil(step.unsigned_abs() as usize);
    let start = if step < 0 && count > 0 { length - 1 - first } else { first };
    SliceAxis { start, length: count, step: if count > 1 { step as isize } else { 1 } }
}

impl Expand for Slice {
    fn expand(&self, x: Tensor) -> Tensor {
        let axis = resolve_axis(x, self.axis);
        strided_slice(x, |other, length| (other == axis).then(|| range(length, self.start, self.stop, self.step)))
    }
}

/// `size` neighbours along an axis, from a `start` that is known only on the device. They must all be there.
///
/// `start` is one integer. For an axis other than the first, it may have one for each row of the batch instead.
#[custom_op(signature = <I: Integer>(x, start: I[..]) -> _, rule = dynamic_slice_shape)]
pub struct DynamicSlice {
    /// How many.
    size: usize,
    /// The axis to slice.
    #[default(0)]
    axis: i64,
}

const fn dynamic_slice_shape(x: Shape, start: Shape, size: Value, axis: Value) -> Ruling {
    check!(expect_at_least("size", size, 0));
    let axis = check!(shape::axis(x, axis));
    check!(expect_one_or_rows("start", start, if let Some(0) = axis { Shape::scalar(None) } else { x }));
    if let (Dim::Known(size), Dim::Known(length)) = (size.dim(), length_of(x, axis))
        && size > length
    {
        refuse!(size, " elements don't fit the axis of ", x, ", which has ", length);
    }
    Accept(resized(x, axis, size.dim()))
}

impl Expand for DynamicSlice {
    fn expand(&self, (x, start): (Tensor, Tensor)) -> Tensor {
        let axis = resolve_axis(x, self.axis);
        if start.info().elements() == 1 {
            return primitive(Primitive::DynamicSlice { axis, size: self.size }, &[x, start]);
        }
        let rows = gather_rows(collapse_around(x, axis), runs(x, axis, start, self.size), false);
        reshaped(rows, x.info().with_length(axis, self.size).shape())
    }
}

/// `x` with `update` in place of what [`dynamic_slice()`] would take.
#[custom_op(signature = <I: Integer>(x, update, start: I[..]) -> _, rule = dynamic_update_shape)]
pub struct DynamicUpdate {
    /// The axis that `start` is along.
    #[default(0)]
    axis: i64,
}

const fn dynamic_update_shape(x: Shape, update: Shape, start: Shape, named: Value) -> Ruling {
    let axis = check!(shape::axis(x, named));
    check!(shape::same_type(x, update));
    check!(dynamic_slice_shape(x, start, Value::from_dim(length_of(update, axis)), named));
    agree_beside(x, update, axis)
}

impl Expand for DynamicUpdate {
    fn expand(&self, (x, update, start): Self::Inputs) -> Tensor {
        let axis = resolve_axis(x, self.axis);
        if start.info().elements() == 1 {
            return primitive(Primitive::DynamicUpdate { axis }, &[x, update, start]);
        }
        let inputs =
            [collapse_around(x, axis), runs(x, axis, start, update.dims()[axis]), collapse_around(update, axis)];
        reshaped(primitive(Primitive::Scatter { wrap: false, reduction: None }, &inputs), &x.dims())
    }
}

/// One integer, or one for each row of a batch, as `i64`s that broadcast to a tensor of this rank.
pub(super) fn for_each_row(numbers: Tensor, rank: usize) -> Tensor {
    let (numbers, count) = (converted(numbers, DataType::I64), numbers.info().elements());
    if count == 1 { reshaped(numbers, &[]) } else { reshape_axes(numbers, 1, 0, &vec![1; rank - 1]) }
}

/// `size` positions from each row's start, as indices of `x` once it is collapsed around an axis.
fn runs(x: Tensor, axis: usize, starts: Tensor, size: usize) -> Tensor {
    let positions = for_each_row(starts, axis + 1) + iota(DataType::I64, size, 0);
    collapse_around(broadcasted(positions, &[&x.dims()[..axis], &[size]].concat()), axis)
}

/// The slices of `x` that indices name, as in NumPy: their axes take the place of one of its own. ONNX's `Gather`.
#[custom_op(signature = <I: Integer>(x, indices: I[..]) -> _, rule = take_shape)]
pub struct Take {
    /// The axis that they index. `None` counts through all the elements in row-major order.
    axis: Option<i64>,
}

const fn take_shape(x: Shape, indices: Shape, axis: Value) -> Ruling {
    let (x, Some(axis)) = check!(axis_or_flat(x, axis)) else { return Accept(x.without_dims()) };
    Accept(x.trim(0, x.count() - axis).extend(indices).extend(x.trim(axis + 1, 0)))
}

impl Expand for Take {
    fn expand(&self, (x, indices): (Tensor, Tensor)) -> Tensor {
        let (x, axis) = along_or_flat(x, self.axis);
        // Exported models drop a batch of one so. As a view, that copies nothing and keeps the layout.
        let is_only = |index: TensorData| matches!(index.to_i64s().as_deref(), Ok([0]));
        if x.dims()[axis] == 1 && indices.rank() == 0 && indices.constant_value().is_some_and(is_only) {
            return squeezed(x, &[axis]);
        }
        take_axis(x, indices, axis, true)
    }
}

/// One element of `x` for each index, as in PyTorch: with `axis = 1`, element `[i, j]` is `x[i, indices[i, j]]`.
///
/// The two have one rank. Along the other axes, `indices` may be the shorter. ONNX's `GatherElements`.
#[custom_op(signature = <I: Integer>(x, indices: I[..]) -> _, rule = gather_shape)]
pub struct Gather {
    /// The axis that they index.
    #[default(0)]
    axis: i64,
}

const fn gather_shape(x: Shape, indices: Shape, axis: Value) -> Ruling {
    check!(agree_beside(x, indices, None));
    let (axis, mut other) = (check!(shape::axis(x, axis)), 0);
    while other < x.count() {
        if let (Some(axis), Dim::Known(length), Dim::Known(wanted)) = (axis, x.dim(other), indices.dim(other))
            && other != axis
            && wanted > length
        {
            refuse!("`indices` is ", indices, ", longer along axis ", other, " than ", x);
        }
        other += 1;
    }
    Accept(indices.with_type(x.data_type()))
}

/// The part of `x` that is as long as `indices` along every axis but one.
fn reach(x: Tensor, indices: Tensor, axis: usize) -> Tensor {
    let shape = indices.dims();
    strided_slice(x, |other, _| (other != axis).then_some(SliceAxis::contiguous(0, shape[other])))
}

impl Expand for Gather {
    fn expand(&self, (x, indices): (Tensor, Tensor)) -> Tensor {
        let axis = resolve_axis(x, self.axis);
        gather_elements(reach(x, indices, axis), indices, axis, true)
    }
}

/// As [`gather()`], except that along the other axes `x` and `indices` broadcast, as in NumPy.
#[custom_op(signature = <I: Integer>(x, indices: I[..]) -> _, rule = take_along_axis_shape)]
pub struct TakeAlongAxis {
    /// The axis that they index.
    #[default(-1)]
    axis: i64,
}

const fn take_along_axis_shape(x: Shape, indices: Shape, axis: Value) -> Ruling {
    check!(agree_beside(x, indices, None));
    let Some(axis) = check!(shape::axis(x, axis)) else { return Accept(x.without_lengths()) };
    match shape::broadcast_dims(x.with_dim(axis, Dim::Known(1)), indices) {
        Accept(result) => Accept(result),
        _ => refuse!("shapes do not broadcast beside axis ", axis, ": ", x, " and ", indices),
    }
}

impl Expand for TakeAlongAxis {
    fn expand(&self, (x, indices): (Tensor, Tensor)) -> Tensor {
        let axis = resolve_axis(x, self.axis);
        let shape = broadcast_shapes([x.info().with_length(axis, 1).shape(), &indices.dims()]).unwrap_or_default();
        let table = broadcasted(x, x.info().with_shape(&shape).with_length(axis, x.dims()[axis]).shape());
        gather_elements(table, broadcasted(indices, &shape), axis, true)
    }
}

/// `x` with `updates`, which broadcast to the shape of `indices`, put where [`gather()`] would read.
#[custom_op(signature = <I: Integer>(x, indices: I[..], updates) -> _, rule = scatter_shape)]
pub struct Scatter {
    /// The axis that they index.
    #[default(0)]
    axis: i64,
    /// How an update meets what is there: `"sum"`, `"prod"`, `"max"` or `"min"`. With `"none"` the last one replaces it.
    #[default("none")]
    reduction: String,
}

const fn scatter_shape(x: Shape, indices: Shape, updates: Shape, axis: Value, reduction: Value) -> Ruling {
    check!(expect_choice("reduction", reduction, r#""none", "sum", "prod", "max" or "min""#));
    if reduction.is_text("sum") || reduction.is_text("prod") {
        check!(shape::expect_class("x", x, shape::TypeClass::Number));
    }
    check!(shape::same_type(x, updates));
    check!(expect_broadcast_to("updates", updates, check!(gather_shape(x, indices, axis))));
    Accept(x)
}

impl Expand for Scatter {
    fn expand(&self, (x, indices, updates): Self::Inputs) -> Tensor {
        let (axis, reduction) = (resolve_axis(x, self.axis), parse_reduction(&self.reduction));
        let mut result =
            scatter_elements(reach(x, indices, axis), indices, broadcasted(updates, &indices.dims()), axis, reduction);
        // What the indices are too short to reach is put back, an axis at a time.
        for (other, &length) in x.dims().iter().enumerate() {
            let done = result.dims();
            if done[other] < length {
                let rest = |axis, _| match axis == other {
                    true => Some(SliceAxis::contiguous(done[axis], length - done[axis])),
                    false => Some(SliceAxis::contiguous(0, done[axis])),
                };
                result = concatenate(&[result, strided_slice(x, rest)], other);
            }
        }
        result
    }
}

macro_rules! triangles {
    ($($(#[$doc:meta])* $Op:ident: $keeps:ident;)*) => {$(
        $(#[$doc])*
        #[custom_op(signature = (x: T[..lead, rows, columns]) -> T[..lead, rows, columns])]
        pub struct $Op {
            /// The diagonal that is the edge, counted upwards from the main one.
            #[default(0)]
            k: i64,
        }

        impl Expand for $Op {
            fn expand(&self, x: Tensor) -> Tensor {
                let (rows, columns) = (x.dim(-2), x.dim(-1));
                let position = if rows + columns < 1 << 30 { DataType::I32 } else { DataType::I64 };
                let limit = if position == DataType::I32 { 1 << 30 } else { 1 << 62 };
                let edges = iota(position, rows, 1) + self.k.clamp(-limit, limit);
                select($keeps(iota(position, columns, 0), edges), x, scalar(x.data_type(), 0.0))
            }
        }
    )*};
}

triangles! {
    /// The lower triangle of each matrix, with zeros above it.
    Tril: less_equal;
    /// The upper triangle of each matrix, with zeros below it.
    Triu: greater_equal;
}
