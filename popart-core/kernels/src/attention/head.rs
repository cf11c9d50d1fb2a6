//! The operands of one head of keys, and of the group of query heads that share it.
//!
//! The group's queries are the rows of one matrix: every head's first query, then every head's second, and so on.

use std::ops::Range;

use super::spec::{Band, MAX_MASKS, Mask};
use crate::matmul::Operand;
use crate::matmul::matrix::Matrix;
use crate::scratch::elements;

/// How many query heads share a head of keys. They are the last batch dimension, unless there is one.
#[derive(Clone, Copy, Debug)]
pub struct Group(pub usize);

impl Group {
    /// How many elements a row of an operand starts after the first.
    #[inline(always)]
    pub fn offset(self, operand: &Operand, row: usize) -> usize {
        row / self.0 * operand.row_stride + row % self.0 * operand.batch_strides.last().unwrap_or(&0)
    }

    /// The queries that some rows belong to.
    #[inline(always)]
    pub fn queries(self, rows: &Range<usize>) -> Range<usize> {
        rows.start / self.0..rows.end.div_ceil(self.0)
    }
}

/// One head's operands, for some of its rows.
pub struct Head<'a> {
    pub rows: Range<usize>,
    /// Those rows alone.
    pub query: Matrix,
    pub key: Matrix,
    pub value: Matrix,
    /// The keys that take part.
    pub keys: Range<usize>,
    pub masks: Masks<'a>,
}

impl Head<'_> {
    /// The queries from this row on.
    pub fn query_at(&self, row: usize) -> Matrix {
        self.query.at(row - self.rows.start, 0)
    }

    /// The keys that some rows see, as far as `band` tells.
    pub fn seen(&self, band: Option<Band>, rows: &Range<usize>) -> Range<usize> {
        band.map_or(self.keys.clone(), |band| band.seen(self.masks.group.queries(rows), &self.keys))
    }
}

/// One head's masks.
pub struct Masks<'a> {
    pub masks: &'a [Mask],
    pub bytes: &'a [&'a [u8]; MAX_MASKS],
    /// How many elements into its bytes each starts.
    pub starts: [usize; MAX_MASKS],
    pub group: Group,
}

impl Masks<'_> {
    /// What the mask of this number shows, if it is causal.
    #[inline]
    pub fn band(&self, number: usize) -> Option<Band> {
        let Mask::Causal { ahead, offsets, window, .. } = &self.masks[number] else { return None };
        let offset = offsets.as_ref().map_or(0, |_| elements::<i64>(self.bytes[number])[self.starts[number]]);
        Some(Band { ahead: ahead.saturating_add(offset as isize), window: window.unwrap_or(usize::MAX) })
    }

    /// What the first causal mask shows.
    pub fn first_band(&self) -> Option<Band> {
        (0..self.masks.len()).find_map(|number| self.band(number))
    }

    /// Those of `keys` that the mask of this number shows to a row, if it is causal, and otherwise all.
    #[inline(always)]
    pub fn shown(&self, number: usize, row: usize, keys: &Range<usize>) -> Range<usize> {
        self.band(number).map_or(keys.clone(), |band| band.seen(self.group.queries(&(row..row + 1)), keys))
    }

    /// Where the `operand` of the mask of this number has its element for a row and a key.
    #[inline(always)]
    pub fn position(&self, number: usize, operand: &Operand, row: usize, key: usize) -> usize {
        self.starts[number] + self.group.offset(operand, row) + key * operand.column_stride
    }

    /// Whether a row sees none of these keys.
    #[cold]
    pub fn hide_all(&self, row: usize, keys: &Range<usize>) -> bool {
        let hides = |key: usize, (number, mask): (usize, &Mask)| {
            let at = |operand| self.position(number, operand, row, key);
            match mask {
                Mask::Add(addends) => elements::<f32>(self.bytes[number])[at(addends)] == f32::NEG_INFINITY,
                Mask::Select { flags, keeps, .. } => (self.bytes[number][at(flags)] != 0) != *keeps,
                Mask::Causal { .. } => !self.shown(number, row, keys).contains(&key),
            }
        };
        keys.clone().all(|key| self.masks.iter().enumerate().any(|mask| hides(key, mask)))
    }
}
