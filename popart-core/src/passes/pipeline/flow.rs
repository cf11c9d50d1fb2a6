//! Which stage each node belongs to.
//!
//! A stage is a stretch of the graph on one chip, so training on N chips has 2N - 1: the last chip's forward and backward
//! passes are one stage.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::ir::{Graph, Kind, Node, Port, TensorId, Variable};
use crate::passes::expansions;
use crate::primitives::Primitive;

/// The prefix of the name of an output that keeps a variable's next value.
const NEXT_VALUE: &str = "popart.next/";

/// A variable that each micro-batch leaves to the next.
pub(super) struct Carried {
    pub variable: Arc<Variable>,
    pub before: TensorId,
    pub after: TensorId,
    /// Whether it is a sum over the micro-batches, which starts at zero and isn't kept.
    pub is_total: bool,
}

/// What a tensor is made from.
#[derive(Clone, Copy, Default)]
pub(super) struct Ancestry {
    /// The latest stage that has a part in it.
    pub stage: Option<usize>,
    has_input: bool,
    /// Whether it can differ between micro-batches.
    pub varies: bool,
}

impl Ancestry {
    fn join(self, other: Self) -> Self {
        let (has_input, varies) = (self.has_input || other.has_input, self.varies || other.varies);
        Self { stage: self.stage.max(other.stage), has_input, varies }
    }
}

pub(super) struct Flow<'a> {
    pub graph: &'a Graph,
    /// The nodes before this position run for each micro-batch, and the others once.
    pub end: usize,
    /// Each stage's chip.
    pub chips: Vec<u16>,
    /// Each node's stage. A node that is cheaper to repeat than to keep has none, and runs wherever it is needed.
    pub stages: Vec<Option<usize>>,
    /// Whether each node has been put off to a later stage than the first in which it could run.
    pub is_postponed: Vec<bool>,
    pub carried: Vec<Carried>,
    ancestries: Vec<Ancestry>,
}

impl<'a> Flow<'a> {
    pub fn new(graph: &'a Graph, totals: &str) -> Self {
        let (carried, end) = carried_variables(graph, totals);
        let mut ancestries = vec![Ancestry::default(); graph.tensor_count()];
        let input = Ancestry { stage: None, has_input: true, varies: true };
        graph.inputs.iter().for_each(|port| ancestries[port.tensor.index()] = input);
        carried.iter().for_each(|it| ancestries[it.before.index()].varies = true);
        let (stages, is_postponed) = (vec![None; end], vec![false; end]);
        let mut flow = Self { graph, end, chips: Vec::new(), stages, is_postponed, carried, ancestries };
        let is_expansion = expansions(graph);
        for (position, node) in graph.nodes[..end].iter().enumerate() {
            let mut ancestry =
                node.inputs.iter().fold(Ancestry::default(), |all, &input| all.join(flow.ancestry(input)));
            if !is_cheap(node, ancestry) && !node.outputs.iter().any(|output| is_expansion[output.index()]) {
                ancestry.stage = Some(flow.stage_for(node, ancestry.stage));
                ancestry.varies |= node.kind.has_side_effect();
                flow.stages[position] = ancestry.stage;
            }
            node.outputs
                .iter()
                .for_each(|&output| flow.ancestries[output.index()] = ancestry.join(flow.ancestry(output)));
        }
        flow.postpone();
        flow
    }

    /// Moves a primitive to the one later stage of its chip that reads it, if its operands take less room in a stash than its
    /// result. The gradient of a tied weight is such a result.
    fn postpone(&mut self) {
        const AFTERWARDS: usize = usize::MAX;
        let graph = self.graph;
        // The stages that read each tensor.
        let mut readers = vec![BTreeSet::new(); graph.tensor_count()];
        let kept = graph.outputs.iter().map(|port| port.tensor).chain(self.carried.iter().map(|it| it.after));
        for tensor in kept.chain(graph.nodes[self.end..].iter().flat_map(|node| node.inputs.iter().copied())) {
            readers[tensor.index()].insert(AFTERWARDS);
        }
        for (position, node) in graph.nodes[..self.end].iter().enumerate().rev() {
            let mut stages: BTreeSet<_> = node.outputs.iter().flat_map(|it| &readers[it.index()]).copied().collect();
            if let (Some(own), Some(&later), Kind::Primitive(_)) = (self.stages[position], stages.first(), &node.kind)
                && stages.len() == 1
                && later > own
                && self.chips.get(later) == Some(&self.chips[own])
            {
                let stashed = node.inputs.iter().filter_map(|&input| self.stashed_for(input));
                let added = stashed.filter(|tensor| !readers[tensor.index()].contains(&later));
                if added.map(|tensor| graph.info(tensor).bytes()).sum::<usize>() < graph.info(node.outputs[0]).bytes() {
                    (self.stages[position], self.is_postponed[position]) = (Some(later), true);
                }
            }
            if let Some(own) = self.stages[position] {
                stages = [own].into();
            }
            node.inputs.iter().for_each(|input| readers[input.index()].extend(&stages));
        }
    }

