//! The maps that get no memory, and are computed again in each vertex that reads them.
//!
//! Those are the maps that are larger than all that they are computed from, such as the `f32`s that follow from an `f16`
//! tensor. A reduction also takes in a widening cast and a square, as PopLibs' do.

use popart_kernels::map::Formula;
use smallvec::SmallVec;

use super::dataflow::{Dataflow, Node, Op, View};
use crate::devices::ipu::arithmetic::function_rounds;
use crate::primitives::{Function, Primitive, Reduction};
use crate::types::{DataType, Dims};

/// The most functions that are repeated for one value. It leaves room in a vertex for what reads it.
const MAX_REPEATED: usize = Formula::MAX_FUSED_OPS / 2;

/// The nodes that one vertex computes.
#[derive(Clone, Default)]
pub struct Body {
    /// In order.
    pub nodes: SmallVec<[usize; 8]>,
    /// The sizes of the rows at whose ends an operand's elements stop being evenly spaced, from the least.
    rows: Dims,
}

impl Body {
    fn of(flow: &Dataflow<'_>, id: usize) -> Self {
        let mut rows = Dims::new();
        for operand in flow.nodes[id].operands.iter().filter(|operand| !operand.is_whole) {
            let (merged, mut row) = (operand.layout.merged(), 1);
            for axis in merged.axes[1..].iter().rev() {
                row *= axis.length;
                rows.push(row);
            }
        }
        Self::default().with(&Self { nodes: SmallVec::from_slice(&[id]), rows })
    }

    pub fn with(&self, other: &Self) -> Self {
        Self { nodes: union(&self.nodes, &other.nodes), rows: union(&self.rows, &other.rows) }
    }

    /// The views that it reads from memory.
    pub fn reads<'a>(&'a self, flow: &'a Dataflow<'_>) -> impl Iterator<Item = &'a View> {
        let operands = self.nodes.iter().flat_map(|&id| &flow.nodes[id].operands);
        operands.filter(|operand| self.nodes.binary_search(&operand.node).is_err())
    }

    /// Whether it is small enough for a vertex, and one nest of loops steps evenly through all of its operands.
    pub fn fits(&self, flow: &Dataflow<'_>) -> bool {
        self.nodes.len() <= Formula::MAX_FUSED_OPS
            && self.rows.windows(2).all(|pair| pair[1].is_multiple_of(pair[0]))
            && self.nodes.iter().filter(|&&id| flow.nodes[id].is_random()).count() <= 1
            && self.reads(flow).count() <= Formula::MAX_FUSED_OPS
    }
}

fn union<C: Extend<usize> + Default>(first: &[usize], second: &[usize]) -> C {
    let mut all = [first, second].concat();
    all.sort_unstable();
    all.dedup();
    let mut union = C::default();
    union.extend(all);
    union
}

/// What a node's readers can do without its memory.
#[derive(Clone, Copy, Default)]
struct Demand {
    readers: usize,
    needs_memory: bool,
    feeds_reduction: bool,
}

/// For each node that runs, itself and the maps that are inlined into it.
pub fn bodies(flow: &Dataflow<'_>) -> Vec<Option<Body>> {
    let demands = demands(flow);
    let (mut bodies, mut is_inlined) = (Vec::<Option<Body>>::new(), vec![false; flow.nodes.len()]);
    for (id, node) in flow.nodes.iter().enumerate() {
        if matches!(node.op, Op::Given(_)) || !is_needed(node, demands[id]) {
            bodies.push(None);
            continue;
        }
        let own = Body::of(flow, id);
        let inlined = node.operands.iter().filter(|operand| is_inlined[operand.node]);
        let mut body = inlined.flat_map(|operand| &bodies[operand.node]).fold(own.clone(), |body, it| body.with(it));
        if body.nodes.len() > 1 && !body.fits(flow) {
            node.operands.iter().for_each(|operand| is_inlined[operand.node] = false);
            body = own;
        }
        let Demand { needs_memory, feeds_reduction, .. } = demands[id];
        is_inlined[id] =
            node.function().is_some() && !needs_memory && (feeds_reduction || is_worth_repeating(flow, node, &body));
        bodies.push(Some(body));
    }
    bodies.into_iter().zip(is_inlined).map(|(body, is_inlined)| body.filter(|_| !is_inlined)).collect()
}

fn is_needed(node: &Node<'_>, demand: Demand) -> bool {
    demand.readers > 0 || node.is_result || matches!(node.op, Op::Primitive { .. } | Op::Fetch)
}

fn is_worth_repeating(flow: &Dataflow<'_>, node: &Node<'_>, body: &Body) -> bool {
    // All readers must see the same value.
    let rounds = |function| function_rounds(function, flow.nodes[node.operands[0].node].info.data_type());
    if flow.fusion.is_stochastic && node.info.data_type() == DataType::F16 && node.function().is_some_and(rounds) {
        return false;
    }
    let sources: Vec<_> = union(&Vec::from_iter(body.reads(flow).map(|view| view.node)), &[]);
    let bytes = sources.into_iter().map(|id| flow.nodes[id].info.bytes()).fold(0, usize::saturating_add);
    body.nodes.len() <= MAX_REPEATED && bytes < node.info.bytes()
}

fn demands(flow: &Dataflow<'_>) -> Vec<Demand> {
    let mut demands = vec![Demand::default(); flow.nodes.len()];
    for (id, node) in flow.nodes.iter().enumerate().rev() {
        let is_square = squares(node);
        let Demand { readers, needs_memory, feeds_reduction } = &mut demands[id];
        *needs_memory |= node.is_result || !flow.fusion.maps;
        // A square that others read too isn't computed again.
        *needs_memory |= *feeds_reduction && is_square && *readers > 1;
        let is_reduced = *feeds_reduction && !*needs_memory;
        if !is_needed(node, demands[id]) {
            continue;
        }
        for operand in &node.operands {
            let source = &flow.nodes[operand.node];
            let (is_inlinable, feeds_reduction) = match node.primitive() {
                Some(Primitive::Reduce { reduction, .. }) => {
                    (widens(flow, source) || (*reduction == Reduction::Sum && squares(source)), true)
                }
                _ if is_reduced => (is_square && widens(flow, source), true),
                _ => (node.function().is_some(), false),
            };
            let demand = &mut demands[operand.node];
            demand.readers += 1;
            demand.needs_memory |= !(is_inlinable && operand.is_whole && node.is_beside(source));
            demand.feeds_reduction |= feeds_reduction;
        }
    }
    demands
}

fn widens(flow: &Dataflow<'_>, node: &Node<'_>) -> bool {
    node.function() == Some(Function::Cast(DataType::F32))
        && node.operands[0].is_whole
        && flow.nodes[node.operands[0].node].info.data_type().is_half()
}

fn squares(node: &Node<'_>) -> bool {
    node.function() == Some(Function::Mul) && node.operands[0].is_whole && node.operands[0] == node.operands[1]
}
