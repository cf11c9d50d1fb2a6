//! The values that a trace may look at to find a shape.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustc_hash::FxHashMap;

use crate::ir::{TensorId, Variable};
use crate::types::{Result, Stored, TensorData};

/// The values that a main graph is about to be run with.
#[derive(Clone, Default)]
pub struct Values {
    /// The inputs, by name.
    pub inputs: FxHashMap<Arc<str>, TensorData>,
    /// The variables that exist already, by name.
    pub variables: FxHashMap<Arc<str>, Stored>,
    /// What the others are initialised from.
    pub seed: u64,
    /// How many replicas will run it.
    pub replicas: usize,
    /// Tensors that depend on the inputs, and have been computed for an earlier trace that began as this one will.
    pub known: FxHashMap<TensorId, TensorData>,
    /// Stops the loops that a trace runs.
    pub cancelled: Arc<AtomicBool>,
}

impl Values {
    /// What a trace needn't compute.
    pub(super) fn head_start(&self) -> FxHashMap<TensorId, Known> {
        self.known.iter().map(|(&tensor, data)| (tensor, Known { data: data.clone(), is_constant: false })).collect()
    }

    /// A variable's value, which is its first if it doesn't exist yet.
    pub(crate) fn variable(&self, variable: &Variable) -> Result<TensorData> {
        match self.variables.get(&variable.name) {
            Some(data) if *data.info() == variable.info => data.get(),
            _ => variable.initial_value(self.seed),
        }
    }
}

/// A value that has been computed while tracing.
#[derive(Clone)]
pub(super) struct Known {
    pub data: TensorData,
    pub is_constant: bool,
}
