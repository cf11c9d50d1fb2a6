//! Reductions over any axes of what a [`Formula`] computes.
//!
//! A long reduction is cut into parts by its shape alone, and the parts are combined in order, so the result doesn't
//! depend on the number of threads. Sums of `f32` use blocked summation: short sums in `f32` are added up in `f64`.

use std::ops::Range;

use crate::function::{Function, Reduction};
use crate::map::{Formula, Frame, Map, Source, Value};
use crate::number::{with_reduction, with_working_type, working_type};
use crate::scratch::{bytes_for, elements, elements_mut};
use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::{Vector, math, rows, vectorised};
use crate::{DataType, Isa, Layout, ThreadPool};

/// The most elements that are read at a time.
const CHUNK: usize = 1024;
/// The fewest elements that are worth handing to another thread.
const MIN_TASK_ELEMENTS: usize = 32 << 10;
/// A reduction is cut into parts until there are about this many tasks.
const TARGET_TASKS: usize = 64;

/// How many terms an `f32` sum takes before it is moved into [`WideSums`].
const FLUSH_TERMS: usize = 32;

/// A planned reduction.
#[derive(Clone, Debug)]
pub struct Reduce {
    source: Map,
    reducer: Reducer,
    /// For each result, the number of the first source element that it combines.
    kept: Layout,
    /// The offsets from there of all the elements that it combines.
    reduced: Layout,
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
    /// The identity of `Max` or `Min`, for a type that is narrower than the `i64` that it is combined as.
    limit: Option<i64>,
}

impl Reduce {
    /// Plans to reduce some axes of a value, taken to have `shape`. The formula must have no outputs and no root.
    pub fn new(reduction: Reduction, mut formula: Formula, value: Value, shape: &[usize], axes: &[usize]) -> Self {
        assert_eq!(product(shape.iter().copied()), formula.length, "the shape has the wrong number of elements");
        let (isa, data_type) = (formula.isa, working_type(value.data_type()));
        let wide = formula.apply(Function::Cast(data_type), &[value]);
        formula.output_to_root(wide);
        let (reduced, kept): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|axis| axes.contains(axis));
        let [kept, reduced] = [kept, reduced].map(|axes| Layout::contiguous(shape).transposed(&axes).merged());

        let (results, length) = (kept.count(), reduced.count());
        // Across rows, vectors lie along the results, so a task needs a whole row of them.
        let min_results = if is_along_rows(&reduced) { 1 } else { kept.inner().length.clamp(1, CHUNK) };
        let results_per_task = (MIN_TASK_ELEMENTS / length.max(1)).max(min_results);
        let parts = (TARGET_TASKS / results.div_ceil(results_per_task).max(1))
            .min(length.saturating_mul(results_per_task.min(results)) / MIN_TASK_ELEMENTS)
            .max(1);
        let final_cast = (parts > 1 || data_type != value.data_type())
            .then(|| Map::cast(data_type, &Layout::contiguous(&[results]), value.data_type(), isa));
        let reducer = Reducer { reduction, data_type, isa, limit: limit(reduction, value.data_type()) };
        Self { source: Map::new(formula), reducer, kept, reduced, parts, results_per_task, final_cast }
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
            let span = part * length / self.parts..(part + 1) * length / self.parts;
            source.with_frame(|frame| self.reduce_span(frame, first, span, sums));
        });
        if let Some(cast) = &self.final_cast {
            let (total, others) = scratch[..self.sums_bytes()].split_at_mut(self.result_bytes());
            others.chunks(self.result_bytes().max(1)).for_each(|part| self.reducer.combine_rows(total, part));
            cast.run(pool, total, result);
        }
    }

    /// Combines a span of the elements of each result from number `first` on.
    fn reduce_span(&self, frame: &mut Frame<'_>, first: usize, span: Range<usize>, mut sums: &mut [u8]) {
        let (size, mut buffer) = (self.reducer.data_type.size(), [0u64; CHUNK]);
        let buffer: &mut [u8] = bytemuck::cast_slice_mut(&mut buffer);
        let is_sum = self.reducer.reduction == Reduction::Sum && self.reducer.data_type == DataType::F32;
        let mut wide_sums = WideSums { totals: None, terms: 0, is_wanted: is_sum };
        self.reducer.start(sums);
        // Along rows, each row is reduced to one value. Otherwise whole rows are combined elementwise.
        if is_along_rows(&self.reduced) {
            // An extreme has no rounding error, so elements that needn't be computed are taken all at once.
            let is_extreme = matches!(self.reducer.reduction, Reduction::Max | Reduction::Min);
            let chunk = if is_extreme && frame.reads_in_place() { usize::MAX } else { CHUNK };
            for (result, sum) in (first..).zip(sums.chunks_exact_mut(size)) {
                let start = self.kept.offset_of(result);
                self.reduced.for_each_segment(span.start, span.len(), |place, count| {
                    for done in (0..count).step_by(chunk) {
                        self.reducer
                            .reduce_row(sum, frame.values(start + place + done, chunk.min(count - done), buffer));
                        wide_sums.count_term(sum);
                    }
                });
                wide_sums.finish(sum);
            }
            return;
        }
        let stride = self.reduced.inner().stride.unsigned_abs();
        self.kept.for_each_segment(first, sums.len() / size, |start, width| {
            let segment = sums.split_off_mut(..width * size).unwrap_or_default();
            for (start, sums) in (start..).step_by(CHUNK).zip(segment.chunks_mut(CHUNK * size)) {
                let width = sums.len() / size;
                self.reduced.for_each_segment(span.start, span.len(), |place, count| {
                    // Rows that follow one another are read together.
                    let together = if stride == width { CHUNK / width } else { 1 };
                    for row in (0..count).step_by(together) {
                        let rows =
                            frame.values(start + place + row * stride, together.min(count - row) * width, buffer);
                        for row in rows.chunks_exact(sums.len()) {
                            self.reducer.combine_rows(sums, row);
                            wide_sums.count_term(sums);
                        }
                    }
                });
                wide_sums.finish(sums);
            }
        });
    }
}

