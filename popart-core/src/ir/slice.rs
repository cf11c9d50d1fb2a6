//! Backward slices: the nodes that one tensor needs.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Graph, Port, TensorId};

/// A part of a graph.
pub(crate) struct BackwardSlice {
    /// The positions of its nodes, rising.
    pub nodes: Vec<usize>,
    /// What those read from outside it.
    pub inputs: Vec<TensorId>,
}

impl BackwardSlice {
    /// What computes `tensor` from the graph's inputs and from the tensors that are known already.
    pub fn new(graph: &Graph, tensor: TensorId, is_known: impl Fn(TensorId) -> bool) -> Self {
        let (mut nodes, mut inputs) = (Vec::new(), Vec::new());
        let (mut seen, mut pending) = (FxHashSet::default(), vec![tensor]);
        while let Some(id) = pending.pop() {
            match graph.position(id) {
                _ if !seen.insert(id) => {}
                Some(position) if !is_known(id) => {
                    nodes.push(position);
                    pending.extend(&graph.nodes[position].inputs);
                }
                _ => inputs.push(id),
            }
        }
        nodes.sort_unstable();
        nodes.dedup();
        Self { nodes, inputs }
    }

    /// It as a graph of its own, which takes its inputs and gives these tensors of the whole.
    pub fn extract(&self, whole: &Graph, outputs: &[TensorId]) -> Graph {
        let (mut graph, mut renamed) = (Graph::new(""), FxHashMap::default());
        renamed.extend(self.inputs.iter().map(|&id| (id, graph.add_tensor(whole.info(id).clone()))));
        let name = |id: TensorId| whole.inputs.iter().find(|port| port.tensor == id).map(|port| port.name.clone());
        let ports = |ids: &[TensorId], renamed: &FxHashMap<_, _>| {
            ids.iter()
                .map(|id| Port { name: name(*id).unwrap_or_else(|| id.port_name()), tensor: renamed[id] })
                .collect()
        };
        graph.inputs = ports(&self.inputs, &renamed);
        for node in self.nodes.iter().map(|&position| &whole.nodes[position]) {
            let inputs: Vec<_> = node.inputs.iter().map(|input| renamed[input]).collect();
            let copy = graph.push(node.kind.clone(), &inputs, whole.infos(&node.outputs), node.origin.clone());
            renamed.extend(node.outputs.iter().copied().zip(copy.outputs.iter().copied()));
        }
        graph.outputs = ports(outputs, &renamed);
        graph
    }
}
