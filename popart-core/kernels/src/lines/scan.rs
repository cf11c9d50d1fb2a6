//! Running sums, products and extremes.

use super::tile::{Tile, WIDTH};
use crate::function::Scan;
use crate::number::{Sum, with_reduction};

/// A working type, and the type in which its running values are kept.
pub trait Running: Sum {
    type Total: Sum + From<Self>;

    fn rounded(total: Self::Total) -> Self;
}

macro_rules! running {
    ($($type:ty: $total:ty),*) => {$(
        impl Running for $type {
            type Total = $total;

            #[inline(always)]
            fn rounded(total: $total) -> Self {
                total as Self
            }
        }
    )*};
}

// In `f32`, rounding errors would add up along the line.
running!(f32: f64, f64: f64, i32: i32, i64: i64, u64: u64);

/// Combines an element into a total, and gives its result.
#[inline(always)]
fn advance<T: Running>(
    total: &mut T::Total,
    x: T,
    exclusive: bool,
    combine: impl Fn(T::Total, T::Total) -> T::Total,
) -> T {
    let before = std::mem::replace(total, combine(*total, x.into()));
    T::rounded(if exclusive { before } else { *total })
}

pub fn scan_row<T: Running>(Scan { reduction, reverse, exclusive }: Scan, from: &[T], to: &mut [T]) {
    with_reduction!(reduction, T::Total, (mut total, combine) => {
        let (pairs, step) = (from.iter().zip(to), |(&x, to): (&T, &mut T)| *to = advance(&mut total, x, exclusive, combine));
        if reverse { pairs.rev().for_each(step) } else { pairs.for_each(step) }
    });
}

#[inline(always)]
pub fn scan_columns<T: Running>(Scan { reduction, reverse, exclusive }: Scan, mut tile: Tile<'_, T, T>) {
    with_reduction!(reduction, T::Total, (identity, combine) => {
        let mut totals = [T::Total::default(); WIDTH];
        tile.for_each_matrix(#[inline(always)] |tile| {
            totals[..tile.width].fill(identity);
            for turn in 0..tile.length {
                let row = if reverse { tile.length - 1 - turn } else { turn };
                for ((&x, total), to) in tile.from(row).iter().zip(&mut totals).zip(tile.to(row)) {
                    *to = advance(total, x, exclusive, combine);
                }
            }
        });
    });
}
