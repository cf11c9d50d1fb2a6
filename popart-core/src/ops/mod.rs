//! Every built-in op.
//!
//! An op is a function, whose inputs and required attributes are its parameters. Attributes that have a default are named
//! arguments in `graph!`, as in `sum(x, axis = 0)`. Elsewhere they are methods of the op's type:
//! `Sum::new().axis(0).apply(x)`.

// Related ops share a file. No file has the name of an op, whose twin (see `#[custom_op]`) it would hide.
mod activations;
mod alignment;
mod arithmetic;
pub(crate) mod basis;
mod channels;
pub(crate) mod choices;
pub(crate) mod collectives;
mod contraction;
mod convolution;
mod creation;
mod criteria;
mod elementwise;
mod elimination;
mod functions;
pub(crate) mod gradients;
mod indexing;
mod interpolation;
mod joining;
mod logic;
mod losses;
mod normalization;
mod operators;
mod ordering;
mod pixels;
mod pooling;
mod products;
mod random;
mod recurrence;
mod reductions;
pub(crate) mod rounds;
mod rules;
mod sampling;
mod sequences;
mod sliding;
mod spectra;
mod transfers;
mod views;

pub use activations::*;
pub use alignment::*;
pub use arithmetic::*;
pub use channels::*;
pub use collectives::*;
pub use contraction::*;
pub use convolution::*;
pub use creation::*;
pub use criteria::*;
pub use elimination::*;
pub use functions::*;
pub use indexing::*;
pub use interpolation::*;
pub use joining::*;
pub use logic::*;
pub use losses::*;
pub use normalization::*;
pub use ordering::*;
pub use pixels::*;
pub use pooling::*;
pub use products::*;
pub use random::*;
pub use recurrence::*;
pub use reductions::*;
pub use sampling::*;
pub use sequences::*;
pub use spectra::*;
pub use transfers::*;
pub use views::*;

/// What every file of ops uses.
mod prelude {
    pub(super) use popart_macros::custom_op;

    pub(super) use super::basis::*;
    pub(super) use super::elementwise::{binary_ops, unary_ops};
    pub(super) use super::rules::*;
    pub(super) use super::*;
    pub(super) use crate::ir::{Expand, Grad, Op, Tensor, fail, primitive};
    pub(super) use crate::primitives::{Function, Primitive, Reduction, broadcast_shapes};
    pub(super) use crate::shape::{self, Accept, Dim, Ruling, Shape, Value, check, refuse};
    pub(super) use crate::types::{DataType, Dims, Error, TensorInfo};
}
