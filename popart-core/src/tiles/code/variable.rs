//! Variables on tiles, and the lines of users' source that errors cite.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use rangemap::RangeMap;

use crate::types::{Error, TensorData, TensorInfo};

/// A line of the user's.
pub type Line = &'static Location<'static>;

pub struct TileVariable {
    pub name: Arc<str>,
    pub info: TensorInfo,
    /// Where it was added, unless an op's signature gave it.
    pub line: Option<Line>,
    pub constant: Option<TensorData>,
    /// Each element's tile. While this is `None`, the device may put the variable where it likes.
    pub tiles: Option<RangeMap<usize, usize>>,
    /// Known once the code is checked.
    pub usage: Usage,
}

/// What the statements do with a variable.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub is_used: bool,
    pub is_written: bool,
    pub is_written_in_branch: bool,
    /// Whether a branch that isn't taken could leave it to be read unwritten.
    pub needs_zeros: bool,
}

impl TileVariable {
    /// Names an element, by its position along each axis.
    pub fn element(&self, index: usize) -> String {
        format!("element {:?} of {self}", self.info.position(index))
    }
}

impl fmt::Display for TileVariable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{}'", self.name)
    }
}

/// Cites the line that is at fault.
pub fn at(error: Error, line: Line) -> Error {
    error.note(format_args!("at {line}"))
}
