//! Counting the multiply-adds of a graph by layer. Ops count as their expansions do, so no op has a rule of its own.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::{Control, Graph, Kind, Node};
use crate::passes::{differentiate, expand, prune};
use crate::primitives::Primitive;
use crate::trace::{Expansion, LayerKernels};
use crate::types::Result;

/// The multiply-adds of each layer, without those of the layers inside it. No count is 0.
type Counts = BTreeMap<Option<Arc<str>>, u64>;

/// A graph's counts, and whether any of them depends on data.
pub(super) fn multiply_adds(graph: &Graph, training: bool) -> Result<(Counts, bool)> {
    // Spelling attention out would make its masks.
    let kernels = LayerKernels { attention: true, recurrence: false };
    let graph = prune(expand(&differentiate(graph.clone(), training)?, training, Expansion::All, kernels)?);
    let mut counter = Counter::default();
    Ok((counter.graph(&graph), counter.guesses))
}

/// The layer of a subgraph's node, under a node that runs the subgraph. One that was written elsewhere works for its caller.
pub(super) fn within<'a>(inner: &'a Option<Arc<str>>, outer: &'a Option<Arc<str>>) -> &'a Option<Arc<str>> {
    let Some(caller) = outer else { return inner };
    let is_inside = inner.as_ref().and_then(|it| it.strip_prefix(&**caller)).is_some_and(|rest| rest.starts_with('.'));
    if is_inside { inner } else { outer }
}

#[derive(Default)]
struct Counter {
    /// Each subgraph is counted once, however many nodes run it.
    subgraphs: FxHashMap<*const Graph, Rc<Counts>>,
    guesses: bool,
}

impl Counter {
    fn graph(&mut self, graph: &Graph) -> Counts {
        let mut counts = Counts::new();
        let mut add = |layer: &Option<Arc<str>>, count: u64| {
            if count > 0 {
                let sum = counts.entry(layer.clone()).or_default();
                *sum = sum.saturating_add(count);
            }
        };
        for node in &graph.nodes {
            match &node.kind {
                Kind::Primitive(primitive) => add(&node.origin.layer, of_primitive(primitive, node, graph)),
                Kind::Control(control) => {
                    let (bodies, is_known) = match (control, node.inputs.first().and_then(|&it| graph.producer(it))) {
                        (Control::If(branches), Some(Node { kind: Kind::Constant(holds), .. })) => {
                            (std::slice::from_ref(&branches[usize::from(holds.bytes()[0] == 0)]), true)
                        }
                        _ => (control.graphs(), matches!(control, Control::Call(_) | Control::Repeat(..))),
                    };
                    let bodies = bodies.iter().map(|body| self.subgraph(body));
                    let costliest = bodies.max_by_key(|it| it.values().map(|&count| u128::from(count)).sum::<u128>());
                    let rounds = if let Control::Repeat(rounds, _) = control { *rounds as u64 } else { 1 };
                    for (layer, count) in costliest.iter().flat_map(|counts| counts.iter()) {
                        self.guesses |= !is_known;
                        add(within(layer, &node.origin.layer), count.saturating_mul(rounds));
                    }
                }
                _ => {}
            }
        }
        counts
    }

    fn subgraph(&mut self, graph: &Arc<Graph>) -> Rc<Counts> {
        if let Some(known) = self.subgraphs.get(&Arc::as_ptr(graph)) {
            return known.clone();
        }
        let counts = Rc::new(self.graph(graph));
        self.subgraphs.insert(Arc::as_ptr(graph), counts.clone());
        counts
    }
}

/// Padding and masked scores count too.
fn of_primitive(primitive: &Primitive, node: &Node, graph: &Graph) -> u64 {
    let (operand, result) = (|at: usize| graph.info(node.inputs[at]), graph.info(node.outputs[0]));
    let from_end = |at: usize, back: usize| operand(at).shape()[operand(at).rank() - 1 - back];
    let one_filter = |shape: &[usize]| shape[1..].iter().copied().fold(1, usize::saturating_mul);
    let (sums, terms) = match primitive {
        Primitive::MatMul => (result.elements(), from_end(0, 0)),
        Primitive::Conv { .. } => (result.elements(), one_filter(operand(1).shape())),
        Primitive::ConvTranspose { .. } => (operand(0).elements(), one_filter(operand(1).shape())),
        Primitive::ConvWeights { .. } => (operand(1).elements(), one_filter(result.shape())),
        Primitive::Attention { .. } => (operand(0).elements().saturating_add(result.elements()), from_end(1, 1)),
        _ => return 0,
    };
    (sums as u64).saturating_mul(terms as u64)
}
