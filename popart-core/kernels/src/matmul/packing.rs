//! Packing a block of each GEMM operand for the microkernel, and skipping that where it wouldn't pay.

use super::macrokernel::Panels;
use super::matrix::Matrix;
use super::microkernel::{Destination, LeftBlock, MR};
use super::panels::{Format, PackedLayout, panel_width};
use super::rounding::round_rows;
use super::spec::Operand;
use super::{dot, gemv};
use crate::scratch::padded_stride;
use crate::size::product;
use crate::vector::{MAX_LANES, lanes};
use crate::{DataType, Isa};

/// A right operand of up to this many bytes stays in L1, whatever its stride.
const L1_BYTES: usize = 16 << 10;
/// One with this many rows and columns comes from beyond L2, and its rows are long streams.
const STREAM_SIDE: usize = 512;

/// How the blocks of a GEMM's two operands are made ready for the microkernel.
#[derive(Clone, Copy, Debug)]
pub struct Packer {
    pub isa: Isa,
    /// The format of the right operand's panels.
    pub format: Format,
    /// Whether the left operand is copied into rows of `f32`.
    pub copies_left: bool,
    /// Whether it is then rounded to `bf16`. Rounding to pairs reads any operand, and so needs no copy.
    pub rounds_left: bool,
    pub right: RightSource,
}

/// How the right operand is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RightSource {
    /// It was packed beforehand.
    Prepacked,
    /// Its rows are contiguous, and are read in place, except for a last panel that ends in a partial vector.
    InPlace,
    /// Its rows are contiguous and long, and are read in place from end to end. Only for `f32`.
    Rows,
    /// Its columns are contiguous, and are read in place by dot products.
    Columns,
    /// It is packed a block at a time.
    PerBlock,
}

/// A block of the right operand that is ready.
#[derive(Clone, Copy)]
pub enum RightBlock {
    Panels(Panels),
    /// Some panels, and others from a column on.
    Split(Panels, usize, Panels),
    Rows(Isa, Matrix),
    Columns(Isa, Matrix),
}

impl Packer {
    /// For a right operand that was packed beforehand, and a left one that is read where it lies.
    pub fn prepacked(isa: Isa, format: Format) -> Self {
        Self { isa, format, copies_left: false, rounds_left: false, right: RightSource::Prepacked }
    }

    /// The best way to read a right operand that wasn't packed beforehand. The left one is read where it lies.
    ///
    /// `rounds` says whether the operands are to be rounded to `bf16`, and `is_bf16` whether both end up as that.
    pub fn choose(isa: Isa, right: &Operand, [rows, depth, columns]: [usize; 3], rounds: bool, is_bf16: bool) -> Self {
        let is_small = depth * right.row_stride * right.data_type.size() <= L1_BYTES;
        let (is_exact, own_format) = (!rounds || right.data_type == DataType::BF16, Format::of(right.data_type));
        let has_long_rows = right.column_stride == 1 && columns_in_place(isa, columns) > 0;
        // Packing doesn't pay if each element is loaded only once, or if the whole operand stays in L1 anyway.
        let is_stream = own_format == Format::F32 && rows <= 2 && depth.min(columns) >= STREAM_SIDE;
        let (right, format) = if is_exact && has_long_rows && is_stream {
            (RightSource::Rows, own_format)
        } else if is_exact && has_long_rows && (rows <= MR || (is_small && !is_bf16)) {
            (RightSource::InPlace, own_format)
        } else if is_exact && right.row_stride == 1 && depth >= MAX_LANES && rows.min(columns) <= dot::MAX_REUSE {
            (RightSource::Columns, own_format)
        } else {
            (RightSource::PerBlock, Format::for_floats(isa, is_bf16))
        };
        Self { right, ..Self::prepacked(isa, format) }
    }

    /// The same for this left operand, which is rounded to `bf16` if `rounds` or the panels' format says so.
    pub fn with_left(self, left: &Operand, rounds: bool) -> Self {
        // A transposed operand is copied too: read in place, each step would touch another cache line.
        let is_paired = self.format == Format::Pairs;
        let copies_left = !is_paired && (left.data_type != DataType::F32 || left.column_stride != 1);
        Self { copies_left, rounds_left: rounds || is_paired, ..self }
    }

