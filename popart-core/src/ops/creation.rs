//! Ops that make tensors from numbers.

use super::prelude::*;

macro_rules! uniform_tensors {
    ($($word:literal: $Op:ident, $Like:ident = $value:literal;)*) => {$(
        #[doc = concat!(" A tensor of ", $word, ".")]
        #[custom_op(signature = () -> _, rule = filled_shape, no_grad)]
        pub struct $Op {
            /// Its shape.
            shape: Vec<usize>,
            /// Its element type.
            #[default(DataType::F32)]
            dtype: DataType,
        }

        impl Expand for $Op {
            fn expand(&self, (): ()) -> Tensor {
                filled(&TensorInfo::new(self.dtype, &self.shape), $value)
            }
        }

        #[doc = concat!(" A tensor of ", $word, " with the type and shape of `x`.")]
        #[custom_op(signature = (x: T[..s]) -> T[..s], no_grad)]
        pub struct $Like;

        impl Expand for $Like {
            fn expand(&self, x: Tensor) -> Tensor {
                filled(&x.info(), $value)
            }
        }
    )*};
}

uniform_tensors! {
    "zeros": Zeros, ZerosLike = 0.0;
    "ones": Ones, OnesLike = 1.0;
}

const fn filled_shape(lengths: Value, dtype: Value) -> Ruling {
    listed(lengths, dtype.data_type())
}

/// A tensor whose elements are all the same.
#[custom_op(signature = () -> _, rule = filled_shape(self.shape, self.dtype), no_grad)]
pub struct Full {
    /// Its shape.
    shape: Vec<usize>,
    /// Each element. A type of integers must hold it exactly.
    value: f64,
    /// Its element type.
    #[default(DataType::F32)]
    dtype: DataType,
}

impl Expand for Full {
    fn expand(&self, (): ()) -> Tensor {
        broadcasted(exact_scalar(self.dtype, self.value), &self.shape)
    }
}

/// Evenly spaced whole numbers: `arange(3)` is `[0, 1, 2]`.
#[custom_op(signature = () -> _, rule = arange_shape, no_grad)]
pub struct Arange {
    /// The number to stop before.
    stop: i64,
    /// The first.
    #[default(0)]
    start: i64,
    /// The distance from each to the next, which may be negative.
    #[default(1)]
    step: i64,
    /// The element type.
    #[default(DataType::I64)]
    dtype: DataType,
}

const fn arange_shape(stop: Value, start: Value, step: Value, dtype: Value) -> Ruling {
    let length = match (start.int(), stop.int(), step.int()) {
        (_, _, Some(0)) => refuse!("the step from ", start, " to ", stop, " can't be 0"),
        (Some(start), Some(stop), Some(step)) => Dim::Known(range_length(start, stop, step)),
        (Some(0), _, Some(1)) => stop.dim(),
        _ => Dim::Unknown,
    };
    Accept(Shape::scalar(dtype.data_type()).push(length))
}

const fn range_length(start: i64, stop: i64, step: i64) -> usize {
    if (start < stop) == (step > 0) { start.abs_diff(stop).div_ceil(step.unsigned_abs()) as usize } else { 0 }
}

impl Expand for Arange {
    fn expand(&self, (): ()) -> Tensor {
        let Self { stop, start, step, dtype } = *self;
        converted(iota(DataType::I64, range_length(start, stop, step), 0) * step + start, dtype)
    }
}

/// An identity matrix.
#[custom_op(signature = () -> _, rule = eye_shape, no_grad)]
pub struct Eye {
    /// How many rows and columns.
    size: usize,
    /// The element type.
    #[default(DataType::F32)]
    dtype: DataType,
}

const fn eye_shape(size: Value, dtype: Value) -> Ruling {
    filled_shape(Value::List(&[size, size]), dtype)
}

impl Expand for Eye {
    fn expand(&self, (): ()) -> Tensor {
        ones_on_diagonal(self.dtype, [self.size; 2], 0)
    }
}

/// A matrix of zeros, with ones on a diagonal that is counted upwards from the main one.
pub(crate) fn ones_on_diagonal(data_type: DataType, [rows, columns]: [usize; 2], diagonal: i64) -> Tensor {
    let [row, column] = [diagonal.min(0), diagonal.max(0)].map(|offset| offset.unsigned_abs() as usize);
    let count = rows.saturating_sub(row).min(columns.saturating_sub(column));
    let places = iota(DataType::I64, count, 0) * (columns + 1) + (row.min(rows) * columns + column.min(columns));
    let [zeros, ones] = [(rows * columns, 0.0), (count, 1.0)]
        .map(|(length, value)| filled(&TensorInfo::new(data_type, [length]), value));
    reshaped(scatter_elements(zeros, places, ones, 0, None), &[rows, columns])
}

/// For each label, a last axis that is 1 there and 0 elsewhere. A label that names no class is an error.
#[custom_op(signature = <I: Integer>(labels: I[..]) -> _, rule = one_hot_shape, no_grad)]
pub struct OneHot {
    /// How many classes there are.
    classes: usize,
    /// The element type.
    #[default(DataType::F32)]
    dtype: DataType,
}

const fn one_hot_shape(labels: Shape, classes: Value, dtype: Value) -> Ruling {
    check!(expect_at_least("classes", classes, 0));
    Accept(labels.push(classes.dim()).with_type(dtype.data_type()))
}

impl Expand for OneHot {
    fn expand(&self, labels: Tensor) -> Tensor {
        let classes = iota(DataType::I32, self.classes, 0);
        let checked = take_axis(classes, reshape_axes(labels, labels.rank(), 0, &[1]), 0, false);
        converted(equal(checked, classes), self.dtype)
    }
}
