//! Finding the gradients that a step keeps for the host.

use std::sync::Arc;

use super::optimizer::matches;
use super::{Configured, names};
use crate::ir::{Graph, Variable};
use crate::types::{Result, bail, ensure, near_miss};

/// The inputs and named tensors whose gradients are kept. The optimiser's other patterns must match `trained` weights.
pub(super) fn tensors<'a>(
    optimizer: &'a Configured,
    model: &Graph,
    trained: &[Arc<Variable>],
    replicas: usize,
) -> Result<Vec<&'a str>> {
    let mut tensors = Vec::new();
    for pattern in optimizer.kept.iter().filter(|pattern| !trained.iter().any(|it| matches(pattern, &it.name))) {
        let mut variables = model.variables().map(|(it, _)| it.as_declared().0);
        if let Some(name) = variables.find(|name| matches(pattern, name) && !name.starts_with(names::RESERVED)) {
            bail!("keep_gradients: '{name}' isn't trained, and so has no gradient");
        }
        if model.find(pattern).is_err() {
            let inputs = model.inputs.iter().map(|port| &port.name);
            let known = trained.iter().map(|it| &it.name).chain(inputs).chain(model.names.keys());
            let hint = near_miss(pattern, known);
            bail!("keep_gradients: '{pattern}' matches no weight, and is no input or named tensor{hint}");
        }
        ensure!(replicas == 1, "keep_gradients: each replica has its own '{pattern}', so make its gradient an anchor");
        tensors.push(pattern.as_str());
    }
    Ok(tensors)
}
