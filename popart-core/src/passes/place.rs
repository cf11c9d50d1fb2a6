//! Gives a chip to each op that a model has left outside all `#[ipu(n)]` blocks, so that its gradient and its optimiser
//! state go there too. Chips are propagated forwards from operands, and then backwards from readers.

use crate::ir::{Graph, Kind};

/// Puts an op where its largest operand lies, or the latest of several. What has no placed operand, such as a weight,
/// goes where it is first needed.
pub fn place(model: &mut Graph) {
    let mut chips = vec![None; model.tensor_count()];
    for position in 0..model.nodes.len() {
        let node = &model.nodes[position];
        let placed = node.inputs.iter().filter(|input| chips[input.index()].is_some());
        let largest = placed.max_by_key(|&&input| (model.info(input).bytes(), input.index()));
        let chip = node.origin.marks.ipu.or(largest.and_then(|input| chips[input.index()]));
        node.outputs.iter().for_each(|output| chips[output.index()] = chip);
        model.nodes[position].origin.marks.ipu = chip;
    }

    // Going backwards, the earliest reader is the last to overwrite its input's chip.
    let mut readers = vec![None; model.tensor_count()];
    for node in model.nodes.iter_mut().rev().filter(|node| !matches!(node.kind, Kind::Constant(_) | Kind::Assign(_))) {
        let wanted = node.outputs.iter().find_map(|output| readers[output.index()]);
        node.origin.marks.ipu = node.origin.marks.ipu.or(wanted);
        if let chip @ Some(_) = node.origin.marks.ipu {
            node.inputs.iter().for_each(|input| readers[input.index()] = chip);
        }
    }
}
