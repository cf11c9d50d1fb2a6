//! Putting off transposes past the primitives that work along one axis.

use crate::fusion::graph::{Candidate, FusionGraph, View};
use crate::ops::basis::invert_order;
use crate::primitives::Primitive;

/// A gather of columns from a transposed matrix, as one of rows from the matrix itself.
///
/// Reflecting or resizing a signal is such a gather, and convolutions leave signals channels last.
pub fn gather(graph: &mut FusionGraph<'_>, (primitive, operands, _): Candidate<'_>) -> Option<View> {
    let (Primitive::Gather { .. }, [table, indices]) = (primitive, operands) else { return None };
    let ([1, _, 1], rows) = (&indices.layout.shape()[..], table.transposed(&[2, 1, 0])) else { return None };
    if rows.layout.axes[0].length != 1 || graph.is_whole(table) || !graph.is_whole(&rows) {
        return None;
    }
    Some(graph.infer_and_push(primitive, &[rows, indices.clone()]).transposed(&[2, 1, 0]))
}

/// A softmax, an argmax or the like along an axis that is contiguous but not last, on the lines as they lie.
pub fn lines(graph: &mut FusionGraph<'_>, (primitive, operands, _): Candidate<'_>) -> Option<View> {
    let mut moved = primitive.clone();
    let (Primitive::Softmax { axis, .. }
    | Primitive::ArgReduce { axis, .. }
    | Primitive::Scan { axis, .. }
    | Primitive::Sort { axis, .. }) = &mut moved
    else {
        return None;
    };
    let order = operands[0].memory_order().filter(|order| !order.is_sorted())?;
    *axis = order.iter().position(|own| own == axis)?;
    let lines = operands[0].transposed(&order);
    if lines.layout.shape()[*axis + 1..].iter().any(|&length| length > 1) {
        return None;
    }
    Some(graph.infer_and_push(&moved, &[lines]).transposed(&invert_order(&order)))
}
