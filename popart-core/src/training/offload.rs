//! Optimiser state that is sharded across the replicas, or kept in remote memory, or both.
//!
//! Each tensor is whole on the device only while its weight is updated. So any rule works, and gives the same bits.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::trained::in_range;
use super::{TrainingOptions, names};
use crate::ir::{Graph, Kind, Tensor, Variable, VariableKind};
use crate::ops::basis::take_axis;
use crate::ops::collectives::exchanges::{from_parts, gathered_from, in_parts};
use crate::ops::replica_index;
use crate::program::Groups;
use crate::trace::{self, Settings};
use crate::types::Result;

/// A step whose optimiser state lives where the options say. That of a remote weight among `trained` is always remote.
pub(super) fn offload(
    mut step: Graph,
    options: &TrainingOptions,
    replicas: usize,
    trained: &[Arc<Variable>],
) -> Result<Graph> {
    let is_remote = |weight: &&Arc<Variable>| weight.init.home.is_some() || weight.origin.marks.remote;
    let remote_weights: FxHashSet<_> = trained.iter().filter(is_remote).map(|it| &*it.name).collect();
    mark_remote(&mut step, |state| names::owner(&state.name).is_some_and(|weight| remote_weights.contains(weight)));
    if options.remote_optimizer_state {
        mark_remote(&mut step, is_optimizer_state);
    }
    if options.shard_optimizer_state && replicas > 1 { sharded(&step, replicas) } else { Ok(step) }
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

fn sharded(step: &Graph, shards: usize) -> Result<Graph> {
    let mut own = FxHashMap::default();
    // Whatever can fail has run on every replica by now, so weights may still be updated in place.
    trace::rebuild(step, Settings::default(), &mut |node, inputs| match &node.kind {
        Kind::Variable(state) if is_optimizer_state(state) => {
            let shard = *own.entry(state.name.clone()).or_insert(declare_shard(state, shards));
            Some(vec![in_range(|| from_parts(gathered_from(shard, Groups::whole(shards)), state.info.shape()))])
        }
        Kind::Assign(state) if is_optimizer_state(state) => {
            let shard = in_range(|| take_axis(in_parts(inputs[0], shards), replica_index(), 0, false));
            trace::assign(own[&state.name], shard);
            Some(Vec::new())
        }
        _ => None,
    })
}

fn declare_shard(state: &Variable, shards: usize) -> Tensor {
    let mut init = state.init.clone();
    init.whole = Some(state.info.clone());
    trace::variable(state.kind, &state.name, state.info.with_shape([state.info.elements().div_ceil(shards)]), init)
}
