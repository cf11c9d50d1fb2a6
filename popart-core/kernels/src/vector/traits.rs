//! The trait that each instruction set implements.

use std::ops::{Add, Div, Mul, Sub};

/// The most lanes that any register has.
pub const MAX_LANES: usize = 16;

/// A register of `f32`.
///
/// Whoever makes one promises that the processor has its instruction set, which makes its arithmetic safe. Pointers
/// need only their element's alignment, and must be valid for the lanes that are read or written.
pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    const LANES: usize;
    /// The width in vectors of the GEMM microkernel's tile: as many as fit in registers with six rows.
    const NR_VECTORS: usize;
    /// Whether a fused multiply-add is one instruction.
    const HAS_FMA: bool = true;

    /// Calls `body` with the instruction set enabled for all that is inlined into it.
    ///
    /// Implementations are `#[inline]`, so that each kernel is compiled with its own module, and not all in one unit.
    ///
    /// # Safety
    /// The processor must have the instruction set.
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R;
    /// The same value in every lane.
    ///
    /// # Safety
    /// The processor must have the instruction set.
    unsafe fn splat(value: f32) -> Self;
    /// Loads and widens `f16`s.
    ///
    /// # Safety
    /// The processor must have the instruction set, and `from` must have `LANES` elements.
    unsafe fn load_f16(from: *const u16) -> Self;
    /// Loads and widens `bf16`s.
    ///
    /// # Safety
    /// The processor must have the instruction set, and `from` must have `LANES` elements.
    unsafe fn load_bf16(from: *const u16) -> Self;

    /// `self * factor + addend`, rounded once where there is an instruction for it.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of each pair of lanes. NaN in `self` is kept.
    fn at_least(self, low: Self) -> Self;
    /// The smaller of each pair of lanes. NaN in `self` is kept.
    fn at_most(self, high: Self) -> Self;
    /// [`Self::at_least`], but NaN in either is kept.
    fn max(self, other: Self) -> Self;
    /// [`Self::at_most`], but NaN in either is kept.
    fn min(self, other: Self) -> Self;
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

    /// [`Self::mul_add`], rounded once even where that is slow.
    #[inline(always)]
    fn fused_mul_add(self, factor: Self, addend: Self) -> Self {
        self.mul_add(factor, addend)
    }

    /// To the nearest integer, ties to even.
    fn round(self) -> Self;

    /// A horizontal reduction: combines the lanes as a tree, and gives the result in every lane.
    #[inline(always)]
    fn fold(self, combine: impl Fn(Self, Self) -> Self) -> Self {
        let mut folded = self;
        for _ in 0..Self::LANES.ilog2() {
            let [low, high] = folded.interleave(folded);
            folded = combine(low, high);
        }
        folded
    }

    /// Transposes the square made of the first `LANES` vectors, by log₂ `LANES` rounds of interleaving.
    #[inline(always)]
    fn transpose(square: &mut [Self; MAX_LANES]) {
        for _ in 0..Self::LANES.ilog2() {
            let rows = *square;
            for row in 0..Self::LANES / 2 {
                [square[2 * row], square[2 * row + 1]] = rows[row].interleave(rows[row + Self::LANES / 2]);
            }
        }
    }

    /// # Safety
    /// The processor must have the instruction set, and `from` must have `LANES` elements.
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: a vector is its lanes, which the caller says are there.
        unsafe { from.cast::<Unaligned<Self>>().read().0 }
    }

    /// # Safety
    /// `to` must be valid for writing `LANES` elements.
    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: a vector is its lanes, which the caller says that `to` holds.
        unsafe { to.cast::<Unaligned<Self>>().write(Unaligned(self)) }
    }

    /// Loads the first `count` lanes, at most `LANES`, and zeroes the rest.
    ///
    /// # Safety
    /// The processor must have the instruction set, and `from` must have `count` elements.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: only `count` lanes are read, and as bytes, which need no alignment.
        unsafe {
            if count == Self::LANES {
                return Self::load(from);
            }
            let mut lanes = lane_buffer::<Self>();
            from.cast::<u8>().copy_to_nonoverlapping(lanes.as_mut_ptr().cast(), count * size_of::<f32>());
            Self::load(lanes.as_ptr())
        }
    }

    /// Stores the first `count` lanes, at most `LANES`.
    ///
    /// # Safety
    /// `to` must be valid for writing `count` elements.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: only `count` lanes are written, and as bytes, which need no alignment.
        unsafe {
            if count == Self::LANES {
                return self.store(to);
            }
            let mut lanes = lane_buffer::<Self>();
            self.store(lanes.as_mut_ptr());
            to.cast::<u8>().copy_from_nonoverlapping(lanes.as_ptr().cast(), count * size_of::<f32>());
        }
    }
}

/// Zeros, enough for the lanes of a vector.
#[inline(always)]
pub(super) fn lane_buffer<V: Vector>() -> [f32; MAX_LANES] {
    const { assert!(V::LANES <= MAX_LANES) };
    [0.0; MAX_LANES]
}

/// Serves for `read_unaligned` and `write_unaligned`, whose debug assertions would halve the speed of a product.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// Implements `+`, `-`, `*` and `/` for a newtype of a register, with the given functions of registers.
macro_rules! arithmetic {
    ($vector:ident: $($trait:ident $method:ident $function:ident $(($argument:path))?),*) => {$(
        impl std::ops::$trait for $vector {
            type Output = Self;

            on_registers!($method(a, b) => $function(a, b $(, $argument)?););
        }
    )*};
}

/// Implements methods of [`Vector`] that take and give vectors, each by an expression on the registers.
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

pub(super) use {arithmetic, on_registers};
