//! Dot products of the four bytes in each lane: all that the integer kernels need of an instruction set.

use std::marker::PhantomData;

use super::Vector;
use super::integers::{Integers, lanewise};

/// A way to add exact products of bytes to `i32` sums.
pub trait Dot {
    type Vector: Integers;
    /// What is first subtracted from each unsigned byte, where the instruction takes only signed ones.
    const OFFSET: i32 = 0;
    /// The most rows of a tile that leave it the registers that it needs.
    const MAX_ROWS: usize = usize::MAX;

    /// As [`Vector::enter`], with these instructions too.
    ///
    /// # Safety
    /// The processor must have the instructions.
    #[inline(always)]
    unsafe fn enter(body: impl FnOnce()) {
        // SAFETY: the caller has the instruction set.
        unsafe { Self::Vector::enter(body) }
    }

    /// Adds to each lane of `sums` the four products of the bytes in that lane.
    ///
    /// # Safety
    /// The call must be inside [`Self::enter`].
    unsafe fn dot(sums: Self::Vector, unsigned: Self::Vector, signed: Self::Vector) -> Self::Vector;

    /// Two of those, whose unsigned bytes are below 16.
    ///
    /// # Safety
    /// The call must be inside [`Self::enter`].
    #[inline(always)]
    unsafe fn dot_nibbles(sums: Self::Vector, nibbles: [Self::Vector; 2], signed: [Self::Vector; 2]) -> Self::Vector {
        // SAFETY: the caller's promise is passed on.
        unsafe { Self::dot(Self::dot(sums, nibbles[0], signed[0]), nibbles[1], signed[1]) }
    }
}

