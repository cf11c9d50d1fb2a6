//! What a device fuses, and so what no call may come between.

use super::prepare::{is_link, is_view};
use super::sequence::Sequence;
use crate::ir::Kind;
use crate::primitives::Primitive;
use crate::types::DataType;

/// Whether each item is a step in decoding 8-bit floats. A product that reads such steps may multiply the bytes instead, and
/// round in another way.
pub(super) fn decodings(sequence: &Sequence<'_>) -> Vec<bool> {
    let mut decodes = Vec::<bool>::new();
    for (index, item) in sequence.items.iter().enumerate() {
        let infos = || item.operands.iter().map(|it| (it, sequence.graph(index).info(it.root)));
        let mut tensors = infos().filter(|(_, info)| info.elements() > 1);
        let is_code = |it: DataType| matches!(it, DataType::F8E4M3FNUZ | DataType::F8E5M2FNUZ);
        decodes.push(match (tensors.next(), tensors.next()) {
            (Some((only, info)), None) if is_link(item.node) => {
                is_code(info.data_type()) || only.maker.is_some_and(|maker| decodes[maker])
            }
            _ => false,
        });
    }
    decodes
}

/// For each item and for the end, whether a cut before it would part what is fused.
pub(super) fn within_chains(sequence: &Sequence<'_>, decodes: &[bool]) -> Vec<bool> {
    let (items, mut run) = (&sequence.items, 0);
    // For each item, the earliest that is fused into it.
    let mut earliest = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let takes_maps = is_link(item.node) || matches!(item.node.kind, Kind::Primitive(Primitive::Reduce { .. }));
        let is_fused = |&maker: &usize| {
            let is_near = maker >= run && (takes_maps || is_view(items[maker].node));
            matches!(item.node.kind, Kind::Primitive(_))
                && (decodes[maker] || is_near && sequence.result(maker).elements() > 1)
        };
        earliest.push(item.operands.iter().filter_map(|it| it.maker).filter(is_fused).min().unwrap_or(index));
        run = if is_link(item.node) { run } else { index + 1 };
    }
    let (mut within, mut reach) = (vec![false; items.len() + 1], usize::MAX);
    for (index, earliest) in earliest.into_iter().enumerate().rev() {
        reach = reach.min(earliest);
        within[index] = reach < index;
    }
    within
}
