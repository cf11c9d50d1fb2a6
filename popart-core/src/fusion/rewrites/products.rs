//! Cheaper ways to a matrix product.

use crate::fusion::graph::{Candidate, FusionGraph, Op, View};
use crate::passes::BuiltIn;
use crate::primitives::{Function, Primitive};
use crate::program::Operation;
use crate::types::DataType;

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

/// A `bf16` product that is only cast to `f32`, as its `f32` sums. A GEMM then rounds its operands as it packs them.
pub fn mixed_precision(graph: &mut FusionGraph<'_>, (primitive, operands, _): Candidate<'_>) -> Option<View> {
    let (Primitive::Map(Function::Cast(DataType::F32)), [x]) = (primitive, operands) else { return None };
    let node = Some(&graph[x.node]).filter(|node| node.info.data_type() == DataType::BF16 && node.extra_uses == 0)?;
    // A rewrite has computed it in `f32` already, as the CPU does a convolution.
    if !node.replaces.is_empty()
        && let Some(sums) = before_rounding(graph, x)
    {
        return Some(sums);
    }
    let Op::Compute(Operation::MatMul { .. }) = node.op else { return None };
    let operands = [0, 1].map(|side| &node.operands[side]).map(|it| before_rounding(graph, it).unwrap_or(it.clone()));
    let (info, origin) = (node.info.with_data_type(DataType::F32), node.origin.clone());
    // The new product's time is still the old one's.
    let outer = std::mem::replace(&mut graph.origin, origin);
    let sums = graph.add(Operation::MatMul { bf16_products: true, packed: None }, operands, info);
    graph.origin = outer;
    Some(View { node: sums.node, layout: x.layout.clone() })
}

/// The same view of the `f32`s that its node casts to `bf16`, for a product to read in its place.
pub fn before_rounding(graph: &FusionGraph<'_>, view: &View) -> Option<View> {
    let [source] =
        graph.through(Function::Cast(DataType::BF16), view).filter(|_| graph.is_on(BuiltIn::MixedPrecision))?;
    let is_forwards = source.layout.axes.iter().all(|axis| axis.stride >= 0);
    (is_forwards && graph.data_type(&source) == DataType::F32).then_some(source)
}

/// `(a @ b)ᵀ` as `bᵀ @ aᵀ`, unless `b` is weights, which belong on the right.
pub fn transposed_product(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let Primitive::Transpose(order) = primitive else { return None };
    let product = graph.exact_producer(&operands[0])?;
    let (Op::Compute(gemm @ Operation::MatMul { .. }), rank) = (&product.op, order.len()) else { return None };
    let swaps_last = order.iter().copied().eq((0..rank - 2).chain([rank - 1, rank - 2]));
    let (gemm, swapped) = (gemm.clone(), [1, 0].map(|side| product.operands[side].transposed(order)));
    (swaps_last && !graph.is_weight_matrix(&product.operands[1])).then(|| graph.add(gemm, swapped, info.clone()))
}
