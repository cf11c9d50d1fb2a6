//! Where the elements of a view lie in its buffer, in the terms of grids.

use std::cmp::Reverse;

use popart_kernels::Layout;
use smallvec::SmallVec;

use crate::tiles::machine::grid::{AxisSplit, Grid, Splits};
use crate::types::Dims;

/// A view as a box of its buffer, under some row-major shape of that, with its axes in any order and some repeated.
pub(super) struct Cutout {
    /// The view's shape, on as few axes as possible.
    shape: Dims,
    /// The buffer's axes, from the outermost.
    axes: SmallVec<[BufferAxis; 4]>,
}

struct BufferAxis {
    /// The view's axis that runs along it. Without one, the view has one position of it.
    along: Option<usize>,
    length: usize,
    /// The view's first position.
    start: usize,
}

impl Cutout {
    /// Nothing, if the view runs backwards or its strides don't divide the buffer's `elements`.
    pub fn new(layout: &Layout, elements: usize) -> Option<Self> {
        let (layout, mut axes, mut outer) = (layout.merged(), SmallVec::new(), elements);
        let mut order = Dims::from_iter((0..layout.axes.len()).filter(|&axis| layout.axes[axis].stride != 0));
        order.sort_by_key(|&axis| Reverse(layout.axes[axis].stride));
        for axis in order {
            let stride = usize::try_from(layout.axes[axis].stride).ok().filter(|&it| outer.is_multiple_of(it))?;
            let (length, start) = (outer / stride, layout.offset.checked_rem(outer)? / stride);
            (start + layout.axes[axis].length <= length).then_some(())?;
            axes.push(BufferAxis { along: Some(axis), length, start });
            outer = stride;
        }
        axes.extend((outer > 1).then(|| BufferAxis { along: None, length: outer, start: layout.offset % outer }));
        Some(Self { shape: layout.shape()[..].into(), axes })
    }

    /// The view's shape, on as few axes as possible.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn is_repeated(&self, axis: usize) -> bool {
        self.axes.iter().all(|own| own.along != Some(axis))
    }

    /// Whether no element comes up twice.
    pub fn is_distinct(&self) -> bool {
        (0..self.shape.len()).all(|axis| !self.is_repeated(axis))
    }

    /// Whether the view's axes are in another order than the buffer's.
    pub fn is_transposed(&self) -> bool {
        !self.axes.iter().filter_map(|axis| axis.along).is_sorted()
    }

    /// Where the view's elements lie, if the buffer's lie on `held` and every tile of that has its share of them.
    pub fn grid(&self, held: &Grid) -> Option<Grid> {
        if matches!((&self.axes[..], &self.shape[..]), ([axis], &[length]) if axis.along.is_some() && axis.length == length)
        {
            return Some(held.clone());
        }
        let mut splits = vec![Splits::new(); self.shape.len()];
        let lengths = Dims::from_iter(self.axes.iter().map(|axis| axis.length));
        for (axis, mut own) in self.axes.iter().zip(held.fitted(&lengths).filter(|_| self.is_distinct())?) {
            let length = axis.along.map_or(1, |along| self.shape[along]);
            if length < axis.length {
                let inner = axis.length / own[0].length;
                (own[0].parts == 1 && length.is_multiple_of(inner) && axis.start.is_multiple_of(inner)).then_some(())?;
                own[0] = AxisSplit::whole(length / inner);
            }
            axis.along.inspect(|&along| splits[along] = own);
        }
        Some(held.with_splits(splits.into_iter().flatten()))
    }

    /// The blocks of the buffer that the tiles of `grid` read, when they have these `splits` of each of the view's axes.
    pub fn blocks(&self, grid: &Grid, splits: &[Splits]) -> Grid {
        let own = |axis: &BufferAxis| match axis.along {
            Some(along) if self.shape[along] == axis.length => splits[along].clone(),
            Some(along) => axis.window(&splits[along], self.shape[along]),
            None => axis.window(&[], 1),
        };
        let repeated = (0..self.shape.len()).filter(|&axis| self.is_repeated(axis));
        let shared = repeated.flat_map(|axis| &splits[axis]).map(|split| split.shared());
        grid.with_splits(self.axes.iter().flat_map(own).chain(shared))
    }
}

impl BufferAxis {
    /// The splits of the view's `length` positions along this axis, as splits of all of it.
    fn window(&self, splits: &[AxisSplit], length: usize) -> Splits {
        let inner = splits.first().map_or(1, |outer| length / outer.length);
        let (mut splits, inner) = match splits {
            [_, ..] if self.start.is_multiple_of(inner) && self.length.is_multiple_of(inner) => (splits.into(), inner),
            // Rows that straddle the buffer's are costed as an even split over the same tiles.
            _ => {
                let parted = splits.iter().filter(|split| split.parts > 1);
                let (parts, tile_stride) =
                    (parted.clone().map(|split| split.parts).product(), parted.map(|split| split.tile_stride).min());
                (Splits::from_slice(&[AxisSplit::even(length, 1, parts, tile_stride.unwrap_or(0))]), 1)
            }
        };
        let outer: &mut AxisSplit = &mut splits[0];
        (outer.length, outer.first) = (self.length / inner, outer.first + (self.start / inner) as isize);
        splits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each element's tile, in row-major order.
    fn owners(grid: &Grid, elements: usize) -> Vec<Option<usize>> {
        let mut owners = vec![None; elements];
        grid.for_each(|tile, block| grid.for_each_interval(block, |interval| owners[interval].fill(Some(tile))));
        owners
    }

    #[test]
    fn a_view_lies_where_its_elements_do() {
        let splits = [AxisSplit::even(4, 1, 2, 3), AxisSplit::whole(5), AxisSplit::even(6, 2, 3, 1)];
        let (held, all) = (Grid { splits: splits[..].into(), tiles: 6, offset: 0 }, Layout::contiguous(&[4, 5, 6]));
        for view in [all.transposed(&[2, 0, 1]), all.clone().sliced(1, 1, 3, 1).transposed(&[1, 2, 0])] {
            let places = view.axes.iter().fold(vec![view.offset], |outer, axis| {
                outer
                    .iter()
                    .flat_map(|start| (0..axis.length).map(move |at| start + at * axis.stride as usize))
                    .collect()
            });
            let (cutout, tiles) = (Cutout::new(&view, 120).unwrap(), owners(&held, 120));
            let grid = cutout.grid(&held).unwrap();
            assert_eq!(owners(&grid, places.len()), Vec::from_iter(places.iter().map(|&at| tiles[at])));
            let read = owners(&cutout.blocks(&grid, &grid.fitted(cutout.shape()).unwrap()), 120);
            assert_eq!(read, Vec::from_iter((0..120).map(|at| tiles[at].filter(|_| places.contains(&at)))));
        }
    }
}
