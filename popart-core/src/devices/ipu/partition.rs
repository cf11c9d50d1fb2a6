//! Partitioning a shape into a block for each tile, as evenly as possible.

use popart_kernels::{DataType, WindowAxis};

use super::memo::Memo;
use crate::tiles::machine::Chip;
use crate::tiles::machine::grid::{AxisSplit, Grid, Splits};
use crate::tiles::machine::mapping::{MIN_BYTES_PER_TILE, VECTOR_BYTES};
use crate::types::{Dims, TensorInfo};

/// Element `i` of one axis needs the `span` elements of another from `first + i * stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Stencil {
    first: isize,
    stride: usize,
    span: usize,
}

impl Stencil {
    /// One element each, from `first`.
    pub fn shifted(first: isize) -> Self {
        Self { first, stride: 1, span: 1 }
    }

    /// What a window's position needs of its input. Elements that all windows skip aren't exchanged, so the stride
    /// is capped at the window's span.
    pub fn under(window: &WindowAxis) -> Self {
        let span = window.size.saturating_sub(1) * window.dilation + 1;
        Self { first: -window.before, stride: window.stride.min(span), span }
    }

    /// The elements that make up one stride of a window's input.
    pub fn stride(window: &WindowAxis) -> Self {
        Self { first: 0, stride: window.stride, span: window.stride }
    }

    /// The positions whose windows lie over one stride of their input.
    pub fn over(window: &WindowAxis) -> Self {
        let span = Self::under(window).span.div_ceil(window.stride);
        Self { first: window.before.div_euclid(window.stride as isize) + 1 - span as isize, stride: 1, span }
    }

    /// What the parts of `split` need of an axis of `length` elements.
    pub fn split(self, split: AxisSplit, length: usize) -> AxisSplit {
        let (first, span) =
            (self.first + split.first * self.stride as isize, (split.span - 1) * self.stride + self.span);
        AxisSplit { length, first, stride: split.stride * self.stride, span, ..split }
    }
}

/// A number of parts for each of some axes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Partition {
    /// For each axis. They are numbered as if each part had the next tile.
    pub splits: Splits,
    /// How many blocks that makes.
    pub parts: usize,
    /// The largest block's elements.
    pub volume: usize,
}

impl Partition {
    /// The splits, with blocks `tile_stride` tiles apart.
    pub fn splits(&self, tile_stride: usize) -> impl Iterator<Item = AxisSplit> {
        self.splits.iter().map(move |&split| AxisSplit { tile_stride: split.tile_stride * tile_stride, ..split })
    }
}

/// The Pareto front of the partitions of `shape` into at most `max_parts` blocks, from the coarsest: each has smaller
/// blocks than any with fewer. It is found by dynamic programming over the axes.
///
/// The last axis is split in whole grains, and outer axes are split first where it makes no difference.
pub(super) fn partitions(shape: &[usize], grain: usize, max_parts: usize) -> Vec<Partition> {
    let mut known = vec![Partition { splits: Splits::new(), parts: 1, volume: 1 }];
    for (axis, &length) in shape.iter().enumerate() {
        let choices = splits(length, if axis + 1 == shape.len() { grain } else { 1 }, max_parts);
        let finest = (known[known.len() - 1].parts * choices[choices.len() - 1].0.parts).min(max_parts);
        // For each number of blocks, the least volume and the choices that give it.
        let mut best: Vec<Option<(usize, &Partition, AxisSplit)>> = vec![None; finest + 1];
        for outer in known.iter().rev() {
            for &(split, largest) in choices.iter().take_while(|(split, _)| split.parts * outer.parts <= max_parts) {
                let (best, volume) = (&mut best[outer.parts * split.parts], outer.volume * largest);
                if best.is_none_or(|(min_volume, ..)| volume < min_volume) {
                    *best = Some((volume, outer, split));
                }
            }
        }
        // Keep only the partitions that beat every coarser one.
        let mut better: Vec<Partition> = Vec::new();
        for (volume, outer, split) in best.into_iter().flatten() {
            if better.last().is_none_or(|coarser| volume < coarser.volume) {
                let splits = outer.splits(split.parts).chain([split]).collect();
                better.push(Partition { splits, parts: outer.parts * split.parts, volume });
            }
        }
        known = better;
    }
    known
}

/// The splits of the last of the [`partitions`].
fn finest(shape: Dims, grain: usize, max_parts: usize) -> Splits {
    static KNOWN: Memo<(Dims, usize, usize), Splits> = Memo::new(4096);
    KNOWN.get((shape, grain, max_parts), |(shape, ..)| {
        partitions(shape, grain, max_parts).pop().map(|partition| partition.splits).unwrap_or_default()
    })
}

/// The splits of an axis that give smaller parts than any coarser one, each with its largest part.
fn splits(length: usize, grain: usize, max_parts: usize) -> Vec<(AxisSplit, usize)> {
    let (mut splits, mut parts) = (Vec::new(), 1);
    while parts <= max_parts {
        let split = AxisSplit::even(length, grain, parts, 1);
        splits.push((split, split.largest()));
        // Jump to the fewest parts that make the largest part smaller.
        match split.units.div_ceil(split.parts) {
            0 | 1 => break,
            units => parts = split.units.div_ceil(units - 1),
        }
    }
    splits
}

