//! Several vectors as one, which unrolls whatever is computed on them.

use std::ops::{Add, Div, Mul, Sub};

use super::traits::Vector;

/// Two vectors side by side, which may be more than [`MAX_LANES`](super::MAX_LANES).
///
/// A long function is one dependency chain, too long for out-of-order execution to overlap with the next vector's. This
/// interleaves two independent chains, which hides their latency.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct X2<V>(pub V, pub V);

/// Enough chains to keep the multipliers busy.
pub type X4<V> = X2<X2<V>>;

/// Implements methods by applying them to each half.
macro_rules! by_halves {
    ($($method:ident($($other:ident),*);)*) => {$(
        #[inline(always)]
        fn $method(self $(, $other: Self)*) -> Self {
            Self(self.0.$method($($other.0),*), self.1.$method($($other.1),*))
        }
    )*};
}

pub(super) use by_halves;

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<V: Vector> $trait for X2<V> {
            type Output = Self;

            by_halves!($method(other););
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<V: Vector> Vector for X2<V> {
    const LANES: usize = 2 * V::LANES;
    /// Only tests multiply these, to emulate AVX-512.
    const NR_VECTORS: usize = 4;

    by_halves! {
        mul_add(factor, addend);
        fused_mul_add(factor, addend);
        at_least(low);
        at_most(high);
        max(other);
        min(other);
        round();
        sqrt();
        if_less(other, then, otherwise);
        and_bits(other);
        xor_bits(other);
        shift_to_exponent();
        shift_from_exponent();
    }

    #[inline(always)]
    unsafe fn enter<R>(body: impl FnOnce() -> R) -> R {
        // SAFETY: the caller has the instruction set.
        unsafe { V::enter(body) }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller has the instruction set.
        unsafe { Self(V::splat(value), V::splat(value)) }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller has the instruction set and the elements of both halves.
        unsafe { Self(V::load_f16(from), V::load_f16(from.add(V::LANES))) }
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the caller has the instruction set and the elements of both halves.
        unsafe { Self(V::load_bf16(from), V::load_bf16(from.add(V::LANES))) }
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let ([a, b], [c, d]) = (self.0.interleave(other.0), self.1.interleave(other.1));
        [Self(a, b), Self(c, d)]
    }
}
