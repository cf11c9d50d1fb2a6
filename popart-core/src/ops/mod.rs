//! Every built-in op.
//!
//! An op is a function, whose inputs and required attributes are its parameters. Attributes that have a default are named
//! arguments in `graph!`, as in `sum(x, axis = 0)`. Elsewhere they are methods of the op's type:
//! `Sum::new().axis(0).apply(x)`.

// Related ops share a file. No file has the name of an op, whose twin (see `#[custom_op]`) it would hide.
mod activations;
mod arithmetic;
pub(crate) mod basis;
mod channel_norms;
pub(crate) mod choices;
pub(crate) mod collectives;
mod compaction;
mod convolution;
pub(crate) mod creation;
mod ctc;
mod distinct;
pub(crate) mod dot_product;
mod einsums;
mod elementwise;
mod fourier;
pub(crate) mod gradients;
mod indexing;
mod interpolation;
mod joining;
mod linalg;
mod logic;
pub(crate) mod loops;
mod losses;
mod math;
pub(crate) mod maxima;
pub(crate) mod moments;
pub(crate) mod ngrams;
mod normalization;
mod operators;
mod pixels;
pub(crate) mod points;
mod pooling;
pub(crate) mod quantization;
pub(crate) mod quantized_weight;
mod random;
pub(crate) mod recurrence;
mod recurrent;
mod reductions;
pub(crate) mod regions;
pub(crate) mod resampling;
pub(crate) mod rules;
pub(crate) mod running_norm;
mod sampling;
mod sorting;
mod suppression;
mod transfers;
mod transformer;
mod views;
pub(crate) mod windows;

pub use activations::*;
pub use arithmetic::*;
pub use channel_norms::*;
pub use collectives::*;
pub use compaction::*;
pub use convolution::*;
pub use creation::*;
pub use ctc::*;
pub use distinct::*;
pub use einsums::*;
pub use fourier::*;
pub use indexing::*;
pub use interpolation::*;
pub use joining::*;
pub use linalg::*;
pub use logic::*;
pub use losses::*;
pub use math::*;
pub use normalization::*;
pub use pixels::*;
pub use pooling::*;
pub use random::*;
pub use recurrent::*;
pub use reductions::*;
pub use sampling::*;
pub use sorting::*;
pub use suppression::*;
pub use transfers::*;
pub use transformer::*;
pub use views::*;

/// What every file of ops uses.
mod prelude {
    pub(super) use popart_macros::custom_op;

    pub(super) use super::basis::*;
    pub(super) use super::elementwise::{binary_ops, plain_op, unary_ops};
    pub(super) use super::rules::*;
    pub(super) use super::*;
    pub(super) use crate::host::{Compute, Operand, OperandMut, Planned, Scratch};
    pub(super) use crate::ir::Tensor;
    pub(super) use crate::primitives::{Function, Primitive, Reduction, broadcast_shapes};
    pub(super) use crate::shape::{self, Accept, Dim, Ruling, Shape, Value, check, refuse};
    pub(super) use crate::trace::{Expand, Grad, Op, fail, primitive};
    pub(super) use crate::types::{DataType, Dims, Error, TensorInfo};
}
