//! Tile code as it is recorded, and the checks that it must pass.

mod check;
mod footprint;
mod set;
mod variable;

use std::sync::Arc;

pub(super) use footprint::Footprint;
pub(super) use set::{DEFAULT_CODE_BYTES, Placed, Set, TensorField};
pub(super) use variable::{Line, Usage, Variable, at};

use super::view::{Elements, Run};
use crate::ir::Graph;

/// Variables, compute sets, and the statements that use them. All refer to each other by index.
#[derive(Default)]
pub(super) struct TileCode {
    pub tiles: usize,
    /// Whether it is a program of its own, and not an op's.
    pub is_standalone: bool,
    pub variables: Vec<Variable>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub sets: Vec<Arc<Set>>,
    pub statements: Vec<Statement>,
}

pub(super) struct Statement {
    pub action: Action,
    pub line: Line,
}

pub(super) enum Action {
    Execute(usize),
    /// From the first view to the second.
    Copy(Arc<Elements>, Arc<Elements>),
    Repeat(usize, Vec<Statement>),
    While(usize, Vec<Statement>),
    If(usize, Vec<Statement>, Vec<Statement>),
    /// Reads the first list of variables and writes the second, each of them whole.
    Call(Callee, Vec<usize>, Vec<usize>),
}

pub(super) enum Callee {
    Host(Arc<str>),
    Ops(Box<Graph>),
}

impl TileCode {
    /// All of a variable.
    pub fn whole(&self, variable: usize) -> Run {
        Run { variable, elements: 0..self.variables[variable].info.elements() }
    }
}
