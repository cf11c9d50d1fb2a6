//! The handle that graph code passes around.

use std::num::NonZeroU32;
use std::sync::Arc;

use half::{bf16, f16};

use crate::types::{DataType, Element, Result, TensorData, TensorInfo, ensure};

/// A tensor in the graph that is being built.
///
/// Ops return this and not a `Result`: the first error is kept, and returned when the graph is finished. A Rust number
/// converts into one, and then takes the type of the tensors that it meets.
#[derive(Clone, Copy)]
pub struct Tensor(pub(crate) Handle);

/// What a tensor is.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handle {
    /// `variable` counts from 1, and says which variable this is a value of.
    Value {
        frame: FrameId,
        id: TensorId,
        variable: Option<NonZeroU32>,
    },
    Scalar(Scalar),
    /// What an op gives once something has failed.
    Poisoned,
}

/// A host number that has no element type yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// A truth value.
    Bool(bool),
    /// A whole number, split so that a tensor needs no wider alignment: its low bits, and whether it is negative.
    Int(u64, bool),
    /// Any other.
    Float(f64),
}

impl Scalar {
    /// The type that it has when it meets no tensor.
    pub fn default_type(self) -> DataType {
        match self {
            Self::Bool(_) => DataType::Bool,
            Self::Int(..) => DataType::I64,
            Self::Float(_) => DataType::F32,
        }
    }

    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(bits, true) => bits.cast_signed() as f64,
            Self::Int(bits, false) => bits as f64,
            Self::Float(value) => value,
        }
    }

    /// The scalar as `data_type`. A float type rounds it, and any other must hold it exactly.
    pub fn to_data(self, data_type: DataType) -> Result<TensorData> {
        let data = match (self, data_type) {
            (Self::Int(bits, false), DataType::U64) => return TensorData::from_slice([], &[bits]),
            (Self::Int(bits, is_negative), DataType::I64) if is_negative == (bits.cast_signed() < 0) => {
                return TensorData::from_slice([], &[bits.cast_signed()]);
            }
            _ => TensorData::from_fn(TensorInfo::new(data_type, []), |_| self.to_f64())?,
        };
        let is_exact = data_type.is_float() || data.to_f64s()? == [self.to_f64()];
        let is_same_kind = matches!(self, Self::Bool(_)) == (data_type == DataType::Bool);
        ensure!(is_exact && is_same_kind, "the scalar {} doesn't fit {data_type}", self.to_f64());
        Ok(data)
    }
}

macro_rules! scalars {
    ($($($type:ty),+: |$value:ident| $scalar:expr;)*) => {$($(
        impl From<$type> for Tensor {
            fn from($value: $type) -> Self {
                Self(Handle::Scalar($scalar))
            }
        }
    )+)*};
}

scalars! {
    bool: |x| Scalar::Bool(x);
    u8, u16, u32, u64, usize: |x| Scalar::Int(x as _, false);
    i8, i16, i32, i64, isize: |x| Scalar::Int(x as _, x < 0);
    f16, bf16, f32, f64: |x| Scalar::Float(Element::to_f64(x));
}

impl Tensor {
    pub(crate) const POISONED: Self = Self(Handle::Poisoned);

    /// The host scalar that it is, if it is one.
    #[doc(hidden)]
    pub fn scalar(self) -> Option<Scalar> {
        if let Handle::Scalar(scalar) = self.0 { Some(scalar) } else { None }
    }

    /// Whether it is a value of a variable.
    pub(crate) fn is_assignable(self) -> bool {
        matches!(self.0, Handle::Value { variable: Some(_), .. })
    }

    /// A key that is the same for all handles of one value. A host scalar has none.
    pub(crate) fn key(self) -> Option<u64> {
        let Handle::Value { frame, id, .. } = self.0 else { return None };
        Some(u64::from(frame.0) << 32 | u64::from(id.0))
    }
}

/// A tensor's number in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TensorId(pub(crate) u32);

impl TensorId {
    /// The number, for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// What the parts of a trace call this tensor of it, where one hands it to another.
    pub(crate) fn port_name(self) -> Arc<str> {
        format!("traced.{}", self.0).into()
    }
}

/// Tells the graphs that are being recorded apart, so that a tensor of another graph is noticed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameId(pub(crate) u32);

impl FrameId {
    pub fn tensor(self, id: TensorId) -> Tensor {
        Tensor(Handle::Value { frame: self, id, variable: None })
    }
}
