//! Tile code as it is recorded, and the checks that it must pass.

mod check;
mod compute_set;
mod footprint;
mod spread;
mod variable;
mod vertex;

use std::sync::Arc;

pub(super) use compute_set::VertexSet;
pub(super) use footprint::Footprint;
pub(super) use spread::{Part, Spread};
pub(super) use variable::{Line, TileVariable, Usage, at};
pub(super) use vertex::{MappedVertex, TensorField};

use super::view::{Elements, Region};
use crate::ir::Graph;
use crate::trace::{self, Expansion, Settings};
use crate::types::Result;

/// Variables, compute sets, and the statements that use them. All refer to each other by index.
#[derive(Default)]
pub(super) struct TileCode {
    pub tiles: usize,
    /// Whether it is a program of its own, and not an op's.
    pub is_standalone: bool,
    pub variables: Vec<TileVariable>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub sets: Vec<Arc<VertexSet>>,
    pub statements: Sequence,
}

/// Statements in order, each with the line that added it.
pub(super) type Sequence = Vec<(Statement, Line)>;

pub(super) enum Statement {
    Execute(usize),
    /// From the first view to the second.
    Copy(Arc<Elements>, Arc<Elements>),
    Repeat(usize, Sequence),
    While(usize, Sequence),
    If(usize, Sequence, Sequence),
    /// Reads the first list of variables and writes the second, each of them whole.
    Call(Callee, Vec<usize>, Vec<usize>),
}

pub(super) enum Callee {
    Host(Arc<str>),
    Ops(Box<Graph>),
}

impl TileCode {
    /// All of a variable.
    pub fn whole(&self, variable: usize) -> Region {
        Region { variable, elements: 0..self.variables[variable].info.elements() }
    }
}

/// The ops that tile code calls, expanded.
pub(super) fn expanded(ops: &Graph, expansion: Expansion) -> Result<Graph> {
    trace::rebuild(ops, Settings { expansion, ..Settings::default() }, &mut |_, _| None)
}
