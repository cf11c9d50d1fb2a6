//! Cuts products of floats into tasks, and tasks into blocks that stay in cache.
//!
//! A task is a rectangle of the result. It goes through the inner dimension a block at a time, packs that block of the
//! right operand unless it needn't, and multiplies it by one chunk of the left operand's rows after another. Only the
//! blocks of the inner dimension decide the order of any sum, and they don't depend on the number of threads.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::epilogue::Epilogue;
use super::matrix::Matrix;
use super::panels::{Format, Packing, Panels, panel_width};
use super::tile::{Finish, TILE_ROWS};
use crate::number::Number;
use crate::scratch::{room, take};
use crate::vector::{MAX_LANES, lanes, vectorised};
use crate::{DataType, Isa};

/// The most rows of the left operand that meet a panel at a time.
const CHUNK_ROWS: usize = 24 * TILE_ROWS;
/// The most rows of the right operand in a block.
const BLOCK_DEPTH: usize = 512;
/// The same where each element is used only a few times, so that every row of the block is a stream from memory.
const STREAMED_DEPTH: usize = 16;
/// The most elements in a block that a task packs: part of a second-level cache.
const BLOCK_ELEMENTS: usize = 96 << 10;
/// The most elements of the result that a chunk makes, so that they are still in cache for the epilogue.
const RESULT_ELEMENTS: usize = 64 << 10;
/// The least multiply-adds that are worth handing to another thread.
pub const TASK_WORK: usize = 1 << 18;
/// Tasks for each thread, where that costs nothing, so that a slow one can be helped.
pub const TASKS_PER_THREAD: usize = 4;

/// Where a task finds the right operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RightSource {
    /// It was packed beforehand.
    Packed,
    /// Its rows are runs, and are read where they lie.
    InPlace,
    /// It is packed a block at a time.
    Strided,
}

/// A batch of products of one size.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub isa: Isa,
    pub batches: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// Whether the left operand has to be copied into rows of `f32`.
    pub copies_left: bool,
    /// Whether the left operand is rounded to `bf16`.
    pub rounds_left: bool,
    pub right: RightSource,
    /// The format of the packed right operand.
    pub format: Format,
    pub result: DataType,
}

/// One product of a batch.
pub struct Operands<'a> {
    /// Gives some rows and columns of the left operand as `f32`. It may copy them to the rows that it is offered.
    pub left: &'a dyn Fn(Range<usize>, Range<usize>, Rows<'_>) -> Matrix,
    /// If it is packed, only its start counts.
    pub right: Matrix,
    /// The whole batch's result, as one matrix with rows of `row_length`.
    pub result: *mut u8,
    pub row_length: usize,
    /// The row and column at which this product's result starts.
    pub corner: [usize; 2],
    pub epilogue: &'a Epilogue<'a>,
}

/// Room for a chunk of the left operand. Each row has a vector to spare.
pub struct Rows<'a> {
    pub floats: &'a mut [f32],
    pub stride: usize,
}

/// A rectangle of one product's result.
pub struct Task {
    pub batch: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// The plan for a [`Problem`].
#[derive(Clone, Debug)]
pub struct Blocks {
    problem: Problem,
    block_depth: usize,
    task_rows: usize,
    task_columns: usize,
    workers: usize,
}

/// The size of the fewest equal parts of `total` that are at most `limit`, rounded up to a multiple of `unit`.
pub fn even_part(total: usize, limit: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit.max(1)).max(1)).max(1).next_multiple_of(unit)
}

/// `range` in parts of `size`. There is always one, even of an empty range.
pub fn parts(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    (range.start..range.end.max(range.start + 1)).step_by(size).map(move |start| start..range.end.min(start + size))
}

