//! GEMV, and GEMM of up to three rows, against several packed panels at once.
//!
//! These are limited by memory bandwidth, and memory serves a few plain streams faster than one that is prefetched.
//! Each sum is taken in the microkernel's order, so both give the same bits.

#![allow(clippy::needless_range_loop)] // As in `microkernel`.

use super::microkernel::{F32Panel, HalfPanel, PanelType, PostOps};
use super::panels::Format;
use crate::Isa;
use crate::vector::pairs::with_pair_vector;
use crate::vector::{Vector, with_vector};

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
