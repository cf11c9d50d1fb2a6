//! Packing a constant right operand, such as weights, once for many GEMMs.

use super::matrix::Matrix;
use super::panels::{Format, PackedLayout};
use super::spec::{MatMulSpec, Operand};
use crate::copy::with_size;
use crate::scratch::{elements, elements_mut};
use crate::size::product;
use crate::threads::Disjoint;
use crate::{DataType, Isa, ThreadPool};

/// Packs the right operand of a product of `f32`, `f16` or `bf16` for [`MatMul::prepacked`](super::MatMul::prepacked).
///
/// Halves keep their width. Nothing depends on the left operand's rows or on the batch dimensions that the right one is
/// broadcast along, and two that are equal make the same bytes, so this can key a cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PackRight {
    /// The batch dimensions along which the operand varies, and its strides along those alone.
    batch: Vec<usize>,
    right: Operand,
    pub(super) layout: PackedLayout,
}

impl PackRight {
    /// Plans the packing of `spec`'s right operand.
    pub fn new(spec: &MatMulSpec, isa: Isa) -> Self {
        assert!(spec.has_f32_sums(), "only f32, f16 and bf16 are packed");
        let axes = spec.batch.iter().copied().zip(spec.right.batch_strides.iter().copied());
        let (batch, batch_strides) = axes.filter(|&(length, stride)| length != 1 && stride != 0).unzip();
        let format =
            if spec.multiplies_bf16() { Format::for_bf16_products(isa) } else { Format::of(spec.right.data_type) };
        let layout = PackedLayout { isa, format, depth: spec.depth, columns: spec.columns };
        Self { batch, right: Operand { batch_strides, ..spec.right.clone() }, layout }
    }

    /// The size of the packed operand.
    pub fn bytes(&self) -> usize {
        product(self.batch.iter().copied().chain([self.layout.bytes()]))
    }

    /// Packs `right` into `packed`, which should start on a cache line.
    pub fn run(&self, pool: &ThreadPool, right: &[u8], packed: &mut [u8]) {
        let layout = self.layout;
        self.right.check(right, &self.batch, [layout.depth, layout.columns]);
        assert!(packed.len() >= self.bytes(), "the packed operand is too short");
        let (panels, packed) = (layout.panel_count(), Disjoint::new(packed));
        pool.run(self.batch.iter().product::<usize>() * panels, |task, _| {
            let (index, panel) = (task / panels, task % panels);
            let (start, length) = layout.panel_bytes(panel);
            let matrix = Matrix::of(&self.right, right, self.right.offset(&self.batch, index));
            // SAFETY: the operand's extent was checked, and each task has its own panel.
            unsafe { layout.pack_panel(matrix, panel, packed.slice(index * layout.bytes() + start, length)) };
        });
    }

    /// Whether [`Self::unpack`] can restore an operand that fills this many bytes. Only a signalling NaN of a half loses a bit.
    pub fn is_lossless(&self, bytes: usize) -> bool {
        let PackedLayout { format, depth, columns, .. } = self.layout;
        let (data_type, elements) = (self.right.data_type, self.batch.iter().product::<usize>() * depth * columns);
        (format == Format::of(data_type) || (format, data_type) == (Format::Pairs, DataType::BF16))
            && bytes == elements * data_type.size()
            && self.right.is_injective(&self.batch, [depth, columns])
    }

    /// Undoes [`Self::run`]. Panics unless that was lossless.
    pub fn unpack(&self, packed: &[u8], right: &mut [u8]) {
        assert!(self.is_lossless(right.len()), "the packing can't be undone");
        let strides = [self.right.row_stride, self.right.column_stride];
        for (index, matrix) in packed.chunks_exact(self.layout.bytes()).enumerate() {
            let start = self.right.offset(&self.batch, index);
            with_size!(self.right.data_type.size(), T => {
                self.layout.unpack::<T>(elements(matrix), &mut elements_mut(right)[start..], strides)
            });
        }
    }

    /// Whether each column of the only matrix is one row of this many bytes in its buffer.
    pub fn has_rows_of(&self, bytes: usize) -> bool {
        let (Operand { data_type, row_stride, column_stride, .. }, depth) = (&self.right, self.layout.depth);
        self.batch.is_empty()
            && (depth == 1 || *row_stride == 1)
            && *column_stride == depth
            && bytes == depth * data_type.size()
    }

    /// Restores the row of the buffer that is this column of a lossless packing.
    pub fn unpack_column(&self, packed: &[u8], column: usize, row: &mut [u8]) {
        with_size!(self.right.data_type.size(), T => {
            self.layout.column::<T>(elements(packed), column).zip(elements_mut(row)).for_each(|(it, to)| *to = it)
        });
    }

    /// The strides between the packed matrices, in bytes, for each batch dimension of `spec`.
    pub(super) fn batch_strides(&self, spec: &MatMulSpec) -> Vec<usize> {
        let mut strides = spec.right.batch_strides.clone();
        let mut size = self.layout.bytes();
        for (stride, length) in strides.iter_mut().zip(&spec.batch).rev().filter(|(stride, _)| **stride != 0) {
            *stride = size;
            size *= length;
        }
        strides
    }
}
