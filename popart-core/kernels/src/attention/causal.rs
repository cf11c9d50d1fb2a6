//! When the keys that a causal mask hides can be skipped.
//!
//! Skipping takes their weights times their values to be exactly zero. That is wrong if such a value isn't finite, if a
//! score outweighs the mask that is added to it, or if other masks hide all the keys that are left.

use std::ops::Range;

use super::head::Head;
use super::softmax::SoftmaxState;
use super::spec::{AttentionSpec, Band, Mask};
use crate::Isa;
use crate::matmul::matrix::Matrix;
use crate::partition::parts;
use crate::vector::rows::{self, first};
use crate::vector::{MAX_LANES, Vector, vectorised};

/// A score of this or less counts as masked: its weight is zero beside any realistic score.
pub const MASKED_SCORE: f32 = -1e30;
/// Operands whose squares sum to no more than this can't make a score large enough to cancel [`MASKED_SCORE`].
const MAX_SQUARED_NORM: f32 = 1e20;

/// How the keys that the first causal mask hides may be skipped, for the operands that pass its checks.
#[derive(Clone, Copy, Debug)]
pub struct CausalSkip {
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
        let skip = spec.masks.iter().find_map(|mask| match *mask {
            Mask::Causal { is_added, .. } => Some(Self { is_added, threshold }),
            _ => None,
        });
        skip.filter(|_| fills().all(|fill| fill <= MASKED_SCORE) && spec.scale.abs() <= 1e6)
    }

    /// Whether a head's keys and values allow skipping.
    ///
    /// # Safety
    /// The head must have the extents of `spec`, which must have queries.
    pub unsafe fn is_exact_for_head(
        self,
        spec: &AttentionSpec,
        head: &Head<'_>,
        band: Band,
        sums: &mut Summation<'_>,
    ) -> bool {
        let [first, last] = [0, spec.queries - 1].map(|query| band.seen(query..query + 1, &head.keys));
        // SAFETY: these keys are the head's.
        around(last.start..first.end, &head.keys).all(|keys| unsafe {
            sums.of(head.value.at(keys.start, 0), [keys.len(), spec.value_depth], Term::Zero) == 0.0
                && (!self.is_added
                    || sums.of(head.key.at(0, keys.start), [spec.depth, keys.len()], Term::Square) <= MAX_SQUARED_NORM)
        })
    }

    /// Whether skipping gave exact results for these rows, which left these `states`.
    ///
    /// # Safety
    /// The head must have the extents of `spec`, and these must be among its rows.
    pub unsafe fn is_exact_for_rows(
        self,
        spec: &AttentionSpec,
        head: &Head<'_>,
        band: Band,
        rows: &Range<usize>,
        states: &[SoftmaxState],
        sums: &mut Summation<'_>,
    ) -> bool {
        let (masks, seen, queries) = (&head.masks, head.seen(Some(band), rows), head.masks.group.queries(rows));
        // SAFETY: these queries and keys are the head's.
        let mut is_bounded = |matrix, size, term| unsafe { sums.of(matrix, size, term) <= MAX_SQUARED_NORM };
        let addends = masks.masks.iter().enumerate().filter_map(|(number, mask)| match mask {
            Mask::Add(operand) => Some((0..masks.group.0).map(move |member| {
                Matrix::of(operand, masks.bytes[number], masks.position(number, operand, member, 0))
                    .at(queries.start, 0)
            })),
            _ => None,
        });
        let mut hidden = addends.flatten().flat_map(|it| around(seen.clone(), &head.keys).map(move |keys| (it, keys)));
        // No key was hidden, or else each query has a real score that no hidden one can have come near.
        seen == head.keys
            || (states.iter().all(|it| it.max > self.threshold)
                && hidden.all(|(it, keys)| {
                    is_bounded(it.at(0, keys.start), [queries.len(), keys.len()], Term::PositiveSquare)
                })
                && (!self.is_added || is_bounded(head.query_at(rows.start), [rows.len(), spec.depth], Term::Square)))
    }
}

/// What there is of `whole` before a part of it, and after.
fn around(part: Range<usize>, whole: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    [whole.start..part.start, part.end.max(part.start)..whole.end].into_iter().filter(|side| !side.is_empty())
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
