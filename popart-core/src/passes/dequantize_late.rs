//! Dequantising just before each use, so that what waits in memory is codes and not floats.
//!
//! A device finds quantised work within one basic block. So a dequantisation is done again after control flow, inside the
//! subgraphs that read weights, after each product or convolution, and in the backward pass. It comes after simplifying,
//! which would merge the copies.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::prune;
use crate::ir::{Control, Graph, Kind, Node, Port, TensorId};
use crate::primitives::{Function, Primitive};
use crate::types::{DataType, Marks};

/// The most nodes in one dequantisation, views included.
const MAX_STEPS: usize = 16;

/// Gives readers copies of their own of the dequantisations that they read.
pub fn dequantize_late(graph: Graph) -> Graph {
    if has_codes(&graph, &mut FxHashSet::default()) { prune(Mover::run(graph, FxHashSet::default())) } else { graph }
}

fn has_codes(graph: &Graph, seen: &mut FxHashSet<*const Graph>) -> bool {
    let mut subgraphs =
        graph.nodes.iter().flat_map(|node| if let Kind::Control(it) = &node.kind { it.graphs() } else { &[] });
    graph.all_infos().any(|info| info.data_type().is_code())
        || subgraphs.any(|subgraph| seen.insert(Arc::as_ptr(subgraph)) && has_codes(subgraph, seen))
}

/// How far a dequantisation has come. Each map takes it further, and views leave it where it is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Shifted,
    Unpacked,
    Widened,
    Centred,
    Scaled,
    Narrowed,
}

/// A node of a dequantisation.
struct Step {
    node: Node,
    stage: Stage,
    /// At most how many nodes a copy of it takes.
    count: usize,
}

#[derive(Default)]
struct Mover {
    steps: FxHashMap<TensorId, Step>,
    /// The tensors that follow from variables and constants alone.
    weights: FxHashSet<TensorId>,
    /// The copies that the next reader may share.
    copies: FxHashMap<TensorId, TensorId>,
    nodes: Vec<Node>,
}

impl Mover {
    fn run(mut graph: Graph, weights: FxHashSet<TensorId>) -> Graph {
        let (mut mover, mut place) = (Self { weights, ..Self::default() }, Marks::default());
        for mut node in std::mem::take(&mut graph.nodes) {
            let is_leaf = matches!(node.kind, Kind::Constant(_) | Kind::Variable(_));
            if is_leaf
                || matches!(node.kind, Kind::Primitive(_)) && node.inputs.iter().all(|it| mover.weights.contains(it))
            {
                mover.weights.extend(&node.outputs);
            }
            if let Some(step) = mover.step(&graph, &node) {
                mover.steps.insert(node.outputs[0], step);
            } else if !is_leaf {
                let Marks { ipu, stage, recompute, backward, .. } = node.origin.marks;
                let own = Marks { ipu, stage, recompute, backward, ..Marks::default() };
                if std::mem::replace(&mut place, own) != own {
                    mover.copies.clear();
                }
                mover.enter_subgraphs(&graph, &mut node);
                node.inputs.iter_mut().for_each(|input| *input = mover.copy(&mut graph, *input, own));
                if !matches!(&node.kind, Kind::Primitive(it) if !matches!(it, Primitive::MatMul | Primitive::Conv { .. }))
                {
                    mover.copies.clear();
                }
            }
            mover.nodes.push(node);
        }
        graph.edit_nodes(|_| mover.nodes);
        graph
    }

    fn step(&self, graph: &Graph, node: &Node) -> Option<Step> {
        use Function::*;
        let Kind::Primitive(primitive) = &node.kind else { return None };
        let earlier = || node.inputs.iter().filter_map(|input| self.steps.get(input));
        let (from, before) = (graph.info(*node.inputs.first()?).data_type(), earlier().map(|it| it.stage).max());
        let stage = match (primitive, before) {
            (Primitive::Map(ShiftRight), None) if from == DataType::U8 => Stage::Shifted,
            (Primitive::Map(Cast(to)), Some(Stage::Shifted)) if to.is_code() => Stage::Unpacked,
            (Primitive::Map(Cast(DataType::F32 | DataType::I32)), _) if from.is_code() => Stage::Widened,
            (Primitive::Map(Sub), Some(Stage::Widened)) => Stage::Centred,
            (Primitive::Map(Mul), Some(Stage::Widened | Stage::Centred)) => Stage::Scaled,
            (Primitive::Map(Cast(to)), Some(Stage::Scaled)) if to.is_half() => Stage::Narrowed,
            (Primitive::Reshape(_) | Primitive::Transpose(_) | Primitive::Slice(_) | Primitive::Broadcast(_), _) => {
                before?
            }
            _ => return None,
        };
        let count = 1 + earlier().map(|it| it.count).sum::<usize>();
        (count <= MAX_STEPS).then(|| Step { node: node.clone(), stage, count })
    }

