//! GEMV, and GEMM of up to three rows, against several packed panels at once or a matrix in place.
//!
//! These are limited by memory bandwidth, and memory serves a few plain streams faster than one that is prefetched.
//! With panels, each sum is taken in the microkernel's order, so both give the same bits.

#![allow(clippy::needless_range_loop)] // As in `microkernel`.

use super::matrix::Matrix;
use super::microkernel::{Destination, F32Panel, HalfPanel, LeftBlock, PanelType, PostOps};
use super::panels::Format;
use crate::Isa;
use crate::vector::pairs::with_pair_vector;
use crate::vector::rows::for_vectors;
use crate::vector::{Vector, prefetch_l2, vectorised, with_vector};

/// The most rows that a kernel takes.
pub const MAX_ROWS: usize = 3;
/// The most vectors in a row of a panel.
const MAX_VECTORS: usize = 4;

/// Some contiguous rows, and the whole panels that they multiply. Strides count `f32`s, unless they are named as bytes.
pub struct GemvArgs {
    pub left: *const f32,
    pub left_row: usize,
    pub steps: usize,
    pub panel: *const u8,
    /// The distance from one panel to the next.
    pub panel_bytes: usize,
    pub result: *mut f32,
    pub result_row: usize,
    pub post_ops: PostOps,
}

/// An instance of [`gemv`], which says what its caller must ensure.
type GemvKernel = unsafe fn(&GemvArgs);

/// How many of the `available` panels to take at once, if any. The sums need no more registers than the tallest tile's.
pub fn panels(rows: usize, available: usize) -> Option<usize> {
    match (rows, available) {
        (1, 4..) => Some(4),
        (1..=MAX_ROWS, 2..) => Some(2),
        _ => None,
    }
}

/// The kernel for some rows and as many panels as [`panels`] gave.
pub fn kernel(isa: Isa, format: Format, rows: usize, panels: usize) -> GemvKernel {
    match format {
        Format::F32 => with_vector!(isa, V => select::<F32Panel<V>>(rows, panels)),
        Format::F16 => with_vector!(isa, V => select::<HalfPanel<V, false>>(rows, panels)),
        Format::BF16 => with_vector!(isa, V => select::<HalfPanel<V, true>>(rows, panels)),
        Format::Pairs => with_pair_vector!(isa, V => select::<super::microkernel::PairPanel<V>>(rows, panels)),
    }
}

fn select<S: PanelType>(rows: usize, panels: usize) -> GemvKernel {
    match (rows, panels) {
        (1, 4) => gemv::<S, 1, 4>,
        (1, 2) => gemv::<S, 1, 2>,
        (2, 2) => gemv::<S, 2, 2>,
        (3, 2) => gemv::<S, 3, 2>,
        _ => unreachable!("no kernel takes {rows} rows and {panels} panels"),
    }
}

/// Multiplies `ROWS` rows by `PANELS` panels.
///
/// # Safety
/// The processor must have `S`'s instructions. The left rows and the packed panels must have `args.steps` steps, and
/// the result and the post-ops `ROWS` rows of all the panels' columns.
unsafe fn gemv<S: PanelType, const ROWS: usize, const PANELS: usize>(args: &GemvArgs) {
    const { assert!(S::Vector::NR_VECTORS <= MAX_VECTORS) };
    let (vectors, lanes) = (S::Vector::NR_VECTORS, S::Vector::LANES);
    // SAFETY: `kernel` chose `S` by an `Isa`, and the caller guarantees these rows and panels.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                let mut sums = [[[[S::Vector::splat(0.0); 1]; ROWS]; MAX_VECTORS]; PANELS];
                for step in 0..args.steps {
                    for panel in 0..PANELS {
                        let from =
                            args.panel.add(panel * args.panel_bytes + step * S::Vector::NR_VECTORS * S::VECTOR_BYTES);
                        for index in 0..S::Vector::NR_VECTORS {
                            let right = S::load(from, index);
                            for row in 0..ROWS {
                                let left = S::Vector::splat(args.left.add(row * args.left_row + step).read());
                                let sum = &mut sums[panel][index][row][0];
                                *sum = S::add_product(*sum, left, right);
                            }
                        }
                    }
                }
                for vector in 0..PANELS * vectors {
                    let (sums, column) = (sums[vector / vectors][vector % vectors], vector * lanes);
                    args.post_ops.at(column, column).store(sums, args.result.add(column), args.result_row, lanes);
                }
            },
        );
    }
}

/// Stores a few rows times a matrix of `f32` that is read in place, a few of its rows at a time from end to end. Memory
/// serves those long streams far faster than the short ones of a panel.
///
/// # Safety
/// All three must have the given sizes. The rows of both operands must be contiguous `f32`s.
pub unsafe fn by_rows(isa: Isa, left: LeftBlock, right: Matrix, size: [usize; 3], to: Destination) {
    const STEPS: usize = 4;
    let ([rows, depth, columns], row_stride) = (size, right.row_stride);
    // SAFETY: these rows, steps and columns are the caller's.
    unsafe {
        vectorised!(isa, V => for first in (0..depth).step_by(STEPS) {
            let (steps, mut to) = (STEPS.min(depth - first), if first == 0 { to } else { to.accumulating() });
            to.post_ops.clamp = to.post_ops.clamp.filter(|_| first + steps == depth);
            for row in 0..rows {
                let (factors, to) = (left.row(row).add(first), to.at(row, 0));
                for_vectors::<V>(columns, #[inline(always)] |column, lanes| {
                    let (from, mut sum) = (right.floats().add(first * row_stride + column), V::splat(0.0));
                    for step in 0..STEPS {
                        if step < steps {
                            prefetch_l2(from.wrapping_add((step + STEPS) * row_stride));
                            let elements = V::load_first(from.add(step * row_stride), lanes);
                            sum = V::splat(factors.add(step).read()).mul_add(elements, sum);
                        }
                    }
                    to.post_ops.at(column, column).store([[sum]], to.start.add(column), 0, lanes);
                });
            }
        })
    }
}
