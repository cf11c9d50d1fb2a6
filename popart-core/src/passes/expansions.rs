//! Finds the tensors that are better computed again than kept: those that are larger than all that they follow from, such as
//! the `f32`s that an `f16` tensor is widened to. A device fuses them into their readers, and gives them no memory.

use std::collections::BTreeSet;

use crate::ir::{Graph, Kind, TensorId};
use crate::primitives::{Function, Primitive};
use crate::types::DataType;

/// The most primitives that are repeated for one value.
const MAX_REPEATED: usize = 16;

/// Whether each tensor is such an expansion, or a reshape of one.
pub fn expansions(graph: &Graph) -> Vec<bool> {
    let (needs_memory, is_reduced) = demands(graph);
    // For each expansion, the tensors that it follows from, and those on the way.
    let mut trees: Vec<Option<[BTreeSet<TensorId>; 2]>> = vec![None; graph.tensor_count()];
    for node in &graph.nodes {
        let Kind::Primitive(primitive) = &node.kind else { continue };
        let (output, result) = (node.outputs[0], graph.info(node.outputs[0]));
        let is_candidate = match primitive {
            Primitive::Broadcast(_) => true,
            Primitive::Reshape(_) => trees[node.inputs[0].index()].is_some(),
            // Stochastic rounding would give an `f16` another value each time.
            Primitive::Map(_) if needs_memory[output.index()] || result.data_type() == DataType::F16 => false,
            Primitive::Map(function) => !is_reduced[output.index()] || matches!(function, Function::Cast(_)),
            _ => false,
        };
        if !is_candidate {
            continue;
        }
        let (mut sources, mut steps) = (BTreeSet::new(), BTreeSet::from([output]));
        for &input in &node.inputs {
            match &trees[input.index()] {
                Some([earlier, between]) => _ = (sources.extend(earlier), steps.extend(between)),
                None => _ = sources.insert(input),
            }
        }
        let bytes = sources.iter().map(|&source| graph.info(source).bytes()).fold(0, usize::saturating_add);
        if steps.len() <= MAX_REPEATED && bytes < result.bytes() && result.elements() > 1 {
            trees[output.index()] = Some([sources, steps]);
        }
    }
    trees.iter().map(Option::is_some).collect()
}

/// Whether each tensor is read by more than the maps and reductions of its own chip, and whether by a reduction.
fn demands(graph: &Graph) -> (Vec<bool>, Vec<bool>) {
    let (mut needs_memory, mut is_reduced) = (vec![false; graph.tensor_count()], vec![false; graph.tensor_count()]);
    graph.outputs.iter().for_each(|port| needs_memory[port.tensor.index()] = true);
    for node in graph.nodes.iter().rev() {
        let (needs, reduces) = match node.kind {
            Kind::Primitive(Primitive::Map(_)) => (false, false),
            Kind::Primitive(Primitive::Reduce { .. }) => (false, true),
            Kind::Primitive(Primitive::Reshape(_)) => {
                (needs_memory[node.outputs[0].index()], is_reduced[node.outputs[0].index()])
            }
            _ => (true, false),
        };
        for &input in &node.inputs {
            let is_away = graph.producer(input).is_some_and(|maker| maker.origin.marks.ipu != node.origin.marks.ipu);
            needs_memory[input.index()] |= needs || is_away;
            is_reduced[input.index()] |= reduces;
        }
    }
    (needs_memory, is_reduced)
}
