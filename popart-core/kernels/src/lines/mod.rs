//! Functions of whole lines along one axis: softmax, layer and RMS normalisation, scans, argsort, argmax and argmin.
//!
//! Each is written for contiguous rows of a working type. Other types and axes are first converted to that in scratch
//! space, and converted back afterwards, unless `columns` has them.

mod columns;
mod function;
mod normalize;
mod sort;
#[cfg(test)]
mod tests;

pub use function::LineFunction;
pub(crate) use sort::Ranked;

use crate::function::Reduction;
use crate::map::Map;
use crate::matmul::{Epilogue, OutputBlock};
use crate::number::{Sum, with_reduction, with_working_type, working_type};
use crate::scratch::{bytes_for, elements, elements_mut, take, zip_rows};
use crate::size::product;
use crate::vector::vectorised;
use crate::{DataType, Isa, Layout, ThreadPool};
use columns::Columns;

/// The fewest elements that are worth handing to another thread. An epilogue finds them in L1.
const MIN_TASK_ELEMENTS: usize = 4 << 10;
/// The fewest tasks that are worth waking another thread for.
const MIN_TASKS: usize = 4;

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
            LineFunction::Sort { .. } => (DataType::I64, DataType::I64, length),
            _ => (data_type, working, length),
        };
        let columns = Columns::new(function, data_type, [outer, length, inner]);
        let convert = |from, shape: [usize; 3], to| {
            let view = Layout::contiguous(&shape).transposed(&[0, 2, 1]);
            (columns.is_none() && (from != to || !view.is_contiguous())).then(|| Map::cast(from, &view, to, isa))
        };
        let from =
            WorkingRows { data_type: working, length, conversion: convert(data_type, [outer, length, inner], working) };
        let conversion = convert(result_working, [outer, inner, result_length], result_type);
        let to = WorkingRows { data_type: result_working, length: result_length, conversion };
        Self { function, lines: outer * inner, from, to, columns }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        bytes_for::<u8>(self.from.scratch_bytes(self.lines)) + bytes_for::<u8>(self.to.scratch_bytes(self.lines))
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
        let compute = |first: usize, to: &mut [u8]| {
            let lines = to.len() / self.to.bytes(1);
            self.compute(pool.isa(), &rows[self.from.bytes(first)..][..self.from.bytes(lines)], to);
        };
        match (&self.columns, &self.to.conversion) {
            (None, None) => return self.in_groups(pool, result, &compute, then),
            (None, Some(conversion)) => {
                self.in_groups(pool, unconverted, &compute, None);
                conversion.run(pool, unconverted, result);
            }
            (Some(columns), _) => columns.run(pool, input, result),
        }
        if then.is_some() {
            self.in_groups(pool, result, &|_, _| {}, then);
        }
    }

    /// Calls `work` on each group of rows of `result`, after the number of its first, and hands the group to `then`.
    fn in_groups(
        &self,
        pool: &ThreadPool,
        result: &mut [u8],
        work: &(dyn Fn(usize, &mut [u8]) + Sync),
        then: Option<&(dyn Fn(OutputBlock<'_>) + Sync)>,
    ) {
        // Otherwise a block's segments would reach into another task's rows.
        assert!(result.len().is_multiple_of(product([self.lines, self.to.length])), "the result has the wrong size");
        let Some(row_bytes) = result.len().checked_div(self.lines) else { return };
        let group = MIN_TASK_ELEMENTS.div_ceil(self.from.length.max(1));
        let group = if self.lines * self.from.length < MIN_TASKS * MIN_TASK_ELEMENTS { self.lines } else { group };
        let (length, epilogue) = (self.to.length, Epilogue { then, ..Epilogue::default() });
        pool.chunks(result, group * row_bytes, |task, rows| {
            let first = task * group;
            work(first, rows);
            let block = [first..first + rows.len() / row_bytes, 0..length];
            // SAFETY: the block is exactly this task's rows.
            unsafe {
                epilogue.call_hook(rows.as_mut_ptr().wrapping_sub(first * row_bytes), row_bytes / length, length, block)
            };
        });
    }

    fn compute(&self, isa: Isa, from: &[u8], to: &mut [u8]) {
        let (data_type, length) = (self.from.data_type, self.from.length);
        match self.function {
            LineFunction::Softmax { log } => normalize::softmax(isa, data_type, from, to, length, log),
            LineFunction::Normalize { epsilon, centre } => {
                normalize::normalize(isa, data_type, from, to, length, epsilon, centre)
            }
            // In `f32`, rounding errors would add up along the line.
            LineFunction::Scan(reduction) if data_type == DataType::F32 => {
                zip_rows(from, to, length).for_each(|(from, to)| scan(reduction, from, to, |sum: f64| sum as f32));
            }
            LineFunction::Scan(reduction) => with_working_type!(data_type, T => {
                zip_rows::<T, T>(from, to, length).for_each(|(from, to)| scan(reduction, from, to, |sum: T| sum));
            }),
            LineFunction::ArgReduce { largest, last } => {
                #[inline(always)]
                fn locate<T: sort::Ranked>(from: &[T], to: &mut [i64], length: usize, largest: bool, last: bool) {
                    for (line, to) in to.iter_mut().enumerate() {
                        *to = sort::arg_reduce(&from[line * length..][..length], largest, last) as i64;
                    }
                }
                if data_type == DataType::F32 {
                    // SAFETY: there is an `Isa`.
                    unsafe {
                        vectorised!(isa, _V => locate::<f32>(elements(from), elements_mut(to), length, largest, last))
                    }
                } else {
                    with_working_type!(data_type, T => locate::<T>(elements(from), elements_mut(to), length, largest, last));
                }
            }
            LineFunction::Sort { descending } => with_working_type!(data_type, T => {
                zip_rows::<T, u64>(from, to, length).for_each(|(from, to)| sort::sort(from, to, descending));
            }),
        }
    }
}

/// A scan whose running value is an `S`.
fn scan<T: Copy, S: Sum + From<T>>(reduction: Reduction, from: &[T], to: &mut [T], round: impl Fn(S) -> T) {
    with_reduction!(reduction, S, (mut sum, combine) => for (&x, to) in from.iter().zip(to) {
        sum = combine(sum, S::from(x));
        *to = round(sum);
    });
}
