//! Takes the arithmetic on scalars out from between the other nodes.
//!
//! The first of several updates computes the factors that all of them use, and so wouldn't look like the others. And all
//! chips sync at a copy between two, so a function that fetched a scalar in each call would keep them from working side by
//! side.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::{Control, Graph, Kind, Node, Port, TensorId};
use crate::primitives::Primitive;
use crate::types::DataType;

/// Scalars wait until a node needs one. All that are ready by then are computed together, as soon as the last can be, and sent
/// to the chips that will read them. Constants and variables come first of all.
pub(super) fn gather(graph: &mut Graph) {
    let nodes = with_copies(graph);
    // For each tensor, how many of the other nodes must have run before it is ready.
    let (mut ready_after, mut is_waiting) = (vec![0; graph.tensor_count()], vec![false; graph.tensor_count()]);
    let (mut ordered, mut others, mut scalars) = (Vec::new(), Vec::new(), Vec::new());
    for (node, is_scalar) in nodes {
        if matches!(node.kind, Kind::Constant(_) | Kind::Variable(_)) {
            ordered.push(node);
        } else if is_scalar {
            let count = node.inputs.iter().map(|input| ready_after[input.index()]).max().unwrap_or(0);
            (ready_after[node.outputs[0].index()], is_waiting[node.outputs[0].index()]) = (count, true);
            scalars.push((count, node));
        } else {
            node.outputs.iter().for_each(|output| ready_after[output.index()] = others.len() + 1);
            others.push(node);
        }
    }
    scalars.sort_by_key(|&(count, _)| count);
    // Each is then due after as many nodes as the last of its batch.
    let mut done = 0;
    for (count, node) in others.iter().enumerate() {
        if node.inputs.iter().any(|input| is_waiting[input.index()]) {
            let end = done + scalars[done..].partition_point(|&(needed, _)| needed <= count);
            let due = scalars[end - 1].0;
            for (needed, scalar) in &mut scalars[std::mem::replace(&mut done, end)..end] {
                (*needed, is_waiting[scalar.outputs[0].index()]) = (due, false);
            }
        }
    }
    scalars[done..].iter_mut().for_each(|(due, _)| *due = others.len());
    let mut scalars = scalars.into_iter().peekable();
    for (count, node) in others.into_iter().enumerate() {
        ordered.extend(std::iter::from_fn(|| scalars.next_if(|&(due, _)| due <= count)).map(|(_, scalar)| scalar));
        ordered.push(node);
    }
    ordered.extend(scalars.map(|(_, scalar)| scalar));
    graph.edit_nodes(|_| ordered);
}

/// The nodes, each with whether it is arithmetic on scalars. The others read a copy of a scalar from another chip.
fn with_copies(graph: &mut Graph) -> Vec<(Node, bool)> {
    let (mut nodes, mut copies) = (Vec::new(), FxHashMap::default());
    let mut chips = graph.nodes.iter().filter_map(|node| node.origin.marks.ipu);
    let has_chips = chips.next().is_some_and(|first| chips.any(|chip| chip != first));
    for position in 0..graph.nodes.len() {
        let mut node = graph.nodes[position].clone();
        let (is_scalar, chip) = (is_scalar(graph, &node), node.origin.marks.ipu);
        if has_chips && chip.is_some() && !is_scalar && matches!(node.kind, Kind::Primitive(_)) {
            for slot in 0..node.inputs.len() {
                let input = node.inputs[slot];
                let is_away = |maker: &Node| maker.origin.marks.ipu != chip && !matches!(maker.kind, Kind::Constant(_));
                if graph.info(input).elements() == 1 && graph.producer(input).is_some_and(is_away) {
                    node.inputs[slot] = *copies
                        .entry((input, chip))
                        .or_insert_with(|| nodes.push_mut((copy(graph, input, &node), true)).0.outputs[0]);
                }
            }
        }
        nodes.push((node, is_scalar));
    }
    nodes
}

/// An `f16` stays where it is, since stochastic rounding draws its numbers in order.
fn is_scalar(graph: &Graph, node: &Node) -> bool {
    let result = || graph.info(node.outputs[0]);
    match node.kind {
        Kind::Primitive(Primitive::Map(_)) => result().elements() == 1 && result().data_type() != DataType::F16,
        Kind::Primitive(Primitive::Reshape(_)) => result().elements() == 1,
        _ => false,
    }
}

/// A call that gives its argument back, which a call puts on its own chip.
fn copy(graph: &mut Graph, tensor: TensorId, reader: &Node) -> Node {
    let (info, mut body) = (graph.info(tensor).clone(), Graph::new("copy"));
    body.inputs = vec![Port { name: "".into(), tensor: body.add_tensor(info.clone()) }];
    body.outputs = body.inputs.clone();
    let (inputs, outputs) = ([tensor][..].into(), [graph.add_tensor(info)][..].into());
    Node { kind: Kind::Control(Control::Call(Arc::new(body))), inputs, outputs, origin: reader.origin.clone() }
}
