//! What the compute set of a group computes, reads and is credited to.

use std::sync::Arc;

use super::dataflow::{Dataflow, Op, View};
use super::groups::Group;
use crate::devices::ipu::arithmetic::Problem;
use crate::devices::ipu::costs;
use crate::primitives::Primitive;
use crate::program::{Computation, Formula, Operation, Strided, Term};
use crate::types::{Origin, TensorInfo};

pub struct ComputeSet<'a> {
    pub problem: Problem,
    /// The nodes that it reads, each with the shape under which it sees all of its elements.
    pub reads: Vec<(usize, TensorInfo)>,
    /// The op whose functions take the longest.
    pub origin: &'a Origin,
    /// All of its ops, if there are several.
    pub fused: Vec<Origin>,
}

impl<'a> ComputeSet<'a> {
    pub fn new(flow: &Dataflow<'a>, Group { nodes, outputs }: &Group) -> Self {
        let last = &flow.nodes[nodes[nodes.len() - 1]];
        let (mut transposed, mut decoding) = ([false; 2], None);
        let (computation, reads) = match &last.op {
            Op::Primitive { primitive, transposed: swaps, decoding: own } if nodes.len() == 1 => {
                (transposed, decoding) = (*swaps, own.clone());
                let reads = Vec::from_iter(last.operands.iter().map(|view| (view.node, flow.info(view))));
                let operands = reads.iter().take(if own.is_some() { 2 } else { reads.len() });
                let infos = Vec::from_iter(operands.map(|(_, info)| info.clone()));
                let mut computation = Computation::plain(primitive, &infos, &last.info);
                for (view, _) in computation.views.iter_mut().zip(swaps).filter(|(_, swaps)| **swaps) {
                    let rank = view.layout.axes.len();
                    view.layout.axes.swap(rank - 2, rank - 1);
                }
                (computation, reads)
            }
            _ => {
                let (operation, result, (formula, views)) = match nodes.iter().find(|&&id| flow.nodes[id].is_random()) {
                    _ if matches!(last.op, Op::Copy) => {
                        let reshape = Operation::Primitive(Primitive::Reshape(last.info.shape().into()));
                        (reshape, &last.info, (Formula::default(), vec![&last.operands[0]]))
                    }
                    _ if let Some(Primitive::Reduce { reduction, axes }) = last.primitive() => {
                        let (operand, maps) = (&last.operands[0], &nodes[..nodes.len() - 1]);
                        let shape = operand.layout.shape()[..].into();
                        let reduce = Operation::Reduce { reduction: *reduction, shape, axes: axes.clone() };
                        (reduce, &last.info, formula(flow, maps, &[operand.node]))
                    }
                    Some(&random) => {
                        let draw = Primitive::RandomBits(flow.nodes[random].info.shape().into());
                        (Operation::Primitive(draw), &flow.nodes[random].info, formula(flow, nodes, outputs))
                    }
                    None => (Operation::Map, &flow.nodes[outputs[0]].info, formula(flow, nodes, outputs)),
                };
                let source = |view: &View| &flow.nodes[view.node].info;
                let strided =
                    |view: &&View| Strided { data_type: source(view).data_type(), layout: view.layout.clone() };
                let plain = Computation::new(operation, views.iter().map(strided).collect(), result.clone());
                // A map is spread over the tiles by the shape in which it sees a whole operand.
                let read =
                    |view: &&View| (view.node, if view.is_whole { flow.info(view) } else { source(view).clone() });
                (Computation { formula, ..plain }, views.iter().map(read).collect())
            }
        };
        let (origin, fused) = credit(flow, nodes);
        let (partials, memory_proportion) = (origin.marks.partials, origin.marks.memory_proportion);
        let problem = Problem { computation: Arc::new(computation), transposed, decoding, partials, memory_proportion };
        Self { problem, reads, origin, fused }
    }
}

/// The formula of some nodes, and the views that it reads. A key for random bits is the first of those.
fn formula<'a>(flow: &'a Dataflow<'_>, nodes: &[usize], outputs: &[usize]) -> (Formula, Vec<&'a View>) {
    let keys = nodes.iter().map(|&id| &flow.nodes[id]).filter(|node| node.is_random()).map(|node| &node.operands[0]);
    let (mut views, mut terms, mut computed) = (Vec::from_iter(keys), Vec::new(), Vec::new());
    let term_of = |computed: &[usize], node| nodes.binary_search(&node).ok().map(|index| computed[index]);
    for node in nodes.iter().map(|&id| &flow.nodes[id]) {
        let mut operand = |view: &'a View| {
            let is_same =
                |it: &View| it.node == view.node && (it.is_whole && view.is_whole || it.layout == view.layout);
            let read = || terms.iter().position(|term| matches!(*term, Term::Read(read) if is_same(views[read])));
            term_of(&computed, view.node).or_else(read).unwrap_or_else(|| {
                views.push(view);
                terms.push(Term::Read(views.len() - 1));
                terms.len() - 1
            })
        };
        let term = match node.function() {
            Some(function) => Term::Apply(function, node.operands.iter().map(&mut operand).collect()),
            None => Term::Root,
        };
        terms.push(term);
        computed.push(terms.len() - 1);
    }
    let outputs = outputs.iter().map(|&id| term_of(&computed, id).expect("an output is computed")).collect();
    (Formula { terms, outputs }, views)
}

fn credit<'a>(flow: &Dataflow<'a>, nodes: &[usize]) -> (&'a Origin, Vec<Origin>) {
    // Enough elements for a loop's set-up not to count.
    const ELEMENTS: usize = 1 << 16;
    let mut shares = Vec::<(&Origin, u64)>::new();
    for node in nodes.iter().map(|&id| &flow.nodes[id]) {
        let data_type = flow.nodes[node.operands[node.operands.len() - 1].node].info.data_type();
        let cycles = costs::map(node.function().as_slice(), data_type, 1, ELEMENTS);
        match shares.iter_mut().rfind(|(known, _)| *known == node.origin) {
            Some((_, sum)) => *sum += cycles,
            None => shares.push((node.origin, cycles)),
        }
    }
    let last = &flow.nodes[nodes[nodes.len() - 1]];
    // What a backward pass repeats of the forward pass is the backward pass's cost.
    let candidates = shares.iter().filter(|(origin, _)| origin.marks.backward == last.origin.marks.backward);
    let main = candidates.max_by_key(|(_, cycles)| cycles).filter(|_| last.function().is_some());
    let fused = shares.iter().filter(|_| shares.len() > 1).map(|&(origin, _)| origin.clone());
    (main.map_or(last.origin, |&(origin, _)| origin), fused.collect())
}
