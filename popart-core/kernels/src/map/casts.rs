//! The inner loops that convert between element types.
//!
//! Most pairs have no loop of their own, and go by way of a type that holds the value exactly.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::loops::{CHUNK, InnerLoop, elements, inner_loop};
use super::minifloat::{self, Minifloat};
use crate::DataType::{self, *};
use crate::Isa;
#[cfg(target_arch = "x86_64")]
use crate::isa::IsaKind;
use crate::number::Number;
use crate::vector::Vector;

/// Rust's `as` from an integer type to the listed types. Any other is reached through the last.
macro_rules! from_integer {
    ($T:ty, $to:expr, $isa:expr, [$($($name:ident)|+ $U:ty),*], $via:ident $Via:ty) => {
        match $to {
            $($($name)|+ => ($to, elements!(|x: $T| x as $U, $isa)),)*
            Bool => (Bool, elements!(|x: $T| u8::from(x != 0), $isa)),
            _ => ($via, elements!(|x: $T| x as $Via, $isa)),
        }
    };
}

/// Rust's `as` from a float type to `bool` and the listed integers, in a form that is vectorised.
macro_rules! from_float {
    ($T:ty, $to:expr, $isa:expr, [$($name:ident $U:ty),*], $otherwise:expr) => {
        match $to {
            $($name if <$U>::BITS < i32::BITS => ($name, elements!(|x: $T| {
                let number = if x.is_nan() { 0.0 } else { x };
                // It is finite and in range, as `to_int_unchecked` needs.
                number.clamp(<$U>::MIN as $T, <$U>::MAX as $T).to_int_unchecked::<i32>() as $U
            }, $isa)),
            $name => ($name, elements!(|x: $T| {
                let (least, beyond) = (<$U>::MIN as $T, (<$U>::MAX as i128 + 1) as $T);
                let fitting = if x < least { least } else if x < beyond { x } else { 0.0 };
                if x >= beyond { <$U>::MAX } else { fitting.to_int_unchecked::<$U>() }
            }, $isa)),)*
            Bool => (Bool, elements!(|x: $T| u8::from(x != 0.0), $isa)),
            _ => $otherwise,
        }
    };
}

