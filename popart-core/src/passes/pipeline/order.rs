//! The order of a stage's work, in which tensors are held for as short a time as can be.
//!
//! A gradient is added to its sum, and an activation stashed, as soon as it is made. What is restored from a stash, or
//! computed again, waits until it is needed.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::flow::Flow;
use crate::ir::{Graph, Kind, Node, TensorId};
use crate::primitives::Primitive;
use crate::types::{DataType, Origin, TensorInfo};

/// The op under which profiles list the sums of the gradients.
pub(super) const GRADIENT_SUM: &str = "gradient_sum";

#[derive(Clone, Copy, PartialEq)]
enum When {
    /// Just after the last of its operands is made.
    Early,
    AsWritten,
    /// Just before its first reader.
    Late,
}

/// A stash, and the column of it that a stage uses.
type Ring = [TensorId; 2];

/// A stage's nodes, over the tensors of the whole graph.
pub(super) struct Work {
    graph: Graph,
    restores: Vec<Node>,
    nodes: Vec<(Node, When)>,
}

impl Work {
    /// The nodes at these positions, but for those that declare and assign variables.
    pub fn new(flow: &Flow<'_>, positions: &BTreeSet<usize>) -> Self {
        // The additions, and the casts that lead to them.
        let mut summed: FxHashSet<_> = flow.carried.iter().filter(|it| it.is_total).map(|it| it.after).collect();
        let (totals, mut nodes) = (summed.clone(), Vec::new());
        for &position in positions.iter().rev() {
            let mut node = flow.graph.nodes[position].clone();
            let is_total = node.outputs.iter().any(|output| totals.contains(output));
            let is_summed = node.inputs.len() == 1 && node.outputs.iter().any(|output| summed.contains(output));
            let when = match node.kind {
                Kind::Variable(_) | Kind::Assign(_) => continue,
                _ if flow.stages[position].is_none() || flow.is_postponed[position] => When::Late,
                Kind::Primitive(Primitive::Map(_)) if is_total || is_summed => When::Early,
                _ => When::AsWritten,
            };
            if is_total {
                (node.origin.op, node.origin.marks.backward) = (GRADIENT_SUM, true);
            }
            summed.extend(node.inputs.iter().filter(|_| is_total || is_summed));
            // The stage's chip applies instead, since cheap nodes are repeated on chips other than their own.
            node.origin.marks.ipu = None;
            nodes.push((node, when));
        }
        nodes.reverse();
        Self { graph: flow.graph.clone(), restores: Vec::new(), nodes }
    }

    /// New inputs for a stash of this type and shape.
    pub fn ring(&mut self, info: TensorInfo) -> Ring {
        [info, TensorInfo::new(DataType::U32, [])].map(|info| self.graph.add_tensor(info))
    }

    /// Defines a tensor as a stash's column.
    pub fn restore(&mut self, ring: Ring, tensor: TensorId, origin: Origin) {
        let (shape, column) = (self.graph.info(tensor).shape().into(), self.column(tensor));
        self.restores.push(node(Primitive::DynamicSlice { axis: 1, size: 1 }, &ring, column, &origin));
        self.restores.push(node(Primitive::Reshape(shape), &[column], tensor, &origin));
    }

    /// Gives the stash with a tensor in its column.
    pub fn stash(&mut self, [stash, slot]: Ring, tensor: TensorId, origin: Origin) -> TensorId {
        let (column, next) = (self.column(tensor), self.graph.add_tensor(self.graph.info(stash).clone()));
        let reshape = node(Primitive::Reshape(self.graph.info(column).shape().into()), &[tensor], column, &origin);
        let update = node(Primitive::DynamicUpdate { axis: 1 }, &[stash, column, slot], next, &origin);
        self.nodes.extend([(reshape, When::Early), (update, When::Early)]);
        next
    }

    fn column(&mut self, tensor: TensorId) -> TensorId {
        let info = self.graph.info(tensor);
        self.graph.add_tensor(info.with_shape([info.elements(), 1]))
    }

    pub fn in_order(mut self) -> Graph {
        let nodes: Vec<_> = self.restores.into_iter().map(|node| (node, When::Late)).chain(self.nodes).collect();
        // For each tensor, its node's position, and the last node that it waits for among those that stay where they are.
        let (mut makers, mut anchors) = (vec![None; self.graph.tensor_count()], vec![None; self.graph.tensor_count()]);
        let mut order = Vec::new();
        for (position, (node, when)) in nodes.iter().enumerate() {
            let ready = node.inputs.iter().filter_map(|input| anchors[input.index()]).max();
            let anchor = if *when == When::AsWritten { Some(position) } else { ready };
            node.outputs.iter().for_each(|it| (makers[it.index()], anchors[it.index()]) = (Some(position), anchor));
            order.push((*when == When::Late, anchor, position));
        }
        order.sort_unstable();
        let (mut left, mut ordered) = (Vec::from_iter(nodes.into_iter().map(|(node, _)| Some(node))), Vec::new());
        for (.., position) in order {
            // It brings along the late nodes that it needs.
            let (mut pending, mut needed) = (vec![position], Vec::new());
            while let Some(position) = pending.pop() {
                let Some(node) = left[position].take() else { continue };
                pending.extend(node.inputs.iter().filter_map(|input| makers[input.index()]));
                needed.push((position, node));
            }
            needed.sort_unstable_by_key(|(position, _)| *position);
            ordered.extend(needed.into_iter().map(|(_, node)| node));
        }
        self.graph.edit_nodes(|_| ordered);
        self.graph
    }
}

fn node(primitive: Primitive, inputs: &[TensorId], output: TensorId, origin: &Origin) -> Node {
    let (inputs, outputs) = (inputs.into(), [output][..].into());
    Node { kind: Kind::Primitive(primitive), inputs, outputs, origin: origin.clone() }
}
