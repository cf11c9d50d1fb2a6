//! Vertices: what users write, and how `#[vertex]` describes it.

mod binder;
mod declaration;
mod fields;
mod float;
mod rows;
mod wiring;

pub use binder::{Binder, State};
pub use declaration::{Declaration, Field, Fields, Instance, MultiVertex, Runs, Vertex};
pub use declaration::{check_codelet_files, compute, cycles, workers};
pub use fields::{Connected, FieldKind, Form, InOut, Input, Output, Ragged};
pub use float::Float;
pub use rows::Rows;
pub use wiring::{Connect, Connection, Setting, Share, Wiring};
