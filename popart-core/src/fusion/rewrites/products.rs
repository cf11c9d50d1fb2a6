//! Cheaper ways to a matrix product.

use crate::fusion::graph::{Candidate, FusionGraph, Op, View};
use crate::primitives::Primitive;
use crate::program::Operation;

/// `x @ cast(halves)` as a GEMM that reads the halves at their own width.
pub fn half_weights(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let (Primitive::MatMul, [left, right]) = (primitive, operands) else { return None };
    let right = before_widening(graph, right)?;
    graph.is_gemm(operands).then(|| graph.gemm(left, &right, info.data_type()))
}

/// The same view of the halves that its node casts to `f32`.
pub fn before_widening(graph: &FusionGraph<'_>, view: &View) -> Option<View> {
    graph.before_cast(view).filter(|halves| graph.data_type(halves).is_half())
}

/// `(a @ b)ᵀ` as `bᵀ @ aᵀ`, unless `b` is weights, which belong on the right.
pub fn transposed_product(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let Primitive::Transpose(order) = primitive else { return None };
    let product =
        graph.exact_producer(&operands[0]).filter(|it| matches!(it.op, Op::Compute(Operation::MatMul { .. })))?;
    let rank = order.len();
    let swaps_last = order.iter().copied().eq((0..rank - 2).chain([rank - 1, rank - 2]));
    let [left, right] = [1, 0].map(|side| product.operands[side].transposed(order));
    (swaps_last && !graph.is_weight_matrix(&product.operands[1])).then(|| graph.gemm(&left, &right, info.data_type()))
}
