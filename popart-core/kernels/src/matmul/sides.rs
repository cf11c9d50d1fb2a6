//! Getting a block of each operand ready to be multiplied.

use super::dots;
use super::matrix::Matrix;
use super::panels::{Format, Packing, panel_width};
use super::rounding::{round_rows, rounded_stride};
use super::spec::Operand;
use super::sweep::Panels;
use super::tile::{Finish, Left, TILE_ROWS};
use crate::scratch::odd_lines;
use crate::size::product;
use crate::vector::{MAX_LANES, lanes};
use crate::{DataType, Isa};

/// The most bytes of a right operand that stay in the first-level cache however its rows lie.
const SMALL_BYTES: usize = 16 << 10;

/// What is done to a block of the left operand.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeftSteps {
    /// Whether it is copied into rows of `f32`.
    pub copies: bool,
    /// Whether it is then rounded to `bf16`.
    pub rounds: bool,
}

impl LeftSteps {
    /// A transposed operand is copied too: read as it lies, each step would take another line of the cache.
    pub fn new(operand: &Operand, rounds: bool) -> Self {
        Self { copies: operand.data_type != DataType::F32 || operand.column_stride != 1, rounds }
    }

    /// The `f32`s of scratch space that a block of up to this size needs.
    pub fn room(self, [rows, depth]: [usize; 2]) -> usize {
        product([usize::from(self.copies) + usize::from(self.rounds), rows, odd_lines(depth)])
    }

    /// Gets `block` ready for panels of this `format`.
    ///
    /// # Safety
    /// The block must have this size.
    pub unsafe fn take(
        self,
        isa: Isa,
        format: Format,
        mut block: Matrix,
        size: [usize; 2],
        scratch: &mut [f32],
    ) -> Left {
        let (mut to, stride) = (scratch[..self.room(size)].as_mut_ptr(), odd_lines(size[1]));
        // SAFETY: the caller says that the block is there, and the scratch space has room for each step.
        unsafe {
            if self.copies {
                block.copy(isa, size, to, stride);
                (block, to) = (Matrix::rows(to, stride), to.add(size[0] * stride));
            }
            if self.rounds {
                return round_rows(isa, format, block, size, to, rounded_stride(format, size[1]));
            }
        }
        Left::rows(block.floats(), block.row_stride)
    }
}

/// How the right operand is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RightSource {
    /// It was packed beforehand.
    Packed,
    /// Its rows are runs, and are read where they lie, except for a last panel that doesn't end with a vector.
    InPlace,
    /// Its columns are runs, and are read where they lie.
    Columns,
    /// It is packed a block at a time.
    Strided,
}

/// A block of the right operand that is ready.
#[derive(Clone, Copy)]
pub enum Right {
    Panels(Panels),
    /// Some panels, and others from a column on.
    Split(Panels, usize, Panels),
    Columns(Isa, Matrix),
}

impl RightSource {
    /// The best way to read an operand that wasn't packed beforehand, and the format that it then has.
    ///
    /// `rounds` says whether both operands are to be rounded to `bf16`, and `is_bf16` whether they end up as that.
    pub fn choose(isa: Isa, operand: &Operand, size: [usize; 3], rounds: bool, is_bf16: bool) -> (Self, Format) {
        let [rows, depth, columns] = size;
        let is_small = depth * operand.row_stride * operand.data_type.size() <= SMALL_BYTES;
        let (is_exact, own_format) = (!rounds || operand.data_type == DataType::BF16, Format::of(operand.data_type));
        let has_long_rows = operand.column_stride == 1 && columns_in_place(isa, columns) > 0;
        if is_exact && has_long_rows && (rows <= TILE_ROWS || (is_small && !is_bf16)) {
            (Self::InPlace, own_format)
        } else if is_exact && operand.row_stride == 1 && depth >= MAX_LANES && rows.min(columns) <= dots::MOST_USES {
            (Self::Columns, own_format)
        } else {
            (Self::Strided, Format::for_floats(isa, is_bf16))
        }
    }

    /// The `f32`s of scratch space that a block of up to this size needs.
    pub fn room(self, isa: Isa, [depth, columns]: [usize; 2]) -> usize {
        match self {
            Self::Packed | Self::Columns => 0,
            Self::InPlace => product([depth, panel_width(isa)]),
            Self::Strided => product([depth, columns.div_ceil(lanes(isa)), lanes(isa)]),
        }
    }

    /// Gets `block` ready, as [`Self::choose`] said.
    ///
    /// # Safety
    /// The block must have this size.
    pub unsafe fn take(
        self,
        isa: Isa,
        format: Format,
        block: Matrix,
        [depth, columns]: [usize; 2],
        scratch: &mut [f32],
    ) -> Right {
        // SAFETY: the caller says that the block is there.
        let mut pack_from = |first: usize| unsafe {
            let packing = Packing { isa, format, depth, columns: columns - first };
            Panels::pack(packing, block.at(0, first), bytemuck::cast_slice_mut(scratch))
        };
        match (self, columns_in_place(isa, columns)) {
            (Self::Packed, _) => unreachable!("a packed operand has no strides"),
            (Self::InPlace, all) if all == columns => Right::Panels(Panels::in_place(isa, block, all)),
            (Self::InPlace, most) => Right::Split(Panels::in_place(isa, block, most), most, pack_from(most)),
            (Self::Columns, _) => Right::Columns(isa, block),
            (Self::Strided, _) => Right::Panels(pack_from(0)),
        }
    }
}

/// How many of a row's columns can be read in whole vectors, by panels.
fn columns_in_place(isa: Isa, columns: usize) -> usize {
    if columns.is_multiple_of(lanes(isa)) { columns } else { columns - columns % panel_width(isa) }
}

impl Right {
    /// As [`Panels::multiply`].
    ///
    /// # Safety
    /// As there. For columns, each row of `left` must be one run, and the rows evenly apart.
    pub unsafe fn multiply(self, left: Left, size: [usize; 3], result: *mut f32, result_row: usize, finish: Finish) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self {
                Self::Panels(panels) => panels.multiply(left, size, result, result_row, finish),
                Self::Split(first, split, rest) => {
                    let [rows, depth, columns] = size;
                    first.multiply(left, [rows, depth, columns.min(split)], result, result_row, finish);
                    let (size, result) = ([rows, depth, columns.saturating_sub(split)], result.wrapping_add(split));
                    rest.multiply(left, size, result, result_row, finish.at(split, split));
                }
                Self::Columns(isa, right) => dots::multiply(isa, left, right, size, result, result_row, finish),
            }
        }
    }
}