/// Elements of a type in one vector.
pub(super) fn vector(data_type: DataType) -> usize {
    VECTOR_BYTES / data_type.size()
}

/// The most even split of a tensor over at most `tiles` tiles, in whole vectors. Each tile gets about
/// `MIN_BYTES_PER_TILE` or more, where an element counts `work` times. Axes that are `kept` stay whole.
fn spread(info: &TensorInfo, work: usize, kept: &[usize], tiles: usize) -> Splits {
    let (data_type, shape, bytes) = (info.data_type(), info.shape(), info.bytes().saturating_mul(work));
    let free = |axis: usize| shape[axis] > 1 && !kept.contains(&axis);
    let lengths: Dims = (0..shape.len()).filter(|&axis| free(axis)).map(|axis| shape[axis]).collect();
    let innermost = shape.iter().rposition(|&length| length > 1);
    let grain = if innermost.is_some_and(free) { vector(data_type) } else { 1 };
    let mut splits = finest(lengths, grain, (bytes / MIN_BYTES_PER_TILE).clamp(1, tiles)).into_iter();
    let split = |axis| free(axis).then(|| splits.next()).flatten().unwrap_or(AxisSplit::whole(shape[axis]));
    (0..shape.len()).map(split).collect()
}

/// Makes grids over the tiles that compute.
pub(super) struct TileMapper {
    pub chip: Chip,
    pub tiles: usize,
    /// The tile after those of the last small tensor that was staggered.
    next_tile: usize,
}

impl TileMapper {
    pub fn new(chip: Chip, tiles: usize) -> Self {
        Self { chip, tiles, next_tile: 0 }
    }

    /// A split for each axis of a tensor, as even as can be over at most `tiles` tiles. Axes that are `kept` stay
    /// whole.
    pub fn spread(&mut self, info: &TensorInfo, kept: &[usize], tiles: usize) -> Splits {
        spread(info, 1, kept, tiles)
    }

    /// The same over all tiles, for a tensor of which each element stands for a window of `taps` elements.
    pub fn spread_windows(&self, info: &TensorInfo, taps: usize) -> Splits {
        spread(info, taps, &[], self.tiles)
    }

    /// The split of `[batch, channels, ..]` that has the least `cost`, with channels in whole vectors. Each element
    /// stands for a window of `taps` elements.
    pub fn split_planes(&self, info: &TensorInfo, taps: usize, cost: impl Fn(&Splits) -> u64) -> Splits {
        let (shape, last) = (info.shape(), info.rank() - 1);
        let tiles = (info.bytes().saturating_mul(taps) / MIN_BYTES_PER_TILE).clamp(1, self.tiles);
        let outer = partitions(&[&shape[..1], &shape[2..last]].concat(), 1, tiles);
        let mut candidates = Vec::new();
        for channels in partitions(&shape[1..2], vector(info.data_type()), tiles) {
            // The other axes get the tiles that the channels and the rows leave.
            for row in partitions(&shape[last..], 1, tiles / channels.parts) {
                let parts = channels.parts * row.parts;
                let mut splits: Splits =
                    outer[outer.partition_point(|it| it.parts * parts <= tiles) - 1].splits(parts).collect();
                splits.insert_many(1, channels.splits(row.parts));
                splits.extend(row.splits);
                candidates.push(splits);
            }
        }
        candidates.into_iter().min_by_key(cost).expect("one tile can have it all")
    }

    /// The most even grid of a tensor over all tiles.
    pub fn even_grid(&mut self, info: &TensorInfo) -> Grid {
        let splits = self.spread(info, &[], self.tiles);
        self.grid(splits)
    }

    /// A grid from the first tile.
    pub fn grid(&self, splits: impl IntoIterator<Item = AxisSplit>) -> Grid {
        Grid { splits: Splits::new(), tiles: self.tiles, offset: 0 }.with_splits(splits)
    }

    /// Starts a small grid on the tile after the last one's, so that small tensors don't pile up on the first tiles.
    pub fn staggered(&mut self, mut grid: Grid) -> Grid {
        if grid.block_count() <= self.tiles / 2 {
            grid.offset = self.next_tile;
            self.next_tile = (self.next_tile + grid.block_count()) % self.tiles;
        }
        grid
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_have_halos() {
        let input = Stencil { first: -1, stride: 1, span: 3 }.split(AxisSplit::even(8, 1, 2, 1), 8);
        assert_eq!([input.part(0), input.part(1)], [0..5, 3..8]);
    }

    #[test]
    fn the_finest_partition_is_the_best_of_all() {
        for (rows, columns, max_parts) in [(7usize, 9usize, 10), (800, 30, 1472), (1, 100, 7), (50, 50, 64)] {
            let every = (1..=max_parts).map(|parts| rows.div_ceil(parts) * columns.div_ceil(max_parts / parts));
            let finest = partitions(&[rows, columns], 1, max_parts).pop().unwrap();
            assert_eq!(Some(finest.volume), every.min());
            assert!(finest.parts <= max_parts);
        }
    }
}
