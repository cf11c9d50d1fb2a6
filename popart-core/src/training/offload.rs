//! Optimiser state that is sharded across the replicas, or kept in remote memory, or both.
//!
//! Each tensor is whole on the device only while its weight is updated. So any rule works, and gives the same bits.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{TrainingOptions, names};
use crate::ir::{self, Graph, Kind, Settings, Tensor, Variable, VariableKind, or_fail};
use crate::ops::basis::taken;
use crate::ops::collectives::exchanges::{from_parts, gathered_from, in_parts};
use crate::ops::{remote_load, remote_store, replica_index};
use crate::program::Groups;
use crate::types::{Marks, RemoteBuffer, Result};

/// A step whose optimiser state lives where the options say.
pub(super) fn offload(step: Graph, options: &TrainingOptions, replicas: usize) -> Result<Graph> {
    let shards = if options.shard_optimizer_state { replicas } else { 1 };
    let mut homes = Homes { shards, is_remote: options.remote_optimizer_state, kept: FxHashMap::default() };
    if shards == 1 && !homes.is_remote {
        return Ok(step);
    }
    // Whatever can fail has run on every replica by now, so weights may still be updated in place.
    let is_safe = Marks { in_range: true, ..Marks::default() };
    ir::rebuild(&step, Settings::default(), &mut |node, inputs| match &node.kind {
        Kind::Variable(state) if is_moved(state) => Some(vec![ir::marked(is_safe, || homes.load(state))]),
        Kind::Assign(state) if is_moved(state) => {
            ir::marked(is_safe, || homes.store(state, inputs[0]));
            Some(Vec::new())
        }
        _ => None,
    })
}

/// Accumulated gradients differ between replicas, and every batch needs them.
fn is_moved(variable: &Variable) -> bool {
    let is_accumulated = variable.name.starts_with(&names::state(names::ACCUMULATED, ""));
    variable.kind == VariableKind::Optimizer && variable.info.elements() > 1 && !is_accumulated
}

struct Homes {
    shards: usize,
    is_remote: bool,
    /// The variable that stands for each state, and its remote buffer.
    kept: FxHashMap<Arc<str>, (Tensor, Option<RemoteBuffer>)>,
}

impl Homes {
    fn load(&mut self, state: &Variable) -> Tensor {
        let (mut info, mut init) = (state.info.clone(), state.init.clone());
        if self.shards > 1 {
            (info, init.whole) = (info.with_shape([info.elements().div_ceil(self.shards)]), Some(info));
        }
        let buffer = self.is_remote.then(|| or_fail(RemoteBuffer::new(&state.name, info.clone(), 1))).flatten();
        init.home = buffer.clone().map(|buffer| (buffer, 0));
        let variable = ir::variable(state.kind, &state.name, info, init);
        let own = buffer.as_ref().map_or(variable, |buffer| remote_load(buffer, 0));
        self.kept.insert(state.name.clone(), (variable, buffer));
        if self.shards == 1 {
            own
        } else {
            from_parts(gathered_from(own, Groups::whole(self.shards)), state.info.shape())
        }
    }

    fn store(&self, state: &Variable, whole: Tensor) {
        let own = if self.shards == 1 { whole } else { taken(in_parts(whole, self.shards), replica_index(), 0, false) };
        match &self.kept[&state.name] {
            (_, Some(buffer)) => remote_store(buffer, 0, own),
            (variable, None) => _ = ir::assign(*variable, own),
        }
    }
}
