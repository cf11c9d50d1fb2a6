//! Vectors for AVX-512 and AVX2.

use std::arch::x86_64::*;

use super::traits::{MAX_LANES, Vector, arithmetic, on_registers};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx512(pub __m512);

arithmetic!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Vector for Avx512 {
    const LANES: usize = 16;
    const NR_VECTORS: usize = 4;

    on_registers! {
        mul_add(x, factor, addend) => _mm512_fmadd_ps(x, factor, addend);
        // These instructions give their second operand if either is NaN.
        at_least(x, low) => _mm512_max_ps(low, x);
        at_most(x, high) => _mm512_min_ps(high, x);
        max(a, b) => _mm512_mask_max_ps(b, _mm512_cmp_ps_mask::<_CMP_ORD_Q>(b, b), b, a);
        min(a, b) => _mm512_mask_min_ps(b, _mm512_cmp_ps_mask::<_CMP_ORD_Q>(b, b), b, a);
        round(x) => _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(x);
        sqrt(x) => _mm512_sqrt_ps(x);
        if_less(a, b, then, otherwise) => _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then);
        and_bits(a, b) => _mm512_and_ps(a, b);
        xor_bits(a, b) => _mm512_xor_ps(a, b);
        shift_to_exponent(x) => _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(x)));
        shift_from_exponent(x) => _mm512_castsi512_ps(_mm512_srli_epi32::<23>(_mm512_castps_si512(x)));
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller has AVX-512.
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller has AVX-512 and sixteen elements.
        Self(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the caller has AVX-512 and sixteen elements.
        Self(unsafe {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        })
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller has AVX-512, and the mask covers `count` lanes.
        Self(unsafe { _mm512_maskz_loadu_ps(((1u32 << count) - 1) as u16, from) })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the mask covers `count` lanes.
        unsafe { _mm512_mask_storeu_ps(to, ((1u32 << count) - 1) as u16, self.0) }
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: there is a vector, so there is AVX-512.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0))]
        }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx2(pub __m256);

arithmetic!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

/// A mask of the first `count` lanes.
///
/// # Safety
/// The processor must have AVX2.
#[inline]
#[target_feature(enable = "avx2")]
fn first_lanes(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const NR_VECTORS: usize = 2;

    on_registers! {
        mul_add(x, factor, addend) => _mm256_fmadd_ps(x, factor, addend);
        at_least(x, low) => _mm256_max_ps(low, x);
        at_most(x, high) => _mm256_min_ps(high, x);
        max(a, b) => _mm256_blendv_ps(_mm256_max_ps(b, a), b, _mm256_cmp_ps::<_CMP_UNORD_Q>(b, b));
        min(a, b) => _mm256_blendv_ps(_mm256_min_ps(b, a), b, _mm256_cmp_ps::<_CMP_UNORD_Q>(b, b));
        round(x) => _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(x);
        sqrt(x) => _mm256_sqrt_ps(x);
        if_less(a, b, then, otherwise) => _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        and_bits(a, b) => _mm256_and_ps(a, b);
        xor_bits(a, b) => _mm256_xor_ps(a, b);
        shift_to_exponent(x) => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(x)));
        shift_from_exponent(x) => _mm256_castsi256_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(x)));
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller has AVX2.
        Self(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller has AVX2 and eight elements.
        Self(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the caller has AVX2 and eight elements.
        Self(unsafe {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        })
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller has AVX2, and the mask covers `count` lanes.
        unsafe {
            if count == Self::LANES { Self::load(from) } else { Self(_mm256_maskload_ps(from, first_lanes(count))) }
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the mask covers `count` lanes. Masked stores are slow on some processors, hence the branch.
        unsafe {
            if count == Self::LANES { self.store(to) } else { _mm256_maskstore_ps(to, first_lanes(count), self.0) }
        }
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: there is a vector, so there is AVX2.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            [Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high))]
        }
    }

    /// Lanes cross between the halves of a register only once, because that is slow on some processors.
    #[inline(always)]
    fn fold(self, combine: impl Fn(Self, Self) -> Self) -> Self {
        // SAFETY: there is a vector, so there is AVX2.
        unsafe {
            let pairs = combine(self, Self(_mm256_permute_ps::<0b10_11_00_01>(self.0)));
            let halves = combine(pairs, Self(_mm256_permute_ps::<0b01_00_11_10>(pairs.0)));
            let high = Self(_mm256_zextps128_ps256(_mm256_extractf128_ps::<1>(halves.0)));
            Self(_mm256_broadcastss_ps(_mm256_castps256_ps128(combine(halves, high).0)))
        }
    }

    /// Transposes each quarter, and then swaps two of them.
    #[inline(always)]
    fn transpose(square: &mut [Self; MAX_LANES]) {
        // SAFETY: there are vectors, so there is AVX2.
        unsafe {
            for _ in 0..2 {
                let rows = *square;
                for (from, to) in [(0, 0), (1, 2), (4, 4), (5, 6)] {
                    square[to] = Self(_mm256_unpacklo_ps(rows[from].0, rows[from + 2].0));
                    square[to + 1] = Self(_mm256_unpackhi_ps(rows[from].0, rows[from + 2].0));
                }
            }
            for row in 0..4 {
                let (upper, lower) = (square[row].0, square[row + 4].0);
                square[row] = Self(_mm256_permute2f128_ps::<0x20>(upper, lower));
                square[row + 4] = Self(_mm256_permute2f128_ps::<0x31>(upper, lower));
            }
        }
    }
}
