//! The packed layout of GEMM's right operand: panels of NR columns, each row-major and contiguous (BLIS's
//! micro-panels).

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::matrix::Matrix;
use super::pairs;
use crate::number::Number;
use crate::scratch::{CACHE_LINE, elements_mut};
use crate::size::product;
use crate::vector::{MAX_LANES, Vector, lanes, prefetch_l2, vectorised, with_vector};
use crate::{DataType, Isa};

/// The largest NR of any instruction set.
pub const MAX_NR: usize = 4 * MAX_LANES;

/// How a panel holds its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    F32,
    F16,
    BF16,
    /// Two rows of `bf16`, interleaved for `vdpbf16ps` (the VNNI layout). The left operand's rows are `bf16` too.
    Pairs,
}

impl Format {
    /// The format that keeps the elements as they are.
    pub fn of(data_type: DataType) -> Self {
        match data_type {
            DataType::F16 => Self::F16,
            DataType::BF16 => Self::BF16,
            _ => Self::F32,
        }
    }

    /// The format that multiplies `bf16`s fastest.
    pub fn for_bf16_products(isa: Isa) -> Self {
        if isa.has_bf16_products() { Self::Pairs } else { Self::BF16 }
    }

    /// The format for products of `f32`, which may be rounded to `bf16` first.
    pub fn for_floats(isa: Isa, bf16_products: bool) -> Self {
        if bf16_products { Self::for_bf16_products(isa) } else { Self::F32 }
    }

    /// How many steps of the microkernel cover `depth` rows.
    pub fn steps(self, depth: usize) -> usize {
        if self == Self::Pairs { depth.div_ceil(2) } else { depth }
    }

    /// The rows that one step covers.
    pub fn step_rows(self) -> usize {
        if self == Self::Pairs { 2 } else { 1 }
    }

    /// The bytes that one step reads for each column.
    pub fn step_bytes(self) -> usize {
        if matches!(self, Self::F16 | Self::BF16) { 2 } else { 4 }
    }
}

/// NR: the columns in a whole panel.
pub fn panel_width(isa: Isa) -> usize {
    with_vector!(isa, V => V::NR_VECTORS * V::LANES)
}

/// The layout of a packed matrix: whole panels one after another, and then one just wide enough for what is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PackedLayout {
    pub isa: Isa,
    pub format: Format,
    pub depth: usize,
    pub columns: usize,
}

impl PackedLayout {
    /// The size of the packed matrix, up to a cache line.
    pub fn bytes(self) -> usize {
        let lanes = lanes(self.isa);
        product([self.columns.div_ceil(lanes), lanes, self.column_bytes()]).next_multiple_of(CACHE_LINE)
    }

    pub fn panel_count(self) -> usize {
        self.columns.div_ceil(panel_width(self.isa))
    }

    /// Where a panel starts and how long it is, in bytes.
    pub fn panel_bytes(self, panel: usize) -> (usize, usize) {
        let first = panel * panel_width(self.isa);
        (first * self.column_bytes(), self.width_at(first) * self.column_bytes())
    }

    fn column_bytes(self) -> usize {
        product([self.format.steps(self.depth), self.format.step_bytes()])
    }

    /// The width of the panel that starts at this column.
    pub fn width_at(self, column: usize) -> usize {
        (self.columns - column).min(panel_width(self.isa)).next_multiple_of(lanes(self.isa))
    }

    /// Packs all of `matrix` into `to`, for one use. Pairs may lose subnormal numbers, which their products ignore anyway.
    ///
    /// # Safety
    /// The matrix must have `depth` rows and `columns` columns.
    pub unsafe fn pack(self, matrix: Matrix, to: &mut [u8]) {
        if self.format == Format::Pairs {
            // SAFETY: the caller's promise is passed on.
            return unsafe { pairs::pack_right(self.isa, matrix, [self.depth, self.columns], elements_mut(to)) };
        }
        let is_by_rows = self.format == Format::F32 && matrix.data_type == DataType::F32 && matrix.column_stride == 1;
        let whole = if is_by_rows { self.columns / panel_width(self.isa) } else { 0 };
        if whole > 0 {
            let to = elements_mut::<f32>(&mut to[..self.panel_bytes(whole - 1).0 + self.panel_bytes(0).1]).as_mut_ptr();
            // SAFETY: these panels' elements are in the matrix, and `to` holds them.
            unsafe { vectorised!(self.isa, V => self.pack_by_rows::<V>(matrix, whole, to)) };
        }
        for panel in whole..self.panel_count() {
            let (start, length) = self.panel_bytes(panel);
            // SAFETY: the caller's promise is passed on.
            unsafe { self.pack_panel(matrix, panel, &mut to[start..][..length]) };
        }
    }

    /// The elements of one column of a packed matrix, which must each be a `T`.
    pub fn column<T: Copy>(self, packed: &[T], column: usize) -> impl Iterator<Item = T> {
        let (rows, first) = (self.format.step_rows(), column - column % panel_width(self.isa));
        assert!(column < self.columns && self.format.step_bytes() == rows * size_of::<T>());
        let panel = &packed[(first * self.format.steps(self.depth) + column - first) * rows..];
        panel.chunks(self.width_at(first) * rows).flat_map(move |step| &step[..rows]).take(self.depth).copied()
    }

