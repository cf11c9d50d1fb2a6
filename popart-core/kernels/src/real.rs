//! Scalar arithmetic on `f32` and `f64`, for the kernels that are plain loops over either.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

use crate::number::Sum;

/// `f32` or `f64`.
pub trait Real:
    Sum
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + AddAssign
    + Into<f64>
{
    const ZERO: Self;

    /// The nearest to a value.
    fn of(value: f64) -> Self;
    fn floor(self) -> Self;
    fn abs(self) -> Self;
    /// The whole part, brought between 0 and 2³¹. Unlike `as`, this is vectorised. NaN gives 0.
    fn to_index(self) -> u32;
}

macro_rules! reals {
    ($($type:ty),*) => {$(
        impl Real for $type {
            const ZERO: Self = 0.0;

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn floor(self) -> Self {
                self.floor()
            }

            #[inline(always)]
            fn abs(self) -> Self {
                self.abs()
            }

            #[inline(always)]
            fn to_index(self) -> u32 {
                const HIGHEST: $type = ((1u32 << 31) as $type).next_down();
                let positive = if self > 0.0 { self } else { 0.0 };
                // SAFETY: it is a number from 0 to below 2³¹.
                unsafe { if positive < HIGHEST { positive } else { HIGHEST }.to_int_unchecked::<i32>() as u32 }
            }
        }
    )*};
}

reals!(f32, f64);

/// Evaluates an expression with `T` naming a [`Real`]. Panics if the `DataType` is neither.
macro_rules! with_real {
    ($data_type:expr, $T:ident => $body:expr) => {
        $crate::number::with_number!(@ $data_type, $T, $body, F32 f32, F64 f64)
    };
}

pub(crate) use with_real;
