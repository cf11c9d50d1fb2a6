//! What attention is asked to compute.

use crate::DataType;
use crate::matmul::Operand;

/// A batch of `softmax(scale * query @ key + mask) @ value`. Heads that share keys and values have a stride of zero.
///
/// Queries, keys and values may each be `f32`, `f16` or `bf16`. Scores, sums and the result are `f32`.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    /// The batch dimensions, heads among them.
    pub batch: Vec<usize>,
    /// How many queries there are.
    pub queries: usize,
    /// How many keys and values there are.
    pub keys: usize,
    /// The length of a query and of a key.
    pub depth: usize,
    /// The length of a value.
    pub value_depth: usize,
    /// `[queries, depth]`.
    pub query: Operand,
    /// `[depth, keys]`.
    pub key: Operand,
    /// `[keys, value_depth]`.
    pub value: Operand,
    /// `[queries, value_depth]`.
    pub result: Operand,
    /// What the products of queries and keys are multiplied by.
    pub scale: f32,
    /// `[queries, keys]`. An `f32` is added to its score, and a `bool` that is false hides its key.
    pub mask: Option<Operand>,
    /// If set, query `i` sees only the keys up to `i + causal`.
    pub causal: Option<isize>,
    /// Whether a query whose softmax is NaN, as it is when every key is hidden, gives zeros.
    pub zeroes_nan: bool,
    /// Whether the operands of both products may be rounded to `bf16` first.
    pub bf16_products: bool,
}

impl AttentionSpec {
    pub(super) fn heads(&self) -> usize {
        self.batch.iter().product()
    }

    /// How many keys, from the first, a query isn't too early for.
    #[inline(always)]
    pub(super) fn keys_seen(&self, query: usize) -> usize {
        self.causal.map_or(self.keys, |ahead| self.keys.min((query + 1).saturating_add_signed(ahead)))
    }

    pub(super) fn check_types(&self) {
        use DataType::*;
        assert!(
            [&self.query, &self.key, &self.value].iter().all(|operand| matches!(operand.data_type, F32 | F16 | BF16))
        );
        assert!(self.result.data_type == F32 && self.mask.iter().all(|mask| matches!(mask.data_type, F32 | Bool)));
        assert!(self.result.is_one_to_one(&self.batch, [self.queries, self.value_depth]), "the result overlaps itself");
    }

    pub(super) fn check_extents(&self, [query, key, value, mask, result]: [&[u8]; 5]) {
        self.query.check(query, &self.batch, [self.queries, self.depth]);
        self.key.check(key, &self.batch, [self.depth, self.keys]);
        self.value.check(value, &self.batch, [self.keys, self.value_depth]);
        self.mask.iter().for_each(|operand| operand.check(mask, &self.batch, [self.queries, self.keys]));
        self.result.check(result, &self.batch, [self.queries, self.value_depth]);
    }
}
