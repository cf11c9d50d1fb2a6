//! Vectors of `f32`, for the kernels that must say which values stay in registers.
//!
//! Such a kernel is written once, as an `#[inline(always)]` function generic over [`Vector`], and [`vectorised`]
//! compiles it for each instruction set.

pub mod dot;
pub mod doubles;
pub mod integers;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
pub mod pairs;
mod portable;
pub mod rows;
mod traits;
mod unrolled;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
pub use traits::{MAX_LANES, Vector};
pub use unrolled::{X2, X4};
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};

/// Evaluates an expression with `V` naming the vector type of an [`Isa`](crate::Isa).
macro_rules! with_vector {
    ($isa:expr, $V:ident => $body:expr) => {
        match $isa.kind() {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::IsaKind::Avx512 => {
                type $V = $crate::vector::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::isa::IsaKind::Avx2 => {
                type $V = $crate::vector::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::isa::IsaKind::Neon => {
                type $V = $crate::vector::Neon;
                $body
            }
            #[cfg(test)]
            $crate::isa::IsaKind::Emulated => {
                type $V = $crate::vector::X4<$crate::vector::Portable>;
                $body
            }
            _ => {
                type $V = $crate::vector::Portable;
                $body
            }
        }
    };
}

/// [`with_vector`], with the instruction set enabled. It needs `unsafe`, though an `Isa` is all the proof it takes.
macro_rules! vectorised {
    ($isa:expr, $V:ident => $body:expr) => {
        $crate::vector::with_vector!($isa, $V => <$V as $crate::vector::Vector>::enter(#[inline(always)] || $body))
    };
}

pub(crate) use {vectorised, with_vector};

/// The lanes in a vector of this instruction set.
pub fn lanes(isa: crate::Isa) -> usize {
    with_vector!(isa, V => V::LANES)
}

/// Hides `index` from the optimiser. It then uses indexed addressing on several rows, where it would otherwise spend an
/// instruction on advancing each row's pointer.
#[inline(always)]
pub fn opaque(index: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: there is no instruction.
    let index = unsafe {
        let mut index = index;
        std::arch::asm!("/* {} */", inout(reg) index, options(pure, nomem, nostack, preserves_flags));
        index
    };
    index
}

/// Keeps the optimiser from vectorising the loop that calls it, whose body is vectorised already.
#[inline(always)]
pub fn barrier() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// Prefetches the cache line at `address`, which needn't be valid, into L2.
#[inline(always)]
pub fn prefetch_l2<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has this instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    _ = address;
}

/// As [`prefetch_l2`], into L1.
#[inline(always)]
pub fn prefetch_l1<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has this instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    _ = address;
}

/// As [`prefetch_l1`], but takes the line exclusively, so that writing it needs no second exchange with other cores.
#[inline(always)]
pub fn prefetch_for_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an x86-64 either has this instruction or ignores it, and it never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    _ = address;
}
