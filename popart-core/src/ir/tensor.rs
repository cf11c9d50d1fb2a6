//! The handle that graph code passes around.

use std::num::NonZeroU32;

use half::{bf16, f16};

use super::recorder::{self, FrameId};
use super::{Kind, Node, TensorId, evaluate, or_fail};
use crate::types::{DataType, Dims, Element, Result, TensorData, TensorInfo, ensure};

/// A tensor in the graph that is being built.
///
/// Ops return this and not a `Result`: the first error is kept, and returned when the graph is finished. A Rust number
/// converts into one, and then takes the type of the tensors that it meets.
#[derive(Clone, Copy, Debug)]
pub struct Tensor(pub(super) Handle);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Handle {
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
    pub(super) const POISONED: Self = Self(Handle::Poisoned);

    /// Its element type and shape.
    #[track_caller]
    pub fn info(self) -> TensorInfo {
        recorder::activate_for([self]);
        let info = match self.0 {
            Handle::Scalar(scalar) => Some(TensorInfo::new(scalar.default_type(), [])),
            _ => or_fail(recorder::inspect(self, |graph, id| graph.info(id).clone())),
        };
        info.unwrap_or_else(super::Slot::missing)
    }

    /// The type of its elements.
    #[track_caller]
    pub fn data_type(self) -> DataType {
        self.info().data_type()
    }

    /// The length of each axis.
    #[track_caller]
    pub fn shape(self) -> Vec<usize> {
        self.info().shape().to_vec()
    }

    /// How many axes it has.
    #[track_caller]
    pub fn rank(self) -> usize {
        self.info().rank()
    }

    /// The length of an axis, which counts from the end if it is negative.
    #[track_caller]
    pub fn dim(self, axis: isize) -> usize {
        let info = self.info();
        let length = if axis < 0 { info.rank().checked_add_signed(axis) } else { Some(axis.unsigned_abs()) };
        let length = length.and_then(|axis| info.shape().get(axis).copied());
        or_fail(length.ok_or_else(|| crate::types::Error::new(format!("{info} has no axis {axis}")))).unwrap_or(0)
    }

    /// Gives it a name, under the enclosing `as "…"`s, by which a session can return it.
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        recorder::activate_for([self]);
        let tensor = self.typed(None);
        or_fail(recorder::with(|recorder| recorder.name(tensor, recorder.scoped(name))).flatten());
        tensor
    }

    /// Itself, unless it is a host scalar: that becomes a constant of `data_type`, or else of its default type.
    #[doc(hidden)]
    #[track_caller]
    pub fn typed(self, data_type: Option<DataType>) -> Self {
        let Some(scalar) = self.scalar() else { return self };
        or_fail(scalar.to_data(data_type.unwrap_or(scalar.default_type()))).map_or(Self::POISONED, super::constant)
    }

    /// The host scalar that it is, if it is one.
    #[doc(hidden)]
    pub fn scalar(self) -> Option<Scalar> {
        if let Handle::Scalar(scalar) = self.0 { Some(scalar) } else { None }
    }

    #[track_caller]
    pub(crate) fn dims(self) -> Dims {
        self.info().shape().into()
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

    /// The node that defines it, and that node's inputs.
    pub(crate) fn producer(self) -> Option<(Node, Vec<Self>)> {
        let Handle::Value { frame, .. } = self.0 else { return None };
        let node = recorder::inspect(self, |graph, id| graph.producer(id).cloned()).ok()??;
        let inputs = node.inputs.iter().map(|&id| frame.tensor(id)).collect();
        Some((node, inputs))
    }

    /// Its data, if a constant node defines it.
    pub(crate) fn literal(self) -> Option<TensorData> {
        self.key()?;
        let data = recorder::inspect(self, |graph, id| match &graph.producer(id)?.kind {
            Kind::Constant(data) => Some(data.clone()),
            _ => None,
        });
        data.ok()?
    }

    /// Its value, if that follows from constants alone.
    pub fn constant_value(self) -> Option<TensorData> {
        evaluate::value(self, false).ok()
    }

    /// Its value, computed now. If that depends on inputs or weights, the trace is kept only while it stays the same.
    pub(crate) fn value(self) -> Result<TensorData> {
        evaluate::value(self, true)
    }
}
