//! Rematerialisation, or gradient checkpointing: the backward pass computes a segment's inner tensors again, so that
//! only those at its boundaries stay in memory. Automatic segments follow the square-root rule.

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
    /// Those too of segments that are chosen to keep the least memory in use.
    Automatic,
}

/// The part of the forward pass that a node is recomputed with.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Segment {
    Marked(u32),
    /// The one that ends at this position.
    Chosen(usize),
}

/// Makes the backward pass read copies of the segments that `choice` names. It comes after simplifying, which would
/// merge the copies with their originals.
pub fn recompute(mut graph: Graph, choice: Recomputation) -> Graph {
    let mut segments = if choice == Recomputation::Automatic { chosen_segments(&graph) } else { Vec::new() };
    segments.resize(graph.nodes.len(), None);
    for (segment, node) in segments.iter_mut().zip(&mut graph.nodes) {
        let marked = node.origin.marks.recompute.take().filter(|_| choice != Recomputation::Off);
        *segment = marked.map(Segment::Marked).or(*segment).filter(|_| !node.origin.marks.backward);
    }
    if segments.iter().all(Option::is_none) {
        return graph;
    }
    let mut remat =
        Rematerialiser { producers: inner_tensors(&graph, &segments), copies: FxHashMap::default(), nodes: Vec::new() };
    for mut node in std::mem::take(&mut graph.nodes) {
        if node.origin.marks.backward {
            remat.redirect(&mut graph, &mut node);
        }
        remat.nodes.push(node);
    }
    graph.edit_nodes(|_| remat.nodes);
    prune(graph)
}

/// Whether a node is pure, so that it can be computed again.
fn is_pure(node: &Node) -> bool {
    matches!(node.kind, Kind::Op(_) | Kind::Primitive(_) | Kind::Control(_)) && !node.kind.has_side_effect()
}

/// The tensors that the backward pass makes again, each with its node and that node's position. What another segment or
/// another chip starts from is kept instead, and so is the end of a chosen segment.
fn inner_tensors(graph: &Graph, segments: &[Option<Segment>]) -> FxHashMap<TensorId, (usize, Node)> {
    let (mut inner, mut latest) = (FxHashMap::<TensorId, (usize, Node)>::default(), None);
    for (position, node) in graph.nodes.iter().enumerate().filter(|(_, node)| !node.origin.marks.backward) {
        if is_pure(node) {
            latest = segments[position].or(latest);
        }
        for input in &node.inputs {
            let is_boundary = |(at, producer): &(usize, Node)| match (segments[*at], segments[position]) {
                _ if producer.origin.marks.ipu != node.origin.marks.ipu => true,
                // The gradient of what directly follows a block comes just before the block's own.
                (own @ Some(Segment::Marked(_)), None) => own != latest,
                (own, reader) => own != reader,
            };
            if inner.get(input).is_some_and(is_boundary) {
                inner.remove(input);
            }
        }
        if segments[position].is_some() && is_pure(node) {
            inner.extend(node.outputs.iter().map(|&output| (output, (position, node.clone()))));
        }
    }
    graph.outputs.iter().for_each(|port| _ = inner.remove(&port.tensor));
    inner
}

/// Lists the nodes of the new graph.
struct Rematerialiser {
    /// The inner tensors that have no copy yet.
    producers: FxHashMap<TensorId, (usize, Node)>,
    copies: FxHashMap<TensorId, TensorId>,
    nodes: Vec<Node>,
}

impl Rematerialiser {
    /// Makes a node read copies in place of inner tensors, adding those that don't exist yet.
    fn redirect(&mut self, graph: &mut Graph, node: &mut Node) {
        // Collect the producers that have no copy yet, and then copy them in their original order.
        let (mut pending, mut needed) = (node.inputs.to_vec(), Vec::new());
        while let Some(tensor) = pending.pop() {
            let Some((position, producer)) = self.producers.remove(&tensor) else { continue };
            producer.outputs.iter().for_each(|output| _ = self.producers.remove(output));
            pending.extend(&producer.inputs);
            needed.push((position, producer));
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

/// Splits the forward pass where few bytes are live. With `total` bytes saved for the backward pass and `typical` at
/// each boundary, segments of `sqrt(total * typical)` bytes minimise the boundaries and one segment together. The last
/// segment is needed at once, so it isn't recomputed.
fn chosen_segments(graph: &Graph) -> Vec<Option<Segment>> {
    let (saved, live) = activations(graph);
    let mut boundaries: Vec<_> = live.iter().copied().filter(|&bytes| bytes > 0).collect();
    boundaries.sort_unstable();
    // Boundaries go where little is live, so the lower quartile stands for their size.
    let (Some(&total), Some(&typical)) = (saved.last(), boundaries.get(boundaries.len() / 4)) else {
        return Vec::new();
    };
    let size = (total as f64 * typical as f64).sqrt() as usize;
    let (mut segments, mut before) = (Vec::new(), 0);
    while total - before > size + size / 2 {
        let reaching = |bytes: usize| saved.partition_point(|&so_far| so_far <= before + bytes);
        let candidates = reaching(size / 2)..=reaching(size + size / 2);
        let Some(end) = candidates.min_by_key(|&position| live[position]) else { break };
        segments.resize(end + 1, Some(Segment::Chosen(end)));
        before = saved[end];
    }
    segments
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
    let (mut saved, mut live, mut freed) = (Vec::new(), Vec::new(), vec![0; end]);
    let (mut saved_now, mut live_now) = (0, 0);
    for (position, node) in graph.nodes[..end].iter().enumerate() {
        for &output in node.outputs.iter().filter(|_| is_pure(node)) {
            let bytes = graph.info(output).bytes();
            saved_now += if is_saved[output.index()] { bytes } else { 0 };
            live_now += bytes;
            freed[last_read[output.index()].max(position)] += bytes;
        }
        live_now -= freed[position];
        saved.push(saved_now);
        live.push(live_now);
    }
    (saved, live)
}
