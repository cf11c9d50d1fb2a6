//! Recording tile code, in Poplar's vocabulary.

mod mapping;
mod spread;
mod statements;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rangemap::RangeMap;

use super::View;
use super::code::{Line, MappedVertex, TileCode, TileVariable, Usage, VertexSet, at};
use super::vertex::{Connection, Wiring};
use super::view::Elements;
use crate::ir::Slot;
use crate::types::{Error, Marks, Result, TensorData, TensorInfo, ensure};

/// The most tiles that a graph can have.
const MAX_TILES: usize = 1 << 16;

/// Variables on tiles, compute sets of vertices, and the program that runs them: Poplar's `Graph` and `Sequence` in
/// one.
///
/// [`Grow::grow`](super::Grow::grow) is given one, and [`new`](Self::new) starts a program of its own. Statements run
/// in the order in which they are added. Methods don't return errors: the first is kept, with its line, and returned
/// when the graph is finished.
pub struct TileGraph {
    id: usize,
    /// Its statements are those of the block that is being written.
    code: TileCode,
    /// How many blocks are around that one.
    depth: usize,
    /// Those of the op that is being grown, which the ops that it calls inherit.
    pub(super) marks: Marks,
    error: Option<Error>,
}

/// Vertices that run in one superstep, in no promised order.
#[derive(Clone, Copy, Debug)]
pub struct ComputeSet {
    graph: usize,
    index: usize,
}

impl TileGraph {
    /// Starts a program of its own, for the first `tiles` tiles of a chip.
    #[track_caller]
    pub fn new(tiles: usize) -> Self {
        static GRAPHS: AtomicUsize = AtomicUsize::new(0);
        let code = TileCode { tiles: tiles.clamp(1, MAX_TILES), ..TileCode::default() };
        let id = GRAPHS.fetch_add(1, Ordering::Relaxed);
        let mut graph = Self { id, code, depth: 0, marks: Marks::default(), error: None };
        if graph.tiles() != tiles {
            graph.fail(Error::new(format!("a graph has 1 to {MAX_TILES} tiles, not {tiles}")), Location::caller());
        }
        graph
    }

    /// How many tiles there are.
    pub fn tiles(&self) -> usize {
        self.code.tiles
    }

    /// Adds a variable. It has no value until it is written, and must be mapped.
    #[track_caller]
    pub fn add_variable(&mut self, name: &str, info: TensorInfo) -> View {
        self.add(name, info, true, Some(Location::caller())).1
    }

    /// Adds a constant, which must be mapped.
    #[track_caller]
    pub fn add_constant(&mut self, name: &str, data: impl Into<TensorData>) -> View {
        self.add_constant_at(name, data.into(), Some(Location::caller()))
    }

    /// Adds an empty compute set.
    pub fn add_compute_set(&mut self, name: &str) -> ComputeSet {
        self.code.sets.push(Arc::new(VertexSet::new(name)));
        ComputeSet { graph: self.id, index: self.code.sets.len() - 1 }
    }

    /// Adds a vertex, such as `Scale::vertex().on_tile(3).x(&x).out(&y).factor(2.0)`, to a compute set.
    ///
    /// Its element types are those of what it is connected to. What lies on other tiles is exchanged.
    #[track_caller]
    pub fn add_vertex(&mut self, set: ComputeSet, vertex: impl Into<Wiring<Connection>>) {
        let line = Location::caller();
        self.attempt(|graph| graph.place(set, &vertex.into(), line).map(drop));
    }

    fn place(&mut self, set: ComputeSet, wiring: &Wiring<Connection>, line: Line) -> Result<&mut VertexSet> {
        let (index, vertex) = (self.set(set)?, MappedVertex::new(wiring, self.id, self.tiles(), line)?);
        let set = Arc::get_mut(&mut self.code.sets[index]).expect("only finished code is shared");
        set.vertices.push(vertex);
        Ok(set)
    }

    pub(super) fn add_constant_at(&mut self, name: &str, data: TensorData, line: Option<Line>) -> View {
        let (index, view) = self.add(name, data.info().clone(), true, line);
        self.code.variables[index].constant = Some(data);
        view
    }

    /// Adds an input or an output.
    pub(super) fn add_port(&mut self, name: &str, info: TensorInfo, is_input: bool, line: Option<Line>) -> View {
        let mut ports = self.code.inputs.iter().chain(&self.code.outputs);
        if let Some(line) = line.filter(|_| ports.any(|&port| *self.code.variables[port].name == *name)) {
            self.fail(Error::new(format!("there is an input or an output called '{name}' already")), line);
        }
        let (index, view) = self.add(name, info, false, line);
        if is_input { &mut self.code.inputs } else { &mut self.code.outputs }.push(index);
        view
    }

    pub(super) fn port_count(&self) -> usize {
        self.code.inputs.len() + self.code.outputs.len()
    }

    pub(super) fn first_error(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    /// The code, checked.
    pub(super) fn into_code(mut self) -> Result<TileCode> {
        self.first_error()?;
        self.code.check()?;
        Ok(self.code)
    }

    /// Adds a variable, and gives its index and a view of it. Unless it `needs_mapping`, the device may map it.
    fn add(&mut self, name: &str, info: TensorInfo, needs_mapping: bool, line: Option<Line>) -> (usize, View) {
        let index = self.code.variables.len();
        let view = match (info.check(), line) {
            (Err(error), Some(line)) => {
                self.fail(error, line);
                View::missing()
            }
            _ => View::of(self.id, index, info.clone()),
        };
        let (name, constant, tiles) = (name.into(), None, needs_mapping.then(RangeMap::new));
        self.code.variables.push(TileVariable { name, info, line, constant, tiles, usage: Usage::default() });
        (index, view)
    }

    fn own<'a>(&self, view: &'a View) -> Result<&'a Arc<Elements>> {
        let elements = view.get()?;
        ensure!(elements.graph == self.id, "the view belongs to another graph");
        Ok(elements)
    }

    fn set(&self, set: ComputeSet) -> Result<usize> {
        ensure!(set.graph == self.id, "the compute set belongs to another graph");
        Ok(set.index)
    }

    /// Does `work` unless something has failed, and keeps its error.
    #[track_caller]
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let line = Location::caller();
        if self.error.is_some() { None } else { work(self).map_err(|error| self.fail(error, line)).ok() }
    }

    fn fail(&mut self, error: Error, line: Line) {
        self.error.get_or_insert_with(|| at(error, line));
    }
}

impl fmt::Debug for TileGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TileGraph").field("tiles", &self.tiles()).field("error", &self.error).finish_non_exhaustive()
    }
}
