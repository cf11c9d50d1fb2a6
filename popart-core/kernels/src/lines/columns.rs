//! Softmax, scans, argmax and argmin along an axis that isn't the last, such as an image's channels.
//!
//! Vectors lie across neighbouring lines, so nothing is transposed and no vector is folded.

use std::ops::Range;

use super::extreme;
use super::function::LineFunction;
use super::scan::scan_columns;
use super::tile::{Tile, WIDTH};
use crate::number::{Sum, with_working_type};
use crate::partition::even_part;
use crate::scratch::{elements, elements_mut};
use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::{MAX_LANES, Vector, math, rows, vectorised};
use crate::{DataType, ThreadPool};

/// The fewest elements that are worth handing to another thread.
const MIN_TASK_ELEMENTS: usize = 8 << 10;

/// A function of the columns of a batch of matrices, of a working type.
#[derive(Clone, Debug)]
pub struct Columns {
    function: LineFunction,
    data_type: DataType,
    shape: [usize; 3],
}

impl Columns {
    /// The plan, if the function has one, and there are enough columns for it.
    pub fn new(function: LineFunction, data_type: DataType, shape @ [_, length, inner]: [usize; 3]) -> Option<Self> {
        let suits = match function {
            LineFunction::Softmax { .. } => data_type == DataType::F32 && inner >= MAX_LANES,
            LineFunction::ArgReduce { .. } => {
                (inner >= 4 || inner > 1 && length < 4 * MAX_LANES) && u32::try_from(length).is_ok()
            }
            LineFunction::Scan(_) => inner > 1,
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
