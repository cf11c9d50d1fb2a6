//! The maps that get no memory, and are computed again in each vertex that reads them.
//!
//! Those are the maps that are larger than all that they are computed from, such as the `f32`s that follow from an `f16`
//! tensor, and those that only compare and select elements of a tensor that outlives them. A reduction also takes in the
//! functions of one tensor that are computed for it alone, such as a square.

use popart_kernels::map::Formula;
use smallvec::SmallVec;

use super::dataflow::{Dataflow, Node, Op, View};
use crate::devices::ipu::arithmetic::function_rounds;
use crate::primitives::{Function, Primitive};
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
    last_reader: usize,
    needs_memory: bool,
    /// Whether a reduction reads it.
    is_reduced: bool,
    /// The reduction that all of them lead to, if only maps lie between it and that.
    serves: Option<usize>,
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
        is_inlined[id] = node.function().is_some() && is_worth_inlining(flow, id, &body, &demands);
        bodies.push(Some(body));
    }
    bodies.into_iter().zip(is_inlined).map(|(body, is_inlined)| body.filter(|_| !is_inlined)).collect()
}

fn is_needed(node: &Node<'_>, demand: Demand) -> bool {
    demand.readers > 0 || node.is_result || matches!(node.op, Op::Primitive { .. } | Op::Fetch)
}

fn is_worth_inlining(flow: &Dataflow<'_>, id: usize, body: &Body, demands: &[Demand]) -> bool {
    let (node, demand) = (&flow.nodes[id], demands[id]);
    // All readers must see the same value.
    let rounds = |function| function_rounds(function, flow.nodes[node.operands[0].node].info.data_type());
    let varies =
        flow.fusion.is_stochastic && node.info.data_type() == DataType::F16 && node.function().is_some_and(rounds);
    if demand.needs_memory || body.nodes.len() > MAX_REPEATED || (varies && !(demand.is_reduced && demand.readers == 1))
    {
        return false;
    }
    let sources: Vec<_> = union(&Vec::from_iter(body.reads(flow).map(|view| view.node)), &[]);
    let bytes = sources.into_iter().map(|id| flow.nodes[id].info.bytes()).fold(0, usize::saturating_add);
    let only_source = only_source(flow, node, body);
    if bytes < node.info.bytes() {
        return !demand.is_reduced || only_source.is_some();
    }
    use Function::{Abs, Equal, Less, LessEqual, Max, Min, NotEqual, Select};
    let selects = |&id: &usize| {
        matches!(flow.nodes[id].function(), Some(Abs | Equal | Less | LessEqual | Max | Min | NotEqual | Select))
    };
    let outlives = |source: usize| flow.nodes[source].is_result || demands[source].last_reader > demand.last_reader;
    only_source.is_some_and(|source| demand.serves.is_some() || (outlives(source) && body.nodes.iter().all(selects)))
}

/// The one tensor that a map follows from besides scalars, if that holds floats, and no wider ones than the map does.
fn only_source(flow: &Dataflow<'_>, node: &Node<'_>, body: &Body) -> Option<usize> {
    let mut tensors = body.reads(flow).filter(|view| view.is_whole || flow.nodes[view.node].info.elements() > 1);
    let source = tensors.next().filter(|view| view.is_whole)?.node;
    let [from, to] = [&flow.nodes[source], node].map(|node| node.info.data_type());
    let is_narrow = from.is_float() && (!to.is_float() || from.size() <= to.size());
    (is_narrow && tensors.all(|view| view.is_whole && view.node == source)).then_some(source)
}

fn demands(flow: &Dataflow<'_>) -> Vec<Demand> {
    let (mut demands, mut next_set) = (vec![Demand::default(); flow.nodes.len()], None);
    for (id, node) in flow.nodes.iter().enumerate().rev() {
        if !is_needed(node, demands[id]) {
            continue;
        }
        let reduces = matches!(node.primitive(), Some(Primitive::Reduce { .. }));
        next_set = if matches!(node.op, Op::Map(_) | Op::Given(_)) { next_set } else { Some(id) };
        let demand = &mut demands[id];
        demand.needs_memory |= node.is_result || !flow.fusion.maps;
        demand.serves = demand.serves.filter(|&reduction| !demand.needs_memory && next_set == Some(reduction));
        let serves = if reduces { Some(id) } else { demand.serves };
        for operand in &node.operands {
            let (source, demand) = (&flow.nodes[operand.node], &mut demands[operand.node]);
            let takes_maps = node.function().is_some() || (reduces && source.info.data_type().is_float());
            demand.serves = serves.filter(|_| demand.readers == 0 || demand.serves == serves);
            demand.readers += 1;
            demand.last_reader = demand.last_reader.max(id);
            demand.needs_memory |= !(takes_maps && operand.is_whole && node.is_beside(source));
            demand.is_reduced |= reduces;
        }
    }
    demands
}
