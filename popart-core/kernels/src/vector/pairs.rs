//! Vectors whose lanes each hold two `bf16`s, the even one in the low half.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

use super::traits::Vector;

/// A vector with instructions for pairs. They need [`Isa::has_bf16_products`](crate::Isa::has_bf16_products).
pub trait PairVector: Vector {
    /// As [`Vector::enter`], with these instructions too.
    ///
    /// # Safety
    /// The processor must have the instructions for pairs.
    unsafe fn enter_pairs(body: impl FnOnce());
    /// Rounds the lanes of `first` and then those of `second`.
    ///
    /// # Safety
    /// The processor must have the instructions for pairs.
    unsafe fn round_to_pairs(first: Self, second: Self) -> Self;
    /// Adds the products of both halves of each lane of `left` and `right`.
    ///
    /// # Safety
    /// The processor must have the instructions for pairs.
    unsafe fn add_pair_products(self, left: Self, right: Self) -> Self;
}

/// Evaluates an expression with `V` naming the [`PairVector`] of an `Isa`. Panics if it has none.
macro_rules! with_pair_vector {
    ($isa:expr, $V:ident => $body:expr) => {
        match $isa.kind() {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::IsaKind::Avx512 if $isa.has_bf16_products() => {
                type $V = $crate::vector::Avx512;
                $body
            }
            #[cfg(test)]
            $crate::isa::IsaKind::Emulated => {
                type $V = $crate::vector::X4<$crate::vector::Portable>;
                $body
            }
            _ => unreachable!("{} has no bf16 products", $isa),
        }
    };
}

pub(crate) use with_pair_vector;

#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::{__m512, __m512bh, _mm512_cvtne2ps_pbh, _mm512_dpbf16_ps};
    use std::mem::transmute;

    use crate::vector::Avx512;

    impl super::PairVector for Avx512 {
        #[inline]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        unsafe fn enter_pairs(body: impl FnOnce()) {
            body()
        }

        #[inline(always)]
        unsafe fn round_to_pairs(first: Self, second: Self) -> Self {
            // SAFETY: the caller has the instruction, and both types are 512 bits of any value.
            Self(unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second.0, first.0)) })
        }

        #[inline(always)]
        unsafe fn add_pair_products(self, left: Self, right: Self) -> Self {
            let pairs = transmute::<__m512, __m512bh>;
            // SAFETY: the caller has the instruction, and both types are 512 bits of any value.
            Self(unsafe { _mm512_dpbf16_ps(self.0, pairs(left.0), pairs(right.0)) })
        }
    }
}

#[cfg(test)]
mod emulated {
    use std::mem::transmute;

    use half::bf16;

    use crate::vector::{Portable, X4};

    impl super::PairVector for X4<Portable> {
        #[inline]
        unsafe fn enter_pairs(body: impl FnOnce()) {
            body()
        }

        unsafe fn round_to_pairs(first: Self, second: Self) -> Self {
            // SAFETY: a vector is its lanes, which may have any bits.
            unsafe { transmute(transmute::<[Self; 2], [f32; 32]>([first, second]).map(bf16::from_f32)) }
        }

        #[inline(never)]
        unsafe fn add_pair_products(self, left: Self, right: Self) -> Self {
            // SAFETY: a vector is its lanes, which may have any bits.
            unsafe {
                let [left, right] = transmute::<[Self; 2], [[[bf16; 2]; 16]; 2]>([left, right]);
                let product = |lane: usize, half: usize| left[lane][half].to_f32() * right[lane][half].to_f32();
                let products = |half| transmute::<[f32; 16], Self>(std::array::from_fn(|lane| product(lane, half)));
                self + products(1) + products(0)
            }
        }
    }
}
