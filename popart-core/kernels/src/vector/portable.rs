//! Vectors as arrays, which the compiler maps to whatever the target is sure to have.

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::traits::Vector;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn zip(self, other: Self, function: impl Fn(f32, f32) -> f32) -> Self {
        let (a, b) = (self.0, other.0);
        Self([function(a[0], b[0]), function(a[1], b[1]), function(a[2], b[2]), function(a[3], b[3])])
    }

    #[inline(always)]
    fn zip_bits(self, other: Self, function: impl Fn(u32, u32) -> u32) -> Self {
        self.zip(other, |a, b| f32::from_bits(function(a.to_bits(), b.to_bits())))
    }
}

impl Add for Portable {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.zip(other, f32::add)
    }
}

impl Sub for Portable {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.zip(other, f32::sub)
    }
}

impl Mul for Portable {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        self.zip(other, f32::mul)
    }
}

impl Div for Portable {
    type Output = Self;

    #[inline(always)]
    fn div(self, other: Self) -> Self {
        self.zip(other, f32::div)
    }
}

impl Vector for Portable {
    const LANES: usize = 4;
    const PANEL: usize = 2;

    #[inline]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(never)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller has four elements.
        Self(unsafe { from.cast::<[f16; 4]>().read() }.map(f16::to_f32))
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the caller has four elements.
        Self(unsafe { from.cast::<[bf16; 4]>().read() }.map(|x| f32::from_bits(u32::from(x.to_bits()) << 16)))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn at_least(self, low: Self) -> Self {
        self.zip(low, |x, low| if low > x { low } else { x })
    }

    #[inline(always)]
    fn at_most(self, high: Self) -> Self {
        self.zip(high, |x, high| if high < x { high } else { x })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b || a.is_nan() { a } else { b })
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.0, other.0);
        [Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]])]
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        self.zip(self, |x, _| x.sqrt())
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        let lane = |lane: usize| if self.0[lane] < other.0[lane] { then.0[lane] } else { otherwise.0[lane] };
        Self([lane(0), lane(1), lane(2), lane(3)])
    }

    #[inline(always)]
    fn and_bits(self, other: Self) -> Self {
        self.zip_bits(other, |a, b| a & b)
    }

    #[inline(always)]
    fn xor_bits(self, other: Self) -> Self {
        self.zip_bits(other, |a, b| a ^ b)
    }

    #[inline(always)]
    fn shift_to_exponent(self) -> Self {
        self.zip_bits(self, |x, _| x << 23)
    }

    #[inline(always)]
    fn shift_from_exponent(self) -> Self {
        self.zip_bits(self, |x, _| x >> 23)
    }
}
