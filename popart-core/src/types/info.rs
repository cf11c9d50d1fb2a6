//! A tensor's element type and shape.

use std::fmt;

use smallvec::SmallVec;

use super::{DataType, Error, ErrorKind, Result, ensure};

/// The most dimensions that a tensor can have.
pub const MAX_RANK: usize = 16;

/// A shape, or a list of axes.
pub type Dims = SmallVec<[usize; 4]>;

/// A tensor's element type and shape. It prints as `graph!` spells it: `f32[2, 3]`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TensorInfo {
    data_type: DataType,
    shape: Dims,
}

impl TensorInfo {
    /// A tensor of this type and shape.
    pub fn new(data_type: DataType, shape: impl AsRef<[usize]>) -> Self {
        Self { data_type, shape: Dims::from_slice(shape.as_ref()) }
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// How many axes there are.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// How many elements there are.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &length| count.saturating_mul(length))
    }

    /// How many bytes the elements take.
    pub fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.data_type.size())
    }

    /// The same shape with another element type.
    pub fn with_data_type(&self, data_type: DataType) -> Self {
        Self { data_type, shape: self.shape.clone() }
    }

    /// Where an element is along each axis, given its row-major index.
    pub(crate) fn position(&self, mut index: usize) -> Vec<usize> {
        let mut position = self.shape().to_vec();
        for length in position.iter_mut().rev() {
            (*length, index) = (index % *length, index / *length);
        }
        position
    }

    /// The same element type with another shape.
    pub fn with_shape(&self, shape: impl AsRef<[usize]>) -> Self {
        Self::new(self.data_type, shape)
    }

    /// The same, but with `length` elements along `axis`.
    pub(crate) fn with_length(&self, axis: usize, length: usize) -> Self {
        let mut info = self.clone();
        info.shape[axis] = length;
        info
    }

    /// Checks the limits that let later stages multiply any of the lengths without overflow.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.rank() <= MAX_RANK, "{self} has {} dimensions, and the limit is {MAX_RANK}", self.rank());
        let extent = self.shape.iter().fold(self.data_type.size(), |size, &length| size.saturating_mul(length.max(1)));
        match extent <= isize::MAX as usize >> 8 {
            true => Ok(()),
            false => Err(Error::of(ErrorKind::OutOfMemory, format!("{self} is too large to address"))),
        }
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.data_type, self.shape())
    }
}

impl fmt::Debug for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
