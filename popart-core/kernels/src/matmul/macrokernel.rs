//! The GEMM macrokernel, as in BLIS: the loops over a block's panels, and over the tiles of each, around the
//! microkernel.
//!
//! The next panel is prefetched while one is in use. Prefetches stay within the operand where they can. Beyond it there
//! may be a page that was never touched, and then each one misses the TLB and walks the page tables, which costs more
//! than ten steps of the microkernel.

use std::mem::MaybeUninit;

use super::gemv::{self, GemvArgs};
use super::matrix::Matrix;
use super::microkernel::{self, Destination, LeftBlock, MR, MicrokernelArgs, Prefetcher, RowOffsets};
use super::panels::{Format, PackedLayout, panel_width};
use crate::partition::parts;
use crate::scratch::CACHE_LINE;
use crate::vector::lanes;
use crate::{DataType, Isa};

/// How many bytes ahead a panel is prefetched, if it is used only once.
const STREAM_PREFETCH_BYTES: usize = 8 << 10;
/// A panel of `f16` or `bf16` that multiplies more rows than this is widened once, and not by each tile.
const WIDENING_ROWS: usize = 3 * MR;

/// Stack space for a panel that is widened to `f32`, which only pays if it about fits in L1.
#[repr(align(64))]
struct Widened {
    _floats: [f32; 12 << 10],
}

/// A block of the right operand that the microkernel can read, from some row and some panel on.
#[derive(Clone, Copy)]
pub struct Panels {
    isa: Isa,
    format: Format,
    start: *const u8,
    /// The rows that each packed panel has.
    depth: usize,
    first_row: usize,
    columns: usize,
    /// The distance between rows, if the matrix is read in place and not packed.
    row_bytes: Option<usize>,
    /// What to prefetch during the last panel.
    next: Option<Panel>,
}

/// Where a panel's first row is, and the bytes between its rows.
#[derive(Clone, Copy)]
struct Panel {
    start: *const u8,
    step: usize,
}

impl Panels {
    /// A matrix that was packed at `start`.
    pub fn packed(PackedLayout { isa, format, depth, columns }: PackedLayout, start: *const u8) -> Self {
        Self { isa, format, start, depth, first_row: 0, columns, row_bytes: None, next: None }
    }

    /// Packs `matrix` into `to`, and reads it from there.
    ///
    /// # Safety
    /// The matrix must have the layout's rows and columns.
    pub unsafe fn pack(layout: PackedLayout, matrix: Matrix, to: &mut [u8]) -> Self {
        // SAFETY: the caller's promise is passed on.
        unsafe { layout.pack(matrix, to) };
        Self::packed(layout, to.as_ptr())
    }

    /// Reads a matrix without packing it. Its rows must be contiguous, and are read up to a whole vector.
    pub fn in_place(isa: Isa, matrix: Matrix, columns: usize) -> Self {
        let layout = PackedLayout { isa, format: Format::of(matrix.data_type), depth: 1, columns };
        Self { row_bytes: Some(matrix.row_stride * matrix.data_type.size()), ..Self::packed(layout, matrix.start) }
    }

    /// The part from this row, which is even, and this column, which starts a panel.
    pub fn at(self, row: usize, column: usize) -> Self {
        let start = self.start.wrapping_add(column * self.format.steps(self.depth) * self.format.step_bytes());
        Self { start, first_row: self.first_row + row, columns: self.columns - column, ..self }
    }

    /// The same panels, with `next` prefetched during the last of them.
    pub fn with_next(self, next: Self) -> Self {
        Self { next: Some(next.first()), ..self }
    }

    /// The part from a column on, for multiplying by its first panel, when the block has this many `columns`.
    pub fn panel(self, column: usize, columns: usize) -> Self {
        let end = column + panel_width(self.isa);
        Self { next: if end < columns { Some(self.at(0, end).first()) } else { self.next }, ..self.at(0, column) }
    }

    fn first(self) -> Panel {
        let width = self.columns.min(panel_width(self.isa)).next_multiple_of(lanes(self.isa));
        let step = self.row_bytes.unwrap_or(width * self.format.step_bytes());
        Panel { start: self.start.wrapping_add(self.format.steps(self.first_row) * step), step }
    }

    /// Stores `left` times these panels in `to`.
    ///
    /// # Safety
    /// `left`, the panels, `to` and its post-ops must have the given sizes, and nothing else may use that part of `to`.
    /// `left` must be in pairs if the panels are, and `columns` must end where a panel does.
    pub unsafe fn multiply(self, left: LeftBlock, [rows, depth, columns]: [usize; 3], to: Destination) {
        let width = panel_width(self.isa);
        let widens = rows > WIDENING_ROWS && depth * width * size_of::<f32>() <= size_of::<Widened>();
        // SAFETY: the caller's promise is passed on.
        let done = unsafe { self.gemv(left, [rows, depth, columns], to) };
        for column in (done..columns).step_by(width) {
            let (panels, size) = (self.panel(column, columns), [rows, depth, width.min(columns - column)]);
            let to = to.at(0, column);
            // SAFETY: this is one panel's part of what the caller guarantees.
            unsafe {
                match self.format {
                    Format::F16 | Format::BF16 if widens => panels.macrokernel_widened(left, size, to),
                    _ => panels.macrokernel(left, size, to),
                }
            }
        }
    }

