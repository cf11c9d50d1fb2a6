//! A vertex on its tile.

use std::fmt::Display;

use popart_kernels::vertices::Direction;
use smallvec::SmallVec;

use super::variable::{Line, at};
use crate::tiles::machine::work::{WORKERS, Workers};
use crate::tiles::vertex::{Connection, FieldKind, Form, Instance, Rows, Setting, State, Wiring};
use crate::tiles::view::Region;
use crate::types::{DataType, Error, Result, bail, ensure};

/// What a vertex with no estimate is taken to spend on starting and ending, besides a cycle for each element.
const DEFAULT_OVERHEAD_CYCLES: usize = 10;

/// A pointer or a length on a tile.
const WORD_BYTES: usize = 4;

#[derive(Clone)]
pub struct MappedVertex {
    pub instance: &'static Instance,
    pub tile: usize,
    pub line: Line,
    /// For each field.
    pub bindings: Box<[Binding]>,
}

/// What a field is given.
#[derive(Clone)]
pub enum Binding {
    /// Elements, and their rows if the field is ragged.
    Tensor(SmallVec<[Region; 1]>, Option<Rows>),
    State(State),
}

/// A field of a vertex that is connected to a tensor.
#[derive(Clone, Copy)]
pub struct TensorField<'a> {
    pub name: &'static str,
    pub direction: Direction,
    pub form: Form,
    pub data_type: DataType,
    pub regions: &'a [Region],
    pub rows: Option<&'a Rows>,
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
        self.instance.fields.iter().zip(&self.bindings).filter_map(|(field, binding)| match (field.kind, binding) {
            (FieldKind::Tensor(direction, form, data_type), Binding::Tensor(regions, rows)) => {
                Some(TensorField { name: field.name, direction, form, data_type, regions, rows: rows.as_ref() })
            }
            _ => None,
        })
    }

    pub fn states(&self) -> impl Iterator<Item = &State> {
        self.bindings.iter().filter_map(|binding| if let Binding::State(state) = binding { Some(state) } else { None })
    }

    pub fn edges(&self) -> impl Iterator<Item = Edge<'_>> {
        self.tensors().flat_map(move |TensorField { name, direction, regions, .. }| {
            regions.iter().map(move |region| Edge { vertex: self, field: name, direction, region })
        })
    }

    /// What it takes on its tile: a pointer to its code, its state, and a descriptor for each tensor and row.
    pub fn state_bytes(&self) -> usize {
        let state = self.instance.fields.iter().map(|it| if let FieldKind::State(bytes) = it.kind { bytes } else { 0 });
        let descriptors = self.tensors().map(|field| match field.form {
            Form::Scalar => WORD_BYTES,
            _ => 2 * WORD_BYTES * (1 + field.rows.map_or(0, Rows::count)),
        });
        (WORD_BYTES + state.chain(descriptors).sum::<usize>()).next_multiple_of(WORD_BYTES)
    }

    /// The cycles of each of its workers, if it has no estimate of its own.
    pub fn default_cycles(&self) -> usize {
        let workers = if self.instance.workers == Workers::All { WORKERS } else { 1 };
        DEFAULT_OVERHEAD_CYCLES + self.tensors().map(|field| field.elements()).sum::<usize>().div_ceil(workers)
    }
}

/// An error's text follows the name of the field.
fn bind(kind: FieldKind, setting: &Setting<Connection>, graph: usize) -> Result<Binding> {
    match (kind, setting) {
        (FieldKind::Tensor(_, form, _), Setting::Tensor(connection)) => {
            let (rows, mut regions) = (connection.rows_as(form)?, SmallVec::new());
            if let Some(view) = &connection.view {
                ensure!(view.get()?.graph == graph, "is connected to a view of another graph");
                regions.extend(view.get()?.regions());
            }
            Ok(Binding::Tensor(regions, rows.filter(|_| form == Form::Ragged)))
        }
        (_, Setting::State(value)) => Ok(Binding::State(value.clone())),
        _ => unreachable!("an instance was found, so each field is given"),
    }
}

impl TensorField<'_> {
    pub fn elements(&self) -> usize {
        self.regions.iter().map(|region| region.elements.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.data_type.size()
    }
}

impl Edge<'_> {
    /// An error whose text follows the name of the field.
    pub fn blame(&self, text: impl Display) -> Error {
        self.vertex.blame(Error::new(format!("field '{}' {text}", self.field)))
    }
}
