//! Reductions over any axes of what a [`Formula`] computes.
//!
//! A long reduction is cut into parts by its shape alone, and the parts are combined in order, so the result doesn't
//! depend on the number of threads. Sums of `f32` use blocked summation: short sums in `f32` are added up in `f64`.

mod fold;

use std::ops::Range;

pub(crate) use fold::fold_line;

use crate::function::{Function, Reduction};
use crate::map::{Formula, Frame, Map, Source, Value};
use crate::number::{with_reduction, with_working_type, working_type};
use crate::partition::part_start;
use crate::scratch::{bytes_for, elements, elements_mut};
use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::vectorised;
use crate::{DataType, Isa, Layout, ThreadPool};

/// The most elements that are read at a time.
const CHUNK: usize = 2048;
/// The fewest elements that are worth handing to another thread.
const MIN_TASK_ELEMENTS: usize = 32 << 10;
/// A reduction is cut into parts until there are about this many tasks.
const TARGET_TASKS: usize = 64;

/// How many terms an `f32` sum takes before it is moved into [`WideSums`].
const FLUSH_TERMS: usize = 32;

/// A longer product is taken in `f64`. Near 1, the rounding errors of `f32` lean one way, and so add up.
const MAX_F32_FACTORS: usize = 1 << 10;

/// A planned reduction.
#[derive(Clone, Debug)]
pub struct Reduce {
    source: Map,
    reducer: Reducer,
    /// For each result, the number of the first source element that it combines.
    kept: Layout,
    /// The offsets from there of all the elements that it combines.
    reduced: Layout,
    /// The innermost reduced axis is the rows of contiguous matrices: how many of those follow one another, and their width.
    matrices: usize,
    width: usize,
    parts: usize,
    results_per_task: usize,
    /// Makes the result out of scratch space, unless it can be computed where it belongs.
    final_cast: Option<Map>,
}

/// A reduction on bytes that hold a working type.
#[derive(Clone, Copy, Debug)]
struct Reducer {
    reduction: Reduction,
    data_type: DataType,
    isa: Isa,
    /// The identity of `Max` or `Min`, for a type that is narrower than the integer that it is combined as.
    limit: Option<i64>,
}

impl Reduce {
    /// Plans to reduce some axes of a value, taken to have `shape`. The formula must have no outputs and no root.
    pub fn new(reduction: Reduction, mut formula: Formula, value: Value, shape: &[usize], axes: &[usize]) -> Self {
        assert_eq!(product(shape.iter().copied()), formula.length, "the shape has the wrong number of elements");
        let is_long = product(axes.iter().map(|&axis| shape[axis])) > MAX_F32_FACTORS;
        let (isa, data_type) = match working_type(value.data_type()) {
            DataType::F32 if reduction == Reduction::Product && is_long => (formula.isa, DataType::F64),
            working => (formula.isa, working),
        };
        let wide = formula.apply(Function::Cast(data_type), &[value]);
        formula.output_to_root(wide);
        let (reduced, kept): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|axis| axes.contains(axis));
        let [kept, reduced] = [kept, reduced].map(|axes| Layout::contiguous(shape).transposed(&axes).merged());