    /// The `f32`s of scratch space that a block of the left operand of up to this size needs.
    pub fn left_scratch(self, [rows, depth]: [usize; 2]) -> usize {
        product([usize::from(self.copies_left) + usize::from(self.rounds_left), rows, padded_stride(depth)])
    }

    /// The `f32`s of scratch space that a block of the right operand of up to this size needs.
    pub fn right_scratch(self, [depth, columns]: [usize; 2]) -> usize {
        match self.right {
            RightSource::Prepacked | RightSource::Rows | RightSource::Columns => 0,
            RightSource::InPlace => product([depth, panel_width(self.isa)]),
            RightSource::PerBlock => product([depth, columns.div_ceil(lanes(self.isa)), lanes(self.isa)]),
        }
    }

    /// A block of the left operand as the microkernel reads it, in `scratch` if it has to be copied or rounded.
    ///
    /// # Safety
    /// `block` must have this many rows and columns, and be of the operand that [`Self::with_left`] was given.
    pub unsafe fn pack_left(self, mut block: Matrix, size: [usize; 2], scratch: &mut [f32]) -> LeftBlock {
        let (mut to, stride) = (scratch[..self.left_scratch(size)].as_mut_ptr(), padded_stride(size[1]));
        // SAFETY: the caller says that the block is there, and the scratch space holds both copies.
        unsafe {
            if self.copies_left {
                block.copy(self.isa, size, to, stride);
                (block, to) = (Matrix::rows(to, stride), to.add(size[0] * stride));
            }
            if self.rounds_left {
                return round_rows(self.isa, self.format, block, size, to, padded_stride(self.format.steps(size[1])));
            }
        }
        LeftBlock::rows(block.floats(), block.row_stride)
    }

    /// A block of the right operand as its kernel reads it, with whatever has to be packed in `scratch`.
    ///
    /// # Safety
    /// `block` must have this many rows and columns, and be of the operand that [`Self::choose`] was given.
    pub unsafe fn pack_right(self, block: Matrix, [depth, columns]: [usize; 2], scratch: &mut [f32]) -> RightBlock {
        let Self { isa, format, .. } = self;
        // SAFETY: the caller says that the block is there.
        let mut pack_from = |first: usize| unsafe {
            let layout = PackedLayout { isa, format, depth, columns: columns - first };
            Panels::pack(layout, block.at(0, first), bytemuck::cast_slice_mut(scratch))
        };
        match (self.right, columns_in_place(isa, columns)) {
            (RightSource::Prepacked, _) => unreachable!("a packed operand has no strides"),
            (RightSource::InPlace, all) if all == columns => RightBlock::Panels(Panels::in_place(isa, block, all)),
            // Loading the last panel's partial vector in place would read past the end of the operand.
            (RightSource::InPlace, most) => {
                RightBlock::Split(Panels::in_place(isa, block, most), most, pack_from(most))
            }
            (RightSource::Rows, _) => RightBlock::Rows(isa, block),
            (RightSource::Columns, _) => RightBlock::Columns(isa, block),
            (RightSource::PerBlock, _) => RightBlock::Panels(pack_from(0)),
        }
    }
}

/// How many of a row's columns can be read in whole vectors, by panels.
fn columns_in_place(isa: Isa, columns: usize) -> usize {
    if columns.is_multiple_of(lanes(isa)) { columns } else { columns - columns % panel_width(isa) }
}

impl RightBlock {
    /// As [`Panels::multiply`].
    ///
    /// # Safety
    /// As there. Unless they are panels, the rows of `left` must be contiguous and evenly spaced.
    pub unsafe fn multiply(self, left: LeftBlock, size: [usize; 3], to: Destination) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self {
                Self::Panels(panels) => panels.multiply(left, size, to),
                Self::Split(first, split, rest) => {
                    let [rows, depth, columns] = size;
                    first.multiply(left, [rows, depth, columns.min(split)], to);
                    rest.multiply(left, [rows, depth, columns.saturating_sub(split)], to.at(0, split));
                }
                Self::Rows(isa, right) => gemv::by_rows(isa, left, right, size, to),
                Self::Columns(isa, right) => dot::multiply(isa, left, right, size, to),
            }
        }
    }
}
