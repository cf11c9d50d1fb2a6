//! Compute sets, and the vertices in them.

use std::fmt::Display;
use std::sync::OnceLock;

use rangemap::RangeMap;
use rustc_hash::FxHashMap;

use super::footprint::Footprint;
use super::variable::{Line, TileVariable, at};
use crate::tiles::machine::work::{WORKERS, Workers};
use crate::tiles::vertex::{Binder, Binding, Connection, Direction, FieldKind, Form, Instance, Setting, Wiring};
use crate::tiles::view::Region;
use crate::types::{DataType, Error, Result, bail, catch_panic, ensure};

/// The size that is assumed for the code of a user's vertex, which is never compiled for a tile.
pub const DEFAULT_CODE_BYTES: usize = 256;

/// What a vertex with no estimate is taken to spend on starting and ending, besides a cycle for each element.
const DEFAULT_OVERHEAD_CYCLES: usize = 10;

/// A pointer or a length on a tile.
const WORD_BYTES: usize = 4;

/// Vertices that run in one superstep, in no promised order.
#[derive(Default)]
pub struct VertexSet {
    pub name: String,
    pub vertices: Vec<MappedVertex>,
    footprint: OnceLock<Footprint>,
}

/// A vertex on its tile.
pub struct MappedVertex {
    pub instance: &'static Instance,
    pub tile: usize,
    pub line: Line,
    /// For each field.
    pub bindings: Box<[Binding]>,
}

/// A field of a vertex that is connected to a tensor.
#[derive(Clone, Copy)]
pub struct TensorField<'a> {
    pub name: &'static str,
    pub direction: Direction,
    pub data_type: DataType,
    pub binding: &'a Binding,
}

/// A connection from one field of one vertex to one region of a variable.
#[derive(Clone, Copy)]
pub struct Edge<'a> {
    pub vertex: &'a MappedVertex,
    pub field: &'static str,
    pub direction: Direction,
    pub region: &'a Region,
}

impl MappedVertex {
    /// Checks a vertex by itself, for the graph of this number, which has this many tiles.
    pub fn new(wiring: &Wiring<Connection>, graph: usize, tiles: usize, line: Line) -> Result<Self> {
        let name = wiring.declaration.name;
        let Some(tile) = wiring.tile else { bail!("vertex {name} isn't mapped to a tile: call `on_tile`") };
        let place = || {
            ensure!(tile < tiles, "the tile is out of range: there are {tiles}");
            let instance = wiring.instance()?;
            let fields = instance.fields.iter().zip(&wiring.settings);
            let bindings = fields.map(|(field, setting)| {
                bind(field.kind, setting, graph)
                    .map_err(|error| error.reworded(|it| format!("field '{}' {it}", field.name)))
            });
            Ok(Self { instance, tile, line, bindings: bindings.collect::<Result<_>>()? })
        };
        place().map_err(|error| error.context(format_args!("vertex {name} on tile {tile}")))
    }

    /// Names the vertex, its tile and its line in an error.
    pub fn blame(&self, error: Error) -> Error {
        at(error.context(format_args!("vertex {} on tile {}", self.instance.name, self.tile)), self.line)
    }

    /// Each field that is connected to a tensor.
    pub fn tensors(&self) -> impl Iterator<Item = TensorField<'_>> {
        self.instance.fields.iter().zip(&self.bindings).filter_map(|(field, binding)| {
            let FieldKind::Tensor(direction, _, data_type) = field.kind else { return None };
            Some(TensorField { name: field.name, direction, data_type, binding })
        })
    }

    /// The scratch that its fields take while it runs.
    pub fn scratch_bytes(&self) -> usize {
        self.bindings.iter().map(Binding::scratch_bytes).sum()
    }

    /// What it takes on its tile: a pointer to its code, its state, and a descriptor for each tensor and row.
    pub fn state_bytes(&self) -> usize {
        let sizes = self.instance.fields.iter().zip(&self.bindings).map(|(field, binding)| match field.kind {
            FieldKind::State(bytes) => bytes,
            FieldKind::Tensor(_, Form::Scalar, _) => WORD_BYTES,
            FieldKind::Tensor(..) => 2 * WORD_BYTES * binding.rows.len().max(1),
        });
        (WORD_BYTES + sizes.sum::<usize>()).next_multiple_of(WORD_BYTES)
    }

    /// The cycles of each of its workers, and whether they are only a default. Its fields see `zeros`, of which there
    /// must be enough.
    pub fn estimate(&self, zeros: &mut [u8]) -> Result<(usize, bool)> {
        let given = catch_panic(|| Ok((self.instance.cycles)(Binder::new(&self.bindings, zeros))))
            .map_err(|error| self.blame(error.context("its cycle estimate")))?;
        let default = || {
            let elements: usize =
                self.bindings.iter().flat_map(|it| &it.regions).map(|region| region.elements.len()).sum();
            let workers = if self.instance.workers == Workers::All { WORKERS } else { 1 };
            DEFAULT_OVERHEAD_CYCLES + elements.div_ceil(workers)
        };
        Ok((given.unwrap_or_else(default), given.is_none()))
    }
}

/// An error's text follows the name of the field.
fn bind(kind: FieldKind, setting: &Setting<Connection>, graph: usize) -> Result<Binding> {
    let mut binding = Binding::default();
    match (kind, setting) {
        (FieldKind::Tensor(_, form, data_type), Setting::Tensor(connection)) => {
            binding.rows = connection.rows_as(form)?.into();
            binding.bytes = connection.elements() * data_type.size();
            if let Some(view) = &connection.view {
                ensure!(view.get()?.graph == graph, "is connected to a view of another graph");
                binding.regions.extend(view.get()?.regions());
            }
        }
        (_, Setting::State(value)) => binding.state = Some(value.clone()),
        _ => unreachable!("an instance was found, so each field is given"),
    }
    Ok(binding)
}

impl Edge<'_> {
    /// An error whose text follows the name of the field.
    pub fn blame(&self, text: impl Display) -> Error {
        self.vertex.blame(Error::new(format!("field '{}' {text}", self.field)))
    }
}

impl VertexSet {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The edges of all its vertices.
    pub fn edges(&self) -> impl Iterator<Item = Edge<'_>> {
        self.vertices.iter().flat_map(|vertex| {
            vertex.tensors().flat_map(move |TensorField { name, direction, binding, .. }| {
                binding.regions.iter().map(move |region| Edge { vertex, field: name, direction, region })
            })
        })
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
