//! Masking a block of scores, and the online softmax that turns them into weights.
//!
//! Each query keeps a running maximum and sum, and what it has summed is rescaled when the maximum rises. See Milakov
//! and Gimelshein, "Online normalizer calculation for softmax" (2018).

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::head::Masks;
use super::spec::Mask;
use crate::scratch::elements;
use crate::vector::math::exp2_bounded;
use crate::vector::rows::{self, first};
use crate::vector::{MAX_LANES, Vector, X2, X4};

/// One query's online softmax over the keys so far.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SoftmaxState {
    /// The largest score. It is never minus infinity, which couldn't be subtracted from itself.
    pub max: f32,
    /// The sum of the exponentials of the scores less the maximum.
    pub total: f32,
}

// SAFETY: it is two `f32`s and no padding.
unsafe impl bytemuck::Zeroable for SoftmaxState {}
// SAFETY: it is two `f32`s and no padding.
unsafe impl bytemuck::Pod for SoftmaxState {}

impl SoftmaxState {
    pub const START: Self = Self { max: f32::MIN, total: 0.0 };

    /// Takes in the softmax over other keys, and adds their weighted values to its own `sums`.
    pub fn merge(&mut self, sums: &mut [f32], other: &Self, other_sums: &[f32]) {
        let max = self.max.max(other.max);
        let [own, added] = [self.max, other.max].map(|it| libm::expf(it - max));
        sums.iter_mut().zip(other_sums).for_each(|(sum, other)| *sum = *sum * own + other * added);
        *self = Self { max, total: self.total * own + other.total * added };
    }
}

/// The scores of some rows for some keys. Each row is padded to a whole number of vectors.
pub struct Scores<'a> {
    pub floats: &'a mut [f32],
    pub stride: usize,
    pub rows: Range<usize>,
    pub keys: Range<usize>,
}

impl Scores<'_> {
    /// Scales the scores and applies the masks. The padding after the last key is masked too.
    #[inline(always)]
    pub fn scale_and_mask(&mut self, scale: f32, masks: &Masks<'_>) {
        for (query, row) in self.rows.clone().zip(self.floats.chunks_exact_mut(self.stride)) {
            let (scores, padding) = row[..self.keys.len().next_multiple_of(MAX_LANES)].split_at_mut(self.keys.len());
            padding.fill(f32::NEG_INFINITY);
            if masks.masks.is_empty() {
                scores.iter_mut().for_each(|score| *score *= scale);
            }
            for (number, mask) in masks.masks.iter().enumerate() {
                // The first mask's pass scales too.
                let (scale, bytes) = (if number == 0 { scale } else { 1.0 }, masks.bytes[number]);
                let start = |operand| masks.position(number, operand, query, self.keys.start);
                match *mask {
                    Mask::Add(ref operand) => {
                        let addends = &elements::<f32>(bytes)[start(operand)..];
                        combine(scores, addends, operand.column_stride, |score, addend| score * scale + addend);
                    }
                    Mask::Select { ref flags, keeps, fill } => {
                        let select = |score: f32, flag: u8| if (flag != 0) == keeps { score * scale } else { fill };
                        combine(scores, &bytes[start(flags)..], flags.column_stride, select);
                    }
                    Mask::Causal { fill, is_added, .. } => {
                        let shown = masks.shown(number, query, &self.keys);
                        let (earlier, rest) = scores.split_at_mut(shown.start - self.keys.start);
                        let (shown, later) = rest.split_at_mut(shown.len());
                        shown.iter_mut().for_each(|score| *score *= scale);
                        for hidden in [earlier, later] {
                            hidden.iter_mut().for_each(|it| *it = if is_added { *it * scale + fill } else { fill });
                        }
                    }
                }
            }
        }
    }

    /// Replaces each score by its weight. Where the maximum rises, that query's row of `sums` is scaled down to match.
    /// Those rows are `stride` apart.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set.
    #[inline(always)]
    pub unsafe fn exponentiate<V: Vector>(&mut self, states: &mut [SoftmaxState], sums: &mut [f32], stride: usize) {
        let width = self.keys.len().next_multiple_of(V::LANES);
        // SAFETY: the caller has the instruction set.
        unsafe {
            for (index, (row, state)) in self.floats.chunks_exact(self.stride).zip(states.iter_mut()).enumerate() {
                // A NaN shows in the total, whether or not it is kept here.
                let max = first(rows::fold(&row[..width], V::splat(state.max), |x| x, V::at_least));
                if state.total != 0.0 && max != state.max {
                    let factor = first(weight(V::splat(state.max - max)));
                    state.total *= factor;
                    sums[index * stride..][..stride].iter_mut().for_each(|sum| *sum *= factor);
                }
                state.max = max;
            }
            for (row, state) in self.floats.chunks_exact_mut(self.stride).zip(states) {
                // Four vectors at a time hide the latency of the exponential.
                let (most, rest) = row[..width].split_at_mut(width - width % X4::<V>::LANES);
                let X2(X2(a, b), X2(c, d)) = exponentiate_lanes(most, X4::<V>::splat(state.max));
                state.total += first(((a + b) + (c + d) + exponentiate_lanes(rest, V::splat(state.max))).fold(V::add));
            }
        }
    }
}

/// `exp(excess)`, where `excess` is a score less the maximum, and so at most zero.
#[inline(always)]
fn weight<V: Vector>(excess: V) -> V {
    exp2_bounded((excess * excess.constant(LOG2_E)).at_least(excess.constant(-127.0)))
}

/// Replaces whole vectors of scores by their weights, and sums those in each lane.
#[inline(always)]
fn exponentiate_lanes<V: Vector>(scores: &mut [f32], max: V) -> V {
    let mut totals = max.constant(0.0);
    for scores in scores.chunks_exact_mut(V::LANES) {
        // SAFETY: there is a vector, so there is its instruction set, and the chunk is as long as one.
        unsafe {
            let weights = weight(V::load(scores.as_ptr()) - max);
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
