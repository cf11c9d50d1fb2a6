//! Softmax, argmax and argmin of `f32` along an axis that isn't the last, such as an image's channels.
//!
//! Vectors lie across neighbouring lines, so nothing is transposed and no vector is folded.

use super::function::LineFunction;
use super::sort::extreme_key;
use crate::scratch::{elements, elements_mut};
use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::{MAX_LANES, Vector, math, rows, vectorised};
use crate::{DataType, ThreadPool};

/// The most lines that a task takes.
const WIDTH: usize = 256;
/// The longest softmax. Each lane adds up a whole line, whose rounding errors would grow beyond this.
const MAX_SOFTMAX_LENGTH: usize = 128;

/// A function of the columns of a batch of matrices.
#[derive(Clone, Debug)]
pub struct Columns {
    function: LineFunction,
    shape: [usize; 3],
}

impl Columns {
    /// The plan, if the function has one, and there are enough columns to fill a vector.
    pub fn new(function: LineFunction, data_type: DataType, shape @ [_, length, inner]: [usize; 3]) -> Option<Self> {
        let longest = match function {
            LineFunction::Softmax { .. } => MAX_SOFTMAX_LENGTH,
            LineFunction::ArgReduce { .. } => u32::MAX as usize,
            _ => return None,
        };
        let suits = data_type == DataType::F32 && (1..=longest).contains(&length) && inner >= MAX_LANES;
        suits.then_some(Self { function, shape })
    }

    pub fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8]) {
        let ([outer, length, inner], input) = (self.shape, elements::<f32>(input));
        assert_eq!(input.len(), product(self.shape), "the operand has the wrong size");
        let (parts, result) = (inner.div_ceil(WIDTH), Disjoint::new(result));
        pool.run(outer * parts, |task, _| {
            let (matrix, first) = (task / parts, task % parts * WIDTH);
            let (start, width) = (|row: usize| (matrix * length + row) * inner + first, WIDTH.min(inner - first));
            let from = |row: usize| &input[start(row)..][..width];
            // SAFETY: there is an `Isa`. Each task has its own columns, and holds one row of them at a time.
            unsafe {
                vectorised!(pool.isa(), V => match self.function {
                    LineFunction::ArgReduce { largest, last } => {
                        let to = result.slice((matrix * inner + first) * size_of::<i64>(), width * size_of::<i64>());
                        arg_reduce((0..length).map(from), elements_mut(to), largest, last);
                    }
                    function => {
                        let to = |row| elements_mut(result.slice(start(row) * size_of::<f32>(), width * size_of::<f32>()));
                        softmax(V::splat(0.0), length, from, to, function == LineFunction::Softmax { log: true });
                    }
                });
            }
        });
    }
}

#[inline(always)]
fn arg_reduce<'a>(rows: impl Iterator<Item = &'a [f32]>, to: &mut [i64], largest: bool, last: bool) {
    let (mut bests, mut positions) = ([0; WIDTH], [0u32; WIDTH]);
    for (index, row) in (0..).zip(rows) {
        for ((best, position), &x) in bests.iter_mut().zip(&mut positions).zip(row) {
            let key = extreme_key(x, largest) as u32;
            *position = if (key > *best) | (last & (key == *best)) { index } else { *position };
            *best = key.max(*best);
        }
    }
    to.iter_mut().zip(positions).for_each(|(to, position)| *to = position.into());
}

/// The same three passes as a row has. `from` and `to` give a row of the columns.
#[inline(always)]
fn softmax<'a, V: Vector>(
    zero: V,
    length: usize,
    from: impl Fn(usize) -> &'a [f32],
    to: impl Fn(usize) -> &'a mut [f32],
    log: bool,
) {
    let (mut largest, mut sums) = ([f32::NEG_INFINITY; WIDTH], [0.0; WIDTH]);
    for row in 0..length {
        // A NaN is missed here, but it makes the sum NaN.
        largest.iter_mut().zip(from(row)).for_each(|(largest, &x)| *largest = if x > *largest { x } else { *largest });
    }
    for row in 0..length {
        let to = to(row);
        to.iter_mut().zip(from(row)).zip(&largest).for_each(|((to, x), largest)| *to = x - largest);
        if log {
            let powers = &mut [0.0; WIDTH][..to.len()];
            rows::map(
                Some(to),
                powers,
                zero,
                #[inline(always)]
                |x| math::exp_flushed(x),
            );
            sums.iter_mut().zip(powers).for_each(|(sum, power)| *sum += *power);
        } else {
            rows::map(
                None,
                to,
                zero,
                #[inline(always)]
                |x| math::exp_flushed(x),
            );
            sums.iter_mut().zip(to).for_each(|(sum, power)| *sum += *power);
        }
    }
    rows::map(
        None,
        &mut sums,
        zero,
        #[inline(always)]
        |sum| if log { math::log(sum) } else { sum.constant(1.0) / sum },
    );
    for row in 0..length {
        to(row).iter_mut().zip(&sums).for_each(|(to, total)| *to = if log { *to - total } else { *to * total });
    }
}