        let (results, length) = (kept.count(), reduced.count());
        let rows = reduced.inner();
        let width = if rows.length > 1 { rows.stride.unsigned_abs() } else { kept.inner().length }.max(1);
        let batch = kept.axes.iter().find(|axis| axis.stride.unsigned_abs() == rows.length * width);
        let matrices = batch.filter(|_| rows.length > 1).map_or(1, |axis| axis.length);
        // A task needs enough results to fill a chunk.
        let together = (CHUNK / (rows.length * width).max(1)).clamp(1, matrices.max(1));
        let results_per_task =
            (MIN_TASK_ELEMENTS / length.max(1)).max(1).next_multiple_of((together * width).min(CHUNK));
        let parts = (TARGET_TASKS / results.div_ceil(results_per_task).max(1))
            .min(length.saturating_mul(results_per_task.min(results)) / MIN_TASK_ELEMENTS)
            .max(1);
        let final_cast = (parts > 1 || data_type != value.data_type())
            .then(|| Map::cast(data_type, &Layout::contiguous(&[results]), value.data_type(), isa));
        let reducer = Reducer { reduction, data_type, isa, limit: limit(reduction, value.data_type()) };
        Self { source: Map::new(formula), reducer, kept, reduced, matrices, width, parts, results_per_task, final_cast }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        if self.final_cast.is_some() { bytes_for::<u8>(self.sums_bytes()) } else { 0 }
    }

    fn result_bytes(&self) -> usize {
        product([self.kept.count(), self.reducer.data_type.size()])
    }

    /// The results of all parts.
    fn sums_bytes(&self) -> usize {
        product([self.parts, self.result_bytes()])
    }

    /// Computes the result from the formula's inputs.
    pub fn run<'a>(
        &'a self,
        pool: &ThreadPool,
        inputs: impl IntoIterator<Item = &'a [u8]>,
        result: &mut [u8],
        scratch: &mut [u8],
    ) {
        self.run_bound(pool, &self.source.bind(inputs.into_iter().map(Source::Bytes), []), result, scratch);
    }

    /// The part of [`Self::run`] that isn't generic, so that it is compiled in this crate, with optimisation.
    fn run_bound(&self, pool: &ThreadPool, source: &crate::map::Bound<'_>, result: &mut [u8], scratch: &mut [u8]) {
        let (results, length, size) = (self.kept.count(), self.reduced.count(), self.reducer.data_type.size());
        let groups = results.div_ceil(self.results_per_task);
        let sums = if self.final_cast.is_some() { &mut *scratch } else { &mut *result };
        assert!(sums.len() >= self.sums_bytes(), "the result or the scratch space is too short");
        let sums = Disjoint::new(sums);
        pool.run(self.parts * groups, |task, _| {
            let (part, first) = (task / groups, task % groups * self.results_per_task);
            let count = self.results_per_task.min(results - first);
            // SAFETY: each task has its own results of its own part.
            let sums = unsafe { sums.slice((part * results + first) * size, count * size) };
            // A matrix that fits in a chunk isn't cut.
            let rows = self.reduced.inner().length;
            let unit = if rows * self.width <= CHUNK { rows.max(1) } else { 1 };
            let start = |part: usize| part_start(length / unit, self.parts, part) * unit;
            let span = start(part)..start(part + 1);
            source.with_frame(|frame| self.reduce_span(frame, first, span, sums));
        });
        if let Some(cast) = &self.final_cast {
            let (total, others) = scratch[..self.sums_bytes()].split_at_mut(self.result_bytes());
            if !others.is_empty() {
                self.reducer.fold(total, others, [self.parts - 1, results]);
            }
            cast.run(pool, total, result);
        }
    }

    /// Combines a span of the elements of each result from number `first` on.
    fn reduce_span(&self, frame: &mut Frame<'_>, mut first: usize, span: Range<usize>, mut sums: &mut [u8]) {
        let (size, mut buffer) = (self.reducer.data_type.size(), [0u64; CHUNK]);
        let buffer: &mut [u8] = bytemuck::cast_slice_mut(&mut buffer);
        let is_sum = self.reducer.reduction == Reduction::Sum && self.reducer.data_type == DataType::F32;
        let mut wide_sums = WideSums { totals: None, terms: 0, is_flushed: false };
        let together = CHUNK / (self.reduced.inner().length * self.width).max(1);
        while !sums.is_empty() {
            // What is read at a time is contiguous: a part of a row, some whole rows, or some whole matrices.
            let (left, matrix) = (sums.len() / size, first / self.width % self.matrices);
            let width = (self.width - first % self.width).min(left).min(CHUNK);
            let [matrices, most_rows] = match width == self.width {
                true => [together.min(self.matrices - matrix).min(left / width).max(1), CHUNK / width],
                false => [1, 1],
            };
            let (sums, start) =
                (sums.split_off_mut(..matrices * width * size).unwrap_or_default(), self.kept.offset_of(first));
            self.reducer.start(sums);
            self.reduced.for_each_segment(span.start, span.len(), |place, count| {
                for row in (0..count).step_by(most_rows) {
                    let rows = most_rows.min(count - row);
                    if is_sum {
                        wide_sums.make_room(sums, rows);
                    }
                    let values = frame.values(start + place + row * self.width, matrices * rows * width, buffer);
                    self.reducer.fold(sums, values, [rows, width]);
                }
            });
            wide_sums.finish(sums);
            first += matrices * width;
        }
    }
}