/// The first cast on the way from one type to another, and the type that it reaches.
pub fn first_cast(from: DataType, to: DataType, isa: Isa) -> (DataType, InnerLoop) {
    // An `f32` holds a narrow integer exactly.
    let near = if to.is_float() { F32 } else { to };
    // A wide one reaches the narrow ones through an `i32`.
    let far = if matches!(to, U8 | I8 | U16 | I16 | U4 | I4 | U2 | I2) { I32 } else { to };
    match from {
        Bool | U8 => from_integer!(u8, near, isa, [U8 | I8 u8, F32 f32], I32 i32),
        I8 => from_integer!(i8, near, isa, [U8 u8, F32 f32], I32 i32),
        U16 => (I32, elements!(|x: u16| i32::from(x), isa)),
        I16 => (I32, elements!(|x: i16| i32::from(x), isa)),
        U4 => (I32, elements!(|x: u8| i32::from(x & 0xf))),
        I4 => (I32, elements!(|x: i8| i32::from(x << 4 >> 4))),
        U2 => (I32, elements!(|x: u8| i32::from(x & 3))),
        I2 => (I32, elements!(|x: i8| i32::from(x << 6 >> 6))),
        I32 if matches!(to, U4 | I4) => (to, elements!(|x: i32| x as u8 & 0xf)),
        I32 if matches!(to, U2 | I2) => (to, elements!(|x: i32| x as u8 & 3)),
        I32 => from_integer!(i32, to, isa, [U8 | I8 u8, U16 | I16 u16, U32 u32, U64 | I64 i64, F32 f32], F64 f64),
        U32 => from_integer!(u32, far, isa, [I32 i32, U64 | I64 u64, F32 f32], F64 f64),
        I64 => from_integer!(i64, far, isa, [I32 | U32 i32, U64 u64, F32 f32], F64 f64),
        U64 => from_integer!(u64, far, isa, [I32 | U32 i32, I64 i64, F32 f32], F64 f64),
        F32 => from_f32(to, isa),
        F64 => from_f64(to, isa),
        F16 => (F32, inner_loop!(isa, V, args => args.vectors(#[inline(always)] |x| V::load_f16(x)))),
        BF16 => (F32, inner_loop!(isa, V, args => args.vectors(#[inline(always)] |x| V::load_bf16(x)))),
        F8E4M3FN => (F32, elements!(|x: u8| Minifloat::F8E4M3FN.decode(x))),
        F8E4M3FNUZ => (F32, elements!(|x: u8| Minifloat::F8E4M3FNUZ.decode(x))),
        F8E5M2 => (F32, elements!(|x: u8| Minifloat::F8E5M2.decode(x))),
        F8E5M2FNUZ => (F32, elements!(|x: u8| Minifloat::F8E5M2FNUZ.decode(x))),
        F6E2M3 => (F32, elements!(|x: u8| Minifloat::F6E2M3.decode(x))),
        F6E3M2 => (F32, elements!(|x: u8| Minifloat::F6E3M2.decode(x))),
        F4E2M1 => (F32, elements!(|x: u8| Minifloat::F4E2M1.decode(x))),
        F8E8M0 => (F32, elements!(|x: u8| minifloat::decode_power(x))),
    }
}

fn from_f32(to: DataType, isa: Isa) -> (DataType, InnerLoop) {
    match to {
        BF16 => (BF16, elements!(|x: f32| bf16::narrow(x), isa)),
        F16 => (F16, to_f16(isa)),
        _ => from_float!(f32, to, isa, [U8 u8, I8 i8, I32 i32], (F64, elements!(|x: f32| f64::from(x), isa))),
    }
}

fn to_f16(isa: Isa) -> InnerLoop {
    #[cfg(target_arch = "x86_64")]
    if matches!(isa.kind(), IsaKind::Avx512 | IsaKind::Avx2) {
        use std::arch::x86_64::*;

        use crate::vector::{Avx2, Avx512};
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        if isa.kind() == IsaKind::Avx512 {
            return inner_loop!(args => Avx512::enter(#[inline(always)] move || {
                let args = *args;
                for chunk in 0..args.chunks {
                    let halves = _mm512_cvtps_ph::<NEAREST>(_mm512_loadu_ps(args.operand(0, chunk).cast()));
                    args.to.cast::<__m256i>().add(chunk).write_unaligned(halves);
                }
            }));
        }
        return inner_loop!(args => Avx2::enter(#[inline(always)] move || {
            let args = *args;
            for chunk in 0..args.chunks {
                let [low, high] = args.operand(0, chunk).cast::<[__m256; 2]>().read_unaligned();
                let halves = [_mm256_cvtps_ph::<NEAREST>(low), _mm256_cvtps_ph::<NEAREST>(high)];
                args.to.cast::<[__m128i; 2]>().add(chunk).write_unaligned(halves);
            }
        }));
    }
    _ = isa;
    inner_loop!(args => for chunk in 0..args.chunks {
        let mut halves = [f16::ZERO; CHUNK];
        halves.convert_from_f32_slice(&args.operand(0, chunk).cast::<[f32; CHUNK]>().read_unaligned());
        args.to.cast::<[f16; CHUNK]>().add(chunk).write_unaligned(halves);
    })
}

fn from_f64(to: DataType, isa: Isa) -> (DataType, InnerLoop) {
    match to {
        F32 => (to, elements!(|x: f64| x as f32, isa)),
        F16 | BF16 => (F32, elements!(|x: f64| rounded_to_odd(x), isa)),
        F8E4M3FN => (to, elements!(|x: f64| Minifloat::F8E4M3FN.encode(x) as u8)),
        F8E4M3FNUZ => (to, elements!(|x: f64| Minifloat::F8E4M3FNUZ.encode(x) as u8)),
        F8E5M2 => (to, elements!(|x: f64| Minifloat::F8E5M2.encode(x) as u8)),
        F8E5M2FNUZ => (to, elements!(|x: f64| Minifloat::F8E5M2FNUZ.encode(x) as u8)),
        F6E2M3 => (to, elements!(|x: f64| Minifloat::F6E2M3.encode(x) as u8)),
        F6E3M2 => (to, elements!(|x: f64| Minifloat::F6E3M2.encode(x) as u8)),
        F4E2M1 => (to, elements!(|x: f64| Minifloat::F4E2M1.encode(x) as u8)),
        F8E8M0 => (to, elements!(|x: f64| minifloat::encode_power(x))),
        U4 | I4 | U2 | I2 => from_f64(I32, isa),
        _ => {
            from_float!(f64, to, isa, [U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64], unreachable!())
        }
    }
}

/// The bits of `x` if an `f32` holds it, and otherwise those of its odd neighbour. Rounding that to a half gives what
/// rounding `x` would (Boldo and Melquiond, 2005).
#[inline(always)]
fn rounded_to_odd(x: f64) -> u32 {
    let (bits, nearest) = ((x as f32).to_bits(), f64::from(x as f32));
    if (nearest == x) | x.is_nan() { bits } else { (bits - u32::from(nearest.abs() > x.abs())) | 1 }
}
