//! Compute sets, and the races in them.

use std::borrow::Cow;
use std::sync::OnceLock;

use popart_kernels::vertices::Direction;
use rangemap::RangeMap;
use rustc_hash::FxHashMap;

use super::footprint::Footprint;
use super::spread::Spread;
use super::variable::TileVariable;
use super::vertex::{Edge, MappedVertex};
use crate::tiles::view::Region;
use crate::types::{Error, Result};

/// Vertices that run in one superstep, in no promised order.
#[derive(Default)]
pub struct VertexSet {
    pub name: String,
    pub vertices: Vec<MappedVertex>,
    /// If it has this, its one vertex has whole tensors, and stands for all of the parts.
    pub spread: Option<Spread>,
    footprint: OnceLock<Footprint>,
}

impl VertexSet {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The vertices that tiles run.
    pub fn on_tiles(&self) -> impl Iterator<Item = Cow<'_, MappedVertex>> {
        let parts = self.spread.iter().flat_map(|spread| {
            spread.tile_parts().map(|(items, tile)| Cow::Owned(spread.part(&self.vertices[0], items, tile)))
        });
        parts.chain(self.vertices.iter().filter(|_| self.spread.is_none()).map(Cow::Borrowed))
    }

    /// How many those are.
    pub fn count_on_tiles(&self) -> usize {
        self.spread.as_ref().map_or(self.vertices.len(), |spread| spread.tile_parts().count())
    }

    /// The edges of all its vertices.
    pub fn edges(&self) -> impl Iterator<Item = Edge<'_>> {
        self.vertices.iter().flat_map(MappedVertex::edges)
    }

    /// The result is cached, so no vertex may be added after the first call.
    pub fn footprint(&self) -> &Footprint {
        let regions =
            |does: fn(Direction) -> bool| self.edges().filter(move |it| does(it.direction)).map(|it| it.region.clone());
        self.footprint.get_or_init(|| Footprint::new(regions(Direction::reads), regions(Direction::writes)))
    }

    /// Fails if an element that one field writes is touched through any other, or twice through that one.
    pub fn check_races(&self, variables: &[TileVariable]) -> Result<()> {
        let writers: Vec<_> = self.edges().filter(|edge| edge.direction.writes()).collect();
        let readers = self.edges().filter(|edge| !edge.direction.writes());
        let mut written = FxHashMap::<_, RangeMap<usize, usize>>::default();
        // Writers come first, so that each reader is checked against all of them.
        for (index, edge) in writers.iter().copied().chain(readers).enumerate() {
            let Region { variable, elements } = edge.region;
            let written = written.entry(variable).or_default();
            if let Some((range, &writer)) = written.overlapping(elements).next() {
                let element = variables[*variable].element(range.start.max(elements.start));
                return Err(self.race(edge, writers[writer], &element));
            }
            if edge.direction.writes() {
                written.insert(elements.clone(), index);
            }
        }
        Ok(())
    }

    fn race(&self, edge: Edge<'_>, writer: Edge<'_>, element: &str) -> Error {
        let (verb, too) = if edge.direction.writes() { ("writes", " too") } else { ("reads", "") };
        let (field, MappedVertex { instance, tile, line, .. }) = (writer.field, writer.vertex);
        edge.blame(match std::ptr::eq(edge.vertex, writer.vertex) {
            true if edge.field == writer.field => format!("writes {element} more than once"),
            true if edge.direction.writes() => format!("writes {element}, which its field '{field}' writes too"),
            true => format!("reads {element}, which its field '{field}' writes: make them one InOut field"),
            false => format!(
                "{verb} {element}, which field '{field}' of vertex {} on tile {tile}, added at {line}, writes{too} in \
                 the same compute set, '{}'",
                instance.name, self.name
            ),
        })
    }
}
