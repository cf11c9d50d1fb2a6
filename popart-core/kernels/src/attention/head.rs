//! The operands of one attention head.

use super::spec::{MAX_MASKS, Mask, keys_seen};
use crate::matmul::Operand;
use crate::matmul::matrix::Matrix;
use crate::scratch::elements;

/// One head's operands.
pub struct Head<'a> {
    pub query: Matrix,
    pub key: Matrix,
    pub value: Matrix,
    pub masks: Masks<'a>,
}

/// One head's masks.
pub struct Masks<'a> {
    pub masks: &'a [Mask],
    pub bytes: &'a [&'a [u8]; MAX_MASKS],
    /// How many elements into its bytes each starts.
    pub starts: [usize; MAX_MASKS],
}

impl Masks<'_> {
    /// How far beyond its own number a query sees, if the mask of this number is causal.
    #[inline]
    pub fn ahead(&self, number: usize) -> Option<isize> {
        let Mask::Causal { ahead, offsets, .. } = &self.masks[number] else { return None };
        let offset = offsets.as_ref().map_or(0, |_| elements::<i64>(self.bytes[number])[self.starts[number]]);
        Some(ahead.saturating_add(offset as isize))
    }

    /// Whether a query sees none of these keys.
    #[cold]
    pub fn hide_all(&self, query: usize, keys: usize) -> bool {
        let hides = |key: usize, (number, mask): (usize, &Mask)| {
            let at = |it: &Operand| self.starts[number] + query * it.row_stride + key * it.column_stride;
            match mask {
                Mask::Add(addends) => elements::<f32>(self.bytes[number])[at(addends)] == f32::NEG_INFINITY,
                Mask::Select { flags, keeps, .. } => (self.bytes[number][at(flags)] != 0) != *keeps,
                Mask::Causal { .. } => key >= keys_seen(query, self.ahead(number), keys),
            }
        };
        (0..keys).all(|key| self.masks.iter().enumerate().any(|mask| hides(key, mask)))
    }
}
