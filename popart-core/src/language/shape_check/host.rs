//! What the shape check knows of casts, methods and branches, which only a graph function's body has.

use crate::declaration::Twin;
use crate::declaration::constants::{arithmetic, is_number};
use crate::shape::{Dim, Shape, Value};
use crate::types::DataType;

/// `value as T`
pub const fn cast(value: Value<'_>, data_type: Option<DataType>, keeps_integers: bool) -> Value<'static> {
    match value {
        Value::Tensor(shape) => Value::Tensor(shape.with_type(data_type)),
        Value::Int(number) if keeps_integers && number >= 0 => Value::Int(number),
        Value::Named(name) if keeps_integers => Value::Named(name),
        _ => number(value),
    }
}

/// Whether a twin is that of a graph function, or of a user's op.
pub const fn is_users<T: Twin>(_: &T) -> bool {
    T::IS_USERS
}

/// Whether a twin is an op's.
pub const fn is_op<T: Twin>(_: &T) -> bool {
    T::OP.is_some()
}

/// Whether `receiver.name(…)` calls an op, if there is one of that name.
pub const fn is_op_call(receiver: Value<'_>, name: &str) -> bool {
    matches!(receiver, Value::Tensor(_)) && !matches!(name.as_bytes(), b"dim" | b"named")
}

/// What a `mut` receiver is after a method that gave `result`. An op leaves it as it was.
pub const fn after_method<'a>(receiver: Value<'a>, result: Value<'_>) -> Value<'a> {
    if let (Value::Tensor(_), Value::Tensor(_)) = (receiver, result) { receiver } else { Value::Unknown }
}

/// `receiver.name(argument)`, where that is no op.
pub const fn method(receiver: Value<'_>, name: &str, argument: Value<'_>) -> Value<'static> {
    match (name.as_bytes(), receiver) {
        (b"dim", _) => dim(receiver, argument),
        (b"named", Value::Tensor(shape)) => Value::Tensor(shape),
        (b"div_ceil" | b"max" | b"min" | b"pow", _) if is_number(&argument) => arithmetic(name, receiver, argument),
        (
            b"abs" | b"div_ceil" | b"exp" | b"ln" | b"max" | b"min" | b"pow" | b"powf" | b"powi" | b"recip" | b"sqrt",
            _,
        ) => number(receiver),
        _ => Value::Unknown,
    }
}

const fn number(operand: Value<'_>) -> Value<'static> {
    if is_number(&operand) { Value::Number } else { Value::Unknown }
}

const fn dim(receiver: Value<'_>, axis: Value<'_>) -> Value<'static> {
    let length = match (receiver, axis) {
        (Value::Tensor(shape), Value::Int(axis @ 0..)) => shape.dim(axis as usize),
        (Value::Tensor(shape), Value::Int(axis)) => shape.dim_from_end(!axis as usize),
        (Value::Tensor(_), _) => Dim::Unknown,
        _ => return Value::Unknown,
    };
    if let Dim::Unknown = length { Value::Number } else { Value::from_dim(length) }
}

/// Whether a condition can be shown to have this truth for some caller. One that `is_free` can have either.
pub const fn may_be(condition: Value<'_>, truth: bool, is_free: bool) -> bool {
    if let Value::Bool(known) = condition { known == truth } else { is_free }
}

/// The value of an `if`: that of the branch taken, or else what both have in common.
pub const fn either<'a>(condition: Value<'_>, then: Value<'a>, otherwise: Value<'a>) -> Value<'a> {
    match (condition, then, otherwise) {
        (Value::Bool(true), ..) => then,
        (Value::Bool(false), ..) => otherwise,
        (_, Value::Tensor(a), Value::Tensor(b)) => Value::Tensor(common(a, b)),
        _ => Value::Unknown,
    }
}

const fn common(a: Shape, b: Shape) -> Shape {
    let data_type = match (a.data_type(), b.data_type()) {
        (Some(a), Some(b)) if a as u8 == b as u8 => Some(a),
        _ => None,
    };
    let (Some(rank), Some(other)) = (a.rank(), b.rank()) else { return Shape::UNKNOWN.with_type(data_type) };
    let (mut shape, mut axis) = (if rank == other { a } else { Shape::UNKNOWN }, 0);
    while axis < rank {
        if !a.dim(axis).equals(b.dim(axis)) {
            shape = shape.with_dim(axis, Dim::Unknown);
        }
        axis += 1;
    }
    shape.with_type(data_type)
}
