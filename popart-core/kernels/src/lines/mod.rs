//! Functions of whole lines along one axis: softmax, layer and RMS normalisation, scans, argsort, top-k, argmax and argmin.
//!
//! Each is written for contiguous rows of a working type. Other types, and axes that `columns` doesn't have, are
//! first converted to that in scratch space, and converted back afterwards.

mod columns;
pub(crate) mod extreme;
mod function;
mod normalize;
mod scan;
mod sort;
#[cfg(test)]
mod tests;
mod tile;

pub use function::LineFunction;
pub(crate) use sort::Ranked;

use crate::map::Map;
use crate::matmul::{Epilogue, OutputBlock};
use crate::number::{with_working_type, working_type};
use crate::scratch::{bytes_for, elements, elements_mut, take, zip_rows};
use crate::size::product;
use crate::vector::vectorised;
use crate::{DataType, Isa, Layout, ThreadPool};
use columns::Columns;

/// The fewest elements that are worth handing to another thread. An epilogue finds them in L1.
const MIN_TASK_ELEMENTS: usize = 4 << 10;
/// The fewest tasks that are worth waking another thread for.
const MIN_TASKS: usize = 4;
/// The most threads that sort at once, each in scratch space of its own.
const MAX_SORTERS: usize = 64;

/// What is done to a group of rows, given the number of its first, its results and scratch space.
type GroupWork<'a> = dyn Fn(usize, &mut [u8], &mut [u8]) + Sync + 'a;

/// A planned [`LineFunction`].
#[derive(Clone, Debug)]
pub struct Lines {
    function: LineFunction,
    lines: usize,
    from: WorkingRows,
    to: WorkingRows,
    /// What computes it in place of the rows.
    columns: Option<Columns>,
}

/// The operand or the result, as rows of a working type.
#[derive(Clone, Debug)]
struct WorkingRows {
    data_type: DataType,
    length: usize,
    /// Between these rows, which are then in scratch space, and the tensor.
    conversion: Option<Map>,
}

impl WorkingRows {
    fn bytes(&self, lines: usize) -> usize {
        lines * self.length * self.data_type.size()
    }

    fn scratch_bytes(&self, lines: usize) -> usize {
        if self.conversion.is_some() { self.bytes(lines) } else { 0 }
    }
}

impl Lines {
    /// Plans a function along one axis of a contiguous tensor. Softmax and normalising take only floats.
    pub fn new(function: LineFunction, data_type: DataType, shape: &[usize], axis: usize, isa: Isa) -> Self {
        let (outer, inner) = (shape[..axis].iter().product(), shape[axis + 1..].iter().product());
        let (working, length) = (working_type(data_type), shape[axis]);
        let (result_type, result_working, result_length) = match function {
            LineFunction::ArgReduce { .. } => (DataType::I64, DataType::I64, 1),
            LineFunction::Sort { count, .. } => (DataType::I64, DataType::I64, count),
            _ => (data_type, working, length),
        };
        let columns = Columns::new(function, working, [outer, length, inner]);
        let convert = |from, shape: [usize; 3], to| {
            let view = Layout::contiguous(&shape).transposed(if columns.is_some() { &[0, 1, 2] } else { &[0, 2, 1] });
            (from != to || !view.is_contiguous()).then(|| Map::cast(from, &view, to, isa))
        };
        let from =
            WorkingRows { data_type: working, length, conversion: convert(data_type, [outer, length, inner], working) };
        let conversion = convert(result_working, [outer, inner, result_length], result_type);
        let to = WorkingRows { data_type: result_working, length: result_length, conversion };
        Self { function, lines: outer * inner, from, to, columns }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        let [from, to] = [&self.from, &self.to].map(|rows| bytes_for::<u8>(rows.scratch_bytes(self.lines)));
        from + to + self.lines.div_ceil(self.group()).min(MAX_SORTERS) * self.bytes_per_worker()
    }

    fn bytes_per_worker(&self) -> usize {
        let LineFunction::Sort { count, .. } = self.function else { return 0 };
        let entries = sort::entries_for(self.from.length, count);
        if self.has_narrow_entries() { bytes_for::<u64>(entries) } else { bytes_for::<u128>(entries) }
    }

    fn has_narrow_entries(&self) -> bool {
        sort::fit_together(self.from.data_type.size(), self.from.length)
    }