    /// What a stash must hold for a later stage to have a tensor, if anything.
    fn stashed_for(&self, mut tensor: TensorId) -> Option<TensorId> {
        while let Some(position) = self.graph.position(tensor).filter(|&position| self.stages[position].is_none())
            && let [source] = self.graph.nodes[position].inputs[..]
        {
            tensor = source;
        }
        let ancestry = self.ancestry(tensor);
        (ancestry.varies || ancestry.stage.is_some()).then_some(tensor)
    }

    /// What each micro-batch gives the host.
    pub fn outputs(&self) -> impl Iterator<Item = &Port> {
        self.graph.outputs.iter().filter(|port| !port.name.starts_with(NEXT_VALUE))
    }

    pub fn ancestry(&self, tensor: TensorId) -> Ancestry {
        self.ancestries[tensor.index()]
    }

    /// The latest stage on a node's chip if its operands are ready by then, and otherwise a new one.
    fn stage_for(&mut self, node: &Node, ready: Option<usize>) -> usize {
        let (marks, last) = (node.origin.marks, self.chips.len().checked_sub(1));
        let chip = marks.ipu.or(ready.or(last).map(|stage| self.chips[stage])).unwrap_or(0);
        // A backward op that reads only activations could run in a forward stage, but its result would then need a stash.
        let earliest = if marks.backward && marks.ipu.is_some() { last } else { ready };
        let latest = self.chips.iter().rposition(|&other| other == chip);
        latest.filter(|&stage| Some(stage) >= earliest).unwrap_or_else(|| {
            self.chips.push(chip);
            self.chips.len() - 1
        })
    }
}

/// Views are cheap, and so is arithmetic on variables alone, such as the cast of a weight or the next random key.
fn is_cheap(node: &Node, operands: Ancestry) -> bool {
    match &node.kind {
        Kind::Constant(_) | Kind::Variable(_) | Kind::Assign(_) => true,
        Kind::Primitive(Primitive::Reshape(_) | Primitive::Broadcast(_) | Primitive::Transpose(_)) => true,
        Kind::Primitive(Primitive::Map(_)) => operands.stage.is_none() && !operands.has_input,
        _ => false,
    }
}

/// Makes an output of the last value that a micro-batch gives each variable.
pub(super) fn keep_assignments(graph: &mut Graph, totals: &str) {
    let assigned: BTreeMap<_, _> = assignments(&graph.nodes[..sums(graph, totals).1], totals).collect();
    let port = |(name, tensor)| Port { name: format!("{NEXT_VALUE}{name}").into(), tensor };
    let ports: Vec<_> = assigned.into_iter().map(port).collect();
    graph.outputs.extend(ports);
}

/// The variables that change with each micro-batch, and the position after the last node that does.
fn carried_variables(graph: &Graph, totals: &str) -> (Vec<Carried>, usize) {
    let (mut carried, end) = sums(graph, totals);
    let kept = graph.outputs.iter().filter_map(|port| Some((port.name.strip_prefix(NEXT_VALUE)?, port.tensor)));
    let assigned: BTreeMap<_, _> = kept.chain(assignments(&graph.nodes[..end], totals)).collect();
    carried.extend(graph.variables().filter_map(|(variable, before)| {
        Some(Carried { variable: variable.clone(), before, after: *assigned.get(&*variable.name)?, is_total: false })
    }));
    (carried, end)
}

/// The totals, and the position after the last addition to one. With none, that is the graph's end.
fn sums(graph: &Graph, totals: &str) -> (Vec<Carried>, usize) {
    let (mut sums, mut end) = (Vec::new(), graph.nodes.len());
    for (position, node) in graph.nodes.iter().enumerate() {
        for &before in &node.inputs {
            if let Some(Node { kind: Kind::Variable(variable), .. }) = graph.producer(before)
                && variable.name.starts_with(totals)
            {
                sums.push(Carried { variable: variable.clone(), before, after: node.outputs[0], is_total: true });
                end = position + 1;
            }
        }
    }
    (sums, end)
}

/// What some nodes assign to variables other than the totals.
fn assignments<'a>(nodes: &'a [Node], totals: &'a str) -> impl Iterator<Item = (&'a str, TensorId)> {
    nodes.iter().filter_map(move |node| match &node.kind {
        Kind::Assign(variable) if !variable.name.starts_with(totals) => Some((&*variable.name, node.inputs[0])),
        _ => None,
    })
}
