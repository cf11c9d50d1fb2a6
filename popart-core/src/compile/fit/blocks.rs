//! Cuts a model's graph into the blocks that get a chip, and groups those into the segments that are recomputed.
//!
//! A stretch is bisected until it is small, at the outermost change of layer and where few bytes are live. So blocks are
//! whole layers wherever those are small enough, and users can put the same marks on them.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::ir::{Graph, Kind, Node};
use crate::types::Origin;

/// No block should have more than this fraction of a chip's part of the model, or of a quarter of the model.
const BLOCKS_PER_CHIP: usize = 3;
/// Whole layers stay apart down to this fraction of that size, since they balance chips better at no cost.
const FINER: usize = 8;

/// The depth of a cut within a layer.
pub(super) const SAME_LAYER: usize = usize::MAX;

pub(super) struct Block {
    /// The origins of its first op and its last.
    pub ends: [Origin; 2],
    /// At its start and its end, how many parts of a layer's name it shares with its neighbour, or [`SAME_LAYER`].
    pub depths: [usize; 2],
    /// Its segment's first block. What a segment starts from is kept, so that is a layer's input or a narrow cut.
    pub segment: usize,
    /// The chip that the user has given it, or one of its weights.
    pub chip: Option<u16>,
    /// Whether the user has it recomputed.
    pub is_recomputed: bool,
    /// The bytes that are live where it starts.
    pub cut: usize,
}

pub(super) struct Blocks {
    pub list: Vec<Block>,
    /// Each node's block. What doesn't depend on the inputs, such as a weight, goes with its first reader.
    pub of_node: Vec<Option<usize>>,
    /// The last block, if there is one, that shares a large weight with the first and with few others.
    pub tail: Option<usize>,
}

impl Blocks {
    pub fn new(graph: &Graph, chips: usize, is_pipelined: bool) -> Self {
        let ops = Ops::of(graph);
        let is_joined = if is_pipelined { ops.within_updates(graph) } else { vec![false; ops.nodes.len()] };
        let ranges = ops.split(ops.bytes[ops.nodes.len()] / (BLOCKS_PER_CHIP * chips.max(4)), &is_joined);
        let mut of_node = vec![None; graph.nodes.len()];
        for (block, range) in ranges.iter().enumerate() {
            ops.positions[range.clone()].iter().for_each(|&position| of_node[position] = Some(block));
        }
        // Going backwards, each node has met all its readers before it is visited.
        let mut readers = vec![None::<[usize; 2]>; graph.nodes.len()];
        for (position, node) in graph.nodes.iter().enumerate().rev() {
            let own = of_node[position].map(|block| [block; 2]);
            let Some([first, last]) = own.or(readers[position]) else { continue };
            of_node[position] = Some(first);
            for source in node.inputs.iter().filter_map(|&input| graph.position(input)) {
                let span = readers[source].get_or_insert([first, last]);
                *span = [span[0].min(first), span[1].max(last)];
            }
        }

        let mut list = ops.blocks(&ranges);
        for (node, block) in graph.nodes.iter().zip(&of_node) {
            if let Some(block) = block.map(|block| &mut list[block]) {
                block.chip = block.chip.or(node.origin.marks.ipu);
            }
        }
        let tied = graph.nodes.iter().zip(&readers).filter_map(|(node, readers)| match (&node.kind, *readers) {
            (Kind::Variable(it), Some([0, last])) if last > 0 && it.info.rank() > 1 => Some((it.info.bytes(), last)),
            _ => None,
        });
        let tail = tied.max().map(|(_, last)| last).filter(|&last| 2 * last >= list.len());
        Self { list, of_node, tail }
    }
}

/// The nodes that depend on the inputs, and what lies between each and the one before it.
struct Ops<'a> {
    nodes: Vec<&'a Node>,
    positions: Vec<usize>,
    /// The bytes that all earlier ones read and write.
    bytes: Vec<usize>,
    /// The bytes that are live before each.
    live: Vec<usize>,
    /// How many parts its layer's name shares with the previous one's.
    depths: Vec<usize>,
    /// The depth at which the layers of a loop differ.
    layer_depth: usize,
}

impl<'a> Ops<'a> {
    fn of(graph: &'a Graph) -> Self {
        let (mut positions, mut last_read) = (Vec::new(), vec![None; graph.tensor_count()]);
        graph.inputs.iter().for_each(|port| last_read[port.tensor.index()] = Some(0));
        for (position, node) in graph.nodes.iter().enumerate() {
            let is_op = !matches!(node.kind, Kind::Constant(_) | Kind::Variable(_) | Kind::Assign(_));
            let has_data = node.inputs.iter().any(|input| last_read[input.index()].is_some());
            if is_op && (has_data || node.kind.has_side_effect() || graph.inputs.is_empty()) {
                let known = node.inputs.iter().filter(|input| last_read[input.index()].is_some());
                for tensor in Vec::from_iter(known.chain(&node.outputs)) {
                    last_read[tensor.index()] = Some(positions.len());
                }
                positions.push(position);
            }
        }
        let nodes: Vec<_> = positions.iter().map(|&position| &graph.nodes[position]).collect();
        let (mut bytes, mut live, mut freed) = (vec![0], vec![0], vec![0; nodes.len()]);
        for (index, node) in nodes.iter().enumerate() {
            let size = |tensors: &[_]| tensors.iter().map(|&it| graph.info(it).bytes()).sum::<usize>();
            for &output in &node.outputs {
                freed[last_read[output.index()].unwrap_or(index)] += graph.info(output).bytes();
            }
            bytes.push(bytes[index] + size(&node.inputs) + size(&node.outputs));
            live.push(live[index] + size(&node.outputs) - freed[index]);
        }
        let depths: Vec<_> = [0].into_iter().chain(nodes.array_windows().map(|[a, b]| shared_parts(a, b))).collect();
        let numbered = (1..nodes.len()).filter(|&at| are_numbered(nodes[at - 1], nodes[at], depths[at]));
        let layer_depth = numbered.map(|at| depths[at]).min().unwrap_or(0);
        Self { nodes, positions, bytes, live, depths, layer_depth }
    }