    /// The lines that a task takes.
    fn group(&self) -> usize {
        let least =
            if let LineFunction::Sort { .. } = self.function { MIN_TASK_ELEMENTS / 4 } else { MIN_TASK_ELEMENTS };
        if self.lines * self.from.length < MIN_TASKS * least {
            self.lines.max(1)
        } else {
            least.div_ceil(self.from.length)
        }
    }

    /// Computes the result, and then calls `then`, if it is given, on blocks that between them cover it once.
    pub fn run(
        &self,
        pool: &ThreadPool,
        input: &[u8],
        result: &mut [u8],
        mut scratch: &mut [u8],
        then: Option<&(dyn Fn(OutputBlock<'_>) + Sync)>,
    ) {
        let [converted, unconverted] =
            [&self.from, &self.to].map(|rows| take(&mut scratch, rows.scratch_bytes(self.lines)));
        let rows = self.from.conversion.as_ref().map_or(input, |conversion| {
            conversion.run(pool, input, converted);
            converted
        });
        let compute = |first: usize, to: &mut [u8], scratch: &mut [u8]| {
            let lines = to.len() / self.to.bytes(1);
            self.compute(pool.isa(), &rows[self.from.bytes(first)..][..self.from.bytes(lines)], to, scratch);
        };
        let computed = if self.to.conversion.is_some() { &mut *unconverted } else { &mut *result };
        match &self.columns {
            Some(columns) => columns.run(pool, rows, computed),
            None if self.to.conversion.is_none() => return self.in_groups(pool, computed, scratch, &compute, then),
            None => self.in_groups(pool, computed, scratch, &compute, None),
        }
        self.to.conversion.iter().for_each(|conversion| conversion.run(pool, unconverted, result));
        if then.is_some() {
            self.in_groups(pool, result, scratch, &|_, _, _| {}, then);
        }
    }

    /// Calls `work` on each group of rows of `result`, and hands the group to `then`.
    fn in_groups(
        &self,
        pool: &ThreadPool,
        result: &mut [u8],
        scratch: &mut [u8],
        work: &GroupWork<'_>,
        then: Option<&(dyn Fn(OutputBlock<'_>) + Sync)>,
    ) {
        // Otherwise a block's segments would reach into another task's rows.
        assert!(result.len().is_multiple_of(product([self.lines, self.to.length])), "the result has the wrong size");
        let Some(row_bytes) = result.len().checked_div(self.lines) else { return };
        let (group, length, epilogue) = (self.group(), self.to.length, Epilogue { then, ..Epilogue::default() });
        pool.chunks_with_scratch(result, group * row_bytes, scratch, self.bytes_per_worker(), |task, rows, scratch| {
            let first = task * group;
            work(first, rows, scratch);
            let block = [first..first + rows.len() / row_bytes, 0..length];
            // SAFETY: the block is exactly this task's rows.
            unsafe {
                epilogue.call_hook(rows.as_mut_ptr().wrapping_sub(first * row_bytes), row_bytes / length, length, block)
            };
        });
    }

    fn compute(&self, isa: Isa, from: &[u8], to: &mut [u8], scratch: &mut [u8]) {
        let (data_type, length) = (self.from.data_type, self.from.length);
        match self.function {
            LineFunction::Softmax { log } => normalize::softmax(isa, data_type, from, to, length, log),
            LineFunction::Normalize { epsilon, centre } => {
                normalize::normalize(isa, data_type, from, to, length, epsilon, centre)
            }
            LineFunction::Scan(scan) => with_working_type!(data_type, T => {
                zip_rows::<T, T>(from, to, length).for_each(|(from, to)| scan::scan_row(scan, from, to));
            }),
            // SAFETY: there is an `Isa`.
            LineFunction::ArgReduce { largest, last } => unsafe {
                with_working_type!(data_type, T => vectorised!(isa, V => {
                    for (line, to) in elements_mut::<i64>(to).iter_mut().enumerate() {
                        *to = extreme::of_row(&elements::<T>(from)[line * length..][..length], largest, last) as i64;
                    }
                }))
            },
            // SAFETY: there is an `Isa`.
            LineFunction::Sort { descending, count } => unsafe {
                with_working_type!(data_type, T => vectorised!(isa, V => {
                    for (row, to) in elements::<T>(from).chunks_exact(length).zip(elements_mut(to).chunks_exact_mut(count)) {
                        match size_of::<T>() == size_of::<u32>() && self.has_narrow_entries() {
                            true => sort::sort::<T, u64>(row, to, descending, elements_mut(scratch)),
                            false => sort::sort::<T, u128>(row, to, descending, elements_mut(scratch)),
                        }
                    }
                }))
            },
        }
    }
}
