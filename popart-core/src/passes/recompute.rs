//! Recomputation: the backward pass makes a block's inner tensors again, so that only its edges stay in memory.

use rustc_hash::FxHashMap;

use super::prune;
use crate::ir::{Graph, Kind, Node, TensorId};

/// Which activations the backward pass computes again, so that they needn't be kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recomputation {
    /// None, whatever is marked.
    Off,
    /// Those in `#[recompute]` blocks.
    #[default]
    Marked,
    /// Those too of blocks that are chosen to keep the least memory in use.
    Automatic,
}

/// The part of the forward pass that a node is recomputed with.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Block {
    Marked(u32),
    /// The one that ends at this position.
    Chosen(usize),
}

/// Makes the backward pass read copies of the blocks that `choice` names. It comes after simplifying, which would merge
/// the copies with their originals.
pub fn recompute(mut graph: Graph, choice: Recomputation) -> Graph {
    let mut blocks = if choice == Recomputation::Automatic { chosen_blocks(&graph) } else { Vec::new() };
    blocks.resize(graph.nodes.len(), None);
    for (block, node) in blocks.iter_mut().zip(&mut graph.nodes) {
        let marked = node.origin.marks.recompute.take().filter(|_| choice != Recomputation::Off);
        *block = marked.map(Block::Marked).or(*block).filter(|_| !node.origin.marks.backward);
    }
    if blocks.iter().all(Option::is_none) {
        return graph;
    }
    let mut copier = Copier { makers: inner_tensors(&graph, &blocks), copies: FxHashMap::default(), nodes: Vec::new() };
    for mut node in std::mem::take(&mut graph.nodes) {
        if node.origin.marks.backward {
            copier.redirect(&mut graph, &mut node);
        }
        copier.nodes.push(node);
    }
    graph.edit_nodes(|_| copier.nodes);
    prune(graph)
}

/// Whether a node gives the same again, and does nothing else.
fn can_repeat(node: &Node) -> bool {
    matches!(node.kind, Kind::Op(_) | Kind::Primitive(_) | Kind::Control(_)) && !node.kind.has_side_effect()
}

/// The tensors that the backward pass makes again, each with its node and that node's position. What another block starts
/// from is kept instead, and so is the end of a chosen block.
fn inner_tensors(graph: &Graph, blocks: &[Option<Block>]) -> FxHashMap<TensorId, (usize, Node)> {
    let mut inner = FxHashMap::<TensorId, (usize, Node)>::default();
    for (position, node) in graph.nodes.iter().enumerate().filter(|(_, node)| !node.origin.marks.backward) {
        for input in &node.inputs {
            let is_edge = |(maker, _): &(usize, Node)| match (blocks[*maker], blocks[position]) {
                (Some(Block::Marked(_)), None) => false,
                (own, reader) => own != reader,
            };
            if inner.get(input).is_some_and(is_edge) {
                inner.remove(input);
            }
        }
        if blocks[position].is_some() && can_repeat(node) {
            inner.extend(node.outputs.iter().map(|&output| (output, (position, node.clone()))));
        }
    }
    graph.outputs.iter().for_each(|port| _ = inner.remove(&port.tensor));
    inner
}

/// Lists the nodes of the new graph.
struct Copier {
    /// The inner tensors that have no copy yet.
    makers: FxHashMap<TensorId, (usize, Node)>,
    copies: FxHashMap<TensorId, TensorId>,
    nodes: Vec<Node>,
}

impl Copier {
    /// Makes a node read copies in place of inner tensors, adding those that don't exist yet.
    fn redirect(&mut self, graph: &mut Graph, node: &mut Node) {
        let (mut pending, mut needed) = (node.inputs.to_vec(), Vec::new());
        while let Some(tensor) = pending.pop() {
            let Some((position, maker)) = self.makers.remove(&tensor) else { continue };
            maker.outputs.iter().for_each(|output| _ = self.makers.remove(output));
            pending.extend(&maker.inputs);
            needed.push((position, maker));
        }
        needed.sort_unstable_by_key(|(position, _)| *position);
        for (_, mut copy) in needed {
            self.read_copies(&mut copy);
            for output in &mut copy.outputs {
                let fresh = graph.add_tensor(graph.info(*output).clone());
                self.copies.insert(std::mem::replace(output, fresh), fresh);
            }
            copy.origin.marks.backward = true;
            self.nodes.push(copy);
        }
        self.read_copies(node);
    }

    fn read_copies(&self, node: &mut Node) {
        node.inputs.iter_mut().for_each(|input| *input = *self.copies.get(input).unwrap_or(input));
    }
}

/// Cuts the forward pass where little is alive. With `total` bytes saved for the backward pass and `edge` at a cut, blocks
/// of `sqrt(total * edge)` make the edges and one block together the least. The last block is needed at once, and stays.
fn chosen_blocks(graph: &Graph) -> Vec<Option<Block>> {
    let (saved, alive) = activations(graph);
    let mut edges: Vec<_> = alive.iter().copied().filter(|&bytes| bytes > 0).collect();
    edges.sort_unstable();
    let (Some(&total), Some(&edge)) = (saved.last(), edges.get(edges.len() / 4)) else { return Vec::new() };
    let size = (total as f64 * edge as f64).sqrt() as usize;
    let (mut blocks, mut before) = (Vec::new(), 0);
    while total - before > size + size / 2 {
        let reaching = |bytes: usize| saved.partition_point(|&so_far| so_far <= before + bytes);
        let candidates = reaching(size / 2)..=reaching(size + size / 2);
        let Some(cut) = candidates.min_by_key(|&position| alive[position]) else { break };
        blocks.resize(cut + 1, Some(Block::Chosen(cut)));
        before = saved[cut];
    }
    blocks
}

/// After each node up to the loss: the bytes saved for the backward pass so far, and the bytes that later ones read.
fn activations(graph: &Graph) -> (Vec<usize>, Vec<usize>) {
    let end = graph.position(graph.outputs[0].tensor).map_or(0, |loss| loss + 1);
    let (mut is_saved, mut last_read) = (vec![false; graph.tensor_count()], vec![0; graph.tensor_count()]);
    for (position, node) in graph.nodes.iter().enumerate() {
        for input in &node.inputs {
            is_saved[input.index()] |= position >= end && node.origin.marks.backward;
            last_read[input.index()] = if position < end { position } else { last_read[input.index()] };
        }
    }
    let (mut saved, mut alive, mut freed) = (Vec::new(), Vec::new(), vec![0; end]);
    let (mut saved_now, mut alive_now) = (0, 0);
    for (position, node) in graph.nodes[..end].iter().enumerate() {
        for &output in node.outputs.iter().filter(|_| can_repeat(node)) {
            let bytes = graph.info(output).bytes();
            saved_now += if is_saved[output.index()] { bytes } else { 0 };
            alive_now += bytes;
            freed[last_read[output.index()].max(position)] += bytes;
        }
        alive_now -= freed[position];
        saved.push(saved_now);
        alive.push(alive_now);
    }
    (saved, alive)
}
