//! Removes what no output, side effect or variable needs.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Kind};

/// Prunes a graph and its subgraphs.
pub fn prune(mut graph: Graph) -> Graph {
    prune_in_place(&mut graph, &mut FxHashMap::default());
    graph
}

/// `pruned` holds each old subgraph beside its new one, so that no address is used twice.
fn prune_in_place(graph: &mut Graph, pruned: &mut FxHashMap<*const Graph, [Arc<Graph>; 2]>) {
    let mut is_needed = vec![false; graph.tensor_count()];
    graph.outputs.iter().for_each(|port| is_needed[port.tensor.index()] = true);
    let (mut keep, mut assigned) = (vec![false; graph.nodes.len()], FxHashSet::default());
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let is_read = node.outputs.iter().any(|output| is_needed[output.index()]);
        keep[position] = match &node.kind {
            Kind::Assign(variable) => assigned.insert(&variable.name),
            Kind::Variable(variable) => is_read || assigned.contains(&variable.name),
            kind => is_read || kind.has_side_effect(),
        };
        if keep[position] {
            node.inputs.iter().for_each(|input| is_needed[input.index()] = true);
        }
    }
    graph.retain(|position| keep[position]);
    for node in &mut graph.nodes {
        let Kind::Control(control) = &mut node.kind else { continue };
        *control = control.map(|old| {
            if !pruned.contains_key(&Arc::as_ptr(old)) {
                let mut new = Graph::clone(old);
                prune_in_place(&mut new, pruned);
                pruned.insert(Arc::as_ptr(old), [old.clone(), Arc::new(new)]);
            }
            pruned[&Arc::as_ptr(old)][1].clone()
        });
    }
}
