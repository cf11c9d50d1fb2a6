//! Greedy non-max suppression: boxes are visited by falling score, and each is kept unless it overlaps one that was.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;

use super::compaction::compacted;
use super::prelude::*;
use crate::trace::while_loop;
use crate::types::{Element, Result};

/// How many kept boxes a candidate is compared with at once.
const LANES: usize = 16;
/// How many scores are compared with the threshold at once.
const SCANNED: usize = 64;
/// The most parts that the classes are shared out in. Each part clears its scratch memory once.
const PARTS: usize = 16;

/// The `i64` positions of the boxes that greedy non-max suppression keeps, by falling score, as in torchvision.
///
/// A box is two opposite corners, such as `[x1, y1, x2, y2]`. Of equal scores, the first wins.
#[custom_op(signature = <T: Float>(boxes: T[n, 4], scores: T[n]) -> i64[_], inline, no_grad)]
pub struct NonMaxSuppression {
    /// A box is dropped if its intersection over union with one that is kept is above this.
    #[default(0.5)]
    iou_threshold: f64,
    /// Only boxes whose scores are above this take part.
    score_threshold: Option<f64>,
    /// The most boxes to keep.
    max_count: Option<usize>,
}

impl Expand for NonMaxSuppression {
    fn expand(&self, (boxes, scores): (Tensor, Tensor)) -> Tensor {
        let [boxes, scores] = [reshape_axes(boxes, 0, 0, &[1]), reshape_axes(scores, 0, 0, &[1, 1])];
        let (overlap, least) = (self.iou_threshold.into(), self.score_threshold.map(Tensor::from));
        Suppress { most: self.max_count.unwrap_or(usize::MAX), is_centred: false }.kept(boxes, scores, overlap, least)
    }
}

/// Suppression for each image and class apart. It gives the row-major positions in `scores` of what is kept.
#[custom_op(
    signature = <T: Float>(boxes: T[batch, n, 4], scores: T[batch, classes, n], overlap: T[], least: Option<T[]>)
        -> (i64[..=_], i64[]),
    rule = suppress_shape(scores, self.most),
    no_grad,
)]
pub(crate) struct Suppress {
    /// For each class.
    pub most: usize,
    /// Whether a box is its centre and its size, and not two corners.
    pub is_centred: bool,
}

const fn suppress_shape(scores: Shape, most: Value) -> Ruling<[Shape; 2]> {
    let count = Shape::scalar(Some(DataType::I64));
    Accept([count.push(scores.dim(0).times(scores.dim(1)).times(most.dim())), count])
}

impl Suppress {
    /// Records the op in `f32` or `f64`, with no larger a bound than it needs.
    pub(crate) fn kept(self, boxes: Tensor, scores: Tensor, overlap: Tensor, least: Option<Tensor>) -> Tensor {
        let boxes = widened(boxes);
        let alike = |x| converted(x, boxes.data_type());
        let op = Self { most: self.most.min(scores.dim(2)), ..self };
        op.apply((boxes, alike(scores), alike(overlap), least.map(alike))).0
    }
}

/// All classes at once. Each round picks the best box that is left, and drops those that overlap it.
impl Expand for Suppress {
    fn expand(&self, (boxes, scores, overlap, least): Self::Inputs) -> (Tensor, Tensor) {
        let (most, [batch, classes, count]) = (self.most, [0, 1, 2].map(|axis| scores.dim(axis)));
        let no_picks = filled(&TensorInfo::new(DataType::I64, [batch, classes, most]), -1.0);
        let [a, b] = [0, 2].map(|start| sliced(boxes, 2, start, 2));
        let [low, high] = if self.is_centred { [a - b / 2, a + b / 2] } else { [minimum(a, b), maximum(a, b)] };
        let area = |low: Tensor, high: Tensor| reduced(relu(high - low), Reduction::Product, &[3]);
        let (order, numbers) = (Argsort::new().descending(true).apply(scores), iota(DataType::I64, count, 0));
        let ranks = argsort(order);
        let round = |(turn, is_left, picks): (Tensor, Tensor, Tensor)| {
            let best = Argmin::new().axis(2).keepdims(true).apply(select(is_left, ranks, count));
            let corner = |of| reshape_axes(gather_rows(of, best, false), 2, 0, &[1]);
            let ([best_low, best_high], [low, high]) =
                ([low, high].map(corner), [low, high].map(|it| reshape_axes(it, 1, 0, &[1])));
            let shared = area(maximum(low, best_low), minimum(high, best_high));
            let is_close =
                greater(shared, 0) & greater(shared / (area(low, high) + area(best_low, best_high) - shared), overlap);
            let pick = select(reduced(is_left, Reduction::Max, &[2]), best, -1);
            let is_left = is_left & !squeezed(is_close, &[3]) & not_equal(numbers, best);
            (turn + 1, is_left, DynamicUpdate::new().axis(2).apply((picks, pick, turn)))
        };
        let is_candidate = least.map_or_else(|| equal(ranks, ranks), |least| greater(scores, least));
        let first = (scalar(DataType::I64, 0.0), is_candidate, no_picks);
        let picks = match most.min(count) {
            0 => no_picks,
            _ => while_loop(first, |(turn, is_left, _)| less(turn, most) & any(is_left), round).2,
        };
        let picks = reshaped(picks, &[batch * classes, most]);
        let flat = |x| reshaped(x, &[batch * classes * most]);
        compacted(flat(picks + iota(DataType::I64, batch * classes, 1) * count), flat(greater_equal(picks, 0)))
    }
}

