//! The forward pass of a step, recorded so that a bad batch leaves nothing behind in the model's buffers and state.

use rustc_hash::FxHashMap;

use crate::ir::{Graph, Kind, Tensor, VariableKind};
use crate::ops::basis::asserted;
use crate::ops::{all, equal, isfinite, select};
use crate::trace;
use crate::types::{Marks, Origin};

/// Records a model, and gives its outputs. A step that fails leaves even its `state` as it was.
///
/// Under loss scaling an overflow is no failure. A variable then keeps its value if the next isn't finite, which each
/// stage of a pipeline can tell by itself.
pub(super) fn replay(model: &Graph, inputs: &[Tensor], has_scaling: bool) -> Vec<Tensor> {
    let mut earlier = FxHashMap::default();
    trace::replay(model, inputs, &mut |node, inputs| match &node.kind {
        Kind::Variable(it) if matches!(it.kind, VariableKind::Buffer | VariableKind::State) => {
            let mut init = it.init.clone();
            init.is_atomic = true;
            let variable = trace::variable(it.kind, &it.name, it.info.clone(), init);
            earlier.insert(it.name.clone(), variable);
            Some(vec![variable])
        }
        Kind::Assign(it) => {
            let (&earlier, mut next) = (earlier.get(&it.name)?, inputs[0]);
            if has_scaling && next.data_type().is_float() {
                next = select(all(isfinite(next) | equal(next, earlier)), next, earlier);
            }
            trace::assign(earlier, next);
            Some(Vec::new())
        }
        _ => None,
    })
}

/// The gradient that the backward pass starts from. The run fails there, before any update, unless the loss is finite.
pub(super) fn checked_seed(loss: Tensor, seed: Tensor) -> Tensor {
    let made = loss.producer().map_or_else(|| Origin::here(""), |(node, _)| node.origin);
    let origin = Origin { op: "", marks: Marks { ipu: made.marks.ipu, backward: true, ..Marks::default() }, ..made };
    trace::with_origin(origin, || asserted(seed, isfinite(loss), "the loss is NaN or infinite"))
}
