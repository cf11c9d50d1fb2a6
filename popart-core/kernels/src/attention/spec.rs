//! What attention is asked to compute.

use std::ops::Range;

use crate::DataType;
use crate::matmul::Operand;

/// The most masks that attention takes.
pub const MAX_MASKS: usize = 6;

/// What is done to the scaled scores, which are `[queries, keys]`.
#[derive(Clone, Debug, PartialEq)]
pub enum Mask {
    /// These `f32`s are added to them.
    Add(Operand),
    /// Some are replaced, whatever they are.
    Select {
        /// A `bool` for each score.
        flags: Operand,
        /// The flag of the scores that stay.
        keeps: bool,
        /// What the others become.
        fill: f32,
    },
    /// Query `i`'s scores for the keys after `i + ahead + offset` are changed, and for those before its window.
    Causal {
        /// How far beyond its own position a query sees.
        ahead: isize,
        /// An `i64` for each head, as a matrix of one element: the first query's position among the keys.
        offsets: Option<Operand>,
        /// The most keys that a query sees, which are the latest.
        window: Option<usize>,
        /// What replaces those scores, or is added to them.
        fill: f32,
        /// Whether it is added.
        is_added: bool,
    },
}

impl Mask {
    /// What it reads, if anything.
    pub fn operand(&self) -> Option<&Operand> {
        match self {
            Self::Add(operand) | Self::Select { flags: operand, .. } => Some(operand),
            Self::Causal { offsets, .. } => offsets.as_ref(),
        }
    }
}

/// Which queries give zeros where the softmax is undefined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zeroed {
    /// None: they give NaN.
    Never,
    /// Those whose softmax is NaN have weights of zero, as under `select(isnan(weights), 0, weights)`.
    NanRows,
    /// Those that see no key give zeros, whatever the operands hold. Only minus infinity hides a key.
    ///
    /// Keys and values that the first causal mask hides from all of a head's queries aren't even read.
    MaskedRows,
}

/// The keys that a causal mask shows to one head's queries.
#[derive(Clone, Copy, Debug)]
pub(super) struct Band {
    /// How far beyond its own position a query sees.
    pub ahead: isize,
    pub window: usize,
}

impl Band {
    /// Those of `keys` that any of these queries sees. There must be a query.
    #[inline(always)]
    pub fn seen(self, queries: Range<usize>, keys: &Range<usize>) -> Range<usize> {
        let start = (queries.start + 1).saturating_add_signed(self.ahead).saturating_sub(self.window);
        let end = queries.end.saturating_add_signed(self.ahead);
        start.clamp(keys.start, keys.end)..end.clamp(keys.start, keys.end)
    }
}

/// A batch of `softmax(masks(scale * query @ key)) @ value`. Heads that share keys and values have a stride of zero.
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
    /// These are applied in order.
    pub masks: Vec<Mask>,
    /// Which queries give zeros.
    pub zeroed: Zeroed,
    /// Whether the operands of both products may be rounded to `bf16` first.
    pub bf16_products: bool,
}

impl AttentionSpec {
    pub(super) fn heads(&self) -> usize {
        self.batch.iter().product()
    }

    /// How many neighbouring heads have the same keys, values and offsets.
    pub(super) fn group(&self) -> usize {
        let offsets = self.masks.iter().filter(|mask| matches!(mask, Mask::Causal { .. })).filter_map(Mask::operand);
        let is_shared =
            [&self.key, &self.value].into_iter().chain(offsets).all(|it| it.batch_strides.last() == Some(&0));
        self.batch.last().filter(|_| is_shared).map_or(1, |&heads| heads.max(1))
    }

    /// The most keys that a head reads.
    pub(super) fn keys_read(&self) -> usize {
        match self.masks.iter().find(|mask| matches!(mask, Mask::Causal { .. })) {
            Some(&Mask::Causal { window: Some(window), .. }) if self.zeroed == Zeroed::MaskedRows => {
                self.keys.min(window.saturating_add(self.queries))
            }
            _ => self.keys,
        }
    }

    pub(super) fn check_types(&self) {
        use DataType::*;
        assert!(
            [&self.query, &self.key, &self.value].iter().all(|operand| matches!(operand.data_type, F32 | F16 | BF16))
        );
        let is_typed = |mask: &Mask| {
            let types = (mask, mask.operand().map(|operand| operand.data_type));
            matches!(
                types,
                (Mask::Add(_), Some(F32)) | (Mask::Select { .. }, Some(Bool)) | (Mask::Causal { .. }, None | Some(I64))
            )
        };
        assert!(self.result.data_type == F32 && self.masks.len() <= MAX_MASKS && self.masks.iter().all(is_typed));
        assert!(self.result.is_injective(&self.batch, [self.queries, self.value_depth]), "the result overlaps itself");
    }

    pub(super) fn check_extents(&self, [query, key, value, result]: [&[u8]; 4], masks: &[&[u8]; MAX_MASKS]) {
        self.query.check(query, &self.batch, [self.queries, self.depth]);
        self.key.check(key, &self.batch, [self.depth, self.keys]);
        self.value.check(value, &self.batch, [self.keys, self.value_depth]);
        for (mask, bytes) in self.masks.iter().zip(masks) {
            let size = if let Mask::Causal { .. } = mask { [1, 1] } else { [self.queries, self.keys] };
            mask.operand().inspect(|operand| operand.check(bytes, &self.batch, size));
        }
        self.result.check(result, &self.batch, [self.queries, self.value_depth]);
    }
}