impl Compute for Suppress {
    fn scratch(&self, (_, scores, ..): (TensorInfo, TensorInfo, TensorInfo, Option<TensorInfo>)) -> Scratch {
        let kept = self.most.div_ceil(LANES) * size_of::<Block<f64>>();
        Scratch::new().per_thread::<u8>(scores.shape()[2] * size_of::<Candidate>() + kept)
    }

    fn compute(
        &self,
        (boxes, scores, overlap, least): (Operand<'_>, Operand<'_>, Operand<'_>, Option<Operand<'_>>),
        (mut kept, mut count): (OperandMut<'_>, OperandMut<'_>),
    ) -> Result<()> {
        let (places, (classes, n)) = (kept.as_slice_mut::<i64>()?, (scores.shape()[1], scores.shape()[2]));
        if places.is_empty() {
            return Ok(());
        }
        // Each class fills a row of its own, and ends a short one with -1.
        let rows = (places.len() / self.most).div_ceil(PARTS);
        let (threads, parts) = (scores.threads(), places.chunks_mut(rows * self.most).enumerate());
        crate::with_type!(scores.data_type(), T in [f32, f64] => {
            let (boxes, scores) = (boxes.as_slice::<T>()?.as_chunks().0, scores.as_slice::<T>()?);
            let overlap = overlap.as_slice::<T>()?[0];
            let least = least.map(|least| least.as_slice::<T>()).transpose()?.map(|least| least[0]);
            threads.for_each_with_scratch(parts, #[inline(always)] |(part, places), scratch: &mut [u8]| {
                let (candidates, kept) = scratch.split_at_mut(n * size_of::<Candidate>());
                for (row, places) in (part * rows..).zip(places.chunks_mut(self.most)) {
                    let candidates = candidates_of(&scores[row * n..][..n], least, bytemuck::cast_slice_mut(candidates));
                    let boxes = &boxes[row / classes * n..][..n];
                    let found = self.pick(boxes, candidates, overlap, bytemuck::cast_slice_mut(kept), places);
                    places[..found].iter_mut().for_each(|place| *place += (row * n) as i64);
                    places[found..].iter_mut().take(1).for_each(|end| *end = -1);
                }
            })
        })?;
        let mut total = 0;
        for start in (0..places.len()).step_by(self.most) {
            let found = places[start..][..self.most].iter().take_while(|&&place| place >= 0).count();
            places.copy_within(start..start + found, total);
            total += found;
        }
        count.as_slice_mut()?[0] = total as i64;
        Ok(())
    }
}

trait Real: Element + Pod + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {}

impl Real for f32 {}
impl Real for f64 {}

/// A key that rises as the score falls, and then the box's number. So the least is the next to visit.
type Candidate = u128;

/// The two low coordinates, the two high ones and the area, each for several boxes.
type Block<T> = [[T; LANES]; 5];

