//! Argmax and argmin. A NaN beats every number.

use std::hint::select_unpredictable;

use super::tile::{Tile, WIDTH};
use crate::number::Sum;
use crate::reduce::fold_line;
use crate::vector::{MAX_LANES, barrier};

/// How many rows some columns go through while their best so far stay in registers.
const ROWS: usize = 8;

/// Whether `x` takes the place of an earlier extreme.
#[inline(always)]
pub fn beats<T: Sum, const LARGEST: bool>(x: T, best: T) -> bool {
    let is_behind = if LARGEST { x <= best } else { x >= best };
    !is_behind & !best.is_unordered()
}

/// The position of a row's first or last extreme. One pass finds its value, and another looks for that.
#[inline(always)]
pub fn of_row<T: Sum>(row: &[T], largest: bool, last: bool) -> usize {
    let extreme = if largest { fold_line(row, T::LOWEST, T::larger) } else { fold_line(row, T::HIGHEST, T::smaller) };
    let matches = |&x: &T| (x == extreme) | x.is_unordered();
    let has_match = |group: &[T; MAX_LANES]| group.iter().fold(false, |is_any, x| is_any | matches(x));
    let start = match last {
        false => row.as_chunks().0.iter().take_while(|group| !has_match(group)).count() * MAX_LANES,
        true => {
            let after = row.as_rchunks().1.iter().rev().take_while(|group| !has_match(group)).count();
            row.len().saturating_sub((after + 1) * MAX_LANES)
        }
    };
    // A mask, since no branch on where the match is could be predicted.
    let group = row[start..].iter().take(MAX_LANES).enumerate();
    let mask = group.fold(0u32, |mask, (lane, x)| mask | u32::from(matches(x)) << lane).max(u32::from(row.is_empty()));
    start + if last { mask.ilog2() } else { mask.trailing_zeros() } as usize
}

/// The same for each column.
#[inline(always)]
pub fn of_columns<T: Sum>(tile: Tile<'_, T, i64>, largest: bool, last: bool) {
    match (tile.width, largest) {
        (MAX_LANES.., true) => in_lanes::<T, MAX_LANES, true>(tile, last),
        (MAX_LANES.., false) => in_lanes::<T, MAX_LANES, false>(tile, last),
        (4.., true) => in_lanes::<T, 4, true>(tile, last),
        (4.., false) => in_lanes::<T, 4, false>(tile, last),
        (_, true) => in_lanes::<T, 1, true>(tile, last),
        (_, false) => in_lanes::<T, 1, false>(tile, last),
    }
}

/// Takes `N` columns at a time. The last group overlaps the one before.
#[inline(always)]
fn in_lanes<T: Sum, const N: usize, const LARGEST: bool>(mut tile: Tile<'_, T, i64>, last: bool) {
    let (mut bests, mut positions) = ([T::default(); WIDTH + MAX_LANES], [0u32; WIDTH + MAX_LANES]);
    let (length, width) = (tile.length, tile.width);
    // The last extreme is the first from the other end.
    let row_at = |turn: usize| if last { length - 1 - turn } else { turn };
    let rows = if width <= 4 * MAX_LANES { 8 * ROWS } else { ROWS };
    tile.for_each_matrix(
        #[inline(always)]
        |tile| {
            for first in (0..length).step_by(rows) {
                let groups = bests.as_chunks_mut::<N>().0.iter_mut().zip(positions.as_chunks_mut::<N>().0);
                for (start, kept) in (0..width).step_by(N).map(|start| start.min(width - N)).zip(groups) {
                    let load = |turn: usize| -> [T; N] { tile.from(row_at(turn))[start..].as_chunks().0[0] };
                    let (mut best, mut position) =
                        if first == 0 { (load(0), [row_at(0) as u32; N]) } else { (*kept.0, *kept.1) };
                    for turn in first.max(1)..length.min(first + rows) {
                        let x = load(turn);
                        for lane in 0..N {
                            let wins = beats::<T, LARGEST>(x[lane], best[lane]);
                            best[lane] = select_unpredictable(wins, x[lane], best[lane]);
                            position[lane] = select_unpredictable(wins, row_at(turn) as u32, position[lane]);
                        }
                        barrier();
                    }
                    (*kept.0, *kept.1) = (best, position);
                    if first + rows >= length {
                        tile.to(0)[start..][..N].iter_mut().zip(position).for_each(|(to, it)| *to = it.into());
                    }
                }
            }
        },
    );
}
