//! Scheduling users' code, whose cost nothing but a clock can tell.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use super::{Disjoint, ThreadPool};
use crate::partition::part_start;

/// The least work that is worth handing to another thread, in picoseconds.
const MIN_TASK_TIME: u64 = 2_000_000;
/// The items' costs may differ widely, so there are many tasks to steal.
const TASKS_PER_THREAD: usize = 16;
/// Reading the clock would slow a short loop, so after the first few, cold runs only one in this many is timed.
const TIMED_EVERY: u64 = 32;
const COLD_RUNS: u64 = 3;

/// Runs a loop again and again, on as many threads as the time that it last took is worth.
///
/// That decides only which thread gets an item, so no result depends on it.
#[derive(Debug, Default)]
pub struct AdaptiveLoop {
    /// What an item took on average in picoseconds, or zero before the first run.
    time: AtomicU64,
    runs: AtomicU64,
}

impl AdaptiveLoop {
    /// Calls `work(range, part)` for ranges that cover `0..items`, where `part` is the `per_worker` bytes of `scratch`
    /// that its worker owns. If several fail, the error is that of the first range.
    pub fn run<E: Send>(
        &self,
        pool: &ThreadPool,
        items: usize,
        (scratch, per_worker): (&mut [u8], usize),
        work: impl Fn(Range<usize>, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        if items < 2 || pool.threads() == 1 {
            return work(0..items, &mut scratch[..per_worker]);
        }
        let (time, runs) = (self.time.load(Relaxed), self.runs.load(Relaxed));
        self.runs.store(runs.wrapping_add(1), Relaxed);
        let is_timed = runs < COLD_RUNS || runs.is_multiple_of(TIMED_EVERY);
        let worthwhile = if time == 0 {
            items
        } else {
            (time.saturating_mul(items as u64) / MIN_TASK_TIME).min(items as u64) as usize
        };
        if worthwhile < 2 && !is_timed {
            return work(0..items, &mut scratch[..per_worker]);
        }

        let tasks = worthwhile.clamp(1, pool.threads() * TASKS_PER_THREAD);
        // Every thread gets as many tasks as the others.
        let tasks = if tasks > pool.threads() && tasks < items { tasks - tasks % pool.threads() } else { tasks };
        let start_of = |task| part_start(items, tasks, task);
        let (time, first_failed, error) = (AtomicU64::new(0), AtomicUsize::new(usize::MAX), Mutex::new(None));
        pool.run_with_scratch(tasks, scratch, per_worker, |task, part| {
            if task > first_failed.load(Relaxed) {
                return;
            }
            let started = is_timed.then(Instant::now);
            if let Err(failure) = work(start_of(task)..start_of(task + 1), part) {
                let mut error = error.lock().unwrap_or_else(PoisonError::into_inner);
                if task < first_failed.fetch_min(task, Relaxed) {
                    *error = Some(failure);
                }
            }
            started.inspect(|started| _ = time.fetch_add(started.elapsed().as_nanos() as u64, Relaxed));
        });
        error.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)?;
        if is_timed {
            self.time.store((time.into_inner().saturating_mul(1000) / items as u64).max(1), Relaxed);
        }
        Ok(())
    }

    /// As [`run`](Self::run), where the items are the chunks of `data`. `work` gets several at once, with the position
    /// of their first element.
    pub fn chunks<T: Send, E: Send>(
        &self,
        pool: &ThreadPool,
        (data, chunk): (&mut [T], usize),
        scratch: (&mut [u8], usize),
        work: impl Fn(usize, &mut [T], &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let (length, data) = (data.len(), Disjoint::new(data));
        self.run(pool, length.div_ceil(chunk), scratch, |chunks, part| {
            let (start, end) = (chunks.start * chunk, length.min(chunks.end.saturating_mul(chunk)));
            // SAFETY: each range runs once, and the ranges don't overlap.
            work(start, unsafe { data.slice(start, end - start) }, part)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::Isa;

    #[test]
    fn every_item_runs_once_whatever_the_time() {
        let pool = ThreadPool::new(3, Isa::PORTABLE);
        for (items, time) in (0..70).flat_map(|items| [0, 1, 200_000, 900_000, u64::MAX].map(|time| (items, time))) {
            let counts: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
            let count = |range: Range<usize>, _: &mut [u8]| {
                counts[range].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
                Ok::<_, ()>(())
            };
            AdaptiveLoop { time: time.into(), runs: 0.into() }.run(&pool, items, (&mut [], 0), count).unwrap();
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn the_first_items_error_wins_though_it_comes_last() {
        let (pool, both_here) = (ThreadPool::new(2, Isa::PORTABLE), Barrier::new(2));
        let failing = |range: Range<usize>, _: &mut [u8]| {
            both_here.wait();
            std::thread::sleep(std::time::Duration::from_millis(if range.start == 0 { 20 } else { 0 }));
            Err(range.start)
        };
        assert_eq!(AdaptiveLoop::default().run(&pool, 2, (&mut [], 0), failing), Err(0));
    }
}