impl Blocks {
    pub fn new(problem: Problem, threads: usize) -> Self {
        let Problem { batches, rows, depth, columns, right, .. } = problem;
        let width = panel_width(problem.isa);
        let streams = right == RightSource::InPlace && depth * columns > BLOCK_ELEMENTS;
        let block_depth = match right {
            RightSource::Packed if rows <= TILE_ROWS => even_part(depth, 8 * BLOCK_DEPTH, MAX_LANES),
            _ => even_part(depth, if streams { STREAMED_DEPTH } else { BLOCK_DEPTH }, MAX_LANES),
        };
        // A task that packs takes many chunks, to make that worth while.
        let (most_rows, most_columns) = match right {
            RightSource::Strided => (8 * CHUNK_ROWS, BLOCK_ELEMENTS / block_depth.max(BLOCK_DEPTH / 4)),
            _ => (CHUNK_ROWS, RESULT_ELEMENTS / rows.clamp(16, CHUNK_ROWS)),
        };
        let most_rows = if problem.result == DataType::F32 { most_rows } else { most_rows.min(2 * CHUNK_ROWS) };
        let (mut row_parts, mut column_parts) = (rows.div_ceil(most_rows), columns.div_ceil(most_columns));

        // Reading an operand from memory takes about as long as multiplying by a tile's worth of rows.
        let work =
            batches.saturating_mul(rows.max(TILE_ROWS)).saturating_mul(depth * columns.next_multiple_of(MAX_LANES));
        let workers = threads.min(work / TASK_WORK).max(1);
        let repeats_copies = right == RightSource::Strided || problem.copies_left || problem.rounds_left;
        let wanted = if workers == 1 || repeats_copies { workers } else { workers * TASKS_PER_THREAD };
        let is_enough = |tasks: usize| tasks >= wanted && (tasks.is_multiple_of(workers) || tasks >= 8 * workers);
        while rows * columns > 0 && batches > 0 && !is_enough(batches * row_parts * column_parts) {
            let (height, breadth) = (rows / row_parts, columns / column_parts);
            match (height >= 2 * TILE_ROWS, breadth >= 2 * width) {
                (true, wide) if !wide || height > breadth => row_parts += 1,
                (_, true) => column_parts += 1,
                _ => break,
            }
        }
        let task_rows = rows.div_ceil(row_parts.max(1)).max(1);
        let task_columns = columns.div_ceil(column_parts.max(1)).max(1).next_multiple_of(width);
        Self { problem, block_depth, task_rows, task_columns, workers }
    }

    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// How many threads are worth using.
    pub fn workers(&self) -> usize {
        self.workers
    }

    fn grid(&self) -> [usize; 2] {
        [self.problem.rows.div_ceil(self.task_rows), self.problem.columns.div_ceil(self.task_columns)]
    }

    pub fn task_count(&self) -> usize {
        self.problem.batches * self.grid()[0] * self.grid()[1]
    }

    /// Consecutive tasks, which tend to share a thread, share their part of the larger operand.
    pub fn task(&self, index: usize) -> Task {
        let ([down, across], Problem { rows, columns, .. }) = (self.grid(), self.problem);
        let (batch, index) = (index / (down * across), index % (down * across));
        let (row, column) =
            if rows > columns { (index / across, index % across) } else { (index % down, index / down) };
        let (row, column) = (row * self.task_rows, column * self.task_columns);
        Task {
            batch,
            rows: row..rows.min(row + self.task_rows),
            columns: column..columns.min(column + self.task_columns),
        }
    }

    /// An odd number of cache lines, so that the rows of a chunk fall in different cache sets.
    fn left_stride(&self) -> usize {
        ((self.block_depth / MAX_LANES + 1) | 1) * MAX_LANES
    }

    /// The `f32`s of scratch space for the left operand, its rounded form, the right operand and the sums.
    fn scratch_parts(&self) -> [usize; 4] {
        let problem = &self.problem;
        let chunk = self.task_rows.min(CHUNK_ROWS) * self.left_stride();
        [
            if problem.copies_left { chunk } else { 0 },
            if problem.rounds_left { chunk } else { 0 },
            if problem.right == RightSource::Strided { self.block_depth * self.task_columns } else { 0 },
            if problem.result == DataType::F32 { 0 } else { self.task_rows * self.task_columns },
        ]
    }

    /// The scratch bytes that each worker needs. Never zero, so that scratch space can limit how many there are.
    pub fn worker_bytes(&self) -> usize {
        self.scratch_parts().map(room::<f32>).iter().sum::<usize>().max(room::<f32>(1))
    }

    /// Computes a task.
    ///
    /// # Safety
    /// The operands must have the problem's sizes, and nothing else may use the task's part of the result.
    pub unsafe fn run(&self, task: &Task, operands: &Operands<'_>, mut scratch: &mut [u8]) {
        let Problem { isa, depth: whole_depth, result: result_type, .. } = self.problem;
        let [copied, rounded, packed, wide] = self.scratch_parts().map(|count| take::<f32>(&mut scratch, count));
        let (stride, width) = (self.left_stride(), task.columns.len());
        let first_column = operands.corner[1] + task.columns.start;
        for depth in parts(0..whole_depth, self.block_depth) {
            // SAFETY: the block is within the right operand.
            let panels = unsafe { self.panels(operands.right, &depth, &task.columns, packed) };
            for rows in parts(task.rows.clone(), even_part(task.rows.len(), CHUNK_ROWS, TILE_ROWS)) {
                let first_row = operands.corner[0] + rows.start;
                let offset = first_row * operands.row_length + first_column;
                let (sums, sums_row) = match result_type {
                    DataType::F32 => (operands.result.cast::<f32>().wrapping_add(offset), operands.row_length),
                    _ => (wide[(rows.start - task.rows.start) * width..].as_mut_ptr(), width),
                };
                let mut finish = operands.epilogue.finish().at(offset, first_column);
                if depth.start > 0 {
                    finish = Finish { bias: None, addend: Some(sums), ..finish };
                }
                finish.clamp = finish.clamp.filter(|_| depth.end == whole_depth);

                let mut left = (operands.left)(rows.clone(), depth.clone(), Rows { floats: copied, stride });
                // SAFETY: the chunk is within the left operand, and its sums are within this task's part of the result.
                unsafe {
                    if self.problem.rounds_left {
                        left = self.round(left, [rows.len(), depth.len()], rounded);
                    }
                    panels.multiply(left, [rows.len(), depth.len(), width], sums, sums_row, finish);
                    if depth.end == whole_depth {
                        if result_type != DataType::F32 {
                            let to = operands.result.cast::<u16>().add(offset);
                            narrow_rows(isa, result_type, sums, [rows.len(), width], to, operands.row_length);
                        }
                        let block = [first_row..first_row + rows.len(), first_column..first_column + width];
                        operands.epilogue.hand_over(operands.result, result_type.size(), operands.row_length, block);
                    }
                }
            }
        }
    }

