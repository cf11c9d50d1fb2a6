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
use crate::ops::{remote_load, remote_store, replica_index};
use crate::program::Groups;
use crate::trace::{self, Settings, or_fail};
use crate::types::{RemoteBuffer, Result};

/// A step whose optimiser state lives where the options say. That of a remote weight among `trained` is always remote.
pub(super) fn offload(
    step: Graph,
    options: &TrainingOptions,
    replicas: usize,
    trained: &[Arc<Variable>],
) -> Result<Graph> {
    let remote_weights: FxHashSet<_> = trained.iter().filter(|it| it.init.home.is_some()).map(|it| &*it.name).collect();
    let shards = if options.shard_optimizer_state { replicas } else { 1 };
    let home = |state: &Variable| {
        // Accumulated gradients differ between replicas, and every batch needs them.
        let is_accumulated = state.name.starts_with(&names::state(names::ACCUMULATED, ""));
        let has_remote_owner = names::owner(&state.name).is_some_and(|weight| remote_weights.contains(weight));
        let is_remote = has_remote_owner || (options.remote_optimizer_state && !is_accumulated);
        let home = Home { shards: if is_accumulated { 1 } else { shards }, is_remote };
        let can_move = state.kind == VariableKind::Optimizer && state.info.elements() > 1;
        (can_move && (home.shards > 1 || is_remote)).then_some(home)
    };
    if step.variables().all(|(state, _)| home(state).is_none()) {
        return Ok(step);
    }
    let mut kept = FxHashMap::default();
    // Whatever can fail has run on every replica by now, so weights may still be updated in place.
    trace::rebuild(&step, Settings::default(), &mut |node, inputs| match &node.kind {
        Kind::Variable(state) if let Some(home) = home(state) => {
            let (storage, value) = in_range(|| home.load(state));
            kept.insert(state.name.clone(), storage);
            Some(vec![value])
        }
        Kind::Assign(state) if let Some(home) = home(state) => {
            in_range(|| home.store(&kept[&state.name], inputs[0]));
            Some(Vec::new())
        }
        _ => None,
    })
}

/// How one state is kept.
#[derive(Clone, Copy)]
struct Home {
    shards: usize,
    is_remote: bool,
}

/// The variable that stands for a state, and its remote buffer.
type StandIn = (Tensor, Option<RemoteBuffer>);

impl Home {
    /// Declares a state, and gives the whole of it.
    fn load(self, state: &Variable) -> (StandIn, Tensor) {
        let (mut info, mut init) = (state.info.clone(), state.init.clone());
        if self.shards > 1 {
            (info, init.whole) = (info.with_shape([info.elements().div_ceil(self.shards)]), Some(info));
        }
        let buffer = self.is_remote.then(|| or_fail(RemoteBuffer::new(&state.name, info.clone(), 1))).flatten();
        init.home = buffer.clone().map(|buffer| (buffer, 0));
        let variable = trace::variable(state.kind, &state.name, info, init);
        let own = buffer.as_ref().map_or(variable, |buffer| remote_load(buffer, 0));
        let gathered = || from_parts(gathered_from(own, Groups::whole(self.shards)), state.info.shape());
        ((variable, buffer), if self.shards == 1 { own } else { gathered() })
    }

    fn store(self, storage: &StandIn, whole: Tensor) {
        let own =
            if self.shards == 1 { whole } else { take_axis(in_parts(whole, self.shards), replica_index(), 0, false) };
        match storage {
            (_, Some(buffer)) => remote_store(buffer, 0, own),
            (variable, None) => _ = trace::assign(*variable, own),
        }
    }
}
