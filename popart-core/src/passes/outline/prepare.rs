//! Puts a graph in the form in which it is searched, where each reader has beside it what a device would fuse into it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::scalars;
use crate::ir::{Graph, Kind, Node, TensorId};
use crate::passes::expansions;
use crate::primitives::Primitive;

/// A graph in the order in which it is searched.
pub(super) struct Prepared {
    pub graph: Graph,
    /// The transposed matrices that products read in place. A call must not come between the two, or the product would get
    /// another plan, and sum in another order.
    pub transposed: FxHashSet<TensorId>,
}

impl Prepared {
    pub fn new(graph: &Graph) -> Self {
        let mut graph = graph.clone();
        repeat_expansions(&mut graph);
        let transposed = transpose_for_products(&mut graph);
        scalars::gather(&mut graph);
        Self { graph, transposed }
    }

    /// Whether a node only says how to read another's result. Such nodes go wherever their readers go.
    pub fn is_view(&self, node: &Node) -> bool {
        matches!(node.kind, Kind::Primitive(Primitive::Reshape(_)))
            || node.outputs.first().is_some_and(|output| self.transposed.contains(output))
    }
}

/// Parts the transposed matrices that products read in place from those that other nodes read, and gives the former. They
/// are the ones that aren't read outside their basic block.
fn transpose_for_products(graph: &mut Graph) -> FxHashSet<TensorId> {
    let is_product = |node: &Node| matches!(node.kind, Kind::Primitive(Primitive::MatMul));
    let (mut blocks, mut block, mut read_by_others) = (FxHashMap::default(), 0, FxHashSet::default());
    for node in &graph.nodes {
        for input in &node.inputs {
            if blocks.get(input).is_some_and(|&own| own != block || !matches!(node.kind, Kind::Primitive(_))) {
                blocks.remove(input);
            }
            read_by_others.extend(Some(*input).filter(|_| !is_product(node) && blocks.contains_key(input)));
        }
        match &node.kind {
            Kind::Primitive(Primitive::Transpose(order))
                if let Some(row) = order.len().checked_sub(2)
                    && order.iter().copied().eq((0..row).chain([row + 1, row])) =>
            {
                blocks.insert(node.outputs[0], block);
            }
            Kind::Op(_) | Kind::Control(_) => block += 1,
            _ => {}
        }
    }
    graph.outputs.iter().for_each(|port| _ = blocks.remove(&port.tensor));

    let (mut nodes, mut transposed) = (Vec::new(), FxHashSet::default());
    for position in 0..graph.nodes.len() {
        let mut node = graph.nodes[position].clone();
        let reads_in_place = is_product(&node);
        for input in node.inputs.iter_mut().filter(|input| reads_in_place && blocks.contains_key(input)) {
            let transpose = graph.producer(*input).expect("it is computed").clone();
            *input = graph.add_tensor(graph.info(*input).clone());
            transposed.insert(*input);
            nodes.push(Node { outputs: [*input][..].into(), ..transpose });
        }
        if node.outputs.first().is_none_or(|it| !blocks.contains_key(it) || read_by_others.contains(it)) {
            nodes.push(node);
        }
    }
    graph.edit_nodes(|_| nodes);
    transposed
}

/// Whether a node can be part of a chain that one vertex computes.
pub(super) fn is_link(node: &Node) -> bool {
    is_view(node) || matches!(node.kind, Kind::Primitive(Primitive::Map(_) | Primitive::RandomBits(_)))
}

pub(super) fn is_view(node: &Node) -> bool {
    use Primitive::{Broadcast, Reshape, Slice, Transpose};
    matches!(node.kind, Kind::Primitive(Reshape(_) | Transpose(_) | Slice(_) | Broadcast(_)))
}

/// Gives each chain its own nodes for the [`expansions`] that it reads. A call would otherwise have to return them, and they
/// would wait in memory for the backward pass.
fn repeat_expansions(graph: &mut Graph) {
    let is_expansion = expansions(graph);
    let (mut nodes, mut made) = (Vec::new(), FxHashMap::default());
    for position in 0..graph.nodes.len() {
        let mut node = graph.nodes[position].clone();
        // Only a primitive has an expansion made for it. The others, and the graph's outputs, read the original.
        if matches!(node.kind, Kind::Primitive(_)) {
            node.inputs.iter_mut().for_each(|it| *it = repeated(graph, *it, &is_expansion, &mut made, &mut nodes));
        }
        if !is_link(&node) && !matches!(node.kind, Kind::Constant(_) | Kind::Variable(_) | Kind::Assign(_)) {
            made.clear();
        }
        made.extend(node.outputs.iter().filter(|it| is_expansion[it.index()]).map(|&it| (it, it)));
        nodes.push(node);
    }
    let mut is_read = vec![false; graph.tensor_count()];
    graph.outputs.iter().for_each(|port| is_read[port.tensor.index()] = true);
    let is_kept = |node: &Node| {
        let is_kept = !is_link(node) || is_read[node.outputs[0].index()];
        node.inputs.iter().for_each(|input| is_read[input.index()] |= is_kept);
        is_kept
    };
    let mut nodes: Vec<_> = nodes.into_iter().rev().filter(is_kept).collect();
    nodes.reverse();
    graph.edit_nodes(|_| nodes);
}

/// A tensor, or its repetition in the present chain. An expansion has few steps, so this recurses little.
fn repeated(
    graph: &mut Graph,
    tensor: TensorId,
    is_expansion: &[bool],
    made: &mut FxHashMap<TensorId, TensorId>,
    nodes: &mut Vec<Node>,
) -> TensorId {
    if is_expansion[tensor.index()] && !made.contains_key(&tensor) {
        let mut node = graph.producer(tensor).expect("an expansion is computed").clone();
        node.inputs.iter_mut().for_each(|it| *it = repeated(graph, *it, is_expansion, made, nodes));
        node.outputs[0] = graph.add_tensor(graph.info(tensor).clone());
        made.insert(tensor, nodes.push_mut(node).outputs[0]);
    }
    made.get(&tensor).copied().unwrap_or(tensor)
}
