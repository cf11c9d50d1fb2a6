//! The Rust types that tensors' elements can have.

use std::fmt::Debug;

use bytemuck::{CheckedBitPattern, NoUninit, Pod};
use half::{bf16, f16};

use super::DataType;

/// A Rust type that a tensor's elements can have: `bool`, an integer of 8 to 64 bits, `f16`, `bf16`, `f32` or `f64`.
pub trait Element: Copy + Debug + Default + PartialOrd + Send + Sync + Bits + 'static {
    /// Its name at run time.
    const DATA_TYPE: DataType;

    /// The nearest value, as `as` would give it.
    fn from_f64(value: f64) -> Self;

    /// The nearest `f64`.
    fn to_f64(self) -> f64;
}

/// How an element lies in memory. No one outside can name it, which seals [`Element`].
#[doc(hidden)]
pub trait Bits: NoUninit + CheckedBitPattern {
    /// A type of the same size that any bytes are a value of.
    type Raw: Pod + Send;

    fn from_raw(raw: Vec<Self::Raw>) -> Vec<Self>;

    /// Panics unless the bytes are aligned, or there are none.
    fn from_bytes(bytes: &[u8]) -> &[Self] {
        if bytes.is_empty() { &[] } else { bytemuck::checked::cast_slice(bytes) }
    }

    /// As `from_bytes`. For `bool`, each byte must be 0 or 1 already.
    fn from_bytes_mut(bytes: &mut [u8]) -> &mut [Self] {
        if bytes.is_empty() { &mut [] } else { bytemuck::checked::cast_slice_mut(bytes) }
    }
}

macro_rules! elements {
    ($($type:ident $variant:ident),*: |$value:ident| $from:expr, $to:expr) => {$(
        impl Element for $type {
            const DATA_TYPE: DataType = DataType::$variant;

            #[inline]
            fn from_f64($value: f64) -> Self {
                $from
            }

            #[inline]
            fn to_f64(self) -> f64 {
                let $value = self;
                $to
            }
        }

        impl Bits for $type {
            type Raw = Self;

            fn from_raw(raw: Vec<Self>) -> Vec<Self> {
                raw
            }
        }
    )*};
}

elements!(u8 U8, u16 U16, u32 U32, u64 U64, i8 I8, i16 I16, i32 I32, i64 I64, f32 F32, f64 F64: |x| x as Self, x as _);
elements!(f16 F16, bf16 BF16: |x| Self::from_f64(x), x.into());

impl Element for bool {
    const DATA_TYPE: DataType = DataType::Bool;

    fn from_f64(value: f64) -> Self {
        value != 0.0
    }

    fn to_f64(self) -> f64 {
        self.into()
    }
}

impl Bits for bool {
    type Raw = u8;

    fn from_raw(raw: Vec<u8>) -> Vec<Self> {
        raw.into_iter().map(|byte| byte != 0).collect()
    }
}

/// Evaluates an expression with `T` naming the [`Element`] of a `DataType`, or the last one if it has none.
macro_rules! with_element {
    ($data_type:expr, $T:ident => $body:expr, _ => $otherwise:expr) => {
        $crate::types::with_element!(@ $data_type, $T, $body, $otherwise, Bool bool, U8 u8, U16 u16, U32 u32, U64 u64,
            I8 i8, I16 i16, I32 i32, I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    (@ $data_type:expr, $T:ident, $body:expr, $otherwise:expr, $($variant:ident $type:ty),*) => {
        match $data_type {
            $($crate::types::DataType::$variant => {
                type $T = $type;
                $body
            })*
            _ => $otherwise,
        }
    };
}

pub(crate) use with_element;

/// The least and the greatest float of a type that are at least `low` and below `high`. If there is none, they are the
/// bounds themselves, in order.
pub(crate) fn floats_within(data_type: DataType, low: f64, high: f64) -> (f64, f64) {
    let (digits, least_exponent) = match data_type {
        DataType::F16 => (f16::MANTISSA_DIGITS, f16::MIN_EXP),
        DataType::BF16 => (bf16::MANTISSA_DIGITS, bf16::MIN_EXP),
        DataType::F32 => (f32::MANTISSA_DIGITS, f32::MIN_EXP),
        _ => (f64::MANTISSA_DIGITS, f64::MIN_EXP),
    };
    let round_down = |x: f64| {
        // The exponent bits alone are the power of two at or below a number.
        let power = f64::from_bits(x.to_bits() & f64::INFINITY.to_bits()).max(2f64.powi(least_exponent - 1));
        let ulp = power / 2f64.powi(digits as i32 - 1);
        (x / ulp).floor() * ulp
    };
    let (least, most) = (-round_down(-low), round_down(high.next_down()));
    if least <= most { (least, most) } else { (low.min(high), low.max(high)) }
}
