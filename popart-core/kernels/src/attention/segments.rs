//! Flash-Decoding (Dao, Haziza, Massa and Sizov, 2023), for one query and too few heads to keep the threads busy.
//!
//! Each task takes a segment of a head's keys, and leaves a partial result. Those are then merged, in order.

use std::ops::Range;

use super::softmax::SoftmaxState;
use crate::matmul::panels::MAX_NR;
use crate::partition::parts;
use crate::scratch::{bytes_for, take};
use crate::size::product;

/// Keys are split until there are about this many tasks. It doesn't follow the threads, since it decides the bits.
const TASKS: usize = 16;
/// The keys that are worth a task.
const SEGMENT_KEYS: usize = 256;

/// How each head's keys are split.
#[derive(Clone, Copy, Debug)]
pub struct Segments {
    /// The most that a head has.
    pub count: usize,
    rows: usize,
    /// The distance between the rows of a partial result's sums.
    stride: usize,
}

impl Segments {
    /// The segments for heads that read up to this many keys, unless one each will do.
    pub fn plan(heads: usize, keys: usize, rows: usize, stride: usize) -> Option<Self> {
        let count = TASKS.checked_div(heads)?.min(keys.div_ceil(SEGMENT_KEYS));
        (count > 1).then_some(Self { count, rows, stride })
    }

    /// The keys of each segment of a head that reads these. They follow what a cache holds, and not its capacity.
    pub fn split(self, keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let count = keys.len().div_ceil(SEGMENT_KEYS).clamp(1, self.count);
        parts(keys.clone(), keys.len().div_ceil(count).max(1).next_multiple_of(MAX_NR))
    }

    /// The size of one partial result.
    pub fn bytes(self) -> usize {
        bytes_for::<SoftmaxState>(self.rows).saturating_add(bytes_for::<f32>(product([self.rows, self.stride])))
    }

    /// A partial result's softmax and sums of weighted values, for each row.
    pub fn partial(self, mut bytes: &mut [u8]) -> (&mut [SoftmaxState], &mut [f32]) {
        (take(&mut bytes, self.rows), take(&mut bytes, self.rows * self.stride))
    }

    /// The partial results of a head that reads these keys, merged into the first.
    pub fn merge(self, keys: Range<usize>, partials: &mut [u8]) -> (&mut [SoftmaxState], &mut [f32]) {
        let (first, others) = partials.split_at_mut(self.bytes());
        let (states, sums) = self.partial(first);
        for other in others.chunks_exact_mut(self.bytes()).take(self.split(keys).count() - 1) {
            let (other_states, other_sums) = self.partial(other);
            for (row, (state, other)) in states.iter_mut().zip(other_states).enumerate() {
                let span = row * self.stride..(row + 1) * self.stride;
                state.merge(&mut sums[span.clone()], other, &other_sums[span]);
            }
        }
        (states, sums)
    }
}
