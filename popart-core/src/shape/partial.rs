//! A tensor's element type and dimensions, any of which may be unknown.

use popart_kernels::DataType;

use super::Dim;
use crate::types::{MAX_RANK, TensorInfo};

/// What is known of a tensor's element type and dimensions.
///
/// If the rank is unknown, the last few dimensions may still be known, as in `f32[.., 64]`. A shape that would exceed
/// 16 axes forgets its rank.
#[derive(Clone, Copy)]
pub struct Shape {
    data_type: Option<DataType>,
    /// Whether unknown axes may come before `dims`.
    open: bool,
    len: usize,
    dims: [Dim; MAX_RANK],
}

impl Shape {
    /// A tensor of which nothing is known.
    pub const UNKNOWN: Self = Self { data_type: None, open: true, len: 0, dims: [Dim::Unknown; MAX_RANK] };

    /// A tensor with no axes, to which [`push`](Self::push) adds some.
    pub const fn scalar(data_type: Option<DataType>) -> Self {
        Self { data_type, open: false, ..Self::UNKNOWN }
    }

    /// A tensor of which everything is known.
    pub const fn known(data_type: DataType, mut lengths: &[usize]) -> Self {
        let mut shape = Self::scalar(Some(data_type));
        while let [length, rest @ ..] = lengths {
            shape.append(Dim::Known(*length));
            lengths = rest;
        }
        shape
    }

    /// The element type.
    pub const fn data_type(&self) -> Option<DataType> {
        self.data_type
    }

    /// The number of axes.
    pub const fn rank(&self) -> Option<usize> {
        if self.open { None } else { Some(self.len) }
    }

    /// Every dimension if the rank is known, and otherwise the last few.
    pub const fn dims(&self) -> &[Dim] {
        self.dims.split_at(self.len).0
    }

    /// How many [`dims`](Self::dims) there are. Under `cargo check`, making that slice takes hundreds of the interpreter's steps.
    pub(crate) const fn count(&self) -> usize {
        self.len
    }

    /// The length of an axis, which is unknown if there is no such axis or the rank is unknown.
    pub const fn dim(&self, axis: usize) -> Dim {
        if self.open || axis >= self.len { Dim::Unknown } else { self.dims[axis] }
    }

    /// The length of the axis that has `back` axes after it.
    pub const fn dim_from_end(&self, back: usize) -> Dim {
        if back < self.len { self.dims[self.len - 1 - back] } else { Dim::Unknown }
    }

    /// The number of elements.
    pub const fn elements(&self) -> Dim {
        let (mut count, mut axis) = (if self.open { Dim::Unknown } else { Dim::Known(1) }, 0);
        while axis < self.len {
            if self.dims[axis].is(0) {
                return Dim::Known(0);
            }
            count = count.times(self.dims[axis]);
            axis += 1;
        }
        count
    }

    /// The same dimensions with another element type.
    pub const fn with_type(mut self, data_type: Option<DataType>) -> Self {
        self.data_type = data_type;
        self
    }

    /// The same element type, and nothing known of the dimensions.
    pub const fn without_dims(self) -> Self {
        Self::UNKNOWN.with_type(self.data_type)
    }

    /// The same element type and rank, and nothing known of the lengths.
    pub const fn without_lengths(mut self) -> Self {
        self.dims = Self::UNKNOWN.dims;
        self
    }

    /// Replaces the length of an axis.
    pub const fn with_dim(mut self, axis: usize, dim: Dim) -> Self {
        if self.open || axis >= self.len {
            return self.without_dims();
        }
        self.dims[axis] = dim;
        self
    }

    /// Adds a last axis.
    pub const fn push(mut self, dim: Dim) -> Self {
        self.append(dim);
        self
    }

    /// Adds the axes of `other` at the end.
    pub const fn extend(mut self, other: Self) -> Self {
        if other.open {
            return other.with_type(self.data_type);
        }
        let mut axis = 0;
        while axis < other.len {
            self.append(other.dims[axis]);
            axis += 1;
        }
        self
    }

    /// Drops the first `front` axes and the last `back`, or as many as there are.
    pub const fn trim(self, front: usize, back: usize) -> Self {
        let mut trimmed = Self { len: 0, ..self };
        let mut axis = front;
        while axis + back < self.len {
            trimmed.append(self.dims[axis]);
            axis += 1;
        }
        trimmed
    }

    /// Adds an axis before `axis`.
    pub const fn insert(self, axis: usize, dim: Dim) -> Self {
        if self.open || axis > self.len {
            return self.without_dims();
        }
        self.trim(0, self.len - axis).push(dim).extend(self.trim(axis, 0))
    }

    /// Drops an axis.
    pub const fn remove(self, axis: usize) -> Self {
        if self.open || axis >= self.len {
            return self.without_dims();
        }
        self.trim(0, self.len - axis).extend(self.trim(axis + 1, 0))
    }

    /// The element type and the lengths, if all are known.
    pub(crate) fn to_known(self) -> Option<(DataType, Vec<usize>)> {
        self.rank()?;
        Some((self.data_type?, self.dims().iter().map(|dim| dim.known()).collect::<Option<_>>()?))
    }

    const fn append(&mut self, dim: Dim) {
        if self.len == MAX_RANK {
            (self.open, self.len) = (true, 0);
        }
        self.dims[self.len] = dim;
        self.len += 1;
    }
}

impl From<&TensorInfo> for Shape {
    fn from(info: &TensorInfo) -> Self {
        Self::known(info.data_type(), info.shape())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const X: Shape = Shape::known(DataType::F32, &[2, 3, 4]);

    #[test]
    fn axes_are_added_and_dropped() {
        assert_eq!(X.insert(1, Dim::Named("n")).to_string(), "f32[2, n, 3, 4]");
        assert_eq!(X.insert(3, Dim::Unknown).to_string(), "f32[2, 3, 4, _]");
        assert_eq!(X.remove(1).to_string(), "f32[2, 4]");
        assert_eq!(X.trim(1, 1).to_string(), "f32[3]");
        assert_eq!(X.trim(2, 2).to_string(), "f32[]");
    }

    #[test]
    fn an_unknown_rank_keeps_the_last_axes() {
        let open = X.extend(Shape::UNKNOWN).push(Dim::Known(7));
        assert_eq!(open.to_string(), "f32[.., 7]");
        assert_eq!((open.dim(0), open.dim_from_end(0), open.elements()), (Dim::Unknown, Dim::Known(7), Dim::Unknown));
    }

    #[test]
    fn too_many_axes_are_an_unknown_rank() {
        assert_eq!(Shape::known(DataType::F32, &[1; MAX_RANK]).rank(), Some(MAX_RANK));
        assert_eq!(Shape::known(DataType::F32, &[1; MAX_RANK + 1]).rank(), None);
    }
}
