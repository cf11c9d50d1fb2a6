//! Every built-in op.
//!
//! Related ops share a file. No file has the name of an op, whose twin (see `#[custom_op]`) it would hide.

mod arithmetic;
mod comparisons;
mod normalization;
mod products;
mod reductions;
mod views;

pub use arithmetic::*;
pub use comparisons::*;
pub use normalization::*;
pub use products::*;
pub use reductions::*;
pub use views::*;

/// What every file of ops uses.
mod prelude {
    pub(super) use popart_macros::custom_op;

    pub(super) use super::*;
    pub(super) use crate::ir::{Expand, Tensor, primitive};
    pub(super) use crate::primitives::{Function, Primitive, Reduction};
    pub(super) use crate::shape::{self, Accept, Dim, Ruling, Shape, Value, check, refuse};
    pub(super) use crate::types::Dims;
}

/// The position of an axis that a shape rule has accepted.
fn position(axis: i64, rank: usize) -> usize {
    (if axis < 0 { axis + rank as i64 } else { axis }) as usize
}
