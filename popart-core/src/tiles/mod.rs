//! Vertices on tiles, and the machine that they are mapped to.
//!
//! A [`TileGraph`] records tile code, which is checked and then written into the program of either device.

mod code;
mod emit;
mod graph;
mod grow;
pub mod machine;
mod standalone;
mod testing;
pub mod vertex;
mod view;

pub use graph::{ComputeSet, TileGraph};
pub use grow::{Grow, Views};
pub use testing::test_vertex;
pub use vertex::{Float, InOut, Input, MultiVertex, Output, Ragged, Vertex};
pub use view::View;
