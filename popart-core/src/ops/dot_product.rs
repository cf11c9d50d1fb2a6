//! Scaled dot-product attention, which is the heart of `attention`, and of ONNX's op of that name.

use super::prelude::*;
use crate::primitives::Real;
use crate::trace::{Infer, constant, layer_kernels};
use crate::types::Result;

/// A causal mask of up to this many elements is a constant, and a larger one is computed.
const MAX_CONSTANT_MASK: usize = 1 << 22;

/// As [`Attention`], but the other operands broadcast to the query's leading axes, and `offset` is `i64`s that do too.
///
/// It becomes the attention primitive if the device has that. A gradient, an export and any other device get the products
/// and the softmax that define it.
#[custom_op(signature = <T: Float>(query: T[..], key, value, mask: Option<_>, offset: Option<_>) -> _)]
pub struct ScaledDotProduct {
    pub causal: bool,
    pub window: Option<usize>,
    pub scale: Option<f64>,
}

impl Infer for ScaledDotProduct {
    fn infer(&self, (query, _, value, ..): <Self::Inputs as crate::ir::Tensors>::Infos) -> Result<TensorInfo> {
        Ok(query.with_length(query.rank() - 1, value.shape()[value.rank() - 1]))
    }
}

impl Expand for ScaledDotProduct {
    fn expand(&self, inputs @ (query, key, value, mask, offset): Self::Inputs) -> Tensor {
        let is_empty = [query, key, value].iter().any(|x| x.info().elements() == 0);
        if !layer_kernels().attention || query.data_type() == DataType::F64 || is_empty {
            return self.spelt_out(inputs, 0.0);
        }
        let mask = mask.map(|mask| if mask.data_type() == DataType::Bool { mask } else { widened(mask) });
        let operands: Vec<_> = [query, key, value].into_iter().chain(mask).chain(offset).collect();
        let (scale, causal, masked) = (Real::new(self.scale_for(query)), self.causal, mask.is_some());
        converted(
            primitive(Primitive::Attention { scale, causal, window: self.window, masked }, &operands),
            query.data_type(),
        )
    }
}

impl ScaledDotProduct {
    fn scale_for(&self, query: Tensor) -> f64 {
        self.scale.unwrap_or_else(|| (query.dim(-1).max(1) as f64).sqrt().recip())
    }

    /// Its definition, in which weights are dropped with this probability.
    pub(super) fn spelt_out(&self, (query, key, value, mask, offset): <Self as Op>::Inputs, dropping: f64) -> Tensor {
        let [key, value] = [key, value].map(|x| converted(x, query.data_type()));
        let [key, value] = match self.seen_at_all(query.dim(-2), key.dim(-2), offset) {
            Some(is_seen) => [key, value].map(|x| select(is_seen, x, 0)),
            None => [key, value],
        };
        let (scale, keys) = (self.scale_for(query), swapped(key, key.rank() - 2, key.rank() - 1));
        // Unscaled scores may not fit an `f16`.
        let scores =
            if query.data_type() == DataType::F16 { matmul(query * scale, keys) } else { matmul(query, keys) * scale };
        let in_order = self.causal.then(|| self.causal_mask(query.dim(-2), key.dim(-2), offset));
        let (scores, sees_any) = masked(scores, mask, in_order, offset.is_some() || self.window.is_some());
        let result = matmul(dropout(softmax(scores), dropping), value);
        sees_any.map_or(result, |sees_any| select(sees_any, result, 0))
    }

    /// Whether each key comes no later than each query, and within its window.
    fn causal_mask(&self, queries: usize, keys: usize, offset: Option<Tensor>) -> Tensor {
        if offset.is_none() && self.window.is_none() && queries * keys <= MAX_CONSTANT_MASK {
            return constant(ndarray::Array2::from_shape_fn((queries, keys), |(query, key)| key <= query));
        }
        self.is_within(iota(DataType::I64, keys, 0) - iota(DataType::I64, queries, 1), 1, offset)
    }

    /// Whether the causal mask shows each key to any query, as `[…, keys, 1]`, unless it must. What a cache holds elsewhere
    /// may be anything, even NaN.
    fn seen_at_all(&self, queries: usize, keys: usize, offset: Option<Tensor>) -> Option<Tensor> {
        let may_hide = self.causal && (offset.is_some() || keys > queries);
        may_hide.then(|| self.is_within(iota(DataType::I64, keys, 1), queries, offset))
    }

    /// Whether any of `queries` queries from `offset` on sees a key at each of these positions.
    fn is_within(&self, positions: Tensor, queries: usize, offset: Option<Tensor>) -> Tensor {
        let offset = offset.unwrap_or(0.into());
        let is_past = less_equal(positions - (queries as i64 - 1), offset);
        // No sum overflows with a window that is merely longer than any cache.
        self.window.map_or(is_past, |window| is_past & greater(positions + window.min(usize::MAX / 4), offset))
    }
}

/// The scores under the masks, and whether each query sees a key, unless all must. One that sees none is left unmasked,
/// so that its softmax and gradients stay finite.
fn masked(
    scores: Tensor,
    mask: Option<Tensor>,
    in_order: Option<Tensor>,
    may_hide_all: bool,
) -> (Tensor, Option<Tensor>) {
    let addend = mask.filter(|mask| mask.data_type() != DataType::Bool);
    let allowed = addend.map(|addend| not_equal(addend, f64::NEG_INFINITY)).or(mask);
    let Some(sees) = allowed.into_iter().chain(in_order).reduce(|a, b| a & b) else { return (scores, None) };
    if mask.is_none() && !may_hide_all {
        return (select(sees, scores, f64::NEG_INFINITY), None);
    }
    let sees_any = reduced(sees, Reduction::Max, sees.rank().checked_sub(1).as_slice());
    let scores = addend.map_or(scores, |addend| scores + select(sees_any, addend, 0));
    let flags = if addend.is_some() { in_order } else { Some(sees) };
    let scores = flags.map_or(scores, |flags| select(flags | !sees_any, scores, f64::NEG_INFINITY));
    (scores, Some(sees_any))
}
