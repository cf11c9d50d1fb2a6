//! Rounding `f32` to `f16`, to the nearest or stochastically.
//!
//! The noise comes from the output function of SplitMix64: Steele, Lea and Flood, "Fast Splittable Pseudorandom Number
//! Generators" (2014).

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::scratch::{elements, elements_mut};

/// What becomes of a result that is too large for `f16`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    /// An infinity, as IEEE 754 says.
    #[default]
    Infinity,
    /// The largest finite value of its sign.
    Saturate,
    /// NaN.
    Nan,
}

/// How results become `f16`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rounding {
    /// What becomes of those that are too large.
    pub overflow: Overflow,
    /// With a key, each is rounded away from zero with a probability equal to the fraction that would be dropped.
    /// Otherwise it goes to the nearest, ties to even.
    pub key: Option<u64>,
}

impl Rounding {
    /// The same rounding, with random numbers that are unrelated to this one's and to those of any other `stream`.
    pub fn split(self, stream: u64) -> Self {
        Self { key: self.key.map(|key| mix(mix(key) ^ stream)), ..self }
    }

    /// Rounds `f32`s to `f16`s.
    pub fn narrow(self, singles: &[u8], halves: &mut [u8]) {
        self.narrow_from(0, elements(singles), elements_mut(halves));
    }

    /// Rounds `f32`s to values that `f16` has.
    pub(super) fn round(self, values: &mut [f32]) {
        const CHUNK: usize = 256;
        let mut halves = [f16::ZERO; CHUNK];
        for (index, values) in values.chunks_mut(CHUNK).enumerate() {
            let halves = &mut halves[..values.len()];
            self.narrow_from(index * CHUNK, values, halves);
            halves.convert_to_f32_slice(values);
        }
    }

    fn narrow_from(self, first: usize, singles: &[f32], halves: &mut [f16]) {
        match self.key {
            None => halves.convert_from_f32_slice(singles),
            Some(key) => {
                for ((half, &single), index) in halves.iter_mut().zip(singles).zip(first as u64..) {
                    *half = f16::from_f32(dither(single, (mix(key.wrapping_add(index)) >> 40) as u32));
                }
            }
        }
        if self.overflow != Overflow::Infinity {
            for half in halves.iter_mut().filter(|half| half.is_infinite()) {
                *half = if self.overflow == Overflow::Nan { f16::NAN } else { f16::MAX.copysign(*half) };
            }
        }
    }
}

/// Converts `f16`s to `f32`s.
pub fn widen(halves: &[u8], singles: &mut [u8]) {
    elements::<f16>(halves).convert_to_f32_slice(elements_mut(singles));
}

/// Adds 24 bits of noise below the last place that `f16` has, and truncates to that place.
fn dither(value: f32, noise: u32) -> f32 {
    const DROPPED_BITS: u32 = 13;
    const NOISE_RANGE: f64 = (1 << 24) as f64;
    if !value.is_finite() {
        value
    } else if value.abs() >= f16::MIN_POSITIVE.to_f32() {
        f32::from_bits((value.to_bits() + (noise >> (24 - DROPPED_BITS))) >> DROPPED_BITS << DROPPED_BITS)
    } else {
        // Subnormal results all have the same last place, which isn't a fixed bit of the `f32`.
        let place = f16::MIN_POSITIVE_SUBNORMAL.to_f64();
        let places = (f64::from(value.abs()) / place + f64::from(noise) / NOISE_RANGE).floor();
        ((places * place) as f32).copysign(value)
    }
}

/// SplitMix64's output for a counter.
fn mix(counter: u64) -> u64 {
    let bits = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stochastic_rounding_has_no_bias_and_gives_only_neighbours() {
        let tiny = f16::MIN_POSITIVE_SUBNORMAL.to_f32();
        for (value, low, high) in [(2048.5, 2048.0, 2050.0), (-2.25 * tiny, -3.0 * tiny, -2.0 * tiny), (1.0, 1.0, 1.0)]
        {
            let mut values = vec![value; 40_000];
            Rounding { key: Some(3), ..Rounding::default() }.round(&mut values);
            assert!(values.iter().all(|&rounded| rounded == low || rounded == high));
            let mean = values.iter().copied().map(f64::from).sum::<f64>() / values.len() as f64;
            assert!((mean - f64::from(value)).abs() <= f64::from(high - low) / 100.0, "{value}: {mean}");
        }
    }
}
