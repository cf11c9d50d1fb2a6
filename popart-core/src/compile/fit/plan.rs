//! A set of choices, and the marks that it comes to.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::blocks::Blocks;
use crate::ir::{Graph, Kind, Node, VariableKind};
use crate::types::{Marks, Origin, Source};

/// What is chosen for a block.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Placement {
    pub chip: u16,
    pub recomputes: bool,
    /// Whether its weights are in remote memory.
    pub streams: bool,
}

/// Ops whose products get one share of memory: a line's number in [`Subject`], and a chip.
pub(super) type Products = (usize, u16);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Plan {
    pub blocks: Vec<Placement>,
    pub remote_state: bool,
    /// Memory proportions in percent, where they aren't the default.
    pub proportions: BTreeMap<Products, u8>,
}

/// The model's graph, with the parts that choices are made for.
pub(super) struct Subject<'a> {
    pub graph: &'a Graph,
    pub blocks: Blocks,
    pub chips: usize,
    /// A number for each node, which those of one line of Rust share, and so do a file's nodes that are alike. Layers
    /// that share code then go on doing so, and a loop's body can take the marks.
    pub lines: Vec<usize>,
}

impl<'a> Subject<'a> {
    pub fn new(graph: &'a Graph, chips: usize, is_pipelined: bool) -> Self {
        let mut numbers = FxHashMap::default();
        let line = |node: &Node| {
            let key = match node.origin.source {
                Source::Code(at) => (at.file(), at.line(), Vec::new()),
                _ => (node.origin.op, 0, graph.infos(&node.inputs)),
            };
            let next = numbers.len();
            *numbers.entry(key).or_insert(next)
        };
        Self {
            graph,
            blocks: Blocks::new(graph, chips, is_pipelined),
            chips,
            lines: graph.nodes.iter().map(line).collect(),
        }
    }

    /// The graph with a plan's marks, wherever it has none of its own.
    pub fn marked(&self, plan: &Plan) -> Graph {
        let mut graph = self.graph.clone();
        for (position, node) in graph.nodes.iter_mut().enumerate() {
            let Some(block) = self.blocks.of_node[position] else { continue };
            let Placement { chip, recomputes, streams } = plan.blocks[block];
            let proportion = plan.proportions.get(&(self.lines[position], chip));
            node.origin.marks = node.origin.marks.within(Marks {
                ipu: (self.chips > 1).then_some(chip),
                // Users' blocks are numbered from zero.
                recompute: recomputes.then_some(u32::MAX - self.blocks.list[block].segment as u32),
                remote: streams && matches!(&node.kind, Kind::Variable(it) if it.kind != VariableKind::Random),
                memory_proportion: proportion.map(|&percent| (f32::from(percent) / 100.0).to_bits()),
                ..Marks::default()
            });
        }
        graph
    }

    /// The same, with each node's block and line in place of its layer. All that is made from a node inherits that.
    pub fn labelled(&self, plan: &Plan) -> Graph {
        let mut graph = self.marked(plan);
        for ((node, block), line) in graph.nodes.iter_mut().zip(&self.blocks.of_node).zip(&self.lines) {
            node.origin.layer = block.map(|block| format!("{block} {line}").into());
        }
        graph
    }
}

/// The block and the line that [`Subject::labelled`] has put in a layer's place.
pub(super) fn label(layer: &str) -> Option<(usize, usize)> {
    let (block, line) = layer.split_once(' ')?;
    block.parse().ok().zip(line.parse().ok())
}

pub(super) fn label_of(origin: &Origin) -> Option<(usize, usize)> {
    label(origin.layer.as_deref()?)
}
