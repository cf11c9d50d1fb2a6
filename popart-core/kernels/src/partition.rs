//! Cutting work into tasks for threads and blocks for caches.

use std::ops::Range;

/// The fewest multiply-adds that are worth handing to another thread.
pub const MIN_TASK_WORK: usize = 1 << 18;

/// Tasks for each thread, where extra tasks cost nothing, so that idle threads can steal from a slow one.
pub const TASKS_PER_THREAD: usize = 4;

/// The size of the fewest equal parts of `total` that are at most `limit`, rounded up to a multiple of `unit`.
pub fn even_part(total: usize, limit: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit.max(1)).max(1)).max(1).next_multiple_of(unit)
}

/// `range` in parts of `size`. There is always one, even of an empty range.
pub fn parts(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    (range.start..range.end.max(range.start + 1)).step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Where one of `parts` ranges starts, which share `0..total` as evenly as can be.
#[inline]
pub fn part_start(total: usize, parts: usize, part: usize) -> usize {
    part * (total / parts) + part.min(total % parts)
}

/// What two ranges share. If that is nothing, it still lies within the first.
#[inline(always)]
pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = b.start.max(a.start).min(a.end);
    start..b.end.min(a.end).max(start)
}