    /// Copies a packed matrix back to one whose rows and columns are these `strides` apart. Each element must be a `T`.
    pub fn unpack<T: Copy>(self, packed: &[T], matrix: &mut [T], strides: [usize; 2]) {
        for panel in 0..self.panel_count() {
            self.unpack_panel(&packed[self.panel_bytes(panel).0 / size_of::<T>()..], panel, matrix, strides);
        }
    }

    /// The same for one panel.
    pub fn unpack_panel<T: Copy>(self, from: &[T], panel: usize, matrix: &mut [T], strides: [usize; 2]) {
        let (rows, first) = (self.format.step_rows(), panel * panel_width(self.isa));
        assert_eq!(self.format.step_bytes(), rows * size_of::<T>());
        for row in 0..self.depth {
            let step = &from[row / rows * self.width_at(first) * rows..][..self.width_at(first) * rows];
            for (column, values) in (first..self.columns).zip(step.chunks_exact(rows)) {
                matrix[row * strides[0] + column * strides[1]] = values[row % rows];
            }
        }
    }

    /// Packs the first whole panels from contiguous rows of `f32`. Memory is fastest if a few rows are read from end to
    /// end.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. The matrix must have `depth` rows of those panels' columns, and
    /// `to` must hold the panels.
    #[inline(always)]
    unsafe fn pack_by_rows<V: Vector>(self, matrix: Matrix, panels: usize, to: *mut f32) {
        const BAND_ROWS: usize = 4;
        let width = V::NR_VECTORS * V::LANES;
        for first in (0..self.depth).step_by(BAND_ROWS) {
            for panel in 0..panels {
                for row in first..self.depth.min(first + BAND_ROWS) {
                    let from = matrix.floats().wrapping_add(row * matrix.row_stride + panel * width);
                    for lane in (0..V::NR_VECTORS).map(|vector| vector * V::LANES) {
                        if lane % MAX_LANES == 0 {
                            prefetch_l2(from.wrapping_add(BAND_ROWS * matrix.row_stride + lane));
                        }
                        // SAFETY: the caller guarantees both.
                        unsafe { V::load(from.add(lane)).store(to.add((panel * self.depth + row) * width + lane)) };
                    }
                }
            }
        }
    }

    /// Packs one panel of `matrix` into `to`, which has just that length.
    ///
    /// # Safety
    /// The matrix must have `depth` rows and `columns` columns.
    pub unsafe fn pack_panel(self, matrix: Matrix, panel: usize, to: &mut [u8]) {
        const ROWS: usize = 2 * MAX_LANES;
        let first = panel * panel_width(self.isa);
        let (width, columns) = (self.width_at(first), (self.columns - first).min(panel_width(self.isa)));
        assert_eq!(to.len(), width * self.column_bytes());
        if self.format == Format::F32 {
            // SAFETY: the panel's elements are in the matrix, and `to` has a row of `width` for each of its rows.
            return unsafe {
                matrix.at(0, first).copy(self.isa, [self.depth, columns], elements_mut(to).as_mut_ptr(), width)
            };
        }
        // Narrow formats go through `f32` a few rows at a time, so that `Matrix::copy` deals with the strides.
        let mut floats = [0.0; ROWS * MAX_NR];
        for (index, to) in to.chunks_mut(ROWS * width * 2).enumerate() {
            let rows = ROWS.min(self.depth - index * ROWS);
            // SAFETY: these rows are in the matrix and fit in `floats`, and an `Isa` is all that `vectorised` needs.
            unsafe {
                matrix.at(index * ROWS, first).copy(self.isa, [rows, columns], floats.as_mut_ptr(), width);
                // An odd depth leaves half of the last pair to fill.
                floats[rows * width..to.len() / 2].fill(0.0);
                vectorised!(self.isa, V => write_rows(self.format, &floats[..to.len() / 2], width, to));
            }
        }
    }
}

/// Writes rows of `width` floats as rows of a panel. For pairs, there must be an even number.
#[inline(always)]
pub fn write_rows(format: Format, floats: &[f32], width: usize, to: &mut [u8]) {
    match format {
        Format::F32 => elements_mut(to).copy_from_slice(floats),
        Format::F16 => elements_mut::<f16>(to).convert_from_f32_slice(floats),
        Format::Pairs => {
            for (to, rows) in elements_mut::<u32>(to).chunks_exact_mut(width).zip(floats.chunks_exact(2 * width)) {
                for ((pair, &even), &odd) in to.iter_mut().zip(&rows[..width]).zip(&rows[width..]) {
                    *pair = u32::from(bf16::narrow(even).to_bits()) | (u32::from(bf16::narrow(odd).to_bits()) << 16);
                }
            }
        }
        Format::BF16 => {
            for (to, &float) in elements_mut(to).iter_mut().zip(floats) {
                *to = bf16::narrow(float);
            }
        }
    }
}