/// Evaluates an expression with `D` naming the [`Dot`] of an `Isa`.
macro_rules! with_dot {
    ($isa:expr, $D:ident => $body:expr) => {
        $crate::vector::dot::with_dot!(@match $isa, $D, $body,
            #[cfg(target_arch = "x86_64")] (Avx512, true) => x86::Avx512Vnni,
            #[cfg(target_arch = "x86_64")] (Avx512, false) => x86::Avx512Widening,
            #[cfg(target_arch = "x86_64")] (Avx2, true) => x86::AvxVnni,
            #[cfg(target_arch = "x86_64")] (Avx2, false) => x86::Avx2Widening,
            #[cfg(target_arch = "aarch64")] (Neon, true) => neon::DotProd,
            #[cfg(target_arch = "aarch64")] (Neon, false) => Lanewise<Neon, 0>,
            // These have the tiles of AVX-512, and the first has the offset of NEON.
            #[cfg(test)] (Emulated, true) => Lanewise<X4<Portable>, 128>,
            #[cfg(test)] (Emulated, false) => Lanewise<X4<Portable>, 0>,
            (_, _) => Lanewise<Portable, 0>
        )
    };
    (@match $isa:expr, $D:ident, $body:expr, $($(#[$cfg:meta])? $case:pat => $type:ty),*) => {{
        use $crate::isa::IsaKind::*;
        match ($isa.kind(), $isa.has_dot()) {
            $($(#[$cfg])? $case => {
                #[allow(unused_imports)]
                use $crate::vector::{dot::*, *};
                type $D = $type;
                $body
            })*
        }
    }};
}

pub(crate) use with_dot;

/// The definition, a lane at a time.
pub struct Lanewise<V, const OFFSET: i32>(PhantomData<V>);

impl<V: Integers, const OFFSET: i32> Dot for Lanewise<V, OFFSET> {
    type Vector = V;
    const OFFSET: i32 = OFFSET;

    #[cfg_attr(test, inline(never))] // Emulated tiles would take minutes to compile.
    #[cfg_attr(not(test), inline(always))]
    unsafe fn dot(sums: V, unsigned: V, signed: V) -> V {
        lanewise([sums, unsigned, signed], |[sum, unsigned, signed]| {
            let product = |byte: i32| ((unsigned >> (8 * byte) & 0xff) - OFFSET) * (signed << (24 - 8 * byte) >> 24);
            sum.wrapping_add(product(0) + product(1) + product(2) + product(3))
        })
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    use super::Dot;
    use crate::vector::{Avx2, Avx512};

    /// `vpdpbusd` is just this operation.
    macro_rules! vnni {
        ($name:ident, $vector:ident, $features:literal: $bits:ident $floats:ident $dot:ident) => {
            pub struct $name;

            impl Dot for $name {
                type Vector = $vector;

                #[inline]
                #[target_feature(enable = $features)]
                unsafe fn enter(body: impl FnOnce()) {
                    body()
                }

                #[inline(always)]
                unsafe fn dot(sums: $vector, unsigned: $vector, signed: $vector) -> $vector {
                    // SAFETY: the caller has the instruction.
                    $vector(unsafe { $floats($dot($bits(sums.0), $bits(unsigned.0), $bits(signed.0))) })
                }
            }
        };
    }

    vnni!(Avx512Vnni, Avx512, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni":
        _mm512_castps_si512 _mm512_castsi512_ps _mm512_dpbusd_epi32);
    vnni!(AvxVnni, Avx2, "avx2,fma,f16c,avxvnni": _mm256_castps_si256 _mm256_castsi256_ps _mm256_dpbusd_avx_epi32);

    /// `vpmaddubsw` saturates on whole bytes, so those are widened for `vpmaddwd`: the even ones, and the odd ones.
    macro_rules! widening {
        ($name:ident, $vector:ident, $rows:expr, $bits:ident $floats:ident $splat:ident $add16:ident $add32:ident
         $left:ident $right:ident $right_signed:ident $madd8:ident $madd16:ident) => {
            pub struct $name;

            impl Dot for $name {
                type Vector = $vector;
                const MAX_ROWS: usize = $rows;

                #[inline(always)]
                unsafe fn dot(sums: $vector, unsigned: $vector, signed: $vector) -> $vector {
                    // SAFETY: the caller has the instruction set.
                    unsafe {
                        let (a, b) = ($bits(unsigned.0), $bits(signed.0));
                        let even = $madd16($right::<8>($left::<8>(a)), $right_signed::<8>($left::<8>(b)));
                        let odd = $madd16($right::<8>(a), $right_signed::<8>(b));
                        $vector($floats($add32($bits(sums.0), $add32(even, odd))))
                    }
                }

                #[inline(always)]
                unsafe fn dot_nibbles(sums: $vector, [a, b]: [$vector; 2], [c, d]: [$vector; 2]) -> $vector {
                    // SAFETY: the caller has the instruction set.
                    unsafe {
                        let pairs = $add16($madd8($bits(a.0), $bits(c.0)), $madd8($bits(b.0), $bits(d.0)));
                        $vector($floats($add32($bits(sums.0), $madd16(pairs, $splat(1)))))
                    }
                }
            }
        };
    }

    widening!(Avx512Widening, Avx512, 5, _mm512_castps_si512 _mm512_castsi512_ps _mm512_set1_epi16 _mm512_add_epi16
        _mm512_add_epi32 _mm512_slli_epi16 _mm512_srli_epi16 _mm512_srai_epi16 _mm512_maddubs_epi16 _mm512_madd_epi16);
    widening!(Avx2Widening, Avx2, 4, _mm256_castps_si256 _mm256_castsi256_ps _mm256_set1_epi16 _mm256_add_epi16
        _mm256_add_epi32 _mm256_slli_epi16 _mm256_srli_epi16 _mm256_srai_epi16 _mm256_maddubs_epi16 _mm256_madd_epi16);
}

#[cfg(target_arch = "aarch64")]
pub mod neon {
    use super::{Dot, Integers, Vector};
    use crate::vector::Neon;

    /// `sdot`, which has no stable intrinsic.
    pub struct DotProd;

    impl Dot for DotProd {
        type Vector = Neon;
        const OFFSET: i32 = 128;

        #[inline]
        #[target_feature(enable = "neon,dotprod")]
        unsafe fn enter(body: impl FnOnce()) {
            body()
        }

        #[inline]
        #[target_feature(enable = "neon,dotprod")]
        unsafe fn dot(mut sums: Neon, unsigned: Neon, signed: Neon) -> Neon {
            let centred = unsigned.xor_bits(unsigned.integer(super::SIGN_BITS));
            // SAFETY: the caller has the instruction, which touches only these registers.
            unsafe {
                std::arch::asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums.0, in(vreg) centred.0,
                    in(vreg) signed.0, options(pure, nomem, nostack, preserves_flags));
            }
            sums
        }
    }
}

/// Flipping these adds 128 to four signed bytes, or subtracts it from four unsigned ones.
pub const SIGN_BITS: i32 = 0x8080_8080_u32 as i32;
