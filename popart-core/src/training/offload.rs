//! Where optimiser state lives: with each group that has its weight, sharded across replicas, or in remote memory.
//!
//! Each tensor is whole on the device only while its weight is updated. So any rule works, and gives the same bits.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::trained::in_range;
use super::{TrainingOptions, names};
use crate::ir::{Distribution, Graph, Kind, Variable, VariableKind};
use crate::ops::basis::take_axis;
use crate::ops::collectives::exchanges::{from_parts, gathered_from, in_parts};
use crate::ops::{floor_divide, remainder, replica_index};
use crate::program::Groups;
use crate::trace::{self, Settings};
use crate::types::Result;

/// A step whose optimiser state lives where the options say. That of a remote weight is always remote.
pub(super) fn offload(
    mut step: Graph,
    options: &TrainingOptions,
    replicas: usize,
    trained: &[Arc<Variable>],
) -> Result<Graph> {
    let remote_weights = step.nodes.iter().filter_map(|node| match &node.kind {
        Kind::Variable(it) if node.origin.marks.remote || it.init.home.is_some() => Some(it.name.clone()),
        _ => None,
    });
    let remote_weights: FxHashSet<_> = remote_weights.collect();
    mark_remote(&mut step, |state| owner(state).is_some_and(|weight| remote_weights.contains(weight)));
    if options.remote_optimizer_state {
        mark_remote(&mut step, is_optimizer_state);
    }
    let groups: FxHashMap<_, _> = trained.iter().map(|it| (&*it.name, it.groups(replicas))).collect();
    let distribution = |state: &Variable| {
        let groups = *groups.get(owner(state)?)?;
        let is_sharded = options.shard_optimizer_state && groups.size > 1 && is_optimizer_state(state);
        (is_sharded || groups.size < replicas).then(|| Distribution::new(&state.info, groups, replicas, is_sharded))
    };
    if step.variables().any(|(state, _)| distribution(state).is_some()) {
        distributed(&step, distribution)
    } else {
        Ok(step)
    }
}

/// The weight that the optimiser keeps a variable for.
fn owner(variable: &Variable) -> Option<&str> {
    names::owner(&variable.name).filter(|_| variable.kind == VariableKind::Optimizer)
}

/// Whether only a weight's update needs a variable. Every batch needs the accumulated gradients, and each replica has its own.
pub(crate) fn is_optimizer_state(variable: &Variable) -> bool {
    let is_accumulated = variable.name.starts_with(&names::state(names::ACCUMULATED, ""));
    variable.kind == VariableKind::Optimizer && variable.info.elements() > 1 && !is_accumulated
}

/// Has the IPU model keep some of a graph's variables in remote memory.
pub(crate) fn mark_remote(graph: &mut Graph, is_chosen: impl Fn(&Variable) -> bool) {
    for node in &mut graph.nodes {
        node.origin.marks.remote |= matches!(&node.kind, Kind::Variable(variable) if is_chosen(variable));
    }
}

/// A step in which some states lie over the replicas as `distribution` says.
fn distributed(step: &Graph, distribution: impl Fn(&Variable) -> Option<Distribution>) -> Result<Graph> {
    let mut own = FxHashMap::default();
    // Whatever can fail has run on every replica by now, so weights may still be updated in place.
    trace::rebuild(step, Settings::default(), &mut |node, inputs| match &node.kind {
        Kind::Variable(state) if let Some(spread) = distribution(state) => {
            let (mut init, info, holders) = (state.init.clone(), spread.own(), spread.holders());
            init.distribution = Some(Arc::new(spread));
            let part = trace::variable(state.kind, &state.name, info, init);
            own.insert(state.name.clone(), (part, holders));
            let gathered = || from_parts(gathered_from(part, holders), state.info.shape());
            Some(vec![if holders.size == 1 { part } else { in_range(gathered) }])
        }
        Kind::Assign(state) if let Some(&(part, Groups { size, stride })) = own.get(&state.name) => {
            let position = || remainder(floor_divide(replica_index(), stride), size);
            let shard = || take_axis(in_parts(inputs[0], size), position(), 0, false);
            trace::assign(part, if size == 1 { inputs[0] } else { in_range(shard) });
            Some(Vec::new())
        }
        _ => None,
    })
}