    /// A tensor, or a copy of it in a reader's `place` if it is a step.
    fn copy(&mut self, graph: &mut Graph, tensor: TensorId, place: Marks) -> TensorId {
        let Some(step) = self.steps.get(&tensor).filter(|_| !self.copies.contains_key(&tensor)) else {
            return *self.copies.get(&tensor).unwrap_or(&tensor);
        };
        let (mut node, Marks { ipu, stage, recompute, backward, .. }) = (step.node.clone(), place);
        node.inputs.iter_mut().for_each(|input| *input = self.copy(graph, *input, place));
        node.outputs[0] = graph.add_tensor(graph.info(tensor).clone());
        node.origin.marks = Marks { ipu, stage, recompute, backward, ..node.origin.marks };
        self.copies.insert(tensor, node.outputs[0]);
        self.nodes.push_mut(node).outputs[0]
    }

    /// Gives a node's subgraphs the parts of the dequantised weights that they read, to dequantise for themselves.
    fn enter_subgraphs(&self, outer: &Graph, node: &mut Node) {
        let Kind::Control(control) = &mut node.kind else { return };
        // How many arguments change from round to round.
        let carried = match control {
            Control::If(_) | Control::Call(_) => 0,
            Control::Repeat(_, body) | Control::While(body) => body.outputs.len(),
        };
        let arguments = Vec::from_iter(node.inputs.drain(control.own_inputs()..));
        let is_weight = |position: usize| position >= carried && self.weights.contains(&arguments[position]);
        let is_moved = |position: usize| is_weight(position) && self.steps.contains_key(&arguments[position]);
        let mut parts = Vec::new();
        *control = control.map(|old| {
            if !(0..arguments.len()).any(is_moved) && !has_codes(old, &mut FxHashSet::default()) {
                return old.clone();
            }
            let (mut graph, mut nodes, mut weights) = (Graph::clone(old), Vec::new(), FxHashSet::default());
            parts.clear();
            for (position, port) in old.inputs.iter().enumerate().filter(|(position, _)| is_weight(*position)) {
                weights.insert(port.tensor);
                if is_moved(position) {
                    self.import(outer, [arguments[position], port.tensor], (&mut graph, &mut nodes), &mut parts);
                }
            }
            let first_capture = old.inputs.len().saturating_sub(old.captures);
            graph.captures = parts.len() + (first_capture..old.inputs.len()).filter(|&at| !is_moved(at)).count();
            weights.extend(graph.inputs[old.inputs.len()..].iter().map(|port| port.tensor));
            let mut positions = 0..;
            graph.inputs.retain(|_| positions.next().is_some_and(|at| at >= arguments.len() || !is_moved(at)));
            graph.nodes.splice(..0, nodes);
            Arc::new(Self::run(graph, weights))
        });
        node.inputs.extend((0..arguments.len()).filter(|&at| !is_moved(at)).map(|at| arguments[at]).chain(parts));
    }

    /// Has a subgraph make `inner` as the graph around it makes `tensor`. It gets an input for each of the `parts` of that.
    fn import(
        &self,
        outer: &Graph,
        [tensor, inner]: [TensorId; 2],
        (graph, nodes): (&mut Graph, &mut Vec<Node>),
        parts: &mut Vec<TensorId>,
    ) {
        let Some(Step { node, .. }) = self.steps.get(&tensor) else {
            graph.inputs.push(Port { name: format!("part_{}", parts.len()).into(), tensor: inner });
            return parts.push(tensor);
        };
        let mut node = Node { outputs: [inner][..].into(), ..node.clone() };
        for input in &mut node.inputs {
            let own = graph.add_tensor(outer.info(*input).clone());
            self.import(outer, [std::mem::replace(input, own), own], (graph, nodes), parts);
        }
        nodes.push(node);
    }
}
