//! When the keys that a causal mask hides can be skipped.
//!
//! Skipping takes their weights times their values to be exactly zero. That is wrong if such a value isn't finite, if a
//! score outweighs the mask that is added to it, or if other masks hide all the keys that are left.

use std::ops::Range;

use super::head::Head;
use super::softmax::SoftmaxState;
use super::spec::{AttentionSpec, Mask, keys_seen};
use crate::Isa;
use crate::matmul::matrix::Matrix;
use crate::partition::parts;
use crate::vector::rows::{self, first};
use crate::vector::{MAX_LANES, Vector, vectorised};

/// A score of this or less counts as masked: its weight is zero beside any realistic score.
pub const MASKED_SCORE: f32 = -1e30;
/// Operands whose squares sum to no more than this can't make a score large enough to cancel [`MASKED_SCORE`].
const MAX_SQUARED_NORM: f32 = 1e20;

/// A causal mask whose hidden keys may be skipped, for the operands that pass its checks.
#[derive(Clone, Copy, Debug)]
pub struct CausalSkip {
    /// Which of the masks it is.
    number: usize,
    pub ahead: isize,
    is_added: bool,
    /// A query whose largest score is above this gives the hidden keys no weight.
    threshold: f32,
}

impl CausalSkip {
    pub fn plan(spec: &AttentionSpec) -> Option<Self> {
        let fill = |mask: &Mask| {
            if let Mask::Select { fill, .. } | Mask::Causal { fill, .. } = mask { Some(*fill) } else { None }
        };
        let fills = || spec.masks.iter().filter_map(fill);
        let threshold = if fills().all(f32::is_infinite) { f32::NEG_INFINITY } else { MASKED_SCORE / 10.0 };
        let skip = spec.masks.iter().enumerate().find_map(|(number, mask)| match *mask {
            Mask::Causal { ahead, is_added, .. } => Some(Self { number, ahead, is_added, threshold }),
            _ => None,
        });
        skip.filter(|_| fills().all(|fill| fill <= MASKED_SCORE) && spec.scale.abs() <= 1e6)
    }

    /// The same with one head's offset.
    pub fn for_head(self, head: &Head<'_>) -> Self {
        Self { ahead: head.masks.ahead(self.number).unwrap_or(self.ahead), ..self }
    }

    /// Whether a head's keys and values allow skipping.
    ///
    /// # Safety
    /// The head must have the extents of `spec`.
    pub unsafe fn is_exact_for_head(self, spec: &AttentionSpec, head: &Head<'_>, sums: &mut Summation<'_>) -> bool {
        let seen = keys_seen(0, Some(self.ahead), spec.keys);
        // SAFETY: these keys are the head's.
        unsafe {
            sums.of(head.value.at(seen, 0), [spec.keys - seen, spec.value_depth], Term::Zero) == 0.0
                && (!self.is_added
                    || sums.of(head.key.at(0, seen), [spec.depth, spec.keys - seen], Term::Square) <= MAX_SQUARED_NORM)
        }
    }

    /// Whether skipping gave exact results for these queries, which left these `states`.
    ///
    /// # Safety
    /// The head must have the extents of `spec`, and the queries must be among its queries.
    pub unsafe fn is_exact_for_queries(
        self,
        spec: &AttentionSpec,
        head: &Head<'_>,
        queries: Range<usize>,
        states: &[SoftmaxState],
        sums: &mut Summation<'_>,
    ) -> bool {
        let seen = keys_seen(queries.end - 1, Some(self.ahead), spec.keys);
        // SAFETY: these queries and keys are the head's.
        let mut is_bounded =
            |matrix, columns, term| unsafe { sums.of(matrix, [queries.len(), columns], term) <= MAX_SQUARED_NORM };
        let masks = &head.masks;
        let mut addends = masks.masks.iter().enumerate().filter_map(|(number, mask)| match mask {
            Mask::Add(operand) => Some(Matrix::of(operand, masks.bytes[number], masks.starts[number])),
            _ => None,
        });
        // No key was hidden, or else each query has a real score that no hidden one can have come near.
        seen == spec.keys
            || (states.iter().all(|it| it.max > self.threshold)
                && addends.all(|it| is_bounded(it.at(queries.start, seen), spec.keys - seen, Term::PositiveSquare))
                && (!self.is_added || is_bounded(head.query.at(queries.start, 0), spec.depth, Term::Square)))
    }
}

/// What is summed for each element. All of them pass NaN on.
#[derive(Clone, Copy)]
pub enum Term {
    /// Zero times it, which is NaN unless it is finite.
    Zero,
    Square,
    PositiveSquare,
}

/// Sums over matrices of any layout, through some scratch space.
pub struct Summation<'a> {
    pub isa: Isa,
    /// At least a vector.
    pub buffer: &'a mut [f32],
}

impl Summation<'_> {
    /// The sum of a term of each element. Elements that a stride of zero repeats count once.
    ///
    /// # Safety
    /// The matrix must have these elements.
    pub unsafe fn of(&mut self, mut matrix: Matrix, [mut rows, mut columns]: [usize; 2], term: Term) -> f32 {
        // Order doesn't matter here, so read along whichever axis may be contiguous.
        if matrix.column_stride != 1 {
            (matrix.row_stride, matrix.column_stride, rows, columns) =
                (matrix.column_stride, matrix.row_stride, columns, rows);
        }
        rows = if matrix.row_stride == 0 { rows.min(1) } else { rows };
        let mut sum = 0.0;
        for columns in parts(0..columns, self.buffer.len() / MAX_LANES * MAX_LANES).filter(|part| !part.is_empty()) {
            // SAFETY: each block is within the matrix, and fills whole vectors of the buffer.
            unsafe {
                vectorised!(self.isa, V => {
                    let (stride, zero) = (columns.len().next_multiple_of(V::LANES), V::splat(0.0));
                    for rows in parts(0..rows, self.buffer.len() / stride) {
                        let block = &mut self.buffer[..rows.len() * stride];
                        let corner = matrix.at(rows.start, columns.start);
                        corner.copy(self.isa, [rows.len(), columns.len()], block.as_mut_ptr(), stride);
                        sum += first(match term {
                            Term::Zero => rows::fold(block, zero, |x| x * zero, |a, b| a + b),
                            Term::Square => rows::fold(block, zero, |x| x * x, |a, b| a + b),
                            Term::PositiveSquare => rows::fold(block, zero, |x| x.max(zero) * x.max(zero), |a, b| a + b),
                        });
                    }
                });
            }
        }
        sum
    }
}
