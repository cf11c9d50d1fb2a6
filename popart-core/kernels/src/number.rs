//! Scalar arithmetic on every type of number, for the kernels that aren't written in vectors.

use std::hint::select_unpredictable;
use std::ops::{Add, Mul};

use bytemuck::Pod;
use half::{bf16, f16};

use crate::DataType;
use crate::scratch::elements_mut;

/// An element type with arithmetic.
pub trait Number: Pod + Send + Sync {
    /// What sums of this type are kept in.
    type Sum: Sum;

    fn widen(self) -> Self::Sum;
    fn narrow(sum: Self::Sum) -> Self;
}

/// A type that sums are kept in. Integers wrap.
pub trait Sum: Number<Sum = Self> + Default + PartialOrd {
    const LOWEST: Self;
    const HIGHEST: Self;
    const ONE: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    /// Whether this is NaN.
    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The larger, or NaN if either is.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        // As two selections, of which the first is one instruction.
        select_unpredictable(self.is_unordered(), self, select_unpredictable(self > other, self, other))
    }

    /// The smaller, or NaN if either is.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        select_unpredictable(self.is_unordered(), self, select_unpredictable(self < other, self, other))
    }
}

macro_rules! sums {
    ($($type:ident)*: $lowest:ident, $highest:ident, $plus:ident, $times:ident) => {$(
        impl Number for $type {
            type Sum = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(sum: Self) -> Self {
                sum
            }
        }

        impl Sum for $type {
            const LOWEST: Self = Self::$lowest;
            const HIGHEST: Self = Self::$highest;
            const ONE: Self = 1 as Self;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
        }
    )*};
}

sums!(u8 u16 u32 u64 i8 i16 i32 i64: MIN, MAX, wrapping_add, wrapping_mul);
sums!(f32 f64: NEG_INFINITY, INFINITY, add, mul);

impl Number for f16 {
    type Sum = f32;

    #[inline]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline]
    fn narrow(sum: f32) -> Self {
        Self::from_f32(sum)
    }
}

impl Number for bf16 {
    type Sum = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// Rounds to even without a branch, so that loops of it vectorise.
    #[inline(always)]
    fn narrow(sum: f32) -> Self {
        let bits = sum.to_bits();
        let rounded = if sum.is_nan() { bits | 0x40_0000 } else { bits + 0x7fff + ((bits >> 16) & 1) };
        Self::from_bits((rounded >> 16) as u16)
    }
}

/// Rounds each sum to an element of `result`.
#[inline]
pub fn narrow<T: Number>(sums: &[T::Sum], result: &mut [u8]) {
    elements_mut(result).iter_mut().zip(sums).for_each(|(element, &sum)| *element = T::narrow(sum));
}

/// The type that sums of `data_type` are kept in.
pub fn sum_type(data_type: DataType) -> DataType {
    if data_type.is_half() { DataType::F32 } else { data_type }
}

/// Evaluates an expression with `T` naming a [`Number`]. Panics if the `DataType` has no arithmetic.
///
/// With `wrapping`, signed integers are taken as unsigned ones, whose sums and products have the same bits.
macro_rules! with_number {
    ($data_type:expr, $T:ident => $body:expr) => {
        $crate::number::with_number!(@ $data_type, $T, $body,
            U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    ($data_type:expr, wrapping $T:ident => $body:expr) => {
        $crate::number::with_number!(@ $data_type, $T, $body,
            U8 | I8 u8, U16 | I16 u16, U32 | I32 u32, U64 | I64 u64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    (@ $data_type:expr, $T:ident, $body:expr, $($($variant:ident)|+ $type:ty),*) => {
        match $data_type {
            $($($crate::DataType::$variant)|+ => {
                type $T = $type;
                $body
            })*
            other => panic!("there is no arithmetic on {other}"),
        }
    };
}

/// [`with_number`] for an integer type.
macro_rules! with_integer {
    ($data_type:expr, $T:ident => $body:expr) => {
        $crate::number::with_number!(@ $data_type, $T, $body, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64)
    };
}

/// The type in which reductions, scans and sorts work on `data_type`: `f32`, `f64`, `i32`, `i64` or `u64`.
pub fn working_type(data_type: DataType) -> DataType {
    match data_type {
        DataType::F64 | DataType::I64 | DataType::U64 => data_type,
        DataType::U32 => DataType::I64,
        _ if data_type.is_integer() || data_type == DataType::Bool => DataType::I32,
        _ => DataType::F32,
    }
}

/// [`with_number`] for a [`working_type`].
macro_rules! with_working_type {
    ($data_type:expr, $T:ident => $body:expr) => {
        $crate::number::with_number!(@ $data_type, $T, $body, I32 i32, I64 i64, U64 u64, F32 f32, F64 f64)
    };
}

/// Evaluates an expression with `$identity` and `$combine` naming those of a `Reduction` on the [`Sum`] type `$T`.
macro_rules! with_reduction {
    ($reduction:expr, $T:ty, ($identity:pat, $combine:ident) => $body:expr) => {
        $crate::number::with_reduction!(@ $reduction, $T, $identity, $combine, $body,
            Sum <$T>::default(), plus; Product <$T as $crate::number::Sum>::ONE, times;
            Max <$T as $crate::number::Sum>::LOWEST, larger; Min <$T as $crate::number::Sum>::HIGHEST, smaller)
    };
    (@ $reduction:expr, $T:ty, $identity:pat, $combine:ident, $body:expr, $($name:ident $value:expr, $method:ident);*) => {
        match $reduction {
            $($crate::function::Reduction::$name => {
                let ($identity, $combine) = ($value, <$T as $crate::number::Sum>::$method);
                $body
            })*
        }
    };
}

pub(crate) use {with_integer, with_number, with_reduction, with_working_type};
