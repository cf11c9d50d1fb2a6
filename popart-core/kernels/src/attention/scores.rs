//! From one block of scores to the weights of its values.

use std::ops::Range;

use super::AttentionSpec;
use crate::DataType;
use crate::matmul::Operand;
use crate::scratch::elements;
use crate::vector::math::exp_flushed;
use crate::vector::rows::first;
use crate::vector::{MAX_LANES, Vector};

/// One head's mask, which starts `offset` elements into `bytes`.
pub struct Mask<'a> {
    pub operand: &'a Operand,
    pub bytes: &'a [u8],
    pub offset: usize,
}

/// What a query has met so far.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Running {
    /// The largest score. It is never minus infinity, which couldn't be subtracted from itself.
    peak: f32,
    /// The sum of the exponentials of the scores less the peak.
    total: f32,
}

// SAFETY: it is two `f32`s and no padding.
unsafe impl bytemuck::Zeroable for Running {}
// SAFETY: it is two `f32`s and no padding.
unsafe impl bytemuck::Pod for Running {}

impl Running {
    pub const START: Self = Self { peak: f32::MIN, total: 0.0 };

    pub fn total(self) -> f32 {
        self.total
    }
}

/// The scores of some queries for some keys. Each row has room for a whole number of vectors.
pub struct Scores<'a> {
    pub floats: &'a mut [f32],
    pub stride: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Scores<'_> {
    /// Also hides the room after the last key.
    #[inline(always)]
    pub fn scale_and_mask(&mut self, scale: f32, mask: Option<&Mask<'_>>, spec: &AttentionSpec) {
        for (query, row) in self.queries.clone().zip(self.floats.chunks_exact_mut(self.stride)) {
            let seen = spec.keys_seen(query).saturating_sub(self.keys.start).min(self.keys.len());
            let (scores, hidden) = row[..self.keys.len().next_multiple_of(MAX_LANES)].split_at_mut(seen);
            hidden.fill(f32::NEG_INFINITY);
            let Some(&Mask { operand, bytes, offset }) = mask else {
                scores.iter_mut().for_each(|score| *score *= scale);
                continue;
            };
            let (start, step) =
                (offset + query * operand.row_stride + self.keys.start * operand.column_stride, operand.column_stride);
            if operand.data_type == DataType::Bool {
                combine(
                    scores,
                    &bytes[start..],
                    step,
                    |score, keeps| if keeps != 0 { score * scale } else { f32::NEG_INFINITY },
                );
            } else {
                combine(scores, &elements::<f32>(bytes)[start..], step, |score, addend| score * scale + addend);
            }
        }
    }

    /// Replaces each score by its weight. Where the peak rises, what was summed before is scaled down to match.
    ///
    /// # Safety
    /// The processor must have the instruction set.
    #[inline(always)]
    pub unsafe fn exponentiate<V: Vector>(&mut self, running: &mut [Running], sums: &mut [f32], sums_stride: usize) {
        let width = self.keys.len().next_multiple_of(V::LANES);
        // SAFETY: each chunk is one vector.
        unsafe {
            for (index, (row, running)) in self.floats.chunks_exact(self.stride).zip(running.iter_mut()).enumerate() {
                // A NaN that is dropped here still shows in the total.
                let mut peaks = V::splat(running.peak);
                for scores in row[..width].chunks_exact(V::LANES) {
                    peaks = peaks.at_least(V::load(scores.as_ptr()));
                }
                let peak = first(peaks.fold(V::at_least));
                if self.keys.start > 0 && peak != running.peak {
                    let factor = first(exp_flushed(V::splat(running.peak - peak)));
                    running.total *= factor;
                    sums[index * sums_stride..][..sums_stride].iter_mut().for_each(|sum| *sum *= factor);
                }
                running.peak = peak;
            }
            for (row, running) in self.floats.chunks_exact_mut(self.stride).zip(running) {
                let (peak, mut totals) = (V::splat(running.peak), V::splat(0.0));
                for scores in row[..width].chunks_exact_mut(V::LANES) {
                    let weights = exp_flushed(V::load(scores.as_ptr()) - peak);
                    weights.store(scores.as_mut_ptr());
                    totals = totals + weights;
                }
                running.total += first(totals.fold(V::add));
            }
        }
    }
}

/// Replaces each score by a function of it and of its element of `mask`, which are `step` apart.
#[inline(always)]
fn combine<T: Copy>(scores: &mut [f32], mask: &[T], step: usize, function: impl Fn(f32, T) -> f32) {
    if step == 1 {
        scores.iter_mut().zip(mask).for_each(|(score, &element)| *score = function(*score, element));
    } else {
        scores.iter_mut().enumerate().for_each(|(at, score)| *score = function(*score, mask[at * step]));
    }
}
