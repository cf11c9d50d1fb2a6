//! What a matrix product is asked to compute.

use crate::DataType;
use crate::size::product;

/// The type of an operand and where its elements lie. Strides count elements, and may be zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// The type of its elements.
    pub data_type: DataType,
    /// A stride for each batch dimension of the product: zero where the operand is broadcast.
    pub batch_strides: Vec<usize>,
    /// The distance between rows.
    pub row_stride: usize,
    /// The distance between columns.
    pub column_stride: usize,
}

impl Operand {
    /// A contiguous operand of `shape`, which is `[batch…, rows, columns]`, broadcast to `batch_rank` batch dimensions.
    pub fn contiguous(data_type: DataType, shape: &[usize], batch_rank: usize) -> Self {
        let (batch, matrix) = shape.split_at(shape.len() - 2);
        let mut batch_strides = vec![0; batch_rank];
        let mut size = matrix[0] * matrix[1];
        for (stride, &length) in batch_strides.iter_mut().rev().zip(batch.iter().rev()) {
            *stride = if length == 1 { 0 } else { size };
            size *= length;
        }
        Self { data_type, batch_strides, row_stride: matrix[1], column_stride: 1 }
    }

    /// The same elements, with rows and columns swapped.
    pub fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    /// The first element of matrix number `index` in the batch.
    pub(crate) fn offset(&self, batch: &[usize], mut index: usize) -> usize {
        let mut offset = 0;
        for (length, stride) in batch.iter().zip(&self.batch_strides).rev() {
            offset += index % length * stride;
            index /= length;
        }
        offset
    }

    /// Whether the strides show that no two elements of a batch of matrices of this size share an address.
    pub(crate) fn is_injective(&self, batch: &[usize], [rows, columns]: [usize; 2]) -> bool {
        let matrix = [(self.row_stride, rows), (self.column_stride, columns)];
        let mut axes: Vec<_> = self.batch_strides.iter().copied().zip(batch.iter().copied()).chain(matrix).collect();
        axes.retain(|&(_, length)| length != 1);
        axes.sort_unstable();
        let fits =
            |span: usize, &(stride, length): &(usize, usize)| (stride >= span).then(|| stride.saturating_mul(length));
        axes.iter().any(|&(_, length)| length == 0) || axes.iter().try_fold(1, fits).is_some()
    }

    /// Panics unless `bytes` holds every element of a batch of matrices of this size.
    pub(crate) fn check(&self, bytes: &[u8], batch: &[usize], [rows, columns]: [usize; 2]) {
        assert_eq!(self.batch_strides.len(), batch.len(), "an operand needs a stride for each batch dimension");
        let axes = || {
            batch.iter().zip(&self.batch_strides).chain([(&rows, &self.row_stride), (&columns, &self.column_stride)])
        };
        if axes().all(|(&length, _)| length > 0) {
            let last =
                axes().fold(0usize, |last, (length, &stride)| last.saturating_add(stride.saturating_mul(length - 1)));
            assert!(last < bytes.len() / self.data_type.size(), "an operand is too short for its strides");
            assert!(bytes.as_ptr().addr().is_multiple_of(self.data_type.size()), "an operand is misaligned");
        }
    }
}

/// A batch of products of `rows` by `depth` and `depth` by `columns`, into a contiguous `[batch…, rows, columns]`.
///
/// Each operand and the result may be any of `f32`, `f16` and `bf16`, and sums are `f32`. Otherwise all three are `f64`
/// or one type of integer, which wraps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MatMulSpec {
    /// The result's batch dimensions.
    pub batch: Vec<usize>,
    /// The rows of the left operand and of the result.
    pub rows: usize,
    /// The inner dimension.
    pub depth: usize,
    /// The columns of the right operand and of the result.
    pub columns: usize,
    /// The left operand.
    pub left: Operand,
    /// The right operand.
    pub right: Operand,
    /// The result's type.
    pub result: DataType,
    /// Whether both operands are rounded to `bf16` first, which some processors multiply twice as fast.
    pub bf16_products: bool,
}

impl MatMulSpec {
    /// The product of contiguous operands of rank two or more, whose batch dimensions broadcast.
    pub fn contiguous(data_type: DataType, left: &[usize], right: &[usize]) -> Self {
        let rank = left.len().max(right.len());
        let length =
            |shape: &[usize], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1, |axis| shape[axis]);
        Self {
            batch: (0..rank - 2).map(|axis| length(if length(left, axis) == 1 { right } else { left }, axis)).collect(),
            rows: left[left.len() - 2],
            depth: left[left.len() - 1],
            columns: right[right.len() - 1],
            left: Operand::contiguous(data_type, left, rank - 2),
            right: Operand::contiguous(data_type, right, rank - 2),
            result: data_type,
            bf16_products: false,
        }
    }

    /// The product with the transposes of the left operand's matrices instead. Their rows must be the right's.
    pub fn with_left_transposed(self) -> Self {
        Self { rows: self.depth, depth: self.rows, left: self.left.transposed(), ..self }
    }

    /// The product with the transposes of the right operand's matrices instead, which have this many rows.
    pub fn with_right_transposed(self, rows: usize) -> Self {
        Self { columns: rows, right: self.right.transposed(), ..self }
    }

    pub(super) fn batches(&self) -> usize {
        product(self.batch.iter().copied())
    }

    /// Whether sums are `f32`.
    pub(super) fn has_f32_sums(&self) -> bool {
        [self.left.data_type, self.right.data_type, self.result].iter().all(|&it| it == DataType::F32 || it.is_half())
    }

    /// Whether both operands are `bf16`, or are to be rounded to it.
    pub(super) fn multiplies_bf16(&self) -> bool {
        self.bf16_products || [self.left.data_type, self.right.data_type] == [DataType::BF16; 2]
    }

    /// The same product, with the batch dimensions that share a right operand made into more rows where strides allow.
    pub(super) fn with_batch_as_rows(mut self) -> Self {
        while let Some(&length) = self.batch.last() {
            let axis = self.batch.len() - 1;
            let stride = self.left.batch_strides[axis];
            if length != 1 {
                // The right operand must be broadcast along the axis, and the left one's rows must go on evenly through
                // it.
                if self.right.batch_strides[axis] != 0 || (self.rows != 1 && stride != self.rows * self.left.row_stride)
                {
                    break;
                }
                if self.rows == 1 {
                    self.left.row_stride = stride;
                }
                self.rows = product([self.rows, length]);
            }
            self.batch.pop();
            self.left.batch_strides.pop();
            self.right.batch_strides.pop();
        }
        self
    }
}
