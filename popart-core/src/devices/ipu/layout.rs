//! Ways to cut a shape into blocks.

use popart_kernels::{DataType, WindowAxis};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::tiles::machine::grid::{Cut, Cuts, Grid};
use crate::tiles::machine::mapping::{MIN_BYTES_PER_TILE, VECTOR_BYTES};
use crate::types::{Dims, TensorInfo};

/// Element `i` of one axis needs the `span` elements of another from `first + i * stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Reach {
    first: isize,
    stride: usize,
    span: usize,
}

impl Reach {
    /// One element each, from `first`.
    pub fn shifted(first: isize) -> Self {
        Self { first, stride: 1, span: 1 }
    }

    /// What a window's position needs of its input. Elements that all windows skip are left out, as if the rest had
    /// closed up.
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

    /// What the parts of `cut` need of an axis of `length` elements.
    pub fn cut(self, cut: Cut, length: usize) -> Cut {
        let (first, span) = (self.first + cut.first * self.stride as isize, (cut.span - 1) * self.stride + self.span);
        Cut { length, first, stride: cut.stride * self.stride, span, ..cut }
    }
}

/// A number of parts for each of some axes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Split {
    /// For each axis. They are numbered as if each part had the next tile.
    pub cuts: Cuts,
    /// How many blocks that makes.
    pub parts: usize,
    /// The largest block's elements.
    pub volume: usize,
}

impl Split {
    /// The cuts, with blocks `tile_stride` tiles apart.
    pub fn cuts(&self, tile_stride: usize) -> impl Iterator<Item = Cut> {
        self.cuts.iter().map(move |&cut| Cut { tile_stride: cut.tile_stride * tile_stride, ..cut })
    }
}

/// The splits of `shape` into at most `most` blocks whose blocks are smaller than with any fewer, from the coarsest.
/// The last axis is cut in whole grains, and outer axes are cut first where it makes no difference.
pub(super) fn splits(shape: &[usize], grain: usize, most: usize) -> Vec<Split> {
    let mut known = vec![Split { cuts: Cuts::new(), parts: 1, volume: 1 }];
    for (axis, &length) in shape.iter().enumerate() {
        let choices = cuts(length, if axis + 1 == shape.len() { grain } else { 1 }, most);
        let finest = (known[known.len() - 1].parts * choices[choices.len() - 1].0.parts).min(most);
        let mut best: Vec<Option<(usize, &Split, Cut)>> = vec![None; finest + 1];
        for outer in known.iter().rev() {
            for &(cut, largest) in choices.iter().take_while(|(cut, _)| cut.parts * outer.parts <= most) {
                let (best, volume) = (&mut best[outer.parts * cut.parts], outer.volume * largest);
                if best.is_none_or(|(least, ..)| volume < least) {
                    *best = Some((volume, outer, cut));
                }
            }
        }
        let mut better: Vec<Split> = Vec::new();
        for (volume, outer, cut) in best.into_iter().flatten() {
            if better.last().is_none_or(|coarser| volume < coarser.volume) {
                let cuts = outer.cuts(cut.parts).chain([cut]).collect();
                better.push(Split { cuts, parts: outer.parts * cut.parts, volume });
            }
        }
        known = better;
    }
    known
}

/// The cuts of an axis that give smaller parts than any coarser one, each with its largest part.
fn cuts(length: usize, grain: usize, most: usize) -> Vec<(Cut, usize)> {
    let (mut cuts, mut parts) = (Vec::new(), 1);
    while parts <= most {
        let cut = Cut::even(length, grain, parts, 1);
        cuts.push((cut, cut.largest()));
        match cut.units.div_ceil(cut.parts) {
            0 | 1 => break,
            units => parts = cut.units.div_ceil(units - 1),
        }
    }
    cuts
}

/// Elements of a type in one vector.
pub(super) fn vector(data_type: DataType) -> usize {
    VECTOR_BYTES / data_type.size()
}

/// The most even cut of a tensor over at most `tiles` tiles, in whole vectors, that leaves no tile with a scrap of work,
/// when each element stands for `work` elements of that. Axes that are `kept` stay whole.
fn spread(info: &TensorInfo, work: usize, kept: &[usize], tiles: usize) -> Cuts {
    let (data_type, shape, bytes) = (info.data_type(), info.shape(), info.bytes().saturating_mul(work));
    let free = |axis: usize| shape[axis] > 1 && !kept.contains(&axis);
    let lengths: SmallVec<[usize; 6]> = (0..shape.len()).filter(|&axis| free(axis)).map(|axis| shape[axis]).collect();
    let innermost = shape.iter().rposition(|&length| length > 1);
    let grain = if innermost.is_some_and(free) { vector(data_type) } else { 1 };
    let finest = splits(&lengths, grain, (bytes / MIN_BYTES_PER_TILE).clamp(1, tiles)).pop();
    let mut cuts = finest.into_iter().flat_map(|split| split.cuts);
    (0..shape.len()).map(|axis| free(axis).then(|| cuts.next()).flatten().unwrap_or(Cut::whole(shape[axis]))).collect()
}

/// Makes grids over the tiles that compute.
pub(super) struct Layouts {
    pub tiles: usize,
    spreads: FxHashMap<(TensorInfo, Dims, usize), Cuts>,
    /// The tile after those of the last small tensor that was moved along.
    next_tile: usize,
}

impl Layouts {
    pub fn new(tiles: usize) -> Self {
        Self { tiles, spreads: FxHashMap::default(), next_tile: 0 }
    }

    /// A cut for each axis of a tensor, as even as can be over at most `tiles` tiles. Axes that are `kept` stay whole.
    pub fn spread(&mut self, info: &TensorInfo, kept: &[usize], tiles: usize) -> Cuts {
        let key = (info.clone(), Dims::from_slice(kept), tiles);
        self.spreads.entry(key).or_insert_with(|| spread(info, 1, kept, tiles)).clone()
    }

    /// The same over all tiles, for a tensor of which each element stands for a window of `taps` elements.
    pub fn spread_windows(&self, info: &TensorInfo, taps: usize) -> Cuts {
        spread(info, taps, &[], self.tiles)
    }

    /// The most even grid of a tensor over all tiles.
    pub fn even_grid(&mut self, info: &TensorInfo) -> Grid {
        let cuts = self.spread(info, &[], self.tiles);
        self.grid(cuts)
    }

    /// A grid from the first tile.
    pub fn grid(&self, cuts: impl IntoIterator<Item = Cut>) -> Grid {
        Grid { cuts: Cuts::new(), tiles: self.tiles, offset: 0 }.with_cuts(cuts)
    }

    /// Moves a grid that leaves most tiles empty along, so that small tensors don't pile up on the first tiles.
    pub fn moved_along(&mut self, mut grid: Grid) -> Grid {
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
        let input = Reach { first: -1, stride: 1, span: 3 }.cut(Cut::even(8, 1, 2, 1), 8);
        assert_eq!([input.part(0), input.part(1)], [0..5, 3..8]);
    }

    #[test]
    fn the_finest_split_is_the_best_of_all() {
        for (rows, columns, most) in [(7usize, 9usize, 10), (800, 30, 1472), (1, 100, 7), (50, 50, 64)] {
            let every = (1..=most).map(|parts| rows.div_ceil(parts) * columns.div_ceil(most / parts));
            let finest = splits(&[rows, columns], 1, most).pop().unwrap();
            assert_eq!(Some(finest.volume), every.min());
            assert!(finest.parts <= most);
        }
    }
}
