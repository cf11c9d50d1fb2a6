//! The outer loops of GEMM: tasks for threads, and the cache blocking of Goto and van de Geijn within each.
//!
//! A task is a rectangle of the result. It goes through the inner dimension KC at a time, packs that block of the right
//! operand if need be, and multiplies it by MC rows of the left operand at a time. Only KC decides the order of any
//! sum, and it doesn't depend on the number of threads.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::epilogue::Epilogue;
use super::macrokernel::Panels;
use super::matrix::Matrix;
use super::microkernel::{Destination, LeftBlock, MR};
use super::packing::{Packer, RightBlock, RightSource};
use super::panels::{Format, PackedLayout, panel_width};
use super::rounding::narrow_rows;
use crate::partition::{MIN_TASK_WORK, TASKS_PER_THREAD, even_part, parts};
use crate::scratch::{bytes_for, take};
use crate::vector::MAX_LANES;
use crate::{DataType, ThreadPool};

/// The most rows in a block of the left operand.
pub const MAX_MC: usize = 24 * MR;
/// The most elements in that block, which stays in L2.
const LEFT_BLOCK_ELEMENTS: usize = 100 << 10;
/// With this many rows each, threads split a prepacked GEMM by rows, unless it is flat. Each then reads all the weights,
/// but finds its rows in its own cache from one GEMM to the next.
const MIN_THREAD_ROWS: usize = 4 * MR;
/// The most elements of a prepacked `f32` panel in a block. The larger KC is, the less often sums leave registers.
const PANEL_ELEMENTS: usize = 32 << 10;
/// The largest KC for other right operands.
const MAX_KC: usize = 512;
/// KC for a large operand that is read in place, where each row of the block is a separate stream from memory.
const STREAMED_KC: usize = 16;
/// The most elements in a block that a task packs: about the size of L2.
const RIGHT_BLOCK_ELEMENTS: usize = 128 << 10;
/// The most elements in a block of the result, so that they are still in cache for the epilogue.
const RESULT_ELEMENTS: usize = 64 << 10;

/// A batch of GEMMs of one size.
#[derive(Clone, Copy, Debug)]
pub struct GemmSpec {
    pub batches: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// Blocks of the inner dimension start at multiples of this.
    pub depth_unit: usize,
    pub packer: Packer,
    pub result: DataType,
}

/// The operands of one GEMM of a batch.
pub struct GemmOperands<'a> {
    pub left: LeftSource<'a>,
    pub right: RightOperand<'a>,
    /// The whole batch's result, as one matrix with rows of `row_length`.
    pub result: *mut u8,
    pub row_length: usize,
    /// The row and column at which this product's result starts.
    pub corner: [usize; 2],
    pub epilogue: &'a Epilogue<'a>,
}

/// Where a task finds the left operand.
pub enum LeftSource<'a> {
    Matrix(Matrix),
    Windows(&'a Windows<'a>),
}

/// Where a task finds the right operand.
#[derive(Clone, Copy)]
pub enum RightOperand<'a> {
    /// If it is prepacked, only its start is used.
    Matrix(Matrix),
    /// It is packed a block at a time.
    Encoded(Decoder<'a>),
}

/// Writes some rows and columns of a right operand as panels of `f32`.
pub type Decoder<'a> = &'a dyn Fn([&Range<usize>; 2], &mut [f32]);

/// Describes some rows and columns of an implicit GEMM's left operand. It may fill the table as their indirection
/// buffer.
type Windows<'a> = dyn Fn(Range<usize>, Range<usize>, &mut [usize]) -> LeftBlock + 'a;