/// Moves `f32` sums into `f64` every few terms, so that a long sum's rounding errors don't add up.
struct WideSums {
    totals: Option<[f64; CHUNK]>,
    terms: usize,
    is_flushed: bool,
}

impl WideSums {
    /// Makes ready for more terms.
    #[inline(always)]
    fn make_room(&mut self, sums: &mut [u8], terms: usize) {
        if self.terms >= FLUSH_TERMS {
            let totals = self.totals.get_or_insert([0.0; CHUNK]);
            for (total, sum) in totals.iter_mut().zip(elements_mut::<f32>(sums)) {
                *total += f64::from(std::mem::take(sum));
            }
            (self.terms, self.is_flushed) = (0, true);
        }
        self.terms += terms;
    }

    /// Completes the sums, and makes ready for others.
    #[inline(always)]
    fn finish(&mut self, sums: &mut [u8]) {
        self.terms = 0;
        if let (true, Some(totals)) = (std::mem::take(&mut self.is_flushed), &mut self.totals) {
            for (total, sum) in totals.iter_mut().zip(elements_mut::<f32>(sums)) {
                *sum = (std::mem::take(total) + f64::from(*sum)) as f32;
            }
        }
    }
}

fn limit(reduction: Reduction, data_type: DataType) -> Option<i64> {
    let bits = 8 * data_type.size();
    let (min, max) = match data_type {
        DataType::Bool => (0, 1),
        DataType::U8 | DataType::U16 | DataType::U32 => (0, (1 << bits) - 1),
        DataType::I8 | DataType::I16 => (-1 << (bits - 1), (1 << (bits - 1)) - 1),
        _ => return None,
    };
    match reduction {
        Reduction::Max => Some(min),
        Reduction::Min => Some(max),
        Reduction::Sum | Reduction::Product => None,
    }
}

impl Reducer {
    /// Sets each sum to the identity.
    fn start(self, sums: &mut [u8]) {
        with_working_type!(self.data_type, T => {
            let identity = with_reduction!(self.reduction, T, (identity, _combine) => identity);
            #[allow(clippy::unnecessary_cast)]
            elements_mut::<T>(sums).fill(self.limit.map_or(identity, |limit| limit as T));
        });
    }

