//! Vectors of `f32`, for the kernels that must say which values stay in registers.
//!
//! Such a kernel is written once, as an `#[inline(always)]` function generic over [`Vector`], and [`vectorised`]
//! compiles it for each instruction set.

pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
pub mod pairs;
mod portable;
pub mod rows;
mod twice;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, Div, Mul, Sub};

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
pub use twice::{Four, Twice};
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};

/// The most lanes that any register has.
pub const MAX_LANES: usize = 16;

/// A register of `f32`.
///
/// Whoever makes one promises that the processor has its instruction set, which makes its arithmetic safe. Pointers
/// need only their element's alignment, and must be valid for the lanes that are read or written.
pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    const LANES: usize;
    /// How many vectors wide a six-row tile of sums can be and still fit in registers.
    const PANEL: usize;

    /// Calls `body` with the instruction set enabled for all that is inlined into it.
    ///
    /// Implementations are `#[inline]`, so that each kernel is compiled with its own module, and not all in one unit.
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load_f16(from: *const u16) -> Self;
    unsafe fn load_bf16(from: *const u16) -> Self;

    /// `self * factor + addend`, rounded once where there is an instruction for it.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of each pair of lanes. NaN in `self` is kept.
    fn at_least(self, low: Self) -> Self;
    /// The smaller of each pair of lanes. NaN in `self` is kept.
    fn at_most(self, high: Self) -> Self;
    /// The larger of each pair of lanes. NaN in either is kept.
    fn max(self, other: Self) -> Self;
    /// The lanes of both in turn: those of the low halves, and those of the high halves.
    fn interleave(self, other: Self) -> [Self; 2];
    fn sqrt(self) -> Self;
    /// The lanes of `then` where `self` is less than `other`, and those of `otherwise` elsewhere.
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn and_bits(self, other: Self) -> Self;
    fn xor_bits(self, other: Self) -> Self;
    /// Shifts each lane's bits left by the width of the mantissa.
    fn shift_to_exponent(self) -> Self;
    /// Shifts each lane's bits right by the width of the mantissa.
    fn shift_from_exponent(self) -> Self;

    /// [`Self::splat`], which is safe once there is a vector.
    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        // SAFETY: there is a vector, so there is its instruction set.
        unsafe { Self::splat(value) }
    }

    /// Combines the lanes in pairs, the pairs in pairs, and so on, and gives the result in every lane.
    #[inline(always)]
    fn fold(self, combine: impl Fn(Self, Self) -> Self) -> Self {
        let mut folded = self;
        for _ in 0..Self::LANES.ilog2() {
            let [low, high] = folded.interleave(folded);
            folded = combine(low, high);
        }
        folded
    }

    /// Transposes the square made of the first `LANES` vectors.
    #[inline(always)]
    fn transpose(square: &mut [Self; MAX_LANES]) {
        for _ in 0..Self::LANES.ilog2() {
            let rows = *square;
            for row in 0..Self::LANES / 2 {
                [square[2 * row], square[2 * row + 1]] = rows[row].interleave(rows[row + Self::LANES / 2]);
            }
        }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: a vector is its lanes, which the caller says are there.
        unsafe { from.cast::<Unaligned<Self>>().read().0 }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: a vector is its lanes, for which the caller says there is room.
        unsafe { to.cast::<Unaligned<Self>>().write(Unaligned(self)) }
    }

    /// Loads the first `count` lanes, at most `LANES`, and zeroes the rest.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: only `count` lanes are read.
        unsafe {
            if count == Self::LANES {
                return Self::load(from);
            }
            let mut lanes = room_for::<Self>();
            from.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
            Self::load(lanes.as_ptr())
        }
    }

    /// Stores the first `count` lanes, at most `LANES`.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: only `count` lanes are written.
        unsafe {
            if count == Self::LANES {
                return self.store(to);
            }
            let mut lanes = room_for::<Self>();
            self.store(lanes.as_mut_ptr());
            to.copy_from_nonoverlapping(lanes.as_ptr(), count);
        }
    }
}

/// Zeros, enough for the lanes of a vector.
#[inline(always)]
fn room_for<V: Vector>() -> [f32; MAX_LANES] {
    const { assert!(V::LANES <= MAX_LANES) };
    [0.0; MAX_LANES]
}

/// Serves for `read_unaligned` and `write_unaligned`, whose debug assertions would halve the speed of a product.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// Evaluates an expression with `V` naming the vector type of an [`Isa`](crate::Isa).
macro_rules! with_vector {
    ($isa:expr, $V:ident => $body:expr) => {
        match $isa.kind() {
            #[cfg(target_arch = "x86_64")]
            $crate::IsaKind::Avx512 => {
                type $V = $crate::vector::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::IsaKind::Avx2 => {
                type $V = $crate::vector::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::IsaKind::Neon => {
                type $V = $crate::vector::Neon;
                $body
            }
            #[cfg(test)]
            $crate::IsaKind::Imitation => {
                type $V = $crate::vector::Four<$crate::vector::Portable>;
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

/// Implements `+`, `-`, `*` and `/` for a newtype of a register, with the given intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! arithmetic {
    ($vector:ident: $($trait:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$trait for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: there is a vector, so there is its instruction set.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}

/// Implements methods of [`Vector`] that take and give vectors, each by an expression on the registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! on_registers {
    ($($method:ident($first:ident $(, $other:ident)*) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $method(self $(, $other: Self)*) -> Self {
            let ($first, $($other,)*) = (self.0, $($other.0,)*);
            // SAFETY: there is a vector, so there is its instruction set.
            Self(unsafe { $body })
        }
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {arithmetic, on_registers};
pub(crate) use {vectorised, with_vector};

/// The lanes in a vector of this instruction set.
pub fn lanes(isa: crate::Isa) -> usize {
    with_vector!(isa, V => V::LANES)
}

/// `index`, of which the compiler is told nothing. It then adds it to several addresses as it reads them, where it would
/// otherwise spend an instruction on advancing each.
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

/// Asks for the cache line at `address`, which needn't be valid, to be brought to the second-level cache.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has this instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    _ = address;
}

/// As [`prefetch`], to the first-level cache.
#[inline(always)]
pub fn prefetch_near<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has this instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    _ = address;
}

/// As [`prefetch_near`], for a line that is to be written, so that any other core gives it up in the same exchange.
#[inline(always)]
pub fn prefetch_to_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an x86-64 either has this instruction or ignores it, and it never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    _ = address;
}
