//! Vertices: what users write, and how `#[vertex]` describes it.

mod binder;
mod declaration;
mod fields;
mod float;
mod wiring;

pub use binder::{Binder, Binding};
pub use declaration::{
    Declaration, Field, FieldKind, Fields, Instance, Runs, check_codelet_files, compute, cycles, workers,
};
pub use fields::{Connected, Form, InOut, Input, Output, Ragged, Role};
pub use float::Float;
pub use wiring::{Connect, Connection, Setting, Wiring};

/// A vertex that runs on one of a tile's six workers.
pub trait Vertex {
    /// Writes all of every `Output`. Returning `false` ends the run with an error.
    fn compute(&mut self) -> bool;
}

/// A vertex that runs on all six of a tile's workers.
pub trait MultiVertex {
    /// Does one worker's share; `worker` is below [`WORKERS`](crate::tiles::machine::work::WORKERS). Between them the workers
    /// write all of every `Output`. Returning `false` ends the run with an error.
    fn compute(&mut self, worker: usize) -> bool;
}
