//! Vectors whose lanes are taken for 32-bit integers. Loads, stores and `splat` keep any bits, so they serve for these too.

use super::traits::{MAX_LANES, Vector, on_registers};
use super::{Portable, X2};

/// Wrapping arithmetic on the bits of each lane.
pub trait Integers: Vector {
    fn add_integers(self, other: Self) -> Self;
    fn mul_integers(self, other: Self) -> Self;
    /// Shifts zeros in. Each lane of `bits` is the same count, below 32.
    fn shift_right(self, bits: Self) -> Self;
    /// The `f32` that is nearest to each `i32`.
    fn to_floats(self) -> Self;
    /// The lowest byte of each lane, and then anything.
    fn low_bytes(self) -> [u8; MAX_LANES];

    /// The same `i32` in every lane.
    #[inline(always)]
    fn integer(self, value: i32) -> Self {
        self.constant(f32::from_bits(value as u32))
    }

    /// Floats below 2²², rounded to even. Only the low bits of each lane are those of the integer.
    #[inline(always)]
    fn round_to_low_bits(self) -> Self {
        self + self.constant((3 << 22) as f32)
    }

    /// Stores the lowest byte of each of the first `count` lanes.
    ///
    /// # Safety
    /// `to` must be valid for writing `count` bytes, which is at most `LANES`.
    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut u8, count: usize) {
        let bytes = self.low_bytes();
        // SAFETY: the caller has room. Separate arms give the common copy a constant length.
        unsafe {
            if count == Self::LANES {
                return to.copy_from_nonoverlapping(bytes.as_ptr(), Self::LANES);
            }
            to.copy_from_nonoverlapping(bytes.as_ptr(), count);
        }
    }
}

/// A function of each lane's bits in some vectors, for those with no instruction for it.
#[inline(always)]
pub(super) fn lanewise<V: Vector, const N: usize>(vectors: [V; N], function: impl Fn([i32; N]) -> i32) -> V {
    let (mut lanes, mut result) = ([[0; MAX_LANES]; N], [0; MAX_LANES]);
    // SAFETY: there are vectors, so there is their instruction set, and no vector has more lanes than these.
    unsafe {
        vectors.iter().zip(&mut lanes).for_each(|(vector, lanes)| vector.store(lanes.as_mut_ptr().cast()));
        (0..V::LANES).for_each(|lane| result[lane] = function(std::array::from_fn(|index| lanes[index][lane])));
        V::load(result.as_ptr().cast())
    }
}

impl Integers for Portable {
    #[inline(always)]
    fn add_integers(self, other: Self) -> Self {
        lanewise([self, other], |[a, b]| a.wrapping_add(b))
    }

    #[inline(always)]
    fn mul_integers(self, other: Self) -> Self {
        lanewise([self, other], |[a, b]| a.wrapping_mul(b))
    }

    #[inline(always)]
    fn shift_right(self, bits: Self) -> Self {
        lanewise([self, bits], |[x, bits]| (x as u32 >> bits) as i32)
    }

    #[inline(always)]
    fn to_floats(self) -> Self {
        lanewise([self], |[x]| (x as f32).to_bits() as i32)
    }

    #[inline(always)]
    fn low_bytes(self) -> [u8; MAX_LANES] {
        std::array::from_fn(|lane| self.0[lane % Self::LANES].to_bits() as u8)
    }
}

impl<V: Integers> Integers for X2<V> {
    super::unrolled::by_halves! {
        add_integers(other);
        mul_integers(other);
        shift_right(bits);
        to_floats();
    }

    #[inline(always)]
    fn low_bytes(self) -> [u8; MAX_LANES] {
        let mut bytes = self.0.low_bytes();
        bytes[V::LANES..Self::LANES].copy_from_slice(&self.1.low_bytes()[..V::LANES]);
        bytes
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Integers, MAX_LANES, on_registers};
    use crate::vector::{Avx2, Avx512};

    macro_rules! integers {
        ($vector:ident: $bits:ident $floats:ident $add:ident $mul:ident $shift:ident $convert:ident, |$x:ident| $bytes:expr) => {
            impl Integers for $vector {
                on_registers! {
                    add_integers(a, b) => $floats($add($bits(a), $bits(b)));
                    mul_integers(a, b) => $floats($mul($bits(a), $bits(b)));
                    shift_right(x, bits) => $floats($shift($bits(x), $bits(bits)));
                    to_floats(x) => $convert($bits(x));
                }

                #[inline(always)]
                fn low_bytes(self) -> [u8; MAX_LANES] {
                    // SAFETY: there is a vector, so there is its instruction set, and a register is any bytes.
                    unsafe {
                        let $x = $bits(self.0);
                        transmute::<__m128i, _>($bytes)
                    }
                }
            }
        };
    }

    integers!(Avx512: _mm512_castps_si512 _mm512_castsi512_ps _mm512_add_epi32 _mm512_mullo_epi32 _mm512_srlv_epi32
        _mm512_cvtepi32_ps, |x| _mm512_cvtepi32_epi8(x));
    integers!(Avx2: _mm256_castps_si256 _mm256_castsi256_ps _mm256_add_epi32 _mm256_mullo_epi32 _mm256_srlv_epi32
        _mm256_cvtepi32_ps, |x| {
        let halves = _mm256_shuffle_epi8(x, _mm256_set1_epi32(0x0c08_0400));
        _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves))
    });
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::{vreinterpretq_f32_s32 as floats, vreinterpretq_s32_f32 as bits, *};

    use super::{Integers, MAX_LANES, on_registers};

    impl Integers for crate::vector::Neon {
        on_registers! {
            add_integers(a, b) => floats(vaddq_s32(bits(a), bits(b)));
            mul_integers(a, b) => floats(vmulq_s32(bits(a), bits(b)));
            shift_right(x, count) => vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(x), vnegq_s32(bits(count))));
            to_floats(x) => vcvtq_f32_s32(bits(x));
        }

        #[inline(always)]
        fn low_bytes(self) -> [u8; MAX_LANES] {
            // SAFETY: there is a vector, so there is NEON, and a register is any bytes.
            unsafe {
                let places = vreinterpretq_u8_u32(vdupq_n_u32(0x0c08_0400));
                std::mem::transmute::<uint8x16_t, _>(vqtbl1q_u8(vreinterpretq_u8_f32(self.0), places))
            }
        }
    }
}
