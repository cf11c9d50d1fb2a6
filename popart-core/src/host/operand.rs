//! The arrays that users' host code reads and writes.

use ndarray::{ArrayViewD, ArrayViewMutD};

use crate::ir::Slot;
use crate::program::Operands;
use crate::types::{DataType, Element, Error, Result, TensorInfo, ensure};

/// An input of [`Compute::compute`](super::Compute::compute) or of a host function.
#[derive(Clone, Debug)]
pub struct Operand<'a> {
    info: TensorInfo,
    bytes: &'a [u8],
}

/// An output of [`Compute::compute`](super::Compute::compute) or of a host function. It starts as zeros.
#[derive(Debug)]
pub struct OperandMut<'a> {
    info: TensorInfo,
    bytes: &'a mut [u8],
}

impl<'a> Operand<'a> {
    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.info.data_type()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.info.shape()
    }

    /// The elements in row-major order, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        expect::<T>("an input", &self.info).map(|()| T::from_bytes(self.bytes))
    }

    /// A view of the elements, if they are of type `T`.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'a, T>> {
        Ok(ArrayViewD::from_shape(self.shape(), self.as_slice()?)?)
    }
}

impl OperandMut<'_> {
    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.info.data_type()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.info.shape()
    }

    /// The elements in row-major order, if they are of type `T`.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        expect::<T>("an output", &self.info).map(|()| T::from_bytes_mut(self.bytes))
    }

    /// A view of the elements, if they are of type `T`.
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        Ok(ArrayViewMutD::from_shape(ndarray::IxDyn(self.shape()), self.as_slice_mut()?)?)
    }
}

fn expect<T: Element>(noun: &str, info: &TensorInfo) -> Result<()> {
    ensure!(info.data_type() == T::DATA_TYPE, "{noun} of {info} is asked for as {}", T::DATA_TYPE);
    Ok(())
}

impl Slot for Operand<'_> {
    fn missing() -> Self {
        Self { info: TensorInfo::new(DataType::F32, [0]), bytes: &[] }
    }
}

impl Slot for OperandMut<'_> {
    fn missing() -> Self {
        Self { info: TensorInfo::new(DataType::F32, [0]), bytes: &mut [] }
    }
}

/// Gives a task's reads and writes their types and shapes, and zeroes the writes.
pub fn lend<'a, 'i>(
    operands: Operands<'a, '_>,
    inputs: impl IntoIterator<Item = &'i TensorInfo>,
    outputs: impl IntoIterator<Item = &'i TensorInfo>,
) -> (Vec<Operand<'a>>, Vec<OperandMut<'a>>) {
    operands.writes.iter_mut().for_each(|bytes| bytes.fill(0));
    let inputs = inputs.into_iter().cloned().zip(operands.reads).map(|(info, bytes)| Operand { info, bytes });
    let outputs = outputs.into_iter().cloned().zip(operands.writes).map(|(info, bytes)| OperandMut { info, bytes });
    (inputs.collect(), outputs.collect())
}

/// The error of [`with_type!`](crate::with_type).
pub fn unsupported_type(found: DataType, allowed: &[DataType]) -> Error {
    let allowed: Vec<_> = allowed.iter().map(|data_type| data_type.name()).collect();
    Error::new(format!("expected elements of {}, but found {found}", allowed.join(" or ")))
}

/// Runs generic code for an element type that is known only at run time.
///
/// `with_type!(x.data_type(), T in [f16, f32] => body)` evaluates `body`, which gives a `Result`, with `T` naming the
/// type. A type that isn't listed gives an error.
#[macro_export]
macro_rules! with_type {
    ($data_type:expr, $T:ident in [$($type:ty),+ $(,)?] => $body:expr) => {
        match $data_type {
            $(<$type as $crate::types::Element>::DATA_TYPE => {
                type $T = $type;
                $body
            })+
            found => ::core::result::Result::Err($crate::host::unsupported_type(
                found,
                &[$(<$type as $crate::types::Element>::DATA_TYPE),+],
            )),
        }
    };
}
