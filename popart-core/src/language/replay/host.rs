//! Host values in the replay: arithmetic on them, and the reading of Rust constants.

use std::marker::PhantomData;
use std::ops::Deref;

use crate::shape::{Dim, Shape, Value};
use crate::types::DataType;

/// `-value`
pub const fn negate(value: Value<'_>) -> Value<'static> {
    arithmetic("-", Value::Int(0), value)
}

/// `list[position]`
pub const fn item<'a>(list: Value<'a>, position: Value<'_>) -> Value<'a> {
    match (list, position) {
        (Value::List(_) | Value::Lengths(_), Value::Int(position @ 0..)) => list.item(position as usize),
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

/// `receiver.name(argument)`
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

/// A binary operator, or a method of numbers that takes another, between host values.
pub const fn arithmetic(operator: &str, left: Value<'_>, right: Value<'_>) -> Value<'static> {
    let result = match (operator.as_bytes(), left, right) {
        (b"+", Value::Int(a), Value::Int(b)) => a.checked_add(b),
        (b"-", Value::Int(a), Value::Int(b)) => a.checked_sub(b),
        (b"*", Value::Int(a), Value::Int(b)) => a.checked_mul(b),
        (b"/", Value::Int(a), Value::Int(b)) => a.checked_div(b),
        (b"%", Value::Int(a), Value::Int(b)) => a.checked_rem(b),
        (b"<<", Value::Int(a), Value::Int(b @ 0..63)) => a.checked_mul(1 << b),
        (b">>", Value::Int(a), Value::Int(b @ 0..63)) => Some(a >> b),
        (b"pow", Value::Int(a), Value::Int(b @ 0..63)) => a.checked_pow(b as u32),
        (b"div_ceil", Value::Int(a @ 0..), Value::Int(b @ 1..)) => Some((a as u64).div_ceil(b as u64) as i64),
        (b"max", Value::Int(a), Value::Int(b)) => Some(if a > b { a } else { b }),
        (b"min", Value::Int(a), Value::Int(b)) => Some(if a < b { a } else { b }),
        (b"==", Value::Int(a), Value::Int(b)) => return Value::Bool(a == b),
        (b"!=", Value::Int(a), Value::Int(b)) => return Value::Bool(a != b),
        (b"<", Value::Int(a), Value::Int(b)) => return Value::Bool(a < b),
        (b"<=", Value::Int(a), Value::Int(b)) => return Value::Bool(a <= b),
        (b">", Value::Int(a), Value::Int(b)) => return Value::Bool(a > b),
        (b">=", Value::Int(a), Value::Int(b)) => return Value::Bool(a >= b),
        (b"&&", Value::Bool(a), Value::Bool(b)) => return Value::Bool(a && b),
        (b"||", Value::Bool(a), Value::Bool(b)) => return Value::Bool(a || b),
        (b"==" | b"!=" | b"<" | b"<=" | b">" | b">=", ..) => return Value::Unknown,
        _ if is_number(&left) && is_number(&right) => None,
        _ => return Value::Unknown,
    };
    if let Some(number) = result { Value::Int(number) } else { Value::Number }
}

pub(super) const fn is_number(value: &Value<'_>) -> bool {
    matches!(value, Value::Int(_) | Value::Named(_) | Value::Fraction(_) | Value::Number)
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
    &[usize]: |list| lengths(list);
}

impl<const N: usize> Readable for [usize; N] {}

impl<const N: usize> Reader<[usize; N]> {
    /// The constant's value.
    pub const fn read(self, list: &[usize; N]) -> Value<'static> {
        lengths(list)
    }
}

const fn lengths(list: &[usize]) -> Value<'static> {
    let shape = Shape::known(DataType::F32, list).with_type(None);
    if shape.rank().is_some() { Value::Lengths(shape) } else { Value::Unknown }
}
