//! All that the code written by the macros names. It is no part of the public API.

pub use crate::declaration::*;
pub use crate::ir::{Handle, Slots, Tensors};
pub use crate::language::*;
pub use crate::ops;
pub use crate::tiles::vertex;
pub use crate::trace::{Model, called, credited, current, named};
