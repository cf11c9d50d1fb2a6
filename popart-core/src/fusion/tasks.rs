//! The computation of a group of nodes.

use popart_kernels::Layout;

use super::graph::{FusionGraph, Node, NodeId, Op, View};
use crate::primitives::{Function, Primitive, Real};
use crate::program::{Computation, Epilogue, Formula, Operation, Term};
use crate::types::DataType;

/// A computation, and the nodes whose buffers it reads and writes.
pub struct Fused {
    pub computation: Computation,
    pub reads: Vec<NodeId>,
    pub writes: Vec<NodeId>,
}

/// The computation of a scheduled group, whose `outputs` are needed elsewhere. `uses` counts each node's readers.
pub fn fuse(graph: &FusionGraph<'_>, members: &[NodeId], outputs: Vec<NodeId>, uses: &[usize]) -> Fused {
    let main = main_member(graph, members);
    let (node, mut fuser) =
        (&graph[main], Fuser { graph, reads: Vec::new(), formula: Formula::default(), terms: Vec::new() });
    let Op::Compute(operation) = &node.op else { unreachable!("a task computes its nodes") };
    let mut maps: Vec<_> = members.iter().copied().filter(|&member| graph[member].function().is_some()).collect();
    let (mut epilogue, mut writes) = (Epilogue::default(), outputs);
    let operation = match operation {
        Operation::Primitive(Primitive::Map(_)) => {
            fuser.apply(&maps);
            fuser.output(&writes);
            Operation::Map
        }
        Operation::Primitive(Primitive::Reduce { reduction, axes }) => {
            fuser.apply(&maps);
            fuser.formula.outputs = vec![fuser.operand(&node.operands[0])];
            let shape = node.operands[0].layout.shape()[..].into();
            Operation::Reduce { reduction: *reduction, shape, axes: axes.clone() }
        }
        _ => {
            fuser.reads.extend(node.operands.iter().cloned());
            // The epilogue takes maps for as long as each is the only reader of the one before.
            let mut last = main;
            while node.has_epilogue()
                && node.info.data_type() == DataType::F32
                && uses[last.0] == 1
                && let Some(place) = maps.iter().position(|&map| graph[map].operands.iter().any(|x| x.node == last))
                && let Some(other) = graph[maps[place]].operands.iter().find(|x| !members.contains(&x.node))
                && fuser.extend_epilogue(&mut epilogue, node, graph[maps[place]].function(), other)
            {
                last = maps.remove(place);
            }
            if !maps.is_empty() {
                writes = fuser.apply_after(last, &maps, writes);
            }
            operation.clone()
        }
    };
    let Fuser { reads, formula, .. } = fuser;
    let views = reads.iter().map(|view| graph.strided(view)).collect();
    let computation = Computation { operation, views, result: node.info.clone(), epilogue, formula };
    Fused { computation, reads: reads.iter().map(|view| view.node).collect(), writes }
}

/// The member that a task is known by: its root, or else its last.
pub fn main_member(graph: &FusionGraph<'_>, members: &[NodeId]) -> NodeId {
    members.iter().copied().find(|&member| graph[member].is_root()).unwrap_or(members[members.len() - 1])
}

/// A computation that is being written.
struct Fuser<'a> {
    graph: &'a FusionGraph<'a>,
    reads: Vec<View>,
    formula: Formula,
    /// The nodes that the formula computes, each with its term.
    terms: Vec<(NodeId, usize)>,
}

