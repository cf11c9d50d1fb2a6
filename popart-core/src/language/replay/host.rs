//! Host values in the replay: arithmetic on them, and the reading of Rust constants.

use std::marker::PhantomData;
use std::ops::Deref;

use crate::shape::{Dim, Shape, Value};
use crate::types::DataType;

/// `-value`
pub const fn negate(value: Value<'_>) -> Value<'static> {
    match value {
        Value::Tensor(shape) => Value::Tensor(shape),
        _ => arithmetic("-", Value::Int(0), value),
    }
}

/// `!value`
pub const fn not(value: Value<'_>) -> Value<'static> {
    match value {
        Value::Tensor(shape) => Value::Tensor(shape),
        Value::Bool(truth) => Value::Bool(!truth),
        _ => Value::Unknown,
    }
}

/// `value as T`
pub const fn cast(value: Value<'_>, data_type: Option<DataType>, keeps_integers: bool) -> Value<'static> {
    match value {
        Value::Tensor(shape) => Value::Tensor(shape.with_type(data_type)),
        Value::Int(number) if keeps_integers && number >= 0 => Value::Int(number),
        Value::Named(name) if keeps_integers => Value::Named(name),
        _ => number(value),
    }
}

/// A method such as `sqrt`, if `receiver` is a number.
pub const fn number(receiver: Value<'_>) -> Value<'static> {
    if is_number(&receiver) { Value::Number } else { Value::Unknown }
}

/// `receiver.dim(axis)`
pub const fn dim(receiver: Value<'_>, axis: Value<'_>) -> Value<'static> {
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

/// A binary operator between host values.
pub const fn arithmetic(operator: &str, left: Value<'_>, right: Value<'_>) -> Value<'static> {
    let result = match (operator.as_bytes(), left, right) {
        (b"+", Value::Int(a), Value::Int(b)) => a.checked_add(b),
        (b"-", Value::Int(a), Value::Int(b)) => a.checked_sub(b),
        (b"*", Value::Int(a), Value::Int(b)) => a.checked_mul(b),
        (b"/", Value::Int(a), Value::Int(b)) => a.checked_div(b),
        (b"%", Value::Int(a), Value::Int(b)) => a.checked_rem(b),
        (b"==", Value::Int(a), Value::Int(b)) => return Value::Bool(a == b),
        (b"!=", Value::Int(a), Value::Int(b)) => return Value::Bool(a != b),
        (b"<", Value::Int(a), Value::Int(b)) => return Value::Bool(a < b),
        (b"<=", Value::Int(a), Value::Int(b)) => return Value::Bool(a <= b),
        (b">", Value::Int(a), Value::Int(b)) => return Value::Bool(a > b),
        (b">=", Value::Int(a), Value::Int(b)) => return Value::Bool(a >= b),
        (b"&&", Value::Bool(a), Value::Bool(b)) => return Value::Bool(a && b),
        (b"||", Value::Bool(a), Value::Bool(b)) => return Value::Bool(a || b),
        (b"+" | b"-" | b"*" | b"/" | b"%", _, _) if is_number(&left) && is_number(&right) => None,
        _ => return Value::Unknown,
    };
    if let Some(number) = result { Value::Int(number) } else { Value::Number }
}

pub(super) const fn is_number(value: &Value<'_>) -> bool {
    matches!(value, Value::Int(_) | Value::Named(_) | Value::Number)
}

/// Tells what kind of constant a path names, though only the compiler knows its type.
///
/// A constant can't call a trait's method, but it can hold a closure that does, and learn from the closure's type which
/// method that was. So `reader(&|| Constant::of(&N).kind()).read(&N)` compiles for any `N`.
pub struct Constant<T: ?Sized>(PhantomData<T>);

/// What a [`Constant`] of any other type dereferences to.
pub struct Unreadable;

/// Reads constants of type `T`.
pub struct Reader<T>(PhantomData<T>);

pub trait Readable {}

impl<T: ?Sized> Constant<T> {
    /// Learns the type.
    pub fn of(_: &T) -> Self {
        Self(PhantomData)
    }
}

impl<T: Readable> Constant<T> {
    /// The type, for [`reader`].
    pub fn kind(&self) -> PhantomData<T> {
        PhantomData
    }
}

impl<T: ?Sized> Deref for Constant<T> {
    type Target = Unreadable;

    fn deref(&self) -> &Unreadable {
        &Unreadable
    }
}

impl Unreadable {
    /// No type, for [`reader`].
    pub fn kind(&self) -> PhantomData<Self> {
        PhantomData
    }
}

/// The reader for the kind that a closure would return.
pub const fn reader<T>(_: &impl FnOnce() -> PhantomData<T>) -> Reader<T> {
    Reader(PhantomData)
}

impl Reader<Unreadable> {
    /// Nothing.
    pub const fn read<T: ?Sized>(self, _: &T) -> Value<'static> {
        Value::Unknown
    }
}

macro_rules! readers {
    ($($($type:ty),+: |$constant:pat_param| $value:expr;)*) => {$($(
        impl Readable for $type {}

        impl Reader<$type> {
            /// The constant's value.
            pub const fn read(self, &$constant: &$type) -> Value<'static> {
                $value
            }
        }
    )+)*};
}

readers! {
    i8, i16, i32, i64, isize, u8, u16, u32: |number| Value::Int(number as _);
    u64, usize: |number| if number <= i64::MAX as _ { Value::Int(number as _) } else { Value::Number };
    f32, f64: |_| Value::Number;
    bool: |truth| Value::Bool(truth);
    DataType: |data_type| Value::Type(data_type);
}
