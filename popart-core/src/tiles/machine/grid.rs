//! Regular partitions, kept as a rule: a box of elements for each tile.

use std::ops::Range;

use smallvec::SmallVec;

/// How one axis is cut.
///
/// The axis's `units` are shared evenly between its `parts`, and unit `u` covers the `span` elements from
/// `first + u * stride`, as far as they exist. That describes grains, slices, windows with halos and, with a stride of
/// zero, copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cut {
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

impl Cut {
    /// At most `parts` parts, each a whole number of grains.
    pub fn even(length: usize, grain: usize, parts: usize, tile_stride: usize) -> Self {
        let units = length.div_ceil(grain);
        Self { length, parts: parts.min(units).max(1), tile_stride, units, first: 0, stride: grain, span: grain }
    }

    /// An axis that isn't cut.
    pub fn whole(length: usize) -> Self {
        Self::even(length, 1, 1, 0)
    }

    /// An axis of one element, which each of this cut's parts needs.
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

    /// The same cut of two axes, of which the second has `inner` elements, if there is one.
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
        (self.parts.is_multiple_of(outer) && inner.is_multiple_of(self.stride)).then(|| {
            let parts = self.parts / outer;
            let inner = Self::even(inner, self.stride, parts, self.tile_stride);
            [Self::even(outer, 1, outer, self.tile_stride * parts), inner]
        })
    }
}

/// A cut for each axis of a shape.
pub type Cuts = SmallVec<[Cut; 4]>;

/// A range along each axis of a grid.
pub type Block = SmallVec<[Range<usize>; 6]>;

/// A block of a buffer's elements for each of some tiles.
///
/// The grid sees the buffer in a row-major shape of its own, so reshaping a tensor leaves its grid alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    /// How each axis is cut, from the outermost.
    pub cuts: Cuts,
    /// How many tiles the blocks go to. Tile numbers wrap around at this.
    pub tiles: usize,
    /// Which of those tiles has the first block.
    pub offset: usize,
}

impl Grid {
    /// Other cuts over the same tiles. Whole axes are joined, so that grids which mean the same are mostly equal.
    pub fn with_cuts(&self, cuts: impl IntoIterator<Item = Cut>) -> Self {
        let mut joined = Cuts::new();
        for cut in cuts {
            match joined.last_mut() {
                _ if !cut.is_whole() => joined.push(cut),
                Some(last) if last.is_whole() => *last = Cut::whole(last.length * cut.length),
                _ if cut.length == 1 => {}
                _ => joined.push(Cut::whole(cut.length)),
            }
        }
        Self { cuts: joined, tiles: self.tiles, offset: self.offset }
    }

    /// Whether each element is in exactly one block.
    pub fn is_partition(&self) -> bool {
        let tiles_axis = |cut: &Cut| cut.first == 0 && cut.stride == cut.span && cut.extent().len() == cut.length;
        self.cuts.iter().all(|cut| cut.is_whole() || tiles_axis(cut))
    }

    /// How many blocks there are.
    pub fn block_count(&self) -> usize {
        self.cuts.iter().map(|cut| cut.parts).product()
    }

    /// The most elements that a block can have.
    pub fn largest(&self) -> usize {
        self.cuts.iter().map(Cut::largest).product()
    }

    /// Calls `visit` with each block and its tile.
    pub fn for_each(&self, mut visit: impl FnMut(usize, &[Range<usize>])) {
        let cuts = &self.cuts[..];
        let (mut parts, mut block) = (vec![0; cuts.len()], cuts.iter().map(|cut| cut.part(0)).collect::<Vec<_>>());
        let mut position = self.offset;
        loop {
            visit(position % self.tiles, &block);
            let mut axis = cuts.len();
            loop {
                let Some(inner) = axis.checked_sub(1) else { return };
                axis = inner;
                let cut = &cuts[axis];
                if cut.parts == 1 {
                    continue;
                }
                position -= parts[axis] * cut.tile_stride;
                parts[axis] = (parts[axis] + 1) % cut.parts;
                position += parts[axis] * cut.tile_stride;
                block[axis] = cut.part(parts[axis]);
                if parts[axis] != 0 {
                    break;
                }
            }
        }
    }

    /// Calls `visit` with each contiguous run of a block's elements, in order.
    pub fn for_each_run(&self, block: &[Range<usize>], mut visit: impl FnMut(Range<usize>)) {
        fn walk(cuts: &[Cut], block: &[Range<usize>], outer: usize, visit: &mut impl FnMut(Range<usize>)) {
            let (range, base) = (&block[0], outer * cuts[0].length);
            if cuts[1..].iter().zip(&block[1..]).all(|(cut, range)| range.len() == cut.length) {
                let inner: usize = cuts[1..].iter().map(|cut| cut.length).product();
                visit((base + range.start) * inner..(base + range.end) * inner);
            } else {
                range.clone().for_each(|index| walk(&cuts[1..], &block[1..], base + index, visit));
            }
        }
        match block {
            [] => visit(0..1),
            _ if block.iter().any(Range::is_empty) => {}
            _ => walk(&self.cuts, block, 0, &mut visit),
        }
    }

    /// This partition's cuts, grouped by the axes of `shape`, if its blocks are boxes of that shape too.
    pub fn fitted(&self, shape: &[usize]) -> Option<Vec<Cuts>> {
        let mut pending: Cuts = self.cuts.iter().copied().filter(|cut| cut.length != 1).collect();
        let mut groups = vec![Cuts::new(); shape.len()];
        for (group, &length) in groups.iter_mut().zip(shape).rev() {
            let mut missing = length;
            while missing > 1 {
                let mut cut = pending.pop().filter(|cut| cut.length != 0)?;
                if !missing.is_multiple_of(cut.length) {
                    let [outer, inner] = cut.factored(missing)?;
                    pending.push(outer);
                    cut = inner;
                }
                missing /= cut.length;
                group.insert(0, cut);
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
        let mut owners = vec![usize::MAX; grid.cuts.iter().map(|cut| cut.length).product()];
        grid.for_each(|tile, block| grid.for_each_run(block, |run| owners[run].fill(tile)));
        owners
    }

    #[test]
    fn blocks_wrap_around_the_tiles() {
        let cuts = [Cut::even(2, 1, 2, 2), Cut::even(3, 2, 2, 1)].into_iter().collect();
        assert_eq!(owners(&Grid { cuts, tiles: 4, offset: 1 }), [1, 1, 2, 3, 3, 0]);
    }

    #[test]
    fn fitting_keeps_every_owner() {
        let mut fitted = 0;
        for (grain, parts) in (1..=12).flat_map(|grain| (1..=24).map(move |parts| (grain, parts))) {
            let grid = Grid { cuts: [Cut::even(72, grain, parts, 1)].into_iter().collect(), tiles: 24, offset: 0 };
            for shape in [&[72][..], &[6, 12], &[12, 6], &[2, 1, 4, 9], &[3, 3, 8]] {
                if let Some(groups) = grid.fitted(shape) {
                    assert_eq!(owners(&grid.with_cuts(groups.into_iter().flatten())), owners(&grid), "{grid:?}");
                    fitted += usize::from(shape.len() > 1 && grid.block_count() > 1);
                }
            }
        }
        assert!(fitted > 100);
    }
}
