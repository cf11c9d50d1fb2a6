//! The kinds of subscript, and the Rust values that convert to them.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use super::rule::Index;
use crate::declaration::Argument;
use crate::ir::{Scalar, Tensor};
use crate::shape::Value;
use crate::trace::constant;

/// What stands between two commas.
#[derive(Clone, Copy)]
pub enum Subscript {
    /// `...`: as many whole axes as the others leave.
    Ellipsis,
    /// `None`: a new axis of length 1.
    NewAxis,
    /// An element, whose axis is dropped. The axes of a tensor of indices take its place, and a mask keeps what it marks.
    At(Tensor),
    /// `start..start + length`
    Window(Tensor, i64),
    /// Any other range.
    Range(Stride),
}

/// `start..end;step`. A negative step goes through the same range backwards.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stride {
    pub(super) start: Option<i64>,
    pub(super) end: Option<i64>,
    pub(super) inclusive: bool,
    pub(super) step: Option<i64>,
}

/// A bound of a range.
#[diagnostic::on_unimplemented(
    message = "a bound of a range, or an index in an array, is an integer on the host, not `{Self}`",
    note = "for an offset that is known only on the device, write `x[offset..offset + length]`"
)]
pub trait Bound {
    #[track_caller]
    fn get(self) -> i64;
}

/// What `x[…]` takes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is no subscript of a tensor",
    note = "a subscript is an integer, a range, an array or a tensor of them, a mask, `...`, `None` or `offset..offset + length`"
)]
pub trait IntoSubscript {
    #[track_caller]
    fn into_subscript(self) -> Subscript;
}

impl Stride {
    /// `..`
    pub const ALL: Self = Self { start: None, end: None, inclusive: false, step: None };

    /// `start..`
    #[track_caller]
    pub fn from(self, start: impl Bound) -> Self {
        Self { start: Some(start.get()), ..self }
    }

    /// `..end`
    #[track_caller]
    pub fn until(self, end: impl Bound) -> Self {
        Self { end: Some(end.get()), ..self }
    }

    /// `..=end`
    #[track_caller]
    pub fn through(self, end: impl Bound) -> Self {
        Self { inclusive: true, ..self.until(end) }
    }

    /// `;step`
    #[track_caller]
    pub fn step(self, step: impl Bound) -> Self {
        Self { step: Some(step.get()), ..self }
    }
}

impl Subscript {
    /// An index, a tensor of them, or a range.
    #[track_caller]
    pub fn new(subscript: impl IntoSubscript) -> Self {
        subscript.into_subscript()
    }

    /// `start..start + length`
    #[track_caller]
    pub fn window(start: impl Into<Tensor>, length: impl Bound) -> Self {
        Self::Window(start.into(), length.get())
    }

    #[track_caller]
    pub(super) fn index(self) -> Index<'static> {
        let bound = |bound: Option<i64>| bound.map_or(Value::None, Value::Int);
        match self {
            Self::Ellipsis => Index::Ellipsis,
            Self::NewAxis => Index::NewAxis,
            Self::At(index) => Index::At(offset(index)),
            Self::Window(start, length) => Index::Window { start: offset(start), length: Value::Int(length) },
            Self::Range(Stride { start, end, inclusive, step }) => {
                Index::Range { start: bound(start), end: bound(end), inclusive, step: bound(step) }
            }
        }
    }
}

/// The integer that a tensor is, if it is one on the host.
pub(super) fn host_integer(tensor: Tensor) -> Option<i64> {
    match tensor.scalar()? {
        Scalar::Int(bits, true) => Some(bits.cast_signed()),
        Scalar::Int(bits, false) => Some(bits.try_into().unwrap_or(i64::MAX)),
        _ => None,
    }
}

#[track_caller]
fn offset(tensor: Tensor) -> Value<'static> {
    match host_integer(tensor) {
        Some(number) => Value::Int(number),
        None => Value::Tensor((&tensor.info()).into()),
    }
}

#[track_caller]
fn listed(indices: &[impl Bound + Copy]) -> Subscript {
    let mut integers = Vec::new();
    // A closure would take the blame for one that doesn't fit.
    for index in indices {
        integers.push(index.get());
    }
    Subscript::At(constant(ndarray::Array1::from(integers)))
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Bound for $type {
            fn get(self) -> i64 {
                self.convert()
            }
        }

        subscripts! {
            [] $type: |index| Subscript::At(index.into());
        }
    )*};
}

macro_rules! subscripts {
    ($([$($generics:tt)*] $type:ty: |$value:pat_param| $body:expr;)*) => {$(
        impl<$($generics)*> IntoSubscript for $type {
            fn into_subscript(self) -> Subscript {
                let $value = self;
                $body
            }
        }
    )*};
}

integers!(i32, i64, isize, u32, usize);

subscripts! {
    [] Subscript: |subscript| subscript;
    [] Tensor: |indices| Subscript::At(indices);
    [B: Bound + Copy, const N: usize] [B; N]: |indices| listed(&indices);
    [B: Bound + Copy, const N: usize] &[B; N]: |indices| listed(indices);
    [B: Bound + Copy] &[B]: |indices| listed(indices);
    [B: Bound + Copy] Vec<B>: |indices| listed(&indices);
    [B: Bound + Copy] &Vec<B>: |indices| listed(indices);
    [] RangeFull: |_| Subscript::Range(Stride::ALL);
    [B: Bound] Range<B>: |range| Subscript::Range(Stride::ALL.from(range.start).until(range.end));
    [B: Bound] RangeFrom<B>: |range| Subscript::Range(Stride::ALL.from(range.start));
    [B: Bound] RangeTo<B>: |range| Subscript::Range(Stride::ALL.until(range.end));
    [B: Bound] RangeToInclusive<B>: |range| Subscript::Range(Stride::ALL.through(range.end));
    [B: Bound + Copy] RangeInclusive<B>: |range| Subscript::Range(Stride::ALL.from(*range.start()).through(*range.end()));
}