impl Fuser<'_> {
    /// Adds maps, each after those that it reads.
    fn apply(&mut self, maps: &[NodeId]) {
        for &id in maps {
            let node = &self.graph[id];
            let operands = node.operands.iter().map(|operand| self.operand(operand)).collect();
            let term = self.push(Term::Apply(node.function().expect("the node is a map"), operands));
            self.terms.push((id, term));
        }
    }

    /// Adds maps that follow a root, and gives the task's writes, of which the first is where the root's result goes.
    ///
    /// An output replaces that result, unless it is needed too, or the maps may be updating a variable in place.
    fn apply_after(&mut self, root: NodeId, maps: &[NodeId], mut outputs: Vec<NodeId>) -> Vec<NodeId> {
        let (graph, first_read, term) = (self.graph, self.reads.len(), self.push(Term::Root));
        self.terms.push((root, term));
        self.apply(maps);
        let extent = |id: NodeId| (graph[id].info.elements(), graph[id].info.data_type().size());
        let is_like = |id: NodeId| extent(id) == extent(root);
        let may_update = |read: &View| is_like(read.node) && !graph[read.node].is_computed() && !graph.is_fixed(read);
        let updates = self.reads[first_read..].iter().any(may_update);
        let place = outputs.iter().position(|&id| id == root);
        let place = place.or_else(|| outputs.iter().position(|&id| is_like(id) && !updates));
        let first = place.map_or(root, |place| outputs.remove(place));
        outputs.insert(0, first);
        self.output(&outputs);
        outputs
    }

    fn output(&mut self, nodes: &[NodeId]) {
        self.formula.outputs = nodes.iter().map(|&id| self.term(id).expect("an output is computed")).collect();
    }

    fn term(&self, id: NodeId) -> Option<usize> {
        self.terms.iter().find(|(node, _)| *node == id).map(|&(_, term)| term)
    }

    fn push(&mut self, term: Term) -> usize {
        self.formula.terms.push(term);
        self.formula.terms.len() - 1
    }

    /// The term of a map's operand. Elements that are read twice in the same order have one read.
    fn operand(&mut self, view: &View) -> usize {
        let merged = view.merged();
        let is_same = |term: &Term| matches!(*term, Term::Read(read) if self.reads[read].node == view.node && self.reads[read].merged() == merged);
        if let Some(term) = self.term(view.node).or_else(|| self.formula.terms.iter().position(is_same)) {
            return term;
        }
        if let Some(element) = self.graph.element(view) {
            return self.push(Term::Constant(self.graph.data_type(view), element.into()));
        }
        let read = self.read(view);
        self.push(Term::Read(read))
    }

    fn read(&mut self, view: &View) -> usize {
        self.reads.push(view.clone());
        self.reads.len() - 1
    }

    /// Has the epilogue apply a function of the result so far and `other`, if it can.
    fn extend_epilogue(
        &mut self,
        epilogue: &mut Epilogue,
        root: &Node,
        function: Option<Function>,
        other: &View,
    ) -> bool {
        let (graph, shape) = (self.graph, root.info.shape());
        // A bias has an element for each filter, and those are the last axis unless the images are planar.
        let axis = if matches!(root.op, Op::Compute(Operation::Planar(..))) { 1 } else { shape.len() - 1 };
        let (columns, along) = (&shape[axis..=axis], [&[shape[axis]], &vec![1; shape.len() - 1 - axis][..]].concat());
        let is_bias = graph[other.node].info.elements() == columns[0]
            && other.layout.merged() == Layout::contiguous(&along).broadcast(shape).merged();
        let limit = graph.number(other).filter(|limit| !limit.is_nan());
        let clamp = |low, high| Some([low, high].map(Real::new));
        match (function, epilogue.clamp.map(|clamp| clamp.map(Real::get)), limit) {
            (Some(Function::Add), None, _) if epilogue.bias.is_none() && is_bias => {
                epilogue.bias = Some(self.read(&View { node: other.node, layout: Layout::contiguous(columns) }))
            }
            (Some(Function::Add), None, _) if epilogue.addend.is_none() && graph.is_whole(other) => {
                epilogue.addend = Some(self.read(other))
            }
            (Some(Function::Max), None, Some(low)) => epilogue.clamp = clamp(low, f64::INFINITY),
            (Some(Function::Min), None, Some(high)) => epilogue.clamp = clamp(f64::NEG_INFINITY, high),
            (Some(Function::Min), Some([low, f64::INFINITY]), Some(high)) if low <= high => {
                epilogue.clamp = clamp(low, high)
            }
            _ => return false,
        }
        true
    }
}