/// A rectangle of one product's result.
pub struct Task {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// The blocking of a [`GemmSpec`].
#[derive(Clone, Debug)]
pub struct Gemm {
    pub spec: GemmSpec,
    kc: usize,
    task_rows: usize,
    task_columns: usize,
    /// Whether consecutive tasks share their rows, and not their columns.
    by_rows: bool,
    workers: usize,
}

impl Gemm {
    pub fn new(spec: GemmSpec, threads: usize) -> Self {
        let GemmSpec { batches, rows, depth, columns, depth_unit, packer, .. } = spec;
        let (right, width) = (packer.right, panel_width(packer.isa));
        let streams = right == RightSource::InPlace && depth * columns > RIGHT_BLOCK_ELEMENTS;
        // A right operand that takes no scratch space and is read only once can have much deeper blocks.
        let kc = match right {
            RightSource::Prepacked if rows <= MR => even_part(depth, 8 * MAX_KC, depth_unit),
            RightSource::Prepacked if packer.format == Format::F32 => {
                even_part(depth, PANEL_ELEMENTS / width, depth_unit)
            }
            RightSource::Rows | RightSource::Columns => even_part(depth, 8 * MAX_KC, depth_unit),
            _ => even_part(depth, if streams { STREAMED_KC } else { MAX_KC }, depth_unit),
        };
        let mc = (LEFT_BLOCK_ELEMENTS / kc).clamp(MIN_THREAD_ROWS, MAX_MC);
        // A task that packs takes many blocks of rows, to amortise the packing.
        let (max_rows, max_columns) = match right {
            RightSource::PerBlock => (8 * MAX_MC, RIGHT_BLOCK_ELEMENTS / kc.max(MAX_KC / 4)),
            _ => (mc, RESULT_ELEMENTS / rows.clamp(16, mc)),
        };
        // A narrow result is summed in `f32` scratch space first, which this bounds.
        let max_rows = if spec.result == DataType::F32 { max_rows } else { max_rows.min(2 * MAX_MC) };
        let (mut row_parts, mut column_parts) = (rows.div_ceil(max_rows), columns.div_ceil(max_columns));

        // Reading an operand from memory takes about as long as multiplying by a tile's worth of rows. Weights always are that
        // far away, and each core brings bandwidth of its own.
        let least_rows = if right == RightSource::Prepacked { 3 * MR } else { MR };
        let work =
            batches.saturating_mul(rows.max(least_rows)).saturating_mul(depth * columns.next_multiple_of(MAX_LANES));
        let workers = threads.min(work / MIN_TASK_WORK).max(1);
        // Tasks that share an operand each pack it, so then there are no spare tasks for balancing the load.
        let repeats_copies = right == RightSource::PerBlock || packer.copies_left || packer.rounds_left;
        let wanted = if workers == 1 || repeats_copies || right == RightSource::Rows {
            workers
        } else {
            workers * TASKS_PER_THREAD
        };
        // With one block of rows and far more columns, the weights are the larger operand, so no two tasks share a panel.
        let is_flat = batches == 1 && rows <= MAX_MC && columns >= 2 * rows.max(workers * width);
        let by_columns = right == RightSource::Prepacked && is_flat;
        let by_rows = right == RightSource::Prepacked && !is_flat && rows >= workers * MIN_THREAD_ROWS;
        let wanted = if by_columns { wanted.min(columns.div_ceil(width)) } else { wanted };
        let is_enough = |tasks: usize| tasks >= wanted && (tasks.is_multiple_of(workers) || tasks >= 8 * workers);
        if by_rows && batches == 1 {
            row_parts = row_parts.next_multiple_of(workers);
        }
        // Split the longer side until there are enough tasks, keeping at least a whole tile in each.
        while rows * columns > 0 && batches > 0 && !is_enough(batches * row_parts * column_parts) {
            let (task_height, task_width) = (rows / row_parts, columns / column_parts);
            match (task_height >= 2 * MR, task_width >= 2 * width) {
                (true, wide) if !wide || (task_height > task_width && !by_columns) => row_parts += 1,
                (_, true) => column_parts += 1,
                _ => break,
            }
        }
        let task_rows = rows.div_ceil(row_parts.max(1)).max(1);
        let task_columns = columns.div_ceil(column_parts.max(1)).max(1).next_multiple_of(width);
        Self { spec, kc, task_rows, task_columns, by_rows: by_rows || rows > columns, workers }
    }

    /// The blocking for quantised panels, whose words cost about as much as floats do. Their kernels go through the whole
    /// depth at once, and no task has more than [`MAX_MC`] rows.
    pub fn of_words(batches: usize, rows: usize, layout: PackedLayout, threads: usize) -> Self {
        let PackedLayout { isa, format, depth, columns } = layout;
        let packer = Packer::prepacked(isa, format);
        Self::new(GemmSpec { batches, rows, depth, columns, depth_unit: depth, packer, result: DataType::F32 }, threads)
    }

    /// Shares out the tasks of a GEMM that needs no scratch space, but for limiting the workers.
    pub fn for_each_task(&self, pool: &ThreadPool, scratch: &mut [u8], work: impl Fn(Task) + Sync) {
        let scratch = &mut scratch[..self.scratch_bytes()];
        pool.run_with_scratch(self.task_count(), scratch, self.worker_bytes(), |task, _| work(self.task(task)));
    }

    fn grid(&self) -> [usize; 2] {
        [self.spec.rows.div_ceil(self.task_rows), self.spec.columns.div_ceil(self.task_columns)]
    }

    pub fn task_count(&self) -> usize {
        self.spec.batches * self.grid()[0] * self.grid()[1]
    }

    /// Consecutive tasks tend to share a thread.
    pub fn task(&self, index: usize) -> Task {
        let ([down, across], GemmSpec { rows, columns, .. }) = (self.grid(), self.spec);
        let (batch, index) = (index / (down * across), index % (down * across));
        let (row, column) = if self.by_rows { (index / across, index % across) } else { (index % down, index / down) };
        let (row, column) = (row * self.task_rows, column * self.task_columns);
        let rows = row..rows.min(row + self.task_rows);
        Task { batch, rows, columns: column..columns.min(column + self.task_columns) }
    }

