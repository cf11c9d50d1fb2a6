//! Weighted sums of runs of elements, such as rows or the channels of pixels.

use crate::real::Real;
use crate::vector::barrier;

/// The fewest elements of a result that are worth handing to another thread.
pub const MIN_TASK_ELEMENTS: usize = 1 << 14;

/// Adds up the runs of `source` that start at each tap's offset, by its weight. With `adds`, what `sums` holds counts too.
#[inline(always)]
pub fn gather<T: Real>(sums: &mut [T], source: &[T], taps: impl Iterator<Item = (usize, T)> + Clone, adds: bool) {
    if sums.len() == 1 {
        gather_blocks::<T, 1>(sums, source, 0, taps, adds);
        return;
    }
    let done = gather_blocks::<T, 64>(sums, source, 0, taps.clone(), adds);
    let done = gather_blocks::<T, 16>(sums, source, done, taps.clone(), adds);
    let done = gather_blocks::<T, 4>(sums, source, done, taps.clone(), adds);
    gather_blocks::<T, 1>(sums, source, done, taps, adds);
}

/// [`gather`] for as many whole blocks as there are from `start`, each of which stays in registers. Gives their end.
#[inline(always)]
fn gather_blocks<T: Real, const N: usize>(
    sums: &mut [T],
    source: &[T],
    mut start: usize,
    taps: impl Iterator<Item = (usize, T)> + Clone,
    adds: bool,
) -> usize {
    while let Some(result) = sums[start..].first_chunk_mut::<N>() {
        let mut block = if adds { *result } else { [T::ZERO; N] };
        for (offset, weight) in taps.clone() {
            barrier();
            let run = &source[offset + start..offset + start + N];
            (0..N).for_each(|lane| block[lane] += run[lane] * weight);
        }
        *result = block;
        start += N;
    }
    start
}

/// The adjoint of [`gather`]: adds `values`, by each tap's weight, to the run of `target` at its offset.
#[inline(always)]
pub fn scatter<T: Real>(values: &[T], target: &mut [T], taps: impl Iterator<Item = (usize, T)>) {
    for (offset, weight) in taps {
        if let [value] = *values {
            target[offset] += value * weight;
            continue;
        }
        let ((sums, last_sums), (blocks, rest)) =
            (target[offset..][..values.len()].as_chunks_mut::<16>(), values.as_chunks::<16>());
        for (sums, block) in sums.iter_mut().zip(blocks) {
            barrier();
            *sums = std::array::from_fn(|lane| sums[lane] + block[lane] * weight);
        }
        last_sums.iter_mut().zip(rest).for_each(|(sum, &value)| *sum += value * weight);
    }
}
