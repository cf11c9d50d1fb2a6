//! A fork-join thread pool with work stealing, which runs the kernels.

mod adaptive;
mod disjoint;
mod lockstep;
mod workers;

use std::fmt;
use std::sync::Mutex;

use crate::Isa;
pub use adaptive::AdaptiveLoop;
pub(crate) use disjoint::Disjoint;
pub(crate) use lockstep::{Progress, in_lockstep};
use workers::Workers;

/// Threads that share a kernel's tasks, and the instruction set that they run.
///
/// The caller is one of the threads. The others start at the first call that needs them, spin briefly between calls
/// and then sleep. A caller that finds the pool busy, as a task of the same pool does, runs its tasks by itself.
pub struct ThreadPool {
    threads: usize,
    isa: Isa,
    workers: Mutex<Option<Workers>>,
}

impl ThreadPool {
    /// A pool of `threads` threads, the caller among them, or of one if that is zero.
    pub fn new(threads: usize, isa: Isa) -> Self {
        Self { threads: threads.max(1), isa, workers: Mutex::new(None) }
    }

    /// How many threads share the work.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The instruction set that kernels are to use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Calls `work(task, worker)` for each task below `tasks`, and returns when all are done.
    ///
    /// `worker` is below both `threads()` and `tasks`, and no two tasks run with the same one at once. Each worker
    /// starts on its own range of consecutive tasks, so similar calls find their data in the same core's cache, and
    /// then steals from the others. A panic in a task is raised again in the caller.
    pub fn run(&self, tasks: usize, work: impl Fn(usize, usize) + Sync) {
        self.run_on(self.threads, tasks, &work);
    }

    /// Calls `work(task, chunk)` for each chunk of `data`, as [`slice::chunks_mut`] cuts it.
    pub fn chunks<T: Send>(&self, data: &mut [T], chunk: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        self.chunks_with_scratch(data, chunk, &mut [], 0, |task, chunk, _| work(task, chunk));
    }

    /// Calls `work(task, part)` for each task, where `part` is the `per_worker` bytes of `scratch` that its worker
    /// owns.
    ///
    /// No more workers take part than `scratch` has parts.
    pub(crate) fn run_with_scratch(
        &self,
        tasks: usize,
        scratch: &mut [u8],
        per_worker: usize,
        work: impl Fn(usize, &mut [u8]) + Sync,
    ) {
        let parts = scratch.len().checked_div(per_worker).unwrap_or(self.threads);
        let scratch = Disjoint::new(scratch);
        self.run_on(parts.min(self.threads), tasks, &|task, worker| {
            // SAFETY: a worker runs one task at a time, and the workers' parts don't overlap.
            work(task, unsafe { scratch.slice(worker * per_worker, per_worker) });
        });
    }

    /// [`Self::chunks`] and [`Self::run_with_scratch`] at once: calls `work(task, chunk, part)`.
    pub(crate) fn chunks_with_scratch<T: Send>(
        &self,
        data: &mut [T],
        chunk: usize,
        scratch: &mut [u8],
        per_worker: usize,
        work: impl Fn(usize, &mut [T], &mut [u8]) + Sync,
    ) {
        let length = data.len();
        if length == 0 {
            return;
        }
        let data = Disjoint::new(data);
        self.run_with_scratch(length.div_ceil(chunk), scratch, per_worker, |task, part| {
            let start = task * chunk;
            // SAFETY: each task runs once, and the tasks' chunks don't overlap.
            work(task, unsafe { data.slice(start, chunk.min(length - start)) }, part);
        });
    }

    fn run_on(&self, workers: usize, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        let workers = workers.min(tasks);
        if workers > 1
            && let Ok(mut guard) = self.workers.try_lock()
        {
            let mut panics = guard.get_or_insert_with(|| Workers::start(self.threads)).run(workers, tasks, work);
            drop(guard);
            // The others go first, since a payload that panics as it is dropped would abort an unwinding thread.
            panics.truncate(1);
            if let Some(panic) = panics.pop() {
                std::panic::resume_unwind(panic);
            }
        } else {
            (0..tasks).for_each(|task| work(task, 0));
        }
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadPool").field("threads", &self.threads).field("isa", &self.isa).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::time::Duration;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        let pool = ThreadPool::new(3, Isa::PORTABLE);
        for tasks in 0..200 {
            let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, |task, worker| {
                assert!(worker < tasks.min(3));
                counts[task].fetch_add(1, Relaxed);
            });
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn sleeping_workers_wake() {
        let (pool, all_here) = (ThreadPool::new(3, Isa::PORTABLE), Barrier::new(3));
        for _ in 0..3 {
            pool.run(3, |_, _| _ = all_here.wait());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[test]
    fn one_task_starts_no_thread() {
        let pool = ThreadPool::new(4, Isa::PORTABLE);
        pool.run(1, |_, worker| assert_eq!(worker, 0));
        assert!(pool.workers.lock().unwrap().is_none());
    }

    #[test]
    fn a_busy_pool_still_runs_tasks() {
        let (pool, count) = (ThreadPool::new(2, Isa::PORTABLE), AtomicUsize::new(0));
        pool.run(4, |_, _| pool.run(5, |_, _| _ = count.fetch_add(1, Relaxed)));
        assert_eq!(count.into_inner(), 20);
    }

    #[test]
    fn a_workers_panic_reaches_the_caller_and_spares_the_pool() {
        let (pool, both_here) = (ThreadPool::new(2, Isa::PORTABLE), Barrier::new(2));
        let failing = |_, worker| {
            both_here.wait();
            assert!(worker == 0, "from the worker");
        };
        let panic = catch_unwind(AssertUnwindSafe(|| pool.run(2, failing))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"from the worker"));
        pool.run(2, |_, _| _ = both_here.wait());
    }

    #[test]
    fn a_panic_that_panics_as_it_is_dropped_still_waits_for_the_workers() {
        struct Bomb;
        impl Drop for Bomb {
            fn drop(&mut self) {
                panic!("from the payload");
            }
        }
        let (pool, all_here) = (ThreadPool::new(3, Isa::PORTABLE), Barrier::new(3));
        for bomber in [0, 1] {
            let finished = AtomicUsize::new(0);
            let failing = |_, worker| {
                all_here.wait();
                if worker == 1 - bomber {
                    resume_unwind(Box::new(()));
                }
                std::thread::sleep(Duration::from_millis(if worker == bomber { 50 } else { 300 }));
                if worker == bomber {
                    resume_unwind(Box::new(Bomb));
                }
                finished.fetch_add(1, Relaxed);
            };
            // On a busy machine the bomb may come first, and be what is caught.
            std::mem::forget(catch_unwind(AssertUnwindSafe(|| pool.run(3, failing))).unwrap_err());
            assert_eq!(finished.into_inner(), 1);
        }
    }

    #[test]
    fn chunks_cover_the_data_with_scratch_for_fewer_workers() {
        let mut data = [0; 23];
        ThreadPool::new(4, Isa::PORTABLE).chunks_with_scratch(&mut data, 5, &mut [0; 17], 8, |task, chunk, part| {
            assert_eq!(part.len(), 8);
            chunk.fill(task);
        });
        assert_eq!(data, std::array::from_fn(|index| index / 5));
    }
}
