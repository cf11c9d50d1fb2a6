//! GEMM of `f64` and of integers, as a plain loop in i-k-j order.

use super::spec::MatMulSpec;
use crate::ThreadPool;
use crate::number::{Number, Sum, with_number};
use crate::partition::MIN_TASK_WORK;
use crate::scratch::{elements, elements_mut};

/// Computes a product whose result isn't empty.
pub fn run(spec: &MatMulSpec, pool: &ThreadPool, left: &[u8], right: &[u8], result: &mut [u8]) {
    let row_bytes = spec.columns * spec.result.size();
    let task_rows = MIN_TASK_WORK.div_ceil((spec.depth * spec.columns).max(1));
    pool.chunks(result, task_rows * row_bytes, |task, rows| {
        for (index, row) in rows.chunks_exact_mut(row_bytes).enumerate() {
            with_number!(spec.result, wrapping T => {
                multiply_row::<<T as Number>::Sum>(spec, task * task_rows + index, elements(left), elements(right), elements_mut(row));
            });
        }
    });
}

fn multiply_row<T: Sum>(spec: &MatMulSpec, row: usize, left: &[T], right: &[T], sums: &mut [T]) {
    let (batch, row) = (row / spec.rows, row % spec.rows);
    let left_start = spec.left.offset(&spec.batch, batch) + row * spec.left.row_stride;
    let right_start = spec.right.offset(&spec.batch, batch);
    sums.fill(T::default());
    for step in 0..spec.depth {
        let factor = left[left_start + step * spec.left.column_stride];
        let right = &right[right_start + step * spec.right.row_stride..];
        match spec.right.column_stride {
            1 => sums.iter_mut().zip(right).for_each(|(sum, &x)| *sum = sum.plus(factor.times(x))),
            stride => {
                sums.iter_mut().enumerate().for_each(|(at, sum)| *sum = sum.plus(factor.times(right[at * stride])))
            }
        }
    }
}
