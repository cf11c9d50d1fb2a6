//! The values that a trace may look at to find a shape.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustc_hash::FxHashMap;

use crate::ir::Variable;
use crate::types::{Result, Stored, TensorData, ensure};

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
    /// Stops the loops that a trace runs.
    pub cancelled: Arc<AtomicBool>,
}

impl Values {
    /// A variable's value, which is its first if it doesn't exist yet.
    pub(crate) fn variable(&self, variable: &Variable) -> Result<TensorData> {
        let name = &variable.name;
        ensure!(
            variable.per_group().is_none(),
            "a shape can't depend on '{name}', which has a value for each group of replicas"
        );
        match self.variables.get(&variable.name) {
            Some(data) if *data.info() == variable.info => data.get(),
            _ => variable.initial_value(self.seed),
        }
    }
}
