//! Regular tile mappings in closed form: a block distribution of each axis, which gives each tile a box of elements.
//!
//! Unlike a list of intervals, a grid takes the same few bytes however many tiles it covers.

use std::ops::Range;

use smallvec::SmallVec;

/// How one axis is split.
///
/// The axis's `units` are shared evenly between its `parts`, and unit `u` covers the `span` elements from
/// `first + u * stride`, as far as they exist. That describes grains, slices, windows with halos and, with a stride of
/// zero, copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AxisSplit {
    /// Elements along the axis.
    pub length: usize,
    /// How many parts there are: at least one, and no more than `units` unless that is zero.
    pub parts: usize,
    /// The distance between the tiles of neighbouring parts.
    pub tile_stride: usize,
    /// How many indivisible units there are.
    pub units: usize,
    /// Where the first unit starts.
    pub first: isize,
    /// The distance between units.
    pub stride: usize,
    /// Elements in a unit.
    pub span: usize,
}

impl AxisSplit {
    /// At most `parts` parts, each a whole number of grains.
    pub fn even(length: usize, grain: usize, parts: usize, tile_stride: usize) -> Self {
        let units = length.div_ceil(grain);
        Self { length, parts: parts.min(units).max(1), tile_stride, units, first: 0, stride: grain, span: grain }
    }

    /// An axis that isn't split.
    pub fn whole(length: usize) -> Self {
        Self::even(length, 1, 1, 0)
    }

    /// An axis of one element, which each of this split's parts needs.
    pub fn shared(self) -> Self {
        Self { length: 1, units: self.parts, first: 0, stride: 0, span: 1, ..self }
    }

    /// The elements of one part.
    pub fn part(&self, index: usize) -> Range<usize> {
        self.elements(index * self.units / self.parts..(index + 1) * self.units / self.parts)
    }

    /// The elements that any part has.
    pub fn extent(&self) -> Range<usize> {
        self.elements(0..self.units)
    }

    /// The most elements that a part can have.
    pub fn largest(&self) -> usize {
        let units = self.units.div_ceil(self.parts);
        if units == 0 { 0 } else { ((units - 1) * self.stride + self.span).min(self.length) }
    }

    fn is_whole(&self) -> bool {
        self.parts == 1 && self.extent().len() == self.length
    }

    fn elements(&self, units: Range<usize>) -> Range<usize> {
        if units.is_empty() {
            return 0..0;
        }
        let clip = |offset: usize| (self.first + offset as isize).clamp(0, self.length as isize) as usize;
        clip(units.start * self.stride)..clip((units.end - 1) * self.stride + self.span)
    }

    /// The equivalent splits of this axis reshaped to `[length / inner, inner]`, if there are any.
    fn factored(self, inner: usize) -> Option<[Self; 2]> {
        if !self.length.is_multiple_of(inner) || self.first != 0 || self.stride != self.span {
            return None;
        }
        let outer = self.length / inner;
        if self.parts == 1 {
            return Some([Self::whole(outer), Self::whole(inner)]);
        }
        // Parts of one size are as good as grains of that size.
        let grain = self.stride * if self.units.is_multiple_of(self.parts) { self.units / self.parts } else { 1 };
        if grain.is_multiple_of(inner) {
            return Some([Self::even(outer, grain / inner, self.parts, self.tile_stride), Self::whole(inner)]);
        }
        // Otherwise each row must be shared by a whole number of parts.
        (self.parts.is_multiple_of(outer) && inner.is_multiple_of(self.stride)).then(|| {
            let parts = self.parts / outer;
            let inner = Self::even(inner, self.stride, parts, self.tile_stride);
            [Self::even(outer, 1, outer, self.tile_stride * parts), inner]
        })
    }
}

/// A split for each axis of a shape.
pub type Splits = SmallVec<[AxisSplit; 4]>;

/// A range along each axis of a grid.
pub type TileBlock = SmallVec<[Range<usize>; 6]>;

/// A block of a buffer's elements for each of some tiles.
///
/// The grid sees the buffer in a row-major shape of its own, so reshaping a tensor leaves its grid alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    /// How each axis is split, from the outermost.
    pub splits: Splits,
    /// How many tiles the blocks go to. Tile numbers wrap around at this.
    pub tiles: usize,
    /// Which of those tiles has the first block.
    pub offset: usize,
}

impl Grid {
    /// Other splits over the same tiles. Whole axes are joined, so that grids which mean the same are mostly equal.
    pub fn with_splits(&self, splits: impl IntoIterator<Item = AxisSplit>) -> Self {
        let mut joined = Splits::new();
        for split in splits {
            match joined.last_mut() {
                _ if !split.is_whole() => joined.push(split),
                Some(last) if last.is_whole() => *last = AxisSplit::whole(last.length * split.length),
                _ if split.length == 1 => {}
                _ => joined.push(AxisSplit::whole(split.length)),
            }
        }
        Self { splits: joined, tiles: self.tiles, offset: self.offset }
    }

