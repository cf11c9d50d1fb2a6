//! Putting elements on tiles.

use std::ops::Range;

use rangemap::RangeMap;

use super::TileGraph;
use crate::tiles::View;
use crate::tiles::machine::Mapping;
use crate::tiles::view::{Elements, Region};
use crate::types::{Result, bail, ensure};

/// Tile mappings. An element's last mapping holds for the whole program.
impl TileGraph {
    /// Puts a view's elements on a tile.
    #[track_caller]
    pub fn set_tile_mapping(&mut self, view: &View, tile: usize) {
        self.attempt(|graph| {
            let (view, tiles) = (graph.own(view)?, graph.tiles());
            let name = || view.regions.first().map_or("", |(_, region)| &graph.code.variables[region.variable].name);
            ensure!(tile < tiles, "'{}' is mapped to tile {tile}, which is out of range: there are {tiles}", name());
            graph.map(view, 0..view.info.elements(), tile);
            Ok(())
        });
    }

    /// Shares a view's elements out in order from tile 0, in whole 8-byte vectors, and about 128 bytes or more to a
    /// tile.
    #[track_caller]
    pub fn map_linearly(&mut self, view: &View) {
        self.attempt(|graph| graph.map_as(view, &Mapping::linear(0, view.data_type(), view.elements(), graph.tiles())));
    }

    /// As [`map_linearly`](Self::map_linearly), in whole grains of `grain` elements, and about `min_elements` or more
    /// to a tile.
    #[track_caller]
    pub fn map_linearly_with(&mut self, view: &View, min_elements: usize, grain: usize) {
        self.attempt(|graph| {
            ensure!(grain > 0, "a grain must have an element");
            let grain = grain.min(view.elements().max(1));
            graph.map_as(view, &Mapping::linear_with(0, view.elements(), min_elements, grain, graph.tiles()))
        });
    }

    /// Where a view's elements are: in order, each range of its flattened form with the tile that holds it.
    #[track_caller]
    pub fn tile_mapping(&mut self, view: &View) -> Vec<(Range<usize>, usize)> {
        self.attempt(|graph| graph.mapping_of(graph.own(view)?)).unwrap_or_default()
    }

    pub(super) fn mapping_of(&mut self, view: &Elements) -> Result<Vec<(Range<usize>, usize)>> {
        let mut mapping = RangeMap::new();
        for (start, region) in &view.regions {
            if let Some(gap) = self.tiles_of(region.variable).gaps(&region.elements).next() {
                bail!("{} isn't mapped to a tile", self.code.variables[region.variable].element(gap.start));
            }
            let in_view =
                |index: usize| start + index.clamp(region.elements.start, region.elements.end) - region.elements.start;
            let held = self.tiles_of(region.variable).overlapping(&region.elements);
            mapping.extend(held.map(|(range, &tile)| (in_view(range.start)..in_view(range.end), tile)));
        }
        Ok(mapping.into_iter().collect())
    }

    /// Whether nothing has put any of a view's elements on a tile.
    pub(super) fn is_unplaced(&self, view: &Elements) -> bool {
        let is_placed = |it: Region| {
            self.code.variables[it.variable].tiles.as_ref().is_some_and(|tiles| tiles.overlaps(&it.elements))
        };
        !view.regions().any(is_placed)
    }

    fn map_as(&mut self, view: &View, mapping: &Mapping) -> Result<()> {
        let view = self.own(view)?;
        mapping.regions.intervals().iter().for_each(|it| self.map(view, it.elements.clone(), it.tile));
        Ok(())
    }

    pub(super) fn map(&mut self, view: &Elements, range: Range<usize>, tile: usize) {
        view.regions_in(range).for_each(|region| self.tiles_of(region.variable).insert(region.elements, tile));
    }

    /// A variable that was left to the device is mapped linearly once anything depends on where it is.
    fn tiles_of(&mut self, variable: usize) -> &mut RangeMap<usize, usize> {
        let (tiles, variable) = (self.tiles(), &mut self.code.variables[variable]);
        variable.tiles.get_or_insert_with(|| {
            let linear = Mapping::linear(0, variable.info.data_type(), variable.info.elements(), tiles);
            linear.regions.intervals().iter().map(|interval| (interval.elements.clone(), interval.tile)).collect()
        })
    }
}