    /// Multiplies by as many panels as the [GEMV kernels](super::gemv) can take, and returns their number of columns.
    ///
    /// # Safety
    /// As for [`Self::multiply`].
    #[inline(always)]
    unsafe fn gemv(self, left: LeftBlock, [rows, depth, columns]: [usize; 3], to: Destination) -> usize {
        // Those kernels take only contiguous rows and packed panels.
        // SAFETY: a left block's table of segments is valid.
        let (RowOffsets::Strided(left_row), &[0], 1, None) =
            (left.rows, unsafe { &*left.segments }, left.step, self.row_bytes)
        else {
            return 0;
        };
        let (width, mut done) = (panel_width(self.isa), 0);
        // Up to twice as many rows go in two passes, of which the second finds the panels in cache.
        let height = if rows > gemv::MAX_ROWS { rows.div_ceil(2) } else { rows };
        while let Some(panels) = gemv::panels(height, (columns - done) / width) {
            for rows in parts(0..rows, height) {
                let to = to.at(rows.start, done);
                let args = GemvArgs {
                    left: left.start.wrapping_add(rows.start * left_row),
                    left_row,
                    steps: self.format.steps(depth),
                    panel: self.at(0, done).first().start,
                    panel_bytes: width * self.format.steps(self.depth) * self.format.step_bytes(),
                    result: to.start,
                    result_row: to.stride,
                    post_ops: to.post_ops,
                };
                // SAFETY: these rows and whole panels are among the caller's.
                unsafe { gemv::kernel(self.isa, self.format, rows.len(), panels)(&args) };
            }
            done += panels * width;
        }
        done
    }

    /// Widens the first panel to `f32`, and multiplies by that.
    ///
    /// # Safety
    /// As for [`Self::macrokernel`]. The panel must be of `f16` or `bf16`, and fit in a [`Widened`] as `f32`.
    #[inline(never)] // Other products needn't reserve this much stack.
    unsafe fn macrokernel_widened(self, left: LeftBlock, size: [usize; 3], to: Destination) {
        let (isa, Panel { start, step }, [_, depth, columns]) = (self.isa, self.first(), size);
        let data_type = if self.format == Format::F16 { DataType::F16 } else { DataType::BF16 };
        let halves = Matrix { start, data_type, row_stride: step / data_type.size(), column_stride: 1 };
        let (mut buffer, width) = (MaybeUninit::<Widened>::uninit(), columns.next_multiple_of(lanes(isa)));
        let floats = buffer.as_mut_ptr().cast::<f32>();
        let widened = Self::packed(PackedLayout { isa, format: Format::F32, depth, columns }, floats.cast());
        // SAFETY: a panel's rows are whole vectors, the buffer holds them, and the caller guarantees the rest.
        unsafe {
            halves.copy(isa, [depth, width], floats, width);
            Self { next: self.next, ..widened }.macrokernel(left, size, to);
        }
    }

    /// Multiplies by the first panel.
    ///
    /// # Safety
    /// As for [`Self::multiply`], with no more columns than that panel has.
    #[inline(always)]
    unsafe fn macrokernel(self, left: LeftBlock, size: [usize; 3], to: Destination) {
        self.tiles(left, size, to, MR, |rows, vectors, args| {
            // SAFETY: the tiles cover the rows and this panel's columns, which the caller guarantees.
            unsafe { microkernel::kernel(self.isa, self.format, rows, vectors)(args) }
        });
    }

    /// Covers the first panel's part of a result with tiles. `kernel` is given their rows and vectors, and advances the
    /// arguments.
    #[inline(always)]
    pub fn tiles(
        self,
        left: LeftBlock,
        size: [usize; 3],
        to: Destination,
        max_rows: usize,
        kernel: impl Fn(usize, usize, &mut MicrokernelArgs),
    ) {
        let ([rows, depth, columns], lanes, panel) = (size, lanes(self.isa), self.first());
        // The rows are shared out evenly, so that no tile is left with too few to keep the multipliers busy.
        let (count, vectors) = (rows.div_ceil(max_rows), columns.div_ceil(lanes));
        let (height, taller) = (rows / count, rows % count);
        let mut args = MicrokernelArgs {
            count,
            steps: self.format.steps(depth) / left.segments.len(),
            left,
            first_row: 0,
            panel: panel.start,
            panel_step: panel.step,
            result: to.start,
            result_row: to.stride,
            last_lanes: columns - (vectors - 1) * lanes,
            post_ops: to.post_ops,
            prefetcher: self.prefetcher(count, depth),
        };
        for (count, height) in [(taller, height + 1), (count - taller, height)] {
            if count > 0 {
                args.count = count;
                kernel(height, vectors, &mut args);
            }
        }
    }

    /// What to prefetch while this many tiles go through `depth` rows of the first panel.
    #[inline(always)]
    fn prefetcher(self, tiles: usize, depth: usize) -> Prefetcher {
        let Panel { start, step } = self.first();
        let is_long = self.format.steps(self.depth) * step > STREAM_PREFETCH_BYTES;
        let stream = |bytes| Prefetcher { start: start.wrapping_add(bytes), spacing: CACHE_LINE, step };
        match (self.row_bytes, tiles, self.next) {
            // A panel that is used once is a stream from memory, so the prefetches run ahead in it.
            (Some(_), 1, _) => stream(depth * step),
            (None, 1, next) if is_long || next.is_some() => stream(STREAM_PREFETCH_BYTES),
            // While the tiles reuse one panel, they prefetch the next, as two streams because that is faster than one.
            (None, _, Some(Panel { start, step })) => {
                Prefetcher { start, spacing: self.format.steps(depth) * step / 2, step: step.div_ceil(2 * tiles) }
            }
            _ => Prefetcher { start, spacing: 0, step: 0 },
        }
    }
}