    /// Whether each op comes after the first that reads a variable, and no later than its next value. A pipeline must have
    /// those in one stage.
    fn within_updates(&self, graph: &Graph) -> Vec<bool> {
        let index_of = |position: usize| self.positions.binary_search(&position).ok();
        let mut first_read = vec![usize::MAX; graph.tensor_count()];
        for (position, node) in graph.nodes.iter().enumerate().rev() {
            let first = index_of(position).or(node.outputs.iter().map(|it| first_read[it.index()]).min());
            for input in &node.inputs {
                first_read[input.index()] = first.unwrap_or(usize::MAX).min(first_read[input.index()]);
            }
        }
        let reads: FxHashMap<_, _> =
            graph.variables().map(|(it, tensor)| (&it.name, first_read[tensor.index()])).collect();
        let mut is_within = vec![false; self.nodes.len()];
        for node in &graph.nodes {
            if let Kind::Assign(variable) = &node.kind
                && let Some(made) = graph.position(node.inputs[0]).and_then(index_of)
            {
                is_within[reads[&variable.name].min(made) + 1..made + 1].fill(true);
            }
        }
        is_within
    }

    /// Ranges of the ops, each of about `limit` bytes at most. The user's marks don't change within one, and no other starts
    /// at an op that `is_joined` to the one before.
    fn split(&self, limit: usize, is_joined: &[bool]) -> Vec<Range<usize>> {
        let marks = |index: usize| (self.nodes[index].origin.marks.ipu, self.nodes[index].origin.marks.recompute);
        let count = self.nodes.len();
        let starts: Vec<_> = (0..=count).filter(|&at| at == 0 || at == count || marks(at - 1) != marks(at)).collect();
        let mut pending: Vec<_> = starts.array_windows().rev().map(|&[start, end]| start..end).collect();
        let mut ranges = Vec::new();
        while let Some(Range { start, end }) = pending.pop() {
            let halves = |at: usize| [self.bytes[at] - self.bytes[start], self.bytes[end] - self.bytes[at]];
            let is_large = self.bytes[end] - self.bytes[start] > limit;
            // A cut needs two reasons: a large stretch, a change of layer, and halves that are worth having.
            let cuts = (start + 1..end).filter(|&at| {
                let reasons =
                    [is_large, self.depths[at] <= self.layer_depth, halves(at).iter().all(|&it| it > limit / FINER)];
                !is_joined[at] && reasons.into_iter().filter(|&holds| holds).count() >= 2
            });
            // The live bytes count for more, the further a cut is from the middle.
            let width = |at: usize| (self.live[at] as u128 + 1) * halves(at)[0].max(halves(at)[1]) as u128;
            match cuts.min_by_key(|&at| (self.depths[at], width(at))) {
                Some(at) => pending.extend([at..end, start..at]),
                None => ranges.push(start..end),
            }
        }
        ranges
    }

    fn blocks(&self, ranges: &[Range<usize>]) -> Vec<Block> {
        let mut blocks: Vec<Block> = Vec::new();
        for (index, &Range { start, end }) in ranges.iter().enumerate() {
            let ends = [start, end - 1].map(|at| self.nodes[at].origin.clone());
            let (depths, cut) = ([start, end].map(|at| self.depths.get(at).copied().unwrap_or(0)), self.live[start]);
            let (chip, recompute) = (ends[0].marks.ipu, ends[0].marks.recompute);
            let continued = blocks.last().filter(|last| {
                let is_narrow = cut <= last.cut && cut <= self.live[end];
                last.ends[1].marks.recompute == recompute
                    && (recompute.is_some() || !(is_narrow || depths[0] <= self.layer_depth))
            });
            let segment = continued.map_or(index, |last| last.segment);
            blocks.push(Block { ends, depths, segment, chip, is_recomputed: recompute.is_some(), cut });
        }
        blocks
    }
}

fn parts(node: &Node) -> impl Iterator<Item = &str> {
    node.origin.layer.iter().flat_map(|layer| layer.split('.'))
}

fn shared_parts(a: &Node, b: &Node) -> usize {
    if a.origin.layer == b.origin.layer {
        SAME_LAYER
    } else {
        parts(a).zip(parts(b)).take_while(|(a, b)| a == b).count()
    }
}

/// Whether the names of two ops' layers first differ in a number, as those that a loop makes do.
fn are_numbered(a: &Node, b: &Node, depth: usize) -> bool {
    let stem = |node| parts(node).nth(depth).map(|part| part.trim_end_matches(|it: char| it.is_ascii_digit()));
    stem(a).is_some() && stem(a) == stem(b)
}
