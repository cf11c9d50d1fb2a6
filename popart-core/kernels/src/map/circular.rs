//! Sines and cosines of `f32`, as loops that the compiler vectorises.
//!
//! They are computed in `f64`, where Cody and Waite's reduction by π in two parts loses nothing that matters, and a
//! Taylor series is short enough. So each result is within 1 ULP, and the same on every instruction set.

use std::f64::consts::{FRAC_1_PI, PI};

/// The leading 32 bits of π, so that multiplying by a number of half turns is exact.
const PI_HIGH: f64 = f64::from_bits(PI.to_bits() >> 21 << 21);
/// The rest, with what `PI` itself lacks.
const PI_LOW: f64 = (PI - PI_HIGH) + 1.224_646_799_147_353_2e-16;
/// Beyond this, the number of half turns has too many bits.
const MAX_ANGLE: f32 = (1 << 20) as f32;
/// Adding this rounds a small number to an integer, and leaves that in the low bits.
const ROUNDING_BIAS: f64 = (3u64 << 51) as f64;
/// The coefficients of sin(x) / x in x², from the highest power down.
const SERIES: [f64; 7] =
    [1.0 / 6_227_020_800.0, -1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];

/// Replaces each angle by its sine, or its cosine.
#[inline(always)]
pub fn circular<const COSINE: bool>(values: &mut [f32]) {
    if values.iter().fold(false, |has_large, angle| has_large | (angle.abs() > MAX_ANGLE)) {
        return with_large::<COSINE>(values);
    }
    for value in values {
        *value = of_small::<COSINE>(*value);
    }
}

#[cold]
#[inline(never)]
fn with_large<const COSINE: bool>(values: &mut [f32]) {
    let of_large = if COSINE { libm::cosf } else { libm::sinf };
    for value in values {
        *value = if value.abs() > MAX_ANGLE { of_large(*value) } else { of_small::<COSINE>(*value) };
    }
}

#[inline(always)]
fn of_small<const COSINE: bool>(angle: f32) -> f32 {
    // cos(x) is sin(x + π/2).
    let (x, shift) = (f64::from(angle), if COSINE { 0.5 } else { 0.0 });
    let biased = x * FRAC_1_PI + shift + ROUNDING_BIAS;
    let half_turns = biased - ROUNDING_BIAS - shift;
    let rest = x - half_turns * PI_HIGH - half_turns * PI_LOW;
    let sine = rest * SERIES[1..].iter().fold(SERIES[0], |sum, term| sum * (rest * rest) + term);
    // Each half turn changes the sign.
    f64::from_bits(sine.to_bits() ^ biased.to_bits() << 63) as f32
}