    /// The `f32`s of scratch space for the left operand, the right operand and the sums.
    fn scratch_parts(&self) -> [usize; 3] {
        let spec = &self.spec;
        [
            spec.packer.left_scratch([self.task_rows.min(MAX_MC), self.kc]),
            spec.packer.right_scratch([self.kc, self.task_columns]),
            if spec.result == DataType::F32 { 0 } else { self.task_rows * self.task_columns },
        ]
    }

    /// The scratch bytes that each worker needs. Never zero, so that scratch space can limit how many there are.
    pub fn worker_bytes(&self) -> usize {
        self.scratch_parts().map(bytes_for::<f32>).iter().sum::<usize>().max(bytes_for::<f32>(1))
    }

    /// The scratch bytes of all workers.
    pub fn scratch_bytes(&self) -> usize {
        self.workers * self.worker_bytes()
    }

    /// Computes a task.
    ///
    /// # Safety
    /// The operands and the epilogue must have the spec's sizes, and nothing else may use the task's part of the
    /// result.
    pub unsafe fn run(&self, task: &Task, operands: &GemmOperands<'_>, mut scratch: &mut [u8]) {
        let GemmSpec { packer, depth: whole_depth, result: result_type, .. } = self.spec;
        let [copied, packed, wide] = self.scratch_parts().map(|count| take::<f32>(&mut scratch, count));
        let (mut table, width) = (MaybeUninit::uninit(), task.columns.len());
        let first_column = operands.corner[1] + task.columns.start;
        for depth in parts(0..whole_depth, self.kc) {
            // SAFETY: the block is within the right operand.
            let right = unsafe { self.right(operands.right, &depth, &task.columns, packed) };
            for rows in parts(task.rows.clone(), even_part(task.rows.len(), MAX_MC, MR)) {
                let first_row = operands.corner[0] + rows.start;
                let offset = first_row * operands.row_length + first_column;
                // Sums stay `f32` until the last block of the inner dimension.
                let (start, stride) = match result_type {
                    DataType::F32 => (operands.result.cast::<f32>().wrapping_add(offset), operands.row_length),
                    _ => (wide[(rows.start - task.rows.start) * width..].as_mut_ptr(), width),
                };
                let mut to =
                    Destination { start, stride, post_ops: operands.epilogue.post_ops().at(offset, first_column) };
                // The bias and the addend go in with the first block, and the clamp waits for the last.
                if depth.start > 0 {
                    to = to.accumulating();
                }
                to.post_ops.clamp = to.post_ops.clamp.filter(|_| depth.end == whole_depth);

                // SAFETY: the block is within the left operand, and its sums are within this task's part of the result.
                unsafe {
                    let left = match operands.left {
                        LeftSource::Matrix(matrix) => {
                            packer.pack_left(matrix.at(rows.start, depth.start), [rows.len(), depth.len()], copied)
                        }
                        LeftSource::Windows(windows) => windows(rows.clone(), depth.clone(), table.write([0; MAX_MC])),
                    };
                    right.multiply(left, [rows.len(), depth.len(), width], to);
                    if depth.end == whole_depth {
                        if result_type != DataType::F32 {
                            let (halves, size) = (operands.result.cast::<u16>().add(offset), [rows.len(), width]);
                            narrow_rows(packer.isa, result_type, start, size, halves, operands.row_length);
                        }
                        let block = [first_row..first_row + rows.len(), first_column..first_column + width];
                        operands.epilogue.call_hook(operands.result, result_type.size(), operands.row_length, block);
                    }
                }
            }
        }
    }

    /// A block of the right operand, packed into `scratch` if need be.
    ///
    /// # Safety
    /// `right` must be the spec's right operand, and the ranges must lie within it.
    unsafe fn right(
        &self,
        right: RightOperand<'_>,
        depth: &Range<usize>,
        columns: &Range<usize>,
        scratch: &mut [f32],
    ) -> RightBlock {
        let packer @ Packer { isa, format, .. } = self.spec.packer;
        let right = match right {
            RightOperand::Matrix(matrix) => matrix,
            RightOperand::Encoded(decode) => {
                decode([depth, columns], scratch);
                let layout = PackedLayout { isa, format, depth: depth.len(), columns: columns.len() };
                return RightBlock::Panels(Panels::packed(layout, scratch.as_ptr().cast()));
            }
        };
        if packer.right != RightSource::Prepacked {
            let size = [depth.len(), columns.len()];
            // SAFETY: the caller says that the block is there.
            return unsafe { packer.pack_right(right.at(depth.start, columns.start), size, scratch) };
        }
        let layout = PackedLayout { isa, format, depth: self.spec.depth, columns: self.spec.columns };
        let all = Panels::packed(layout, right.start);
        // What to prefetch: the next block down, or else the top of the next task's columns.
        let next = match depth.end < self.spec.depth {
            true => all.at(depth.end, columns.start),
            false => all.at(0, columns.end % self.spec.columns),
        };
        RightBlock::Panels(all.at(depth.start, columns.start).with_next(next))
    }
}
