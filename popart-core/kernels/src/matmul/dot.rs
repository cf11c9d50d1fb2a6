//! GEMV as dot products, for a right operand with contiguous columns that is reused too little to repay packing.

use half::{bf16, f16};

use super::matrix::{Float, Matrix};
use super::microkernel::{Destination, LeftBlock, RowOffsets};
use crate::vector::{MAX_LANES, Vector, prefetch_l2, rows, vectorised};
use crate::{DataType, Isa};

/// Dot products are faster than packing if there are at most this many rows, or this many columns.
pub const MAX_REUSE: usize = 3;
/// Independent accumulators, which hide the latency of a multiply-add.
const ACCUMULATORS: usize = 4;
/// How many elements ahead a column is prefetched.
const PREFETCH_ELEMENTS: usize = 2 << 10;

/// Stores `left` times `right` in `to`.
///
/// # Safety
/// All three must have the given sizes. The rows of `left` must be contiguous `f32`, and the columns of `right`
/// contiguous.
pub unsafe fn multiply(isa: Isa, left: LeftBlock, right: Matrix, [rows, depth, columns]: [usize; 3], to: Destination) {
    let RowOffsets::Strided(left_row) = left.rows else { unreachable!("implicit GEMM has packed filters") };
    // SAFETY: each dot product is of a row and a column that are there, and only `lanes` of the result are written.
    unsafe {
        // A vector of results is collected at a time, so that the post-ops apply as they do to a tile.
        vectorised!(isa, V => for first in (0..columns).step_by(V::LANES) {
            let lanes = V::LANES.min(columns - first);
            for row in 0..rows {
                let (left, mut sums) = (left.start.add(row * left_row), [0.0; MAX_LANES]);
                for (column, sum) in (first..).zip(&mut sums[..lanes]) {
                    let column = right.at(0, column).start;
                    *sum = match right.data_type {
                        DataType::F16 => dot::<V, f16>(left, column.cast(), depth),
                        DataType::BF16 => dot::<V, bf16>(left, column.cast(), depth),
                        _ => dot::<V, f32>(left, column.cast(), depth),
                    };
                }
                let to = to.at(row, first);
                to.post_ops.store([[V::load(sums.as_ptr())]], to.start, 0, lanes);
            }
        });
    }
}

/// # Safety
/// The processor must have `V`'s instruction set, and both pointers must have `length` elements.
#[inline(always)]
unsafe fn dot<V: Vector, T: Float>(left: *const f32, right: *const T, length: usize) -> f32 {
    let (unrolled, whole) = (length - length % (ACCUMULATORS * V::LANES), length - length % V::LANES);
    // SAFETY: the caller has the instruction set, and both have `length` elements.
    unsafe {
        let mut sums = [V::splat(0.0); ACCUMULATORS];
        for start in (0..unrolled).step_by(ACCUMULATORS * V::LANES) {
            for (index, sum) in sums.iter_mut().enumerate() {
                let at = start + index * V::LANES;
                *sum = V::load(left.add(at)).mul_add(T::load(right.add(at)), *sum);
                prefetch_l2(right.wrapping_add(at + PREFETCH_ELEMENTS));
            }
        }
        let mut sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        for at in (unrolled..whole).step_by(V::LANES) {
            sum = V::load(left.add(at)).mul_add(T::load(right.add(at)), sum);
        }
        let total = rows::first(sum.fold(V::add));
        (whole..length).fold(total, |total, at| total + left.add(at).read() * right.add(at).read().widen())
    }
}
