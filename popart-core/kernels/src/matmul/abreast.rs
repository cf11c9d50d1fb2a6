//! Products of very few rows, which go through several packed panels side by side.
//!
//! They wait on memory, which serves a few plain streams faster than one that is prefetched. Each sum is taken in the
//! order that a tile takes it.

#![allow(clippy::needless_range_loop)] // As in `tile`.

use super::panels::Format;
use super::tile::{Finish, Floats, Halves, Pairs, Step};
use crate::Isa;
use crate::vector::pairs::with_pair_vector;
use crate::vector::{Vector, with_vector};

/// The most rows that a kernel takes.
pub const MOST_ROWS: usize = 3;
/// The most vectors in a row of a panel.
const VECTORS: usize = 4;

/// Some rows that are runs, and the whole panels that they meet. Strides count as in [`Tiles`](super::tile::Tiles).
pub struct Abreast {
    pub left: *const f32,
    pub left_row: usize,
    pub steps: usize,
    pub panel: *const u8,
    /// The distance from one panel to the next.
    pub panel_bytes: usize,
    pub result: *mut f32,
    pub result_row: usize,
    pub finish: Finish,
}

/// Its caller vouches for the pointers.
type Kernel = unsafe fn(&Abreast);

/// How many of the `available` panels to take at once, if any. The sums need no more registers than the tallest tile's.
pub fn panels(rows: usize, available: usize) -> Option<usize> {
    match (rows, available) {
        (1, 4..) => Some(4),
        (1..=MOST_ROWS, 2..) => Some(2),
        _ => None,
    }
}

/// The kernel for some rows and as many panels as [`panels`] gave.
pub fn kernel(isa: Isa, format: Format, rows: usize, panels: usize) -> Kernel {
    match format {
        Format::F32 => with_vector!(isa, V => sized::<Floats<V>>(rows, panels)),
        Format::F16 => with_vector!(isa, V => sized::<Halves<V, false>>(rows, panels)),
        Format::BF16 => with_vector!(isa, V => sized::<Halves<V, true>>(rows, panels)),
        Format::Pairs => with_pair_vector!(isa, V => sized::<Pairs<V>>(rows, panels)),
    }
}

fn sized<S: Step>(rows: usize, panels: usize) -> Kernel {
    match (rows, panels) {
        (1, 4) => multiply::<S, 1, 4>,
        (1, 2) => multiply::<S, 1, 2>,
        (2, 2) => multiply::<S, 2, 2>,
        (3, 2) => multiply::<S, 3, 2>,
        _ => unreachable!("no kernel takes {rows} rows and {panels} panels"),
    }
}

unsafe fn multiply<S: Step, const ROWS: usize, const PANELS: usize>(work: &Abreast) {
    const { assert!(S::Vector::PANEL <= VECTORS) };
    let (vectors, lanes) = (S::Vector::PANEL, S::Vector::LANES);
    // SAFETY: `kernel` chose `S` by an `Isa`, and the caller vouches for these rows and panels.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                let mut sums = [[[[S::Vector::splat(0.0); 1]; ROWS]; VECTORS]; PANELS];
                for step in 0..work.steps {
                    for panel in 0..PANELS {
                        let from = work.panel.add(panel * work.panel_bytes + step * S::Vector::PANEL * S::VECTOR_BYTES);
                        for index in 0..S::Vector::PANEL {
                            let right = S::load(from, index);
                            for row in 0..ROWS {
                                let left = S::Vector::splat(work.left.add(row * work.left_row + step).read());
                                let sum = &mut sums[panel][index][row][0];
                                *sum = S::add_product(*sum, left, right);
                            }
                        }
                    }
                }
                for vector in 0..PANELS * vectors {
                    let (sums, column) = (sums[vector / vectors][vector % vectors], vector * lanes);
                    work.finish.at(column, column).store(sums, work.result.add(column), work.result_row, lanes);
                }
            },
        );
    }
}
