//! The nodes of all graphs as one list, in which equal tokens stand for equal code.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::prepare::Prepared;
use crate::ir::{Graph, Kind, Node, TensorId};
use crate::primitives::Primitive;
use crate::types::{TensorData, TensorInfo};

/// The value of a constant of one element.
pub(super) fn literal(graph: &Graph, tensor: TensorId) -> Option<&TensorData> {
    match &graph.producer(tensor)?.kind {
        Kind::Constant(data) if data.info().elements() == 1 => Some(data),
        _ => None,
    }
}

/// A node that does work.
pub(super) struct Item<'a> {
    /// The number of its graph.
    pub graph: usize,
    pub node: &'a Node,
    pub operands: Vec<Operand<'a>>,
}

/// What an item reads, seen through views.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    /// The tensor that has the bytes.
    pub root: TensorId,
    /// The item that makes that.
    pub maker: Option<usize>,
    /// The root, in the shape that is read or transposed.
    pub tensor: TensorId,
    pub transpose: Option<&'a Node>,
}

pub(super) struct Sequence<'a> {
    pub graphs: &'a [Prepared],
    pub items: Vec<Item<'a>>,
    /// Each graph's items.
    pub spans: Vec<Range<usize>>,
    /// For each tensor of each graph: its root.
    pub roots: Vec<Vec<TensorId>>,
    /// For each root of each graph: the last item that reads it, or `usize::MAX` if it outlives them all.
    pub last_reads: Vec<Vec<usize>>,
}

impl<'a> Sequence<'a> {
    pub fn of(graphs: &'a [Prepared]) -> Self {
        let mut sequence = Self { graphs, items: vec![], spans: vec![], roots: vec![], last_reads: vec![] };
        graphs.iter().for_each(|graph| sequence.append(graph));
        sequence
    }

    fn append(&mut self, prepared: &'a Prepared) {
        let (graph, start) = (&prepared.graph, self.items.len());
        let mut roots: Vec<_> = graph.tensors().collect();
        let (mut makers, mut last_reads) = (vec![None; roots.len()], vec![0; roots.len()]);
        for node in &graph.nodes {
            match node.kind {
                Kind::Constant(_) | Kind::Variable(_) => last_reads[node.outputs[0].index()] = usize::MAX,
                Kind::Assign(_) => last_reads[roots[node.inputs[0].index()].index()] = usize::MAX,
                _ if prepared.is_view(node) => roots[node.outputs[0].index()] = roots[node.inputs[0].index()],
                _ => {
                    let index = self.items.len();
                    let operand = |&input: &TensorId| {
                        let root = roots[input.index()];
                        let transpose = graph.producer(input).filter(|_| prepared.transposed.contains(&input));
                        last_reads[root.index()] = index.max(last_reads[root.index()]);
                        let tensor = transpose.map_or(input, |node| node.inputs[0]);
                        Operand { root, maker: makers[root.index()], tensor, transpose }
                    };
                    let operands = node.inputs.iter().map(operand).collect();
                    node.outputs.iter().for_each(|output| makers[output.index()] = Some(index));
                    self.items.push(Item { graph: self.spans.len(), node, operands });
                }
            }
        }
        let captured = &graph.inputs[graph.inputs.len() - graph.captures..];
        for port in graph.outputs.iter().chain(captured) {
            last_reads[roots[port.tensor.index()].index()] = usize::MAX;
        }
        self.spans.push(start..self.items.len());
        self.roots.push(roots);
        self.last_reads.push(last_reads);
    }

    /// The graph that an item is in.
    pub fn graph(&self, index: usize) -> &'a Graph {
        &self.graphs[self.items[index].graph].graph
    }

    /// The type and shape of an item's first result.
    pub fn result(&self, index: usize) -> &'a TensorInfo {
        self.graph(index).info(self.items[index].node.outputs[0])
    }

    /// The last item to read a root of the graph that an item is in.
    pub fn last_read(&self, index: usize, root: TensorId) -> usize {
        self.last_reads[self.items[index].graph][root.index()]
    }

    /// Equal numbers for primitives that have the same code, and `None` for what isn't outlined.
    pub fn tokens(&self, decodes: &[bool]) -> Vec<Option<usize>> {
        use Primitive::{DynamicSlice, DynamicUpdate, Gather, Scatter};
        let is_placed = self.items.iter().any(|item| item.node.origin.marks.ipu.is_some());
        #[expect(clippy::mutable_key_type, reason = "a constant's version takes no part in its hash")]
        let mut numbers = FxHashMap::default();
        let token = |(item, &decodes): (&Item<'a>, &bool)| {
            let (graph, marks) = (&self.graphs[item.graph].graph, item.node.origin.marks.for_code());
            let Kind::Primitive(primitive) = &item.node.kind else { return None };
            // A call would copy all of a stash or a table, to use a part of it.
            let uses_part =
                matches!(primitive, DynamicSlice { .. } | DynamicUpdate { .. } | Gather { .. } | Scatter { .. });
            if uses_part && item.operands[0].maker.is_none() {
                return None;
            }
            // The code for 8-bit floats depends on the values of their scales.
            let seen = |it: &Operand<'_>| {
                (graph.info(it.tensor), it.transpose.is_some(), literal(graph, it.root).filter(|_| decodes))
            };
            let operands: SmallVec<[_; 3]> = item.operands.iter().map(seen).collect();
            // With no mark, an op runs wherever its graph does.
            let home = (is_placed && marks.ipu.is_none()).then_some(item.graph);
            let next = numbers.len();
            Some(*numbers.entry((primitive, operands, marks, home)).or_insert(next))
        };
        self.items.iter().zip(decodes).map(token).collect()
    }
}
