//! Tile code: vertices, and the graphs of variables and compute sets that run them.

pub use popart_core::tiles::machine::work::WORKERS;
pub use popart_core::tiles::vertex::Connection;
pub use popart_core::tiles::{
    ComputeSet, InOut, Input, MultiVertex, Output, Ragged, TileGraph, Vertex, View, test_vertex,
};
