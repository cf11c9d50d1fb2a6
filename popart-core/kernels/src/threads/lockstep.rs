//! Rounds of tasks with a barrier after each, for rounds too short to be jobs of their own.
//!
//! No thread waits for another to arrive. One that has finished its task runs any that hasn't been started, and waits
//! only for those that are under way. So a team that is short of threads or of cores is slower, but never stuck.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::workers::spin_until;

/// The progress of one task: twice the rounds that it has finished, and one more while it runs.
#[derive(Default)]
#[repr(align(128))] // Each in a cache line of its own.
pub(crate) struct Progress(AtomicUsize);

/// A task that is under way. Dropping it finishes the round, so that a panic keeps nobody waiting.
struct Claim<'a>(&'a Progress, usize);

impl Progress {
    fn claim(&self, round: usize) -> Option<Claim<'_>> {
        // Looking first leaves the cache line with its owner.
        let is_free = self.0.load(Relaxed) == 2 * round;
        (is_free && self.0.compare_exchange(2 * round, 2 * round + 1, Acquire, Relaxed).is_ok())
            .then(|| Claim(self, round))
    }

    fn finished_rounds(&self) -> usize {
        self.0.load(Acquire) / 2
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.0.store(2 * (self.1 + 1), Release);
    }
}

/// Joins a team of threads that calls `work(round, task)` once for each round and each task, starting on `own` task in
/// every round. A round starts when all of the one before has finished, and sees what that wrote.
///
/// The team shares one new [`Progress`] for each task. One thread is enough, and others may join at any time.
pub(crate) fn in_lockstep(team: &[Progress], own: usize, rounds: usize, work: impl Fn(usize, usize)) {
    for round in 0..rounds {
        for task in (own..team.len()).chain(0..own) {
            if let Some(_claim) = team[task].claim(round) {
                work(round, task);
            }
        }
        for task in team {
            while !spin_until(|| task.finished_rounds() > round) {
                std::thread::yield_now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Isa, ThreadPool};

    #[test]
    fn each_round_follows_the_last_on_any_number_of_threads() {
        for threads in [1, 2, 5, 40] {
            let (team, calls): ([Progress; 5], [AtomicUsize; 5]) = Default::default();
            ThreadPool::new(threads, Isa::PORTABLE).run(team.len(), |own, _| {
                in_lockstep(&team, own, 2000, |round, task| {
                    assert!(calls.iter().all(|calls| (round..=round + 1).contains(&calls.load(Relaxed))));
                    assert_eq!(calls[task].fetch_add(1, Relaxed), round);
                });
            });
            assert_eq!(calls.map(AtomicUsize::into_inner), [2000; 5]);
        }
    }
}