    /// Combines each column of some matrices of this shape into a sum of its own.
    fn fold(self, sums: &mut [u8], data: &[u8], shape: [usize; 2]) {
        with_working_type!(self.data_type, T => with_reduction!(self.reduction, T, (identity, combine) => {
            let (sums, data) = (elements_mut::<T>(sums), elements(data));
            // SAFETY: there is an `Isa`.
            unsafe { vectorised!(self.isa, V => fold::fold_columns(sums, data, shape, identity, combine)) }
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::tests::{any_shape, any_view, places};
    use crate::testing::{Aligned, fractions, pools, whole};

    fn reduce(pool: &ThreadPool, reduction: Reduction, input: (DataType, &Layout, &[u8]), axes: &[usize]) -> Aligned {
        let (data_type, view, bytes) = input;
        let mut formula = Formula::new(view.count(), pool.isa());
        let value = formula.input(data_type, view);
        let reduce = Reduce::new(reduction, formula, value, &view.shape(), axes);
        let mut result = Aligned::dirty(reduce.kept.count() * data_type.size());
        reduce.run(pool, [bytes], &mut result, &mut Aligned::dirty(reduce.scratch_bytes()));
        result
    }

    #[test]
    fn reductions_match_a_loop() {
        let (mut rng, pools) = (fastrand::Rng::with_seed(3), pools());
        for _ in 0..400 {
            let shape = any_shape(&mut rng);
            let axes: Vec<_> = (0..shape.len()).filter(|_| rng.bool()).collect();
            let data_type = [DataType::F32, DataType::F32, DataType::F64, DataType::BF16, DataType::I64, DataType::I32]
                [rng.usize(..6)];
            let view = if rng.bool() { Layout::contiguous(&shape) } else { any_view(&mut rng, &shape, true) };
            let mut values = whole(&mut rng, view.extent());
            let [lowest, highest] = match data_type {
                DataType::I32 => [i32::MIN, i32::MAX].map(f64::from),
                _ => [f64::NEG_INFINITY, f64::INFINITY],
            };
            let (reduction, identity, combine): (_, _, fn(f64, f64) -> f64) = match rng.u8(..4) {
                0 => (Reduction::Max, lowest, f64::max),
                1 => (Reduction::Min, highest, f64::min),
                2 => (Reduction::Product, 1.0, |a, b| a * b),
                _ => (Reduction::Sum, 0.0, |a, b| a + b),
            };
            if reduction == Reduction::Product {
                values.iter_mut().for_each(|value| *value = value.signum());
            }
            let kept: Vec<_> =
                (0..shape.len()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }).collect();
            let mut expected = vec![identity; kept.iter().product()];
            for (from, to) in places(&view).into_iter().zip(places(&Layout::contiguous(&kept).broadcast(&shape))) {
                expected[to] = combine(expected[to], values[from]);
            }
            let (input, expected) = (Aligned::of(data_type, &values), Aligned::of(data_type, &expected));
            for pool in &pools {
                let result = reduce(pool, reduction, (data_type, &view, &input), &axes);
                assert!(*result == *expected, "{reduction:?} of {data_type} {view:?} over {axes:?} on {pool:?}");
            }
        }
    }

    #[test]
    fn long_sums_are_accurate_and_the_same_for_any_threads() {
        let values: Vec<_> = fractions(&mut fastrand::Rng::with_seed(4), 1 << 20).iter().map(|x| x.abs()).collect();
        let (input, view) = (Aligned::of(DataType::F32, &values), Layout::contiguous(&[1 << 18, 4]));
        for pair in pools().chunks(2) {
            for axes in [&[0][..], &[0, 1]] {
                let [one, many] =
                    [0, 1].map(|i| reduce(&pair[i], Reduction::Sum, (DataType::F32, &view, &input), axes));
                assert!(*one == *many);
                let exact: f64 = values.iter().step_by(one.floats().len()).sum();
                assert!((f64::from(one.floats()[0]) / exact - 1.0).abs() < 1e-6);
            }
        }
    }

    #[test]
    fn long_products_do_not_drift() {
        let mut rng = fastrand::Rng::with_seed(5);
        let values = Vec::from_iter((0..1 << 20).map(|_| f64::from(0.999 + rng.f32() * 0.002)));
        let (input, view) = (Aligned::of(DataType::F32, &values), Layout::contiguous(&[values.len()]));
        let found = reduce(&pools()[0], Reduction::Product, (DataType::F32, &view, &input), &[0]).floats()[0];
        assert!((f64::from(found) / values.iter().product::<f64>() - 1.0).abs() < 1e-6);
    }

    #[test]
    fn extremes_keep_nan() {
        for (pool, place) in pools().iter().flat_map(|pool| (0..70).map(move |place| (pool, place))) {
            let values: Vec<_> = (0..70).map(|index| if index == place { f64::NAN } else { 1.0 }).collect();
            let (input, view) = (Aligned::of(DataType::F32, &values), Layout::contiguous(&[35, 2]));
            for (reduction, axes) in
                [Reduction::Max, Reduction::Min].into_iter().flat_map(|r| [(r, &[0][..]), (r, &[0, 1])])
            {
                let result = reduce(pool, reduction, (DataType::F32, &view, &input), axes);
                assert!(result.floats()[place % result.floats().len()].is_nan());
            }
        }
    }
}
