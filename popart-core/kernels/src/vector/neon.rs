//! Vectors for AArch64.

use std::arch::aarch64::*;

use super::traits::{Vector, arithmetic, on_registers};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Neon(pub float32x4_t);

arithmetic!(Neon: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl Vector for Neon {
    const LANES: usize = 4;
    const NR_VECTORS: usize = 4;

    on_registers! {
        mul_add(x, factor, addend) => vfmaq_f32(addend, x, factor);
        at_least(x, low) => vmaxq_f32(x, low);
        at_most(x, high) => vminq_f32(x, high);
        max(a, b) => vmaxq_f32(a, b);
        min(a, b) => vminq_f32(a, b);
        round(x) => vrndnq_f32(x);
        sqrt(x) => vsqrtq_f32(x);
        if_less(a, b, then, otherwise) => vbslq_f32(vcltq_f32(a, b), then, otherwise);
        and_bits(a, b) => vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)));
        xor_bits(a, b) => vreinterpretq_f32_u32(veorq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)));
        shift_to_exponent(x) => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(x)));
        shift_from_exponent(x) => vreinterpretq_f32_u32(vshrq_n_u32::<23>(vreinterpretq_u32_f32(x)));
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller has NEON.
        Self(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller has NEON and four elements.
        unsafe { Self::load(from.cast::<[half::f16; 4]>().read().map(half::f16::to_f32).as_ptr()) }
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the caller has NEON and four elements.
        Self(unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from))) })
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: there is a vector, so there is NEON.
        unsafe { [Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))] }
    }
}
