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
    /// The `i32` that is nearest to each `f32`, ties to even. What doesn't fit gives anything.
    fn to_integers(self) -> Self;
    /// The first bytes, one to a lane.
    ///
    /// # Safety
    /// The processor must have the instruction set.
    unsafe fn from_bytes(bytes: [u8; MAX_LANES]) -> Self;
    /// The lowest byte of each lane, and then anything.
    fn low_bytes(self) -> [u8; MAX_LANES];

    /// The same `i32` in every lane.
    #[inline(always)]
    fn integer(self, value: i32) -> Self {
        self.constant(f32::from_bits(value as u32))
    }

    /// Loads `count` bytes, one to a lane, and zeroes the rest.
    ///
    /// # Safety
    /// The processor must have the instruction set, and `from` must have `count` bytes, which is at most `LANES`.
    #[inline(always)]
    unsafe fn load_bytes(from: *const u8, count: usize) -> Self {
        let mut bytes = [0; MAX_LANES];
        // SAFETY: the caller has these bytes. Separate arms give the common copy a constant length.
        unsafe {
            if count == Self::LANES {
                from.copy_to_nonoverlapping(bytes.as_mut_ptr(), Self::LANES);
                return Self::from_bytes(bytes);
            }
            from.copy_to_nonoverlapping(bytes.as_mut_ptr(), count);
            Self::from_bytes(bytes)
        }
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
    fn to_integers(self) -> Self {
        Self(self.round().0.map(|x| f32::from_bits(x as i32 as u32)))
    }

    #[inline(always)]
    unsafe fn from_bytes(bytes: [u8; MAX_LANES]) -> Self {
        Self(std::array::from_fn(|lane| f32::from_bits(bytes[lane].into())))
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
        to_integers();
    }

    #[inline(always)]
    unsafe fn from_bytes(bytes: [u8; MAX_LANES]) -> Self {
        let mut later = bytes;
        later.rotate_left(V::LANES);
        // SAFETY: the caller has the instruction set.
        unsafe { Self(V::from_bytes(bytes), V::from_bytes(later)) }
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
    use crate::vector::{Avx2, Avx512, Vector};

    macro_rules! integers {
        ($vector:ident: $bits:ident $floats:ident $add:ident $mul:ident $shift:ident $convert:ident
         $round:ident $widen:ident, |$x:ident| $bytes:expr; $($more:item)*) => {
            impl Integers for $vector {
                on_registers! {
                    add_integers(a, b) => $floats($add($bits(a), $bits(b)));
                    mul_integers(a, b) => $floats($mul($bits(a), $bits(b)));
                    shift_right(x, bits) => $floats($shift($bits(x), $bits(bits)));
                    to_floats(x) => $convert($bits(x));
                    to_integers(x) => $floats($round(x));
                }

                #[inline(always)]
                unsafe fn from_bytes(bytes: [u8; MAX_LANES]) -> Self {
                    // SAFETY: the caller has the instruction set, and a register is any bytes.
                    Self(unsafe { $floats($widen(transmute::<[u8; MAX_LANES], __m128i>(bytes))) })
                }

                #[inline(always)]
                fn low_bytes(self) -> [u8; MAX_LANES] {
                    // SAFETY: there is a vector, so there is its instruction set, and a register is any bytes.
                    unsafe {
                        let $x = $bits(self.0);
                        transmute::<__m128i, [u8; MAX_LANES]>($bytes)
                    }
                }

                $($more)*
            }
        };
    }

    integers!(Avx512: _mm512_castps_si512 _mm512_castsi512_ps _mm512_add_epi32 _mm512_mullo_epi32 _mm512_srlv_epi32
        _mm512_cvtepi32_ps _mm512_cvtps_epi32 _mm512_cvtepu8_epi32, |x| _mm512_cvtepi32_epi8(x);

        #[inline(always)]
        unsafe fn load_bytes(from: *const u8, count: usize) -> Self {
            // SAFETY: the caller has AVX-512, and the mask covers `count` bytes.
            unsafe { Self::from_bytes(transmute::<__m128i, [u8; MAX_LANES]>(_mm_maskz_loadu_epi8(((1u32 << count) - 1) as u16, from.cast()))) }
        }

        #[inline(always)]
        unsafe fn store_low_bytes(self, to: *mut u8, count: usize) {
            // SAFETY: only `count` bytes are written. A masked store of bytes is slow, hence the branch.
            unsafe {
                if count == Self::LANES {
                    return to.cast::<[u8; MAX_LANES]>().write(self.low_bytes());
                }
                _mm512_mask_cvtepi32_storeu_epi8(to.cast(), ((1u32 << count) - 1) as u16, _mm512_castps_si512(self.0))
            }
        }
    );
    integers!(Avx2: _mm256_castps_si256 _mm256_castsi256_ps _mm256_add_epi32 _mm256_mullo_epi32 _mm256_srlv_epi32
        _mm256_cvtepi32_ps _mm256_cvtps_epi32 _mm256_cvtepu8_epi32, |x| {
        let halves = _mm256_shuffle_epi8(x, _mm256_set1_epi32(0x0c08_0400));
        _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves))
    };);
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
            to_integers(x) => floats(vcvtnq_s32_f32(x));
        }

        #[inline(always)]
        unsafe fn from_bytes(bytes: [u8; MAX_LANES]) -> Self {
            // SAFETY: the caller has NEON, and there are eight bytes.
            Self(unsafe { vreinterpretq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vld1_u8(bytes.as_ptr()))))) })
        }

        #[inline(always)]
        fn low_bytes(self) -> [u8; MAX_LANES] {
            // SAFETY: there is a vector, so there is NEON, and a register is any bytes.
            unsafe {
                let places = vreinterpretq_u8_u32(vdupq_n_u32(0x0c08_0400));
                std::mem::transmute::<uint8x16_t, [u8; MAX_LANES]>(vqtbl1q_u8(vreinterpretq_u8_f32(self.0), places))
            }
        }
    }
}
