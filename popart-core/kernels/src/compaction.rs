//! Stream compaction: where a mask is true, and the coordinates of such positions.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::partition::even_part;
use crate::scratch::elements_mut;
use crate::threads::Disjoint;
use crate::{ThreadPool, multiversion};

/// The fewest elements that are worth handing to another thread.
const MIN_TASK_ELEMENTS: usize = 1 << 15;
const MAX_TASKS: usize = 64;

/// For each byte, the numbers of the bits that are set, rising.
const SET_BITS: [[u8; 8]; 256] = {
    let (mut table, mut index) = ([[0; 8]; 256], 0usize);
    while index < 256 * 8 {
        let (byte, bit) = (index / 8, index % 8);
        table[byte][(byte & ((1 << bit) - 1)).count_ones() as usize] = bit as u8;
        index += 1;
    }
    table
};

/// Writes the `i64` positions at which a mask of zeros and ones is one, and gives how many they are. The rest is left as it is.
pub fn true_positions(pool: &ThreadPool, mask: &[u8], positions: &mut [u8]) -> usize {
    let chunk = even_part(mask.len(), MIN_TASK_ELEMENTS.max(mask.len().div_ceil(MAX_TASKS)), 64);
    let (tasks, counts) = (mask.len().div_ceil(chunk), [const { AtomicUsize::new(0) }; MAX_TASKS]);
    let part = |task: usize| &mask[task * chunk..mask.len().min((task + 1) * chunk)];
    pool.run(tasks, |task, _| {
        // A block's count fits in a byte, so it is summed at the full width of a vector.
        let count = |block: &[u8]| usize::from(block.iter().fold(0, |sum: u8, &is_set| sum.wrapping_add(is_set)));
        let (blocks, rest) = part(task).as_chunks::<128>();
        counts[task].store(blocks.iter().map(|block| count(block)).sum::<usize>() + count(rest), Relaxed);
    });
    let (before, positions) =
        (|task: usize| counts[..task].iter().map(|it| it.load(Relaxed)).sum(), Disjoint::new(elements_mut(positions)));
    pool.run(tasks, |task, _| {
        // SAFETY: each task's positions follow those of the tasks before it.
        let positions = unsafe { positions.slice(before(task), counts[task].load(Relaxed)) };
        multiversion(
            pool.isa(),
            #[inline(always)]
            || compact(part(task), (task * chunk) as i64, positions),
        );
    });
    before(tasks)
}

/// Fills `positions`, which has just the room, for a mask that starts at `first`.
#[inline(always)]
fn compact(mask: &[u8], first: i64, positions: &mut [i64]) {
    let (mut done, mut found) = (0, 0);
    // Eight are written at a time, and as many stay as are set. A branch for each would be mispredicted.
    while let (Some(word), Some(room)) = (mask[done..].first_chunk(), positions[found..].first_chunk_mut::<8>()) {
        let byte = (u64::from_le_bytes(*word).wrapping_mul(0x0102_0408_1020_4080) >> 56) as usize;
        let bits = &SET_BITS[byte];
        (0..8).for_each(|at| room[at] = first + done as i64 + i64::from(bits[at]));
        (done, found) = (done + 8, found + byte.count_ones() as usize);
    }
    for (start, block) in (first + done as i64..).step_by(64).zip(mask[done..].chunks(64)) {
        if block.iter().fold(0, |any, is_set| any | is_set) != 0 {
            for (position, _) in (start..).zip(block).filter(|(_, is_set)| **is_set != 0) {
                positions[found] = position;
                found += 1;
            }
        }
    }
}

/// Writes the `i64` coordinates in `shape` of some row-major positions, which are below 2⁵⁰, as `[axes, positions]`.
pub fn unravel(pool: &ThreadPool, positions: &[i64], shape: &[usize], coordinates: &mut [u8]) {
    /// Adding this leaves a whole number in the low bits of an `f64`. Unlike `as`, that is vectorised everywhere.
    const SHIFT: f64 = (3u64 << 51) as f64;
    let (chunk, coordinates) = (MIN_TASK_ELEMENTS / 8, Disjoint::new(elements_mut::<i64>(coordinates)));
    pool.run(positions.len().div_ceil(chunk), |task, _| {
        let own = &positions[task * chunk..positions.len().min((task + 1) * chunk)];
        multiversion(
            pool.isa(),
            #[inline(always)]
            || {
                let mut step = 1.0;
                for (axis, &length) in shape.iter().enumerate().rev() {
                    // SAFETY: each task has the coordinates of its own positions.
                    let results = unsafe { coordinates.slice(axis * positions.len() + task * chunk, own.len()) };
                    let (length, inverses) = (length as f64, [step, step * length as f64].map(f64::recip));
                    for (result, &position) in results.iter_mut().zip(own) {
                        // Half way between whole numbers, rounding can't carry a quotient across one.
                        let middle = f64::from_bits(SHIFT.to_bits().wrapping_add_signed(position)) - SHIFT + 0.5;
                        let coordinate = (middle * inverses[0]).floor() - (middle * inverses[1]).floor() * length;
                        *result = (coordinate + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i64;
                    }
                    step *= length;
                }
            },
        );
    });
}