/// Writes the boxes whose scores are above `least` at the start of `room`, and gives that part.
#[inline(always)]
fn candidates_of<'a, T: Real>(scores: &[T], least: Option<T>, room: &'a mut [Candidate]) -> &'a mut [Candidate] {
    let mut found = 0;
    for (start, scores) in (0u64..).step_by(SCANNED).zip(scores.chunks(SCANNED)) {
        // Few scores pass, as a rule, and this test is vectorised.
        if least.is_some_and(|least| !scores.iter().fold(false, |any, &score| any | (score > least))) {
            continue;
        }
        for (number, score) in (start..).zip(scores).filter(|(_, score)| least.is_none_or(|least| **score > least)) {
            let (score, magnitude) = (score.to_f64(), score.to_f64().abs().to_bits());
            let key = if score < 0.0 { (1 << 63) + magnitude } else { (1 << 63) - magnitude };
            room[found] = u128::from(if score.is_nan() { 0 } else { key }) << 64 | u128::from(number);
            found += 1;
        }
    }
    &mut room[..found]
}

impl Suppress {
    /// Writes the numbers of the boxes that one class keeps, until `places` is full, and gives how many they are.
    #[inline(always)]
    fn pick<T: Real>(
        &self,
        boxes: &[[T; 4]],
        mut candidates: &mut [Candidate],
        overlap: T,
        kept: &mut [Block<T>],
        places: &mut [i64],
    ) -> usize {
        // The places may be full long before the last candidate, so those are sorted in batches of growing size.
        let (mut found, mut batch) = (0usize, 4 * places.len());
        while !candidates.is_empty() {
            if batch < candidates.len() {
                candidates.select_nth_unstable(batch);
            }
            let (best, rest) = candidates.split_at_mut(batch.min(candidates.len()));
            best.sort_unstable();
            for number in best.iter().map(|&candidate| candidate as u64 as usize) {
                let own = self.measure(boxes[number]);
                if overlaps(own, &kept[..found.div_ceil(LANES)], overlap) {
                    continue;
                }
                let (block, lane) = (&mut kept[found / LANES], found % LANES);
                if lane == 0 {
                    // An empty box overlaps nothing.
                    *block = [[T::default(); LANES]; 5];
                }
                block.iter_mut().zip(own).for_each(|(lanes, value)| lanes[lane] = value);
                places[found] = number as i64;
                found += 1;
                if found == places.len() {
                    return found;
                }
            }
            (candidates, batch) = (rest, 4 * batch);
        }
        found
    }

    /// A box as a [`Block`] has it.
    #[inline(always)]
    fn measure<T: Real>(&self, [a, b, c, d]: [T; 4]) -> [T; 5] {
        let half = T::from_f64(0.5);
        let [[left, right], [top, bottom]] = [[a, c], [b, d]].map(|[first, second]| match self.is_centred {
            true => [first - second * half, first + second * half],
            false if first < second => [first, second],
            false => [second, first],
        });
        [left, top, right, bottom, (right - left) * (bottom - top)]
    }
}

/// Whether a box's intersection over union with any of some others is above `overlap`.
#[inline(always)]
fn overlaps<T: Real>(own: [T; 5], others: &[Block<T>], overlap: T) -> bool {
    let (min, max) = (|a: T, b: T| if a < b { a } else { b }, |a: T, b: T| if a > b { a } else { b });
    for [left, top, right, bottom, area] in others {
        let mut any = false;
        for lane in 0..LANES {
            let width = min(own[2], right[lane]) - max(own[0], left[lane]);
            let height = min(own[3], bottom[lane]) - max(own[1], top[lane]);
            let shared = max(width, T::default()) * max(height, T::default());
            any |= (shared > T::default()) & (shared / (own[4] + area[lane] - shared) > overlap);
        }
        if any {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use ndarray::{Array3, arr0};

    use super::Suppress;
    use crate::op_check::OpCheck;

    #[test]
    fn the_loop_agrees_with_the_expansion() {
        // Whole numbers make ties, empty boxes and overlaps that equal the threshold.
        let scattered = |index: usize, range: usize| (index * index * 31 % 1009 % range) as f32;
        let boxes = Array3::from_shape_fn((2, 90, 4), |(image, n, at)| scattered(image * 360 + n * 4 + at, 9) - 1.0);
        let scores = Array3::from_shape_fn((2, 9, 90), |(image, class, n)| scattered(image + class * 90 + n, 13) - 4.0);
        for (most, is_centred) in [(0, false), (3, true), (20, false), (90, true)] {
            let check = OpCheck::new(Suppress { most, is_centred });
            check.run((&boxes, &scores, arr0(0.25f32))).unwrap();
            check.run((&boxes, &scores, arr0(0f32), arr0(2f32))).unwrap();
        }
    }
}
