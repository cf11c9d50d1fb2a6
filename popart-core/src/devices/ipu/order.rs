//! The order of a basic block's nodes when they are on several chips.
//!
//! All chips sync at a copy between two of them. If each chip fetched a scalar such as the learning rate just before
//! using it, it would wait for the previous chip's work. So scalars are hoisted: computed and copied ahead of that
//! work.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Node, TensorId};

pub(super) enum Item<'a> {
    Compute(&'a Node),
    /// Brings a scalar to the chip of a node that will read it.
    Fetch(TensorId, &'a Node),
}

pub(super) fn ordered<'a>(graph: &Graph, nodes: &[&'a Node]) -> Vec<Item<'a>> {
    let chips: FxHashSet<_> = nodes.iter().filter_map(|node| node.origin.marks.ipu).collect();
    if chips.len() < 2 {
        return nodes.iter().copied().map(Item::Compute).collect();
    }
    let is_scalar = |node: &&Node| node.inputs.iter().chain(&node.outputs).all(|&it| graph.info(it).elements() == 1);
    let (mut scalars, others): (Vec<_>, Vec<_>) = nodes.iter().copied().partition(is_scalar);
    let mut readers = FxHashMap::<_, Vec<_>>::default();
    for &node in others.iter().filter(|node| node.origin.marks.ipu.is_some()) {
        node.inputs.iter().for_each(|&input| readers.entry(input).or_default().push(node));
    }

    let (mut ordered, mut missing) = (Vec::new(), FxHashSet::from_iter(nodes.iter().map(|node| node.outputs[0])));
    let is_ready = |node: &Node, missing: &FxHashSet<_>| !node.inputs.iter().any(|input| missing.contains(input));
    for node in others {
        // Scalars wait until a node needs one. Then all that are ready are computed and sent to their readers.
        if !is_ready(node, &missing) {
            for scalar in scalars.extract_if(.., |it| is_ready(it, &missing) && missing.remove(&it.outputs[0])) {
                let readers = readers.remove(&scalar.outputs[0]).unwrap_or_default();
                ordered.push(Item::Compute(scalar));
                ordered.extend(readers.into_iter().map(|reader| Item::Fetch(scalar.outputs[0], reader)));
            }
        }
        missing.remove(&node.outputs[0]);
        ordered.push(Item::Compute(node));
    }
    ordered.extend(scalars.into_iter().map(Item::Compute));
    ordered
}
