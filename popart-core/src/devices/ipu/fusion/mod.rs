//! Deciding what each compute set of a basic block does, and which tensors get memory.
//!
//! `dataflow` turns the block into nodes that read each other through views, and `slices` says which views would keep
//! too much alive. `inlining` finds the maps that are computed wherever they are read. `groups` gathers the others into
//! vertices, as Poplar's generated map codelets do, and `formulas` describes those.

mod dataflow;
mod formulas;
mod groups;
mod inlining;
mod quarters;
mod slices;

pub(super) use dataflow::{Dataflow, Op};
pub(super) use formulas::ComputeSet;
pub(super) use groups::groups;

use crate::types::DataType;

/// What may be fused.
#[derive(Clone, Copy)]
pub(super) struct Fusion {
    /// Whether maps share a vertex.
    pub maps: bool,
    /// Whether transposes, slices and broadcasts are views.
    pub views: bool,
    /// Whether the chip multiplies 8-bit floats.
    pub quarters: bool,
    /// The session's partials for matrix products, and for convolutions.
    pub partials: [DataType; 2],
    /// Whether an `f16` result may be rounded another way each time that it is computed.
    pub is_stochastic: bool,
}
