//! Softmax, scans, argmax and argmin along an axis that isn't the last, such as an image's channels.
//!
//! Vectors lie across neighbouring lines, so nothing is transposed and no vector is folded. Short rows would leave
//! their vectors empty, so a few of those at a time are transposed into columns.

use std::ops::Range;

use super::extreme;
use super::function::LineFunction;
use super::scan::scan_columns;
use super::tile::{Tile, WIDTH};
use crate::copy::transpose;
use crate::number::{Sum, with_working_type};
use crate::partition::even_part;
use crate::scratch::{elements, elements_mut};
use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::{MAX_LANES, Vector, math, rows, vectorised};
use crate::{DataType, ThreadPool};

/// The fewest elements that are worth handing to another thread.
const MIN_TASK_ELEMENTS: usize = 8 << 10;

/// The longest rows that are transposed, and the most elements of those at a time.
const MAX_SHORT_ROW: usize = 24;
const TRANSPOSED_ELEMENTS: usize = 4 << 10;

/// A function of the columns of a batch of matrices, of a working type.
#[derive(Clone, Debug)]
pub struct Columns {
    function: LineFunction,
    data_type: DataType,
    shape: [usize; 3],
}

impl Columns {
    /// The plan, if the function has one, and there are enough columns for it.
    pub fn new(function: LineFunction, data_type: DataType, shape: [usize; 3]) -> Option<Self> {
        let [outer, length, inner] = shape;
        let has_short_rows = inner == 1 && length <= MAX_SHORT_ROW && outer >= 4 * MAX_LANES;
        let suits = match function {
            LineFunction::Softmax { .. } => data_type == DataType::F32 && (inner >= MAX_LANES || has_short_rows),
            LineFunction::ArgReduce { .. } => {
                (inner >= 4 || inner > 1 && length < 4 * MAX_LANES || has_short_rows) && u32::try_from(length).is_ok()
            }
            LineFunction::Scan(_) => inner > 1 || has_short_rows && length <= 4,
            _ => false,
        };
        (suits && length > 0).then_some(Self { function, data_type, shape })
    }

    pub fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8]) {
        assert_eq!(input.len(), product(self.shape) * self.data_type.size(), "the operand has the wrong size");
        let isa = pool.isa();
        // SAFETY: there is an `Isa`.
        unsafe {
            match self.function {
                LineFunction::ArgReduce { largest, last } => with_working_type!(self.data_type, T => {
                    self.in_tiles::<T, i64>(pool, input, result, 1, |tile| vectorised!(isa, V => extreme::of_columns(tile, largest, last)));
                }),
                LineFunction::Scan(scan) => with_working_type!(self.data_type, T => {
                    self.in_tiles::<T, T>(pool, input, result, self.shape[1], |tile| vectorised!(isa, V => scan_columns(scan, tile)));
                }),
                function => self.in_tiles(pool, input, result, self.shape[1], |mut tile| {
                    let log = function == LineFunction::Softmax { log: true };
                    vectorised!(isa, V => tile.for_each_matrix(#[inline(always)] |tile| softmax(V::splat(0.0), tile, log)));
                }),
            }
        }
    }

    /// Calls `work` on tiles that between them cover the operand. Each matrix of the result has `result_rows`.
    fn in_tiles<T: Sum, R: Sum>(
        &self,
        pool: &ThreadPool,
        input: &[u8],
        result: &mut [u8],
        result_rows: usize,
        work: impl Fn(Tile<'_, T, R>) + Sync,
    ) {
        let [outer, length, inner] = self.shape;
        if inner == 1 {
            return in_transposed_tiles(pool, elements(input), elements_mut(result), [length, result_rows], work);
        }
        // One large matrix must still give each thread some columns.
        let share = inner.div_ceil(pool.threads().div_ceil(outer.max(1))).max(MIN_TASK_ELEMENTS / length);
        let width = even_part(inner, share.min(WIDTH), MAX_LANES);
        let (across, together) = (inner.div_ceil(width), (MIN_TASK_ELEMENTS / (length * width.min(inner))).max(1));
        let part =
            |index: usize, size: usize, total: usize| -> Range<usize> { index * size..total.min((index + 1) * size) };
        let (input, result) = (elements(input), Disjoint::new(elements_mut(result)));
        pool.run(outer.div_ceil(together) * across, |task, _| {
            let (matrices, columns) = (part(task / across, together, outer), part(task % across, width, inner));
            // SAFETY: each task has its own columns of its own matrices.
            work(unsafe { Tile::new(input, &result, [length, result_rows, inner], matrices, columns) });
        });
    }
}

/// Calls `work` on tiles whose columns are rows of the operand and of the result, of these lengths.
fn in_transposed_tiles<T: Sum, R: Sum>(
    pool: &ThreadPool,
    input: &[T],
    result: &mut [R],
    [length, result_length]: [usize; 2],
    work: impl Fn(Tile<'_, T, R>) + Sync,
) {
    let most = (TRANSPOSED_ELEMENTS / length / MAX_LANES * MAX_LANES).min(WIDTH);
    let per_task = MIN_TASK_ELEMENTS.div_ceil(most * length) * most;
    pool.chunks(result, per_task * result_length, |task, result| {
        let (mut from, mut to) = ([T::default(); TRANSPOSED_ELEMENTS], [R::default(); TRANSPOSED_ELEMENTS]);
        let inputs = input[task * per_task * length..].chunks(most * length);
        for (input, result) in inputs.zip(result.chunks_mut(most * result_length)) {
            let width = result.len() / result_length;
            transpose(pool.isa(), input, &mut from, [width, length]);
            let results = Disjoint::new(&mut to);
            // SAFETY: both buffers are this task's own.
            work(unsafe { Tile::new(&from, &results, [length, result_length, width], 0..1, 0..width) });
            transpose(pool.isa(), &to, result, [result_length, width]);
        }
    });
}

/// The same three passes as a row has.
#[inline(always)]
fn softmax<V: Vector>(zero: V, tile: &mut Tile<'_, f32, f32>, log: bool) {
    // Each lane adds up a whole line, whose rounding errors would grow in `f32`.
    let (mut largest, mut sums, mut totals) = ([f32::NEG_INFINITY; WIDTH], [0f64; WIDTH], [0.0; WIDTH]);
    let totals = &mut totals[..tile.width];
    for row in 0..tile.length {
        // A NaN is missed here, but it makes the sum NaN.
        largest
            .iter_mut()
            .zip(tile.from(row))
            .for_each(|(largest, &x)| *largest = if x > *largest { x } else { *largest });
    }
    for row in 0..tile.length {
        let (from, to) = (tile.from(row), tile.to(row));
        to.iter_mut().zip(from).zip(&largest).for_each(|((to, x), largest)| *to = x - largest);
        let (from, powers) = if log { (Some(&*to), &mut *totals) } else { (None, to) };
        rows::map(
            from,
            powers,
            zero,
            #[inline(always)]
            |x| math::exp_flushed(x),
        );
        sums.iter_mut().zip(powers).for_each(|(sum, power)| *sum += f64::from(*power));
    }
    totals.iter_mut().zip(&sums).for_each(|(total, &sum)| *total = sum as f32);
    rows::map(
        None,
        totals,
        zero,
        #[inline(always)]
        |sum| if log { math::log(sum) } else { sum.constant(1.0) / sum },
    );
    for row in 0..tile.length {
        tile.to(row).iter_mut().zip(&*totals).for_each(|(to, total)| *to = if log { *to - total } else { *to * total });
    }
}
