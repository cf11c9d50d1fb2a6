//! Ops that bring their own code: Rust on arrays, or vertices on tiles.
//!
//! A [`TileGraph`] records tile code, which is checked and then written into the program of either device.

mod code;
mod compute;
mod emit;
mod graph;
mod grow;
mod operand;
mod standalone;
mod testing;
pub mod vertex;
mod view;

pub use compute::Compute;
pub use graph::{ComputeSet, TileGraph};
pub use grow::Grow;
pub use operand::{Operand, OperandMut, lend, unsupported_type};
pub use testing::test_vertex;
pub use vertex::{Float, InOut, Input, MultiVertex, Output, Ragged, Vertex};
pub use view::View;
