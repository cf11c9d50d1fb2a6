//! What compiling gives.

use std::ops::Range;
use std::sync::Arc;

use super::Variant;
use crate::devices::Profiler;
use crate::ir::TensorId;
use crate::runtime::Executable;
use crate::types::TensorInfo;

/// A program for one set of input shapes, and how its inputs and outputs are the model's.
#[derive(Clone)]
pub struct Compiled {
    pub variant: Variant,
    /// One for each of the model's inputs.
    pub input_infos: Vec<Option<TensorInfo>>,
    /// For each input of the program, its position among the model's and, after those, among what is `carried`.
    pub positions: Vec<usize>,
    pub output_names: Vec<Arc<str>>,
    pub output_infos: Vec<TensorInfo>,
    /// The outputs from this one on are anchors.
    pub first_anchor: usize,
    /// The tensors of the trace that it takes from stages.
    pub carried: Vec<TensorId>,
    /// If it is a stage, the tensors of the trace that it gives. The first is its guard.
    pub results: Vec<TensorId>,
    pub executable: Executable,
    pub profiler: Option<Arc<dyn Profiler>>,
}

impl Compiled {
    /// The outputs that `run` returns.
    pub fn returned(&self) -> Range<usize> {
        (if self.variant.is_anchored { self.first_anchor } else { 0 })..self.output_infos.len()
    }
}
