//! Operator fusion, for any device that runs kernels.
//!
//! A basic block of primitives becomes a [`FusionGraph`], in which views cost nothing. Each primitive is offered to the
//! named [`Rewrite`]s as it is added: those of `rewrites`, and the device's own. The device may then run passes over the
//! whole graph. Last, `groups` decides which nodes share a task, `tasks` describes each, and `emit` writes them into the
//! program, with what depends only on weights set apart.

mod build;
mod dequantized;
mod emit;
mod graph;
mod groups;
mod matching;
mod rewrites;
mod tasks;

pub use dequantized::{Dequantized, code_type, is_ordinary_zero};
pub use graph::{Candidate, FusionGraph, FusionOptions, Op, Rewrite, View};
pub use rewrites::{Quantize, REWRITES, before_rounding, before_widening};
