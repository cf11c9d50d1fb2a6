//! A slice that stays a view keeps all of its source alive. This finds those that are better copied.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Kind, Node, TensorId};
use crate::lowering::BasicBlock;
use crate::primitives::Primitive;
use crate::program::Storage;

/// How long a tensor is read for. Time is counted in the primitives that are neither maps nor views.
#[derive(Clone, Copy, Default)]
struct Life {
    readers: usize,
    /// When it is last read, if its slices are copied at once.
    end: usize,
    /// When the last of those is last read.
    slices_end: usize,
    /// The sum, over its slices, of their elements times their lives.
    slices_area: usize,
}

/// The slices, and the views of them, that get memory of their own: those that would keep a tensor alive of which, on
/// average, over a quarter is no longer needed.
pub fn wasteful_views(block: &BasicBlock<'_>) -> FxHashSet<TensorId> {
    let primitive = |node: &Node, test: fn(&Primitive) -> bool| matches!(&node.kind, Kind::Primitive(it) if test(it));
    let is_slice = |node: &Node| primitive(node, |it| matches!(it, Primitive::Slice(_)));
    if !block.nodes.iter().any(|node| is_slice(node)) {
        return FxHashSet::default();
    }
    let (mut lives, mut now) = (FxHashMap::<TensorId, Life>::default(), block.nodes.len());
    for node in block.nodes.iter().rev() {
        let result = lives.get(&node.outputs[0]).copied().unwrap_or_default();
        let until = now.max(result.end).max(result.slices_end);
        for input in &node.inputs {
            let life = lives.entry(*input).or_default();
            life.readers += 1;
            life.end = life.end.max(if primitive(node, Primitive::is_view) && !is_slice(node) { until } else { now });
            if is_slice(node) {
                let area = block.graph.info(node.outputs[0]).elements().saturating_mul(until - now);
                (life.slices_end, life.slices_area) =
                    (life.slices_end.max(until), life.slices_area.saturating_add(area));
            }
        }
        now -= usize::from(!primitive(node, |it| it.is_view() || matches!(it, Primitive::Map(_))));
    }

    let is_wasted = |source: TensorId| {
        let storage = block.value(source).map(|value| &block.program[value.buffer].storage);
        let stays =
            block.is_needed_later(source) || matches!(storage, Some(Storage::Variable { .. } | Storage::Constant(_)));
        let Life { end, slices_end, slices_area, .. } = lives[&source];
        !stays
            && slices_area / 3 < block.graph.info(source).elements().saturating_mul(slices_end.saturating_sub(end)) / 4
    };
    let (mut wasteful, mut previous) = (FxHashSet::default(), None);
    for node in block.nodes {
        let source = node.inputs[0];
        // Of views that follow straight on each other, only the last is copied.
        let follows = primitive(node, Primitive::is_view) && previous == Some(source) && lives[&source].readers == 1;
        if (follows && wasteful.remove(&source)) || (is_slice(node) && is_wasted(source)) {
            wasteful.insert(node.outputs[0]);
        }
        previous = Some(node.outputs[0]);
    }
    wasteful
}
