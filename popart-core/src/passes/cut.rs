//! Cuts a main graph at its guards, so that what a guard needs is computed once.
//!
//! Stage `i` has the nodes that guard `i` is the first to need, and runs before the rest. Only what differs from run to run
//! passes out of a stage. Each program has its own nodes for the weights, so that a device can pack those.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::prune;
use crate::ir::{Graph, Kind, Port, TensorId, VariableKind};

/// Marks the tensors of a trace that its stages could pass on, and gives those that the stages themselves need.
pub fn mark_stages(trace: &mut Graph) -> BTreeSet<TensorId> {
    let mut needed: BTreeSet<_> = trace.guards.iter().map(|guard| guard.tensor).collect();
    let (stages, mut varies) = (stages(trace), vec![false; trace.tensor_count()]);
    trace.inputs.iter().for_each(|port| varies[port.tensor.index()] = true);
    let mut staged = Vec::new();
    for (node, stage) in trace.nodes.iter().zip(&stages).filter(|(_, stage)| stage.is_some()) {
        let is_varying = match &node.kind {
            Kind::Variable(variable) => matches!(variable.kind, VariableKind::State | VariableKind::Random),
            // A guard's own node never runs again, so what it gives always has the lengths that were traced.
            _ => node.inputs.iter().any(|it| varies[it.index()]) || node.outputs.iter().any(|it| needed.contains(it)),
        };
        node.outputs.iter().for_each(|output| varies[output.index()] = is_varying);
        let passes = |tensor: &&TensorId| varies[tensor.index()] && trace.is_computed(**tensor);
        let is_earlier =
            |tensor: &&TensorId| trace.position(**tensor).is_some_and(|position| stages[position] < *stage);
        needed.extend(node.inputs.iter().filter(passes).filter(is_earlier));
        staged.extend(node.outputs.iter().filter(passes).map(|&tensor| (tensor, tensor)));
    }
    trace.staged = staged;
    needed
}

/// For each node, the first guard that needs it, if any does.
fn stages(graph: &Graph) -> Vec<Option<usize>> {
    let mut stages = vec![None; graph.nodes.len()];
    let need = |stages: &mut [Option<usize>], tensor: TensorId, stage: usize| {
        if let Some(position) = graph.position(tensor) {
            stages[position] = Some(stages[position].map_or(stage, |other| other.min(stage)));
        }
    };
    graph.guards.iter().enumerate().for_each(|(stage, guard)| need(&mut stages, guard.tensor, stage));
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        if let Some(stage) = stages[position] {
            node.inputs.iter().for_each(|&tensor| need(&mut stages, tensor, stage));
        }
    }
    stages
}

/// The pruned rest of a marked graph, and the tensors of the trace that it takes from the stages as its last inputs.
///
/// Gradients have been recorded by now, so a backward pass takes what it needs from the stages too.
pub fn cut(mut graph: Graph) -> (Graph, Vec<TensorId>) {
    let traced: FxHashMap<_, _> = graph.staged.drain(..).map(|(traced, tensor)| (tensor, traced)).collect();
    if traced.is_empty() {
        return (prune(graph), Vec::new());
    }
    let mut offered = Vec::new();
    let mut nodes = std::mem::take(&mut graph.nodes);
    nodes.retain(|node| {
        let is_computed = !matches!(node.kind, Kind::Variable(_) | Kind::Constant(_) | Kind::Assign(_));
        let is_staged =
            is_computed && !node.outputs.is_empty() && node.outputs.iter().all(|it| traced.contains_key(it));
        offered.extend(node.outputs.iter().filter(|_| is_staged));
        !is_staged
    });
    graph.edit_nodes(|_| nodes);
    graph = prune(graph);
    let reads = graph.nodes.iter().flat_map(|node| &node.inputs).chain(graph.outputs.iter().map(|port| &port.tensor));
    let read: BTreeSet<_> = reads.copied().collect();
    offered.retain(|tensor| read.contains(tensor));
    let port = |&tensor: &TensorId| Port { name: traced[&tensor].port_name(), tensor };
    graph.inputs.extend(offered.iter().map(port));
    (graph, offered.iter().map(|tensor| traced[tensor]).collect())
}
