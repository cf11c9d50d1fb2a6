//! Vertices: what users write, and how `#[vertex]` describes it.

mod binder;
mod declaration;
mod fields;
mod float;
mod wiring;

pub use binder::{Binder, Binding};
pub use declaration::{Declaration, Field, Fields, Instance, MultiVertex, Runs, Vertex};
pub use declaration::{check_codelet_files, compute, cycles, workers};
pub use fields::{Connected, Direction, FieldKind, Form, InOut, Input, Output, Ragged};
pub use float::Float;
pub use wiring::{Connect, Connection, Setting, Wiring};
