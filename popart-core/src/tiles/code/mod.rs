//! Tile code as it is recorded, and the checks that it must pass.

mod check;
mod footprint;
mod set;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use rangemap::RangeMap;

pub(super) use footprint::Footprint;
pub(super) use set::{DEFAULT_CODE_BYTES, Placed, Set};

use super::view::{Elements, Run};
use crate::ir::Graph;
use crate::types::{Error, TensorData, TensorInfo};

/// A line of the user's.
pub(super) type Line = &'static Location<'static>;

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

pub(super) struct Variable {
    pub name: Arc<str>,
    pub info: TensorInfo,
    /// Where it was added, unless an op's signature gave it.
    pub line: Option<Line>,
    pub constant: Option<TensorData>,
    /// Each element's tile. While this is `None`, the device may put the variable where it likes.
    pub tiles: Option<RangeMap<usize, usize>>,
    /// Whether a statement writes it.
    pub is_written: bool,
    /// Whether a branch that isn't taken could leave it to be read unwritten.
    pub needs_zeros: bool,
}

pub(super) struct Statement {
    pub action: Action,
    pub line: Line,
}

pub(super) enum Action {
    Execute(usize),
    Copy {
        from: Arc<Elements>,
        to: Arc<Elements>,
    },
    Repeat(usize, Vec<Statement>),
    While(usize, Vec<Statement>),
    If(usize, Vec<Statement>, Vec<Statement>),
    /// Reads and writes whole variables.
    Call {
        callee: Callee,
        inputs: Vec<usize>,
        outputs: Vec<usize>,
    },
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

impl Variable {
    /// Names an element, by its position along each axis.
    pub fn element(&self, mut index: usize) -> String {
        let mut position = self.info.shape().to_vec();
        for length in position.iter_mut().rev() {
            (*length, index) = (index % *length, index / *length);
        }
        format!("element {position:?} of {self}")
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{}'", self.name)
    }
}

/// Cites the line that is at fault.
pub(super) fn at(error: Error, line: Line) -> Error {
    error.note(format_args!("at {line}"))
}
