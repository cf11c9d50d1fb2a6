//! The kernel of a group of nodes.

use std::sync::Arc;

use popart_kernels::map::{Formula, Map, Value};
use popart_kernels::reduce::Reduce;

use super::anchored;
use super::flow::{Flow, NodeId, Op, View};
use crate::primitives::Primitive;
use crate::primitives::kernels::{Assemble, plain};
use crate::program::Kernel;

/// A kernel, and the nodes whose buffers it reads and writes.
pub struct Fused {
    pub kernel: Arc<dyn Kernel>,
    pub reads: Vec<NodeId>,
    pub writes: Vec<NodeId>,
}

/// The kernel of a scheduled group.
pub fn fuse(flow: &Flow<'_>, members: &[NodeId], uses: &[usize]) -> Fused {
    let inner_uses = |id| members.iter().flat_map(|&member| &flow[member].operands).filter(|x| x.node == id).count();
    let outputs: Vec<_> = members.iter().copied().filter(|&id| uses[id.0] > inner_uses(id)).collect();
    match members.iter().find(|&&member| flow[member].is_anchor()) {
        Some(&anchor) => anchored::fuse(flow, anchor, members, outputs, uses),
        None => unanchored(flow, members, outputs),
    }
}

/// The kernel of some maps, or of maps and their reduction, or of one other node, with no epilogue.
pub fn unanchored(flow: &Flow<'_>, members: &[NodeId], writes: Vec<NodeId>) -> Fused {
    let (&last, others) = members.split_last().expect("a group has members");
    let node = &flow[last];
    let operands = || node.operands.iter().map(|operand| operand.node).collect();
    let (kernel, reads): (Arc<dyn Kernel>, _) = match &node.op {
        Op::Primitive(Primitive::Map(_)) => {
            let mut maps = Maps::new(flow, node.info.elements());
            maps.apply(members);
            writes.iter().for_each(|&id| maps.output(id));
            (Arc::new(Map::new(maps.formula)), maps.reads)
        }
        Op::Primitive(Primitive::Reduce { reduction, axes }) => {
            let (x, mut maps) = (&node.operands[0], Maps::new(flow, node.operands[0].layout.count()));
            maps.apply(others);
            let value = maps.operand(x);
            (Arc::new(Reduce::new(*reduction, maps.formula, value, &x.layout.shape(), axes)), maps.reads)
        }
        Op::Primitive(copy @ (Primitive::Reshape(_) | Primitive::Concat { .. } | Primitive::Pad(_))) => {
            let layouts: Vec<_> = node.operands.iter().map(|operand| operand.layout.clone()).collect();
            (Arc::new(Assemble::new(copy, &layouts, &node.info)), operands())
        }
        Op::Primitive(primitive) => {
            let infos: Vec<_> = node.operands.iter().map(|operand| flow.info(operand)).collect();
            (plain(primitive, &infos, &node.info, flow.pool), operands())
        }
        Op::Kernel { kernel, .. } => (kernel.clone(), operands()),
        Op::Given(..) | Op::Product(_) | Op::Convolution(_) => {
            unreachable!("the node has no kernel of its own")
        }
    };
    Fused { kernel, reads, writes }
}

/// A formula that is being written from map nodes.
pub struct Maps<'a> {
    flow: &'a Flow<'a>,
    pub formula: Formula,
    /// The node behind each of the formula's inputs.
    pub reads: Vec<NodeId>,
    computed: Vec<(NodeId, Value)>,
    inputs: Vec<(View, Value)>,
}

impl<'a> Maps<'a> {
    pub fn new(flow: &'a Flow<'a>, length: usize) -> Self {
        let formula = Formula::new(length, flow.pool.isa());
        Self { flow, formula, reads: Vec::new(), computed: Vec::new(), inputs: Vec::new() }
    }

    /// Makes a node the formula's block.
    pub fn start_from(&mut self, id: NodeId) {
        self.computed.push((id, self.formula.root(self.flow[id].info.data_type())));
    }

    /// Adds maps, each after those that it reads.
    pub fn apply(&mut self, maps: &[NodeId]) {
        for &id in maps {
            let node = &self.flow[id];
            let operands: Vec<_> = node.operands.iter().map(|operand| self.operand(operand)).collect();
            self.computed.push((id, self.formula.apply(node.function().expect("the node is a map"), &operands)));
        }
    }

    /// The value of a node that has been added.
    pub fn value(&self, id: NodeId) -> Option<Value> {
        self.computed.iter().find(|(node, _)| *node == id).map(|&(_, value)| value)
    }

    /// Makes a node that has been added the next output.
    pub fn output(&mut self, id: NodeId) {
        self.formula.output(self.value(id).expect("an output is computed"));
    }

    fn operand(&mut self, view: &View) -> Value {
        let (view, data_type) = (view.merged(), self.flow.data_type(view));
        let known = self.value(view.node).or_else(|| Some(self.inputs.iter().find(|(input, _)| *input == view)?.1));
        known.or_else(|| Some(self.formula.constant(data_type, self.flow.element(&view)?))).unwrap_or_else(|| {
            let value = self.formula.input(data_type, &view.layout);
            self.reads.push(view.node);
            self.inputs.push((view, value));
            value
        })
    }
}
