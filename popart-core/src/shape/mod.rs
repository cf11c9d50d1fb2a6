//! The vocabulary of shape rules.
//!
//! A shape rule is a `const fn` from an op's inputs and attributes to its outputs. It runs twice: under `cargo check`,
//! on what `graph!` can tell from the source, and while the graph is built, when everything is known. So any part of a
//! [`Shape`] or a [`Value`] may be unknown, and a rule refuses only what is certainly wrong.

mod dim;
mod message;
mod partial;
mod rules;
mod ruling;
mod signature;
mod value;

pub use dim::Dim;
pub(crate) use dim::same_text;
pub use message::{Message, Part};
pub use partial::Shape;
pub(crate) use rules::broadcasts_to;
pub use rules::{Axes, TypeClass, axes, axis, broadcast, broadcast_dims, expect_class, expect_rank, same_type};
pub use ruling::{Ruling, Ruling::Accept, check, refuse};
pub use signature::{Layout, conform, either_rank, either_type, shape_around, shape_of};
pub use value::Value;