    /// A block of the right operand, which must have it, packed into `scratch` if need be.
    unsafe fn panels(
        &self,
        right: Matrix,
        depth: &Range<usize>,
        columns: &Range<usize>,
        scratch: &mut [f32],
    ) -> Panels {
        let Problem { isa, format, .. } = self.problem;
        let block = right.at(depth.start, columns.start);
        match self.problem.right {
            RightSource::Packed => {
                let packing = Packing { isa, format, depth: self.problem.depth, columns: self.problem.columns };
                packing.panels(right.start).at(depth.start, columns.start)
            }
            RightSource::InPlace => {
                debug_assert!(columns.len().is_multiple_of(lanes(isa)));
                Panels::in_place(isa, block)
            }
            RightSource::Strided => {
                let packing = Packing { isa, format, depth: depth.len(), columns: columns.len() };
                // SAFETY: the caller says that the block is there.
                unsafe { packing.pack(block, bytemuck::cast_slice_mut(scratch)) }
            }
        }
    }

    /// Rounds rows of `f32`, which `left` must have, to `bf16`: in pairs if the panels are, or else still as `f32`.
    unsafe fn round(&self, left: Matrix, [rows, depth]: [usize; 2], to: &mut [f32]) -> Matrix {
        let in_pairs = self.problem.format == Format::Pairs;
        let stride =
            if in_pairs { (self.block_depth.div_ceil(2 * MAX_LANES) | 1) * MAX_LANES } else { self.left_stride() };
        for (row, to) in to.chunks_exact_mut(stride).take(rows).enumerate().filter(|_| depth > 0) {
            // SAFETY: the caller says that the row is there. Pairs are chosen only where there are bf16 instructions.
            unsafe {
                let from = std::slice::from_raw_parts(left.at(row, 0).start.cast::<f32>(), depth);
                #[cfg(target_arch = "x86_64")]
                if in_pairs {
                    round_to_pairs(from, to);
                    continue;
                }
                vectorised!(self.problem.isa, V => for (to, &from) in to.iter_mut().zip(from) {
                    *to = bf16::narrow(from).widen();
                });
            }
        }
        Matrix::rows(to.as_ptr(), stride)
    }
}

/// Rounds `from` to `bf16`, and fills up the last vector of `to` with zeros.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn round_to_pairs(from: &[f32], to: &mut [f32]) {
    use crate::vector::{Avx512, Vector};
    use std::arch::x86_64::{__m512bh, _mm512_cvtne2ps_pbh};
    for (from, to) in from.chunks(32).zip(to.chunks_exact_mut(16)) {
        let (low, high) = from.split_at(from.len().min(16));
        // SAFETY: each load stays in its half, and `to` is one vector long.
        unsafe {
            let (low, high) =
                (Avx512::load_first(low.as_ptr(), low.len()), Avx512::load_first(high.as_ptr(), high.len()));
            to.as_mut_ptr().cast::<__m512bh>().write_unaligned(_mm512_cvtne2ps_pbh(high.0, low.0));
        }
    }
}

/// Rounds contiguous rows of sums to rows of `f16` or `bf16` that are `stride` apart. Both must have that size.
unsafe fn narrow_rows(
    isa: Isa,
    data_type: DataType,
    sums: *const f32,
    [rows, width]: [usize; 2],
    to: *mut u16,
    stride: usize,
) {
    for row in 0..rows {
        // SAFETY: the caller says that both rows are there.
        unsafe {
            let (from, to) = (std::slice::from_raw_parts(sums.add(row * width), width), to.add(row * stride));
            if data_type == DataType::F16 {
                std::slice::from_raw_parts_mut(to.cast::<f16>(), width).convert_from_f32_slice(from);
            } else {
                vectorised!(isa, V => for (index, &sum) in from.iter().enumerate() {
                    to.cast::<bf16>().add(index).write(bf16::narrow(sum));
                });
            }
        }
    }
}
