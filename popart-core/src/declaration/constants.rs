//! Constant evaluation of host expressions in types and defaults: arithmetic, and the reading of Rust constants.

use std::marker::PhantomData;

use super::falls_back;
use crate::shape::{Shape, Value};
use crate::types::DataType;

/// `-value`
pub const fn negate(value: Value<'_>) -> Value<'static> {
    arithmetic("-", Value::Int(0), value)
}

/// `value as usize`
pub const fn integer(value: Value<'_>) -> Value<'_> {
    if let Value::Bool(truth) = value { Value::Int(truth as i64) } else { value }
}

/// `list[position]`. A lone number that was given for a list stands for all its items.
pub const fn item<'a>(list: Value<'a>, position: Value<'_>) -> Value<'a> {
    match (list, position) {
        (Value::List(_) | Value::Lengths(_), Value::Int(position @ 0..)) => list.item(position as usize),
        (Value::Int(_) | Value::Named(_), _) => list,
        _ => Value::Unknown,
    }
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
        (b"saturating_sub", Value::Int(a @ 0..), Value::Int(b @ 0..)) if a >= b => Some(a - b),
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

pub(crate) const fn is_number(value: &Value<'_>) -> bool {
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

/// A type of constant that a [`Reader`] can read.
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

falls_back!([T: ?Sized] Constant<T> => Unreadable, |_| &Unreadable;);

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
