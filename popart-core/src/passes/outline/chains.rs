//! What a device fuses, and so what no call may come between.

use rustc_hash::FxHashMap;

use super::sequence::Sequence;
use crate::ir::{Graph, Kind, Node, TensorId};
use crate::passes::expansions;
use crate::primitives::Primitive;
use crate::types::DataType;

/// Whether a node can be part of a chain that one vertex computes.
fn is_link(node: &Node) -> bool {
    is_view(node) || matches!(node.kind, Kind::Primitive(Primitive::Map(_) | Primitive::RandomBits(_)))
}

fn is_view(node: &Node) -> bool {
    use Primitive::{Broadcast, Reshape, Slice, Transpose};
    matches!(node.kind, Kind::Primitive(Reshape(_) | Transpose(_) | Slice(_) | Broadcast(_)))
}

/// Gives each chain its own nodes for the [`expansions`] that it reads. A call would otherwise have to return them, and they
/// would wait in memory for the backward pass.
pub(super) fn repeat_expansions(graph: &mut Graph) {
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

/// Whether each item is a step in decoding 8-bit floats. A product that reads such steps may multiply the bytes instead, and
/// round in another way.
pub(super) fn decodings(sequence: &Sequence<'_>) -> Vec<bool> {
    let mut decodes = Vec::<bool>::new();
    for (index, item) in sequence.items.iter().enumerate() {
        let infos = || item.operands.iter().map(|it| (it, sequence.graph(index).info(it.root)));
        let mut tensors = infos().filter(|(_, info)| info.elements() > 1);
        let is_code = |it: DataType| matches!(it, DataType::F8E4M3FNUZ | DataType::F8E5M2FNUZ);
        decodes.push(match (tensors.next(), tensors.next()) {
            (Some((only, info)), None) if is_link(item.node) => {
                is_code(info.data_type()) || only.maker.is_some_and(|maker| decodes[maker])
            }
            _ => false,
        });
    }
    decodes
}

/// For each item and for the end, whether a cut before it would part what is fused.
pub(super) fn within_chains(sequence: &Sequence<'_>, decodes: &[bool]) -> Vec<bool> {
    let (items, mut run) = (&sequence.items, 0);
    // For each item, the earliest that is fused into it.
    let mut earliest = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let takes_maps = is_link(item.node) || matches!(item.node.kind, Kind::Primitive(Primitive::Reduce { .. }));
        let is_fused = |&maker: &usize| {
            let is_near = maker >= run && (takes_maps || is_view(items[maker].node));
            matches!(item.node.kind, Kind::Primitive(_))
                && (decodes[maker] || is_near && sequence.result(maker).elements() > 1)
        };
        earliest.push(item.operands.iter().filter_map(|it| it.maker).filter(is_fused).min().unwrap_or(index));
        run = if is_link(item.node) { run } else { index + 1 };
    }
    let (mut within, mut reach) = (vec![false; items.len() + 1], usize::MAX);
    for (index, earliest) in earliest.into_iter().enumerate().rev() {
        reach = reach.min(earliest);
        within[index] = reach < index;
    }
    within
}
