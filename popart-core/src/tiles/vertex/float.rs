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
    fn from_f32(value: f32) -> Self;

    /// The nearest `f32`.
    fn to_f32(self) -> f32;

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
    ($($type:ty: $zero:expr, $one:expr, |$x:ident| $from:expr, $to:expr;)*) => {$(
        impl Float for $type {
            const ZERO: Self = $zero;
            const ONE: Self = $one;

            #[inline(always)]
            fn from_f32($x: f32) -> Self {
                $from
            }

            #[inline(always)]
            fn to_f32(self) -> f32 {
                let $x = self;
                $to
            }
        }
    )*};
}

floats! {
    f16: f16::ZERO, f16::ONE, |x| narrow(x), widen(x);
    bf16: bf16::ZERO, bf16::ONE, |x| bf16::from_f32_const(x), x.to_f32_const();
    f32: 0.0, 1.0, |x| x, x;
    f64: 0.0, 1.0, |x| x.into(), x as f32;
}

/// How many more bits of fraction an `f32` has than an `f16`.
const SHIFT: u32 = f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;
/// The difference between their exponents' biases, in an `f32`'s bits.
const REBIAS: u32 = (127 - 15) << 23;
/// The least normal `f16`, in an `f32`'s bits.
const MIN_NORMAL: u32 = REBIAS + (1 << 23);

/// As `f16::to_f32`. This has no branch, so a loop around it is vectorised.
#[inline(always)]
fn widen(x: f16) -> f32 {
    let (sign, magnitude) = (u32::from(x.to_bits() & 0x8000) << 16, u32::from(x.to_bits() & 0x7FFF));
    let normal = (magnitude << SHIFT) + if magnitude >= 0x7C00 { 2 * REBIAS } else { REBIAS };
    let subnormal = f32::from_bits((magnitude << SHIFT) + MIN_NORMAL) - f32::from_bits(MIN_NORMAL);
    f32::from_bits(sign | if magnitude < 0x400 { subnormal.to_bits() } else { normal })
}

/// As `f16::from_f32`, with no branch.
#[inline(always)]
fn narrow(x: f32) -> f16 {
    let (sign, magnitude) = (x.to_bits() >> 16 & 0x8000, x.abs().to_bits());
    // Adding just under half a unit, and the last bit that is kept, rounds to the nearest even.
    let rounded = magnitude + (1 << (SHIFT - 1)) - 1 + (magnitude >> SHIFT & 1);
    let normal = (rounded.wrapping_sub(REBIAS) >> SHIFT).min(0x7C00);
    // The last place of one half is that of a subnormal, so the addition does the rounding.
    let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let number = if magnitude < MIN_NORMAL { subnormal } else { normal };
    f16::from_bits((sign | if x.is_nan() { 0x7E00 | magnitude >> SHIFT & 0x3FF } else { number }) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversions_agree_with_the_half_crate() {
        for half in (0..=u16::MAX).map(f16::from_bits) {
            let wide = half.to_f32();
            assert!(widen(half).to_bits() == wide.to_bits() || (wide.is_nan() && widen(half).is_nan()), "{half}");
            // Around each half, and around each tie between two.
            let tie = (wide + f16::from_bits(half.to_bits().wrapping_add(1)).to_f32()) / 2.0;
            for x in [wide, tie, wide * 16.0, 65520.0].into_iter().flat_map(|x| [x.next_down(), x, x.next_up()]) {
                assert_eq!(narrow(x).to_bits(), f16::from_f32(x).to_bits(), "{x}");
            }
        }
    }
}
