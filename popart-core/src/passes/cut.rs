//! Cuts a main graph at its guards, so that what a guard needs is computed once.
//!
//! Part `i` has the nodes that guard `i` is the first to need, and the last part has the rest. Only what depends on an
//! input passes from part to part. Each has its own nodes for the weights, so that a device can pack those.

use std::collections::BTreeSet;

use super::prune;
use crate::ir::{Graph, Node, Port, TensorId};

/// A graph and its parts.
pub struct Cut<'a> {
    graph: &'a Graph,
    /// For each node that anything needs, the first part that does.
    owners: Vec<Option<usize>>,
    /// For each tensor, whether it depends on an input.
    varies: Vec<bool>,
    /// One for each guard, and then the rest.
    pub parts: Vec<Part>,
}

/// What a part takes and gives, and a measure of its work.
#[derive(Clone, Default)]
pub struct Part {
    /// The inputs and the results of earlier parts that it takes.
    pub reads: BTreeSet<TensorId>,
    /// What guards and later parts need of it.
    pub results: BTreeSet<TensorId>,
    /// How many elements its nodes read.
    pub elements: usize,
}

impl<'a> Cut<'a> {
    /// Finds the parts.
    pub fn new(graph: &'a Graph) -> Self {
        let rest = graph.guards.len();
        let guards = graph.guards.iter().map(|guard| guard.tensor).zip(0..);
        let ends: Vec<_> = guards.chain(graph.outputs.iter().map(|port| (port.tensor, rest))).collect();
        let parts = vec![Part::default(); rest + 1];
        let mut cut = Self { graph, owners: owners(graph, &ends), varies: graph.dependents(|_| true), parts };
        for (position, node) in graph.nodes.iter().enumerate() {
            let Some(part) = cut.owners[position].filter(|_| cut.is_varying(position)) else { continue };
            for &tensor in &node.inputs {
                cut.parts[part].elements = cut.parts[part].elements.saturating_add(graph.info(tensor).elements());
                if cut.varies[tensor.index()] && cut.home(tensor) != Some(part) {
                    cut.hand_over(tensor, Some(part));
                }
            }
        }
        for (tensor, part) in ends {
            if cut.varies[tensor.index()] && cut.home(tensor) != Some(rest) {
                cut.hand_over(tensor, (part == rest).then_some(rest));
            }
        }
        // The rest keeps the graph's own inputs.
        cut.parts[rest].reads.retain(|&tensor| graph.position(tensor).is_some());
        cut
    }

    /// A part as a graph, whose last inputs are its `reads`. The rest has the whole graph's inputs and outputs too.
    pub fn graph(&self, part: usize) -> Graph {
        let input = |tensor| self.graph.inputs.iter().find(|port| port.tensor == tensor).cloned();
        let carried = |tensor: TensorId| Port { name: format!("carried_{}", tensor.index()).into(), tensor };
        let port = |&tensor: &TensorId| input(tensor).unwrap_or_else(|| carried(tensor));
        let (mut graph, rest) = (self.graph.clone(), self.graph.guards.len());
        graph.guards.clear();
        if part < rest {
            graph.inputs.clear();
            graph.outputs = self.parts[part].results.iter().map(port).collect();
        }
        graph.inputs.extend(self.parts[part].reads.iter().map(port));
        graph.retain(|node| match self.is_varying(node) {
            true => self.owners[node] == Some(part),
            false => self.owners[node].unwrap_or(rest) <= part,
        });
        prune(graph)
    }

    fn is_varying(&self, node: usize) -> bool {
        self.graph.nodes[node].inputs.iter().any(|tensor| self.varies[tensor.index()])
    }

    /// The part that computes a tensor, unless that is an input.
    fn home(&self, tensor: TensorId) -> Option<usize> {
        self.owners[self.graph.position(tensor)?]
    }

    /// Has a tensor leave its part, for another or for the host.
    fn hand_over(&mut self, tensor: TensorId, reader: Option<usize>) {
        if let Some(home) = self.home(tensor) {
            self.parts[home].results.insert(tensor);
        }
        if let Some(reader) = reader {
            self.parts[reader].reads.insert(tensor);
        }
    }
}

/// For each node, the first part that needs it, given the tensors that the parts end in.
fn owners(graph: &Graph, ends: &[(TensorId, usize)]) -> Vec<Option<usize>> {
    let is_effect = |node: &Node| node.kind.has_side_effect().then_some(graph.guards.len());
    let mut owners: Vec<_> = graph.nodes.iter().map(is_effect).collect();
    let need = |owners: &mut [Option<usize>], tensor: TensorId, part: usize| {
        if let Some(position) = graph.position(tensor) {
            owners[position] = Some(owners[position].map_or(part, |other| other.min(part)));
        }
    };
    ends.iter().for_each(|&(tensor, part)| need(&mut owners, tensor, part));
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        if let Some(part) = owners[position] {
            node.inputs.iter().for_each(|&tensor| need(&mut owners, tensor, part));
        }
    }
    owners
}
