//! Arithmetic for code that is generic over floating-point types.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign};

use half::{bf16, f16};

use crate::types::Element;

macro_rules! through_f64 {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        fn $name(self) -> Self {
            Self::from_f64(self.to_f64().$name())
        }
    )*};
}

/// `f16`, `bf16`, `f32` or `f64`. For any other function, go through [`to_f32`](Self::to_f32) or [`Element::to_f64`].
pub trait Float:
    Element
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + AddAssign
    + SubAssign
    + MulAssign
    + DivAssign
    + Sum
{
    /// Zero.
    const ZERO: Self;
    /// One.
    const ONE: Self;

    /// The nearest value.
    fn from_f32(value: f32) -> Self {
        Self::from_f64(value.into())
    }

    /// The nearest `f32`.
    fn to_f32(self) -> f32 {
        self.to_f64() as f32
    }

    through_f64! {
        /// The magnitude.
        abs;
        /// The square root.
        sqrt;
        /// `e` to this power.
        exp;
        /// The natural logarithm.
        ln;
        /// The hyperbolic tangent.
        tanh;
    }
}

macro_rules! floats {
    ($($type:ty: $zero:expr, $one:expr;)*) => {$(
        impl Float for $type {
            const ZERO: Self = $zero;
            const ONE: Self = $one;
        }
    )*};
}

floats! {
    f16: f16::ZERO, f16::ONE;
    bf16: bf16::ZERO, bf16::ONE;
    f32: 0.0, 1.0;
    f64: 0.0, 1.0;
}
