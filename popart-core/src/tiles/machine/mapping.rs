//! Where a buffer's elements live.

use std::ops::Range;
use std::sync::Arc;

use popart_kernels::DataType;

use super::grid::{AxisSplit, Grid, volume};

/// The fewest bytes that a linear mapping gives a tile.
pub const MIN_BYTES_PER_TILE: usize = 128;

/// The width of a tile's vector unit and of its loads.
pub const VECTOR_BYTES: usize = 8;

/// Consecutive elements of a buffer, and a tile.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Interval {
    /// The elements, by row-major index.
    pub elements: Range<usize>,
    /// The tile's number on its chip.
    pub tile: usize,
}

/// Some elements of a buffer for each tile. Those of different tiles may overlap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Regions {
    /// A regular mapping, in closed form.
    Grid(Arc<Grid>),
    /// A list, sorted by first element. No interval is empty, and no two of one tile touch.
    Listed(Arc<[Interval]>),
}

impl Regions {
    /// The union of these intervals, for each tile.
    pub fn listed(mut intervals: Vec<Interval>) -> Self {
        intervals.retain(|interval| !interval.elements.is_empty());
        intervals.sort_by_key(|interval| (interval.tile, interval.elements.start));
        intervals.dedup_by(|next, last| {
            let touches = next.tile == last.tile && next.elements.start <= last.elements.end;
            if touches {
                last.elements.end = last.elements.end.max(next.elements.end);
            }
            touches
        });
        intervals.sort_by_key(|interval| interval.elements.start);
        Self::Listed(intervals.into())
    }

    /// The regions as a list, sorted by first element.
    pub fn intervals(&self) -> Arc<[Interval]> {
        match self {
            Self::Listed(intervals) => intervals.clone(),
            Self::Grid(grid) => {
                let mut intervals = Vec::new();
                grid.for_each(|tile, block| {
                    grid.for_each_interval(block, |elements| intervals.push(Interval { elements, tile }));
                });
                intervals.sort_by_key(|interval| interval.elements.start);
                intervals.into()
            }
        }
    }

    /// Each tile that has any elements, in order, with their number.
    pub fn shares(&self) -> impl Iterator<Item = (usize, usize)> {
        let mut tiles = Vec::new();
        match self {
            Self::Grid(grid) => grid.for_each(|tile, block| *for_tile(&mut tiles, tile) += volume(block)),
            Self::Listed(list) => list.iter().for_each(|it| *for_tile(&mut tiles, it.tile) += it.elements.len()),
        }
        tiles.into_iter().enumerate().filter(|&(_, elements)| elements > 0)
    }
}

impl From<Grid> for Regions {
    fn from(grid: Grid) -> Self {
        Self::Grid(Arc::new(grid))
    }
}

/// The chip that holds a buffer, and the one tile that holds each of its elements. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mapping {
    /// The chip's number.
    pub chip: usize,
    /// Each tile's elements. They don't overlap.
    pub regions: Regions,
}

impl Mapping {
    /// Poplar's linear mapping: consecutive shares of whole vectors and about 128 bytes or more, from the first tile.
    pub fn linear(chip: usize, data_type: DataType, elements: usize, tiles: usize) -> Self {
        let (min_elements, grain) = (MIN_BYTES_PER_TILE / data_type.size(), VECTOR_BYTES / data_type.size());
        Self::linear_with(chip, elements, min_elements, grain, tiles)
    }

    /// A linear mapping of whole grains that gives a tile about `min_elements` elements or more. There must be a tile,
    /// and an element in a grain.
    pub fn linear_with(chip: usize, elements: usize, min_elements: usize, grain: usize, tiles: usize) -> Self {
        let grains = elements.div_ceil(grain);
        let max_tiles = (grains / min_elements.div_ceil(grain).max(1)).clamp(1, tiles);
        // As in Poplar, use no more tiles than the largest share makes necessary.
        let parts = grains.div_ceil(grains.div_ceil(max_tiles).max(1));
        let splits = [AxisSplit::even(elements, grain, parts, 1)].into_iter().collect();
        Self { chip, regions: Grid { splits, tiles, offset: 0 }.into() }
    }

    /// The rule, if the mapping is regular.
    pub fn grid(&self) -> Option<&Grid> {
        match &self.regions {
            Regions::Grid(grid) => Some(grid),
            Regions::Listed(_) => None,
        }
    }
}

/// A tile's item in a list that grows on demand.
pub fn for_tile<T: Clone + Default>(tiles: &mut Vec<T>, tile: usize) -> &mut T {
    tiles.resize(tiles.len().max(tile + 1), T::default());
    &mut tiles[tile]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn linear_mappings_are_poplars() {
        for (data_type, elements, tiles, sizes) in [
            (DataType::F32, 100, 3, 32..=34),
            (DataType::F32, 1000, 30, 32..=34),
            (DataType::F32, 540_000, 1468, 366..=368),
            (DataType::F16, 1 << 20, 1465, 712..=716),
            (DataType::F32, 0, 0, 0..=0),
        ] {
            let intervals = Mapping::linear(0, data_type, elements, 1472).regions.intervals();
            assert_eq!(intervals.len(), tiles);
            assert!(intervals.iter().all(|interval| sizes.contains(&interval.elements.len())));
            assert_eq!(intervals.last().map_or(0, |interval| interval.elements.end), elements);
        }
    }

    #[test]
    fn a_tiles_intervals_merge() {
        let interval = |elements, tile| Interval { elements, tile };
        let regions = Regions::listed(vec![interval(4..8, 1), interval(2..6, 0), interval(0..5, 1), interval(9..9, 2)]);
        assert_eq!(*regions.intervals(), [interval(0..8, 1), interval(2..6, 0)]);
    }
}