    /// Whether each element is in exactly one block.
    pub fn is_exact_cover(&self) -> bool {
        let tiles_axis =
            |split: &AxisSplit| split.first == 0 && split.stride == split.span && split.extent().len() == split.length;
        self.splits.iter().all(|split| split.is_whole() || tiles_axis(split))
    }

    /// How many blocks there are.
    pub fn block_count(&self) -> usize {
        self.splits.iter().map(|split| split.parts).product()
    }

    /// The most elements that a block can have.
    pub fn largest(&self) -> usize {
        self.splits.iter().map(AxisSplit::largest).product()
    }

    /// Calls `visit` with each block and its tile.
    pub fn for_each(&self, mut visit: impl FnMut(usize, &[Range<usize>])) {
        let splits = &self.splits[..];
        let (mut parts, mut block) =
            (vec![0; splits.len()], splits.iter().map(|split| split.part(0)).collect::<Vec<_>>());
        let mut position = self.offset;
        loop {
            visit(position % self.tiles, &block);
            // Advance the parts like an odometer, the last axis first.
            let mut axis = splits.len();
            loop {
                let Some(inner) = axis.checked_sub(1) else { return };
                axis = inner;
                let split = &splits[axis];
                if split.parts == 1 {
                    continue;
                }
                position -= parts[axis] * split.tile_stride;
                parts[axis] = (parts[axis] + 1) % split.parts;
                position += parts[axis] * split.tile_stride;
                block[axis] = split.part(parts[axis]);
                if parts[axis] != 0 {
                    break;
                }
            }
        }
    }

    /// Calls `visit` with each interval of a block's elements, in order.
    pub fn for_each_interval(&self, block: &[Range<usize>], mut visit: impl FnMut(Range<usize>)) {
        fn walk(splits: &[AxisSplit], block: &[Range<usize>], outer: usize, visit: &mut impl FnMut(Range<usize>)) {
            let (range, base) = (&block[0], outer * splits[0].length);
            if splits[1..].iter().zip(&block[1..]).all(|(split, range)| range.len() == split.length) {
                let inner: usize = splits[1..].iter().map(|split| split.length).product();
                visit((base + range.start) * inner..(base + range.end) * inner);
            } else {
                range.clone().for_each(|index| walk(&splits[1..], &block[1..], base + index, visit));
            }
        }
        match block {
            [] => visit(0..1),
            _ if block.iter().any(Range::is_empty) => {}
            _ => walk(&self.splits, block, 0, &mut visit),
        }
    }

    /// This grid's splits, grouped by the axes of `shape`, if its blocks are boxes of that shape too.
    pub fn fitted(&self, shape: &[usize]) -> Option<Vec<Splits>> {
        let mut pending: Splits = self.splits.iter().copied().filter(|split| split.length != 1).collect();
        let mut groups = vec![Splits::new(); shape.len()];
        for (group, &length) in groups.iter_mut().zip(shape).rev() {
            // Take splits from the innermost until they make up the axis, factoring one that straddles two axes.
            let mut missing = length;
            while missing > 1 {
                let mut split = pending.pop().filter(|split| split.length != 0)?;
                if !missing.is_multiple_of(split.length) {
                    let [outer, inner] = split.factored(missing)?;
                    pending.push(outer);
                    split = inner;
                }
                missing /= split.length;
                group.insert(0, split);
            }
        }
        (pending.is_empty() && !shape.contains(&0)).then_some(groups)
    }
}

/// How many elements a block has.
pub fn volume(block: &[Range<usize>]) -> usize {
    let mut volume = 1;
    for range in block {
        volume *= range.end - range.start;
    }
    volume
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owners(grid: &Grid) -> Vec<usize> {
        let mut owners = vec![usize::MAX; grid.splits.iter().map(|split| split.length).product()];
        grid.for_each(|tile, block| grid.for_each_interval(block, |interval| owners[interval].fill(tile)));
        owners
    }

    #[test]
    fn blocks_wrap_around_the_tiles() {
        let splits = [AxisSplit::even(2, 1, 2, 2), AxisSplit::even(3, 2, 2, 1)].into_iter().collect();
        assert_eq!(owners(&Grid { splits, tiles: 4, offset: 1 }), [1, 1, 2, 3, 3, 0]);
    }

    #[test]
    fn fitting_keeps_every_owner() {
        let mut fitted = 0;
        for (grain, parts) in (1..=12).flat_map(|grain| (1..=24).map(move |parts| (grain, parts))) {
            let grid =
                Grid { splits: [AxisSplit::even(72, grain, parts, 1)].into_iter().collect(), tiles: 24, offset: 0 };
            for shape in [&[72][..], &[6, 12], &[12, 6], &[2, 1, 4, 9], &[3, 3, 8]] {
                if let Some(groups) = grid.fitted(shape) {
                    assert_eq!(owners(&grid.with_splits(groups.into_iter().flatten())), owners(&grid), "{grid:?}");
                    fitted += usize::from(shape.len() > 1 && grid.block_count() > 1);
                }
            }
        }
        assert!(fitted > 100);
    }
}