/// Moves `f32` sums into `f64` every few terms, so that a long sum's rounding errors don't add up.
struct WideSums {
    totals: Option<[f64; CHUNK]>,
    terms: usize,
    is_wanted: bool,
}

impl WideSums {
    #[inline(always)]
    fn count_term(&mut self, sums: &mut [u8]) {
        self.terms += usize::from(self.is_wanted);
        if self.is_wanted && self.terms.is_multiple_of(FLUSH_TERMS) {
            let totals = self.totals.get_or_insert([0.0; CHUNK]);
            for (total, sum) in totals.iter_mut().zip(elements_mut::<f32>(sums)) {
                *total += f64::from(std::mem::take(sum));
            }
        }
    }

    /// Completes the sums, and makes ready for others.
    #[inline(always)]
    fn finish(&mut self, sums: &mut [u8]) {
        if let (FLUSH_TERMS.., Some(totals)) = (std::mem::take(&mut self.terms), &mut self.totals) {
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
        DataType::I8 | DataType::I16 | DataType::I32 => (-1 << (bits - 1), (1 << (bits - 1)) - 1),
        _ => return None,
    };
    match reduction {
        Reduction::Max => Some(min),
        Reduction::Min => Some(max),
        Reduction::Sum | Reduction::Product => None,
    }
}

/// Whether the innermost axis is one that is reduced.
fn is_along_rows(reduced: &Layout) -> bool {
    reduced.inner().length > 1 && reduced.inner().stride == 1
}

impl Reducer {
    /// Sets each sum to the identity.
    fn start(self, sums: &mut [u8]) {
        if let Some(limit) = self.limit {
            return elements_mut(sums).fill(limit);
        }
        with_working_type!(self.data_type, T => {
            elements_mut::<T>(sums).fill(with_reduction!(self.reduction, T, (identity, _combine) => identity));
        });
    }

    /// Combines each element of a row into a sum of its own.
    fn combine_rows(self, sums: &mut [u8], row: &[u8]) {
        #[inline(always)]
        fn combine_rows<T: crate::number::Sum>(reduction: Reduction, sums: &mut [T], row: &[T]) {
            with_reduction!(reduction, T, (_, combine) => for (sum, &x) in sums.iter_mut().zip(row) {
                *sum = combine(*sum, x);
            });
        }
        if self.data_type == DataType::F32 {
            // SAFETY: there is an `Isa`.
            return unsafe {
                vectorised!(self.isa, V => combine_rows::<f32>(self.reduction, elements_mut(sums), elements(row)))
            };
        }
        with_working_type!(self.data_type, T => combine_rows::<T>(self.reduction, elements_mut(sums), elements(row)));
    }

    /// Combines all of a row into one sum.
    fn reduce_row(self, sum: &mut [u8], row: &[u8]) {
        with_working_type!(self.data_type, T => with_reduction!(self.reduction, T, (identity, combine) => {
            let total: T = match self.data_type {
                DataType::F32 => bytemuck::pod_read_unaligned(&self.reduce_f32_row(elements(row)).to_ne_bytes()),
                _ => elements(row).iter().copied().fold(identity, combine),
            };
            let sum = &mut elements_mut::<T>(sum)[0];
            *sum = combine(*sum, total);
        }));
    }

    #[inline(never)]
    fn reduce_f32_row(self, row: &[f32]) -> f32 {
        // SAFETY: there is an `Isa`.
        unsafe {
            vectorised!(self.isa, V => rows::first(match self.reduction {
                Reduction::Sum => rows::fold(row, V::splat(0.0), |x| x, std::ops::Add::add),
                Reduction::Product => rows::fold(row, V::splat(1.0), |x| x, std::ops::Mul::mul),
                Reduction::Max => rows::fold(row, V::splat(f32::NEG_INFINITY), |x| x, V::max),
                Reduction::Min => math::neg(rows::fold(row, V::splat(f32::INFINITY), math::neg, V::max)),
            }))
        }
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
            let data_type =
                [DataType::F32, DataType::F32, DataType::F64, DataType::BF16, DataType::I64][rng.usize(..5)];
            let view = if rng.bool() { Layout::contiguous(&shape) } else { any_view(&mut rng, &shape, true) };
            let mut values = whole(&mut rng, view.extent());
            let (reduction, identity, combine): (_, _, fn(f64, f64) -> f64) = match rng.u8(..4) {
                0 => (Reduction::Max, f64::NEG_INFINITY, f64::max),
                1 => (Reduction::Min, f64::INFINITY, f64::min),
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
