//! Vectors as arrays, which the compiler maps to whatever the target is sure to have.

#![allow(unused_unsafe)] // The macros that are shared with the other instruction sets expect intrinsics.

use half::{bf16, f16};

use super::traits::{Vector, arithmetic, on_registers};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Portable(pub [f32; 4]);

#[inline(always)]
fn zip(a: [f32; 4], b: [f32; 4], function: impl Fn(f32, f32) -> f32) -> [f32; 4] {
    [function(a[0], b[0]), function(a[1], b[1]), function(a[2], b[2]), function(a[3], b[3])]
}

#[inline(always)]
fn zip_bits(a: [f32; 4], b: [f32; 4], function: impl Fn(u32, u32) -> u32) -> [f32; 4] {
    zip(a, b, |a, b| f32::from_bits(function(a.to_bits(), b.to_bits())))
}

arithmetic!(Portable: Add add zip(f32::add), Sub sub zip(f32::sub), Mul mul zip(f32::mul), Div div zip(f32::div));

impl Vector for Portable {
    const LANES: usize = 4;
    const NR_VECTORS: usize = 2;
    const HAS_FMA: bool = false;

    on_registers! {
        at_least(x, low) => zip(x, low, |x, low| if low > x { low } else { x });
        at_most(x, high) => zip(x, high, |x, high| if high < x { high } else { x });
        max(a, b) => zip(a, b, |a, b| if b > a || b.is_nan() { b } else { a });
        min(a, b) => zip(a, b, |a, b| if b < a || b.is_nan() { b } else { a });
        sqrt(x) => zip(x, x, |x, _| x.sqrt());
        and_bits(a, b) => zip_bits(a, b, |a, b| a & b);
        xor_bits(a, b) => zip_bits(a, b, |a, b| a ^ b);
        shift_to_exponent(x) => zip_bits(x, x, |x, _| x << 23);
        shift_from_exponent(x) => zip_bits(x, x, |x, _| x >> 23);
    }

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

    #[inline(never)]
    fn fused_mul_add(self, factor: Self, addend: Self) -> Self {
        Self(std::array::from_fn(|lane| self.0[lane].mul_add(factor.0[lane], addend.0[lane])))
    }

    #[inline(always)]
    fn round(self) -> Self {
        super::math::round_by_adding(self)
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.0, other.0);
        [Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]])]
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        let lane = |lane: usize| if self.0[lane] < other.0[lane] { then.0[lane] } else { otherwise.0[lane] };
        Self([lane(0), lane(1), lane(2), lane(3)])
    }
}
