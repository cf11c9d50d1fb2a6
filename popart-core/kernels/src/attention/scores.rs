//! From one block of scores to the weights of its values.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::head::Masks;
use super::spec::{Mask, keys_seen};
use crate::matmul::Operand;
use crate::scratch::elements;
use crate::vector::math::exp2_of_moderate;
use crate::vector::rows::{self, first};
use crate::vector::{Four, MAX_LANES, Twice, Vector};

/// What a query has met so far.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Running {
    /// The largest score. It is never minus infinity, which couldn't be subtracted from itself.
    pub peak: f32,
    /// The sum of the exponentials of the scores less the peak.
    pub total: f32,
}

// SAFETY: it is two `f32`s and no padding.
unsafe impl bytemuck::Zeroable for Running {}
// SAFETY: it is two `f32`s and no padding.
unsafe impl bytemuck::Pod for Running {}

impl Running {
    pub const START: Self = Self { peak: f32::MIN, total: 0.0 };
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
    pub fn scale_and_mask(&mut self, scale: f32, masks: &Masks<'_>) {
        for (query, row) in self.queries.clone().zip(self.floats.chunks_exact_mut(self.stride)) {
            let (scores, room) = row[..self.keys.len().next_multiple_of(MAX_LANES)].split_at_mut(self.keys.len());
            room.fill(f32::NEG_INFINITY);
            if masks.masks.is_empty() {
                scores.iter_mut().for_each(|score| *score *= scale);
            }
            for (number, mask) in masks.masks.iter().enumerate() {
                // The first mask's pass scales too.
                let (scale, bytes) = (if number == 0 { scale } else { 1.0 }, masks.bytes[number]);
                let start =
                    |it: &Operand| masks.starts[number] + query * it.row_stride + self.keys.start * it.column_stride;
                match *mask {
                    Mask::Add(ref operand) => {
                        let addends = &elements::<f32>(bytes)[start(operand)..];
                        combine(scores, addends, operand.column_stride, |score, addend| score * scale + addend);
                    }
                    Mask::Select { ref flags, keeps, fill } => {
                        let select = |score: f32, flag: u8| if (flag != 0) == keeps { score * scale } else { fill };
                        combine(scores, &bytes[start(flags)..], flags.column_stride, select);
                    }
                    Mask::Causal { ahead, fill, is_added } => {
                        let ahead = Some(ahead.saturating_add(masks.offset));
                        let seen = keys_seen(query, ahead, self.keys.end).saturating_sub(self.keys.start);
                        let (shown, hidden) = scores.split_at_mut(seen);
                        shown.iter_mut().for_each(|score| *score *= scale);
                        hidden
                            .iter_mut()
                            .for_each(|score| *score = if is_added { *score * scale + fill } else { fill });
                    }
                }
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
        // SAFETY: the caller has the instruction set.
        unsafe {
            for (index, (row, running)) in self.floats.chunks_exact(self.stride).zip(running.iter_mut()).enumerate() {
                // A NaN shows in the total, whether or not it is kept here.
                let peak = first(rows::fold(&row[..width], V::splat(running.peak), |x| x, V::at_least));
                if self.keys.start > 0 && peak != running.peak {
                    let factor = first(weight(V::splat(running.peak - peak)));
                    running.total *= factor;
                    sums[index * sums_stride..][..sums_stride].iter_mut().for_each(|sum| *sum *= factor);
                }
                running.peak = peak;
            }
            for (row, running) in self.floats.chunks_exact_mut(self.stride).zip(running) {
                let (most, rest) = row[..width].split_at_mut(width - width % Four::<V>::LANES);
                let Twice(Twice(a, b), Twice(c, d)) = weigh(most, Four::<V>::splat(running.peak));
                running.total += first(((a + b) + (c + d) + weigh(rest, V::splat(running.peak))).fold(V::add));
            }
        }
    }
}

/// The exponential of how far a score is above the peak, which is at most zero.
#[inline(always)]
fn weight<V: Vector>(excess: V) -> V {
    exp2_of_moderate((excess * excess.constant(LOG2_E)).at_least(excess.constant(-127.0)))
}

/// Replaces whole vectors of scores by their weights, and sums those in each lane.
#[inline(always)]
fn weigh<V: Vector>(scores: &mut [f32], peak: V) -> V {
    let mut totals = peak.constant(0.0);
    for scores in scores.chunks_exact_mut(V::LANES) {
        // SAFETY: there is a vector, so there is its instruction set, and the chunk is as long as one.
        unsafe {
            let weights = weight(V::load(scores.as_ptr()) - peak);
            weights.store(scores.as_mut_ptr());
            totals = totals + weights;
        }
    }
    totals
}

/// Replaces each score by a function of it and of its element of `mask`, which are `step` apart.
#[inline(always)]
fn combine<T: Copy>(scores: &mut [f32], mask: &[T], step: usize, function: impl Fn(f32, T) -> f32) {
    if step == 0 {
        let element = mask[0];
        scores.iter_mut().for_each(|score| *score = function(*score, element));
    } else if step == 1 {
        scores.iter_mut().zip(mask).for_each(|(score, &element)| *score = function(*score, element));
    } else {
        scores.iter_mut().enumerate().for_each(|(at, score)| *score = function(*score, mask[at * step]));
    }
}
