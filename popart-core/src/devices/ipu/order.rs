//! The order in which several chips get their work.
//!
//! All chips meet at a copy between two of them. If each fetched a scalar such as the learning rate when it first needed
//! it, it would wait for the work of the one before. So scalars are computed and passed on together, ahead of that work.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Node, TensorId};

pub(super) enum Turn<'a> {
    Compute(&'a Node),
    /// Brings a scalar to the chip of a node that will read it.
    Fetch(TensorId, &'a Node),
}

pub(super) fn turns<'a>(graph: &Graph, nodes: &[&'a Node]) -> Vec<Turn<'a>> {
    let chips: FxHashSet<_> = nodes.iter().filter_map(|node| node.origin.marks.ipu).collect();
    if chips.len() < 2 {
        return nodes.iter().copied().map(Turn::Compute).collect();
    }
    let is_scalar = |node: &&Node| node.inputs.iter().chain(&node.outputs).all(|&it| graph.info(it).elements() == 1);
    let (mut scalars, others): (Vec<_>, Vec<_>) = nodes.iter().copied().partition(is_scalar);
    let mut readers = FxHashMap::<_, Vec<_>>::default();
    for &node in others.iter().filter(|node| node.origin.marks.ipu.is_some()) {
        node.inputs.iter().for_each(|&input| readers.entry(input).or_default().push(node));
    }

    let (mut turns, mut missing) = (Vec::new(), FxHashSet::from_iter(nodes.iter().map(|node| node.outputs[0])));
    let is_ready = |node: &Node, missing: &FxHashSet<_>| !node.inputs.iter().any(|input| missing.contains(input));
    for node in others {
        if !is_ready(node, &missing) {
            for scalar in scalars.extract_if(.., |it| is_ready(it, &missing) && missing.remove(&it.outputs[0])) {
                let readers = readers.remove(&scalar.outputs[0]).unwrap_or_default();
                turns.push(Turn::Compute(scalar));
                turns.extend(readers.into_iter().map(|reader| Turn::Fetch(scalar.outputs[0], reader)));
            }
        }
        missing.remove(&node.outputs[0]);
        turns.push(Turn::Compute(node));
    }
    turns.extend(scalars.into_iter().map(Turn::Compute));
    turns
}
