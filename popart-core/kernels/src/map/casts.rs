//! The inner loops that convert between element types.
//!
//! Most pairs have no loop of their own, and go by way of a type that holds the value exactly.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::loops::{CHUNK, InnerLoop, elements, inner_loop};
use super::minifloat::{self, Minifloat};
use crate::DataType::{self, *};
use crate::Isa;
use crate::number::Number;
use crate::vector::Vector;

/// Rust's `as` from `$T` to the listed types, or else `$otherwise`.
macro_rules! as_cast {
    ($T:ty, $to:expr, [$($name:ident $U:ty),*], $otherwise:expr) => {
        match $to {
            $($name => ($name, elements!(|x: $T| x as $U)),)*
            Bool => (Bool, elements!(|x: $T| u8::from(x != <$T>::default()))),
            _ => $otherwise,
        }
    };
}

/// The first cast on the way from one type to another, and the type that it reaches.
pub fn first_cast(from: DataType, to: DataType, isa: Isa) -> (DataType, InnerLoop) {
    // What an integer can't be cast to at once, it reaches through one of these.
    let via = if to.is_integer() || matches!(to, U4 | I4 | U2 | I2) { I32 } else { F64 };
    let direct = if matches!(to, Bool | F32 | U32 | U64 | I64) { to } else { via };
    match from {
        Bool | U8 if to == F32 => (F32, elements!(|x: u8| f32::from(x), isa)),
        Bool | U8 => (I32, elements!(|x: u8| i32::from(x))),
        I8 if to == F32 => (F32, elements!(|x: i8| f32::from(x), isa)),
        I8 => (I32, elements!(|x: i8| i32::from(x))),
        U16 => (I32, elements!(|x: u16| i32::from(x))),
        I16 => (I32, elements!(|x: i16| i32::from(x))),
        U4 => (I32, elements!(|x: u8| i32::from(x & 0xf))),
        I4 => (I32, elements!(|x: i8| i32::from(x << 4 >> 4))),
        U2 => (I32, elements!(|x: u8| i32::from(x & 3))),
        I2 => (I32, elements!(|x: i8| i32::from(x << 6 >> 6))),
        I32 if to == F32 => (F32, elements!(|x: i32| x as f32, isa)),
        I32 => from_i32(to),
        U32 if to == F32 => (F32, elements!(|x: u32| x as f32, isa)),
        U32 => as_cast!(u32, direct, [I32 i32, U64 u64, I64 i64], (F64, elements!(|x: u32| f64::from(x)))),
        I64 => as_cast!(i64, direct, [I32 i32, U32 u32, U64 u64, F32 f32], (F64, elements!(|x: i64| x as f64))),
        U64 => as_cast!(u64, direct, [I32 i32, U32 u32, I64 i64, F32 f32], (F64, elements!(|x: u64| x as f64))),
        F32 => from_f32(to, isa),
        F64 => from_f64(to),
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

fn from_i32(to: DataType) -> (DataType, InnerLoop) {
    match to {
        U8 | I8 => (to, elements!(|x: i32| x as u8)),
        U16 | I16 => (to, elements!(|x: i32| x as u16)),
        U4 | I4 => (to, elements!(|x: i32| x as u8 & 0xf)),
        U2 | I2 => (to, elements!(|x: i32| x as u8 & 3)),
        U64 | I64 => (to, elements!(|x: i32| i64::from(x))),
        _ => as_cast!(i32, to, [U32 u32], (F64, elements!(|x: i32| f64::from(x)))),
    }
}

fn from_f32(to: DataType, isa: Isa) -> (DataType, InnerLoop) {
    match to {
        BF16 => (BF16, elements!(|x: f32| bf16::narrow(x), isa)),
        F16 => (F16, to_f16(isa)),
        U8 => (U8, elements!(|x: f32| saturated(x, u8::MIN.into(), u8::MAX.into()), isa)),
        I8 => (I8, elements!(|x: f32| saturated(x, i8::MIN.into(), i8::MAX.into()), isa)),
        _ => as_cast!(f32, to, [I32 i32], (F64, elements!(|x: f32| f64::from(x)))),
    }
}

/// Rust's `as` to a byte of this range, which isn't vectorised.
#[inline(always)]
fn saturated(x: f32, least: f32, most: f32) -> u8 {
    // SAFETY: the number is finite, and fits.
    unsafe { (if x.is_nan() { 0.0 } else { x }).clamp(least, most).to_int_unchecked::<i32>() as u8 }
}

fn to_f16(isa: Isa) -> InnerLoop {
    #[cfg(target_arch = "x86_64")]
    if isa != Isa::PORTABLE {
        use std::arch::x86_64::{__m128i, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph, _mm256_loadu_ps};
        return inner_loop!(args => crate::vector::Avx2::enter(#[inline(always)] || {
            let args = *args;
            for part in 0..2 * args.chunks {
                let floats = _mm256_loadu_ps(args.operand(0, part / 2).cast::<f32>().add(part % 2 * CHUNK / 2));
                args.to.cast::<__m128i>().add(part).write_unaligned(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats));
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

fn from_f64(to: DataType) -> (DataType, InnerLoop) {
    match to {
        F16 => (to, elements!(|x: f64| Minifloat::F16.encode(x))),
        BF16 => (to, elements!(|x: f64| Minifloat::BF16.encode(x))),
        F8E4M3FN => (to, elements!(|x: f64| Minifloat::F8E4M3FN.encode(x) as u8)),
        F8E4M3FNUZ => (to, elements!(|x: f64| Minifloat::F8E4M3FNUZ.encode(x) as u8)),
        F8E5M2 => (to, elements!(|x: f64| Minifloat::F8E5M2.encode(x) as u8)),
        F8E5M2FNUZ => (to, elements!(|x: f64| Minifloat::F8E5M2FNUZ.encode(x) as u8)),
        F6E2M3 => (to, elements!(|x: f64| Minifloat::F6E2M3.encode(x) as u8)),
        F6E3M2 => (to, elements!(|x: f64| Minifloat::F6E3M2.encode(x) as u8)),
        F4E2M1 => (to, elements!(|x: f64| Minifloat::F4E2M1.encode(x) as u8)),
        F8E8M0 => (to, elements!(|x: f64| minifloat::encode_power(x))),
        _ => as_cast!(
            f64,
            to,
            [U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, U64 u64, I64 i64, F32 f32],
            (I32, elements!(|x: f64| x as i32))
        ),
    }
}
