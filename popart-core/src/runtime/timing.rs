//! How long the tasks of each program took in its latest run.
//!
//! Every run is timed, so that nobody has to ask first. Reading the clock takes about as long as the shortest tasks do, so a
//! short task is timed only once in a while, and that reading stands for its runs until the next.

use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::program::TaskId;

/// The nanoseconds of a task's work for each time that it is timed. Two readings of the clock are a few thousandths of that.
const WORK_PER_READING: u64 = 25_000;
/// A task counts as at least this long there, for the sake of coarse clocks.
const SHORTEST: u64 = 100;

/// With this many programs, those that the last few calls didn't run are forgotten.
const MAX_PROGRAMS: usize = 16;
const FEW_CALLS: u64 = 4;

/// The timings of the programs that ran lately, by their serial numbers.
#[derive(Default)]
pub struct Timings {
    programs: FxHashMap<u64, Timing>,
    calls: u64,
}

/// One program's latest run.
pub struct Timing {
    /// Indexed by [`TaskId`].
    pub tasks: Vec<TaskTime>,
    /// Whether it got to its end.
    pub(super) is_whole: bool,
    /// The call that it was part of.
    call: u64,
}

/// One task's part of a run.
#[derive(Clone, Copy, Default)]
pub struct TaskTime {
    /// How often the run came to it.
    pub runs: u64,
    /// What it took in all.
    pub nanoseconds: u64,
    /// Its last reading, and how many more of its runs that stands for.
    reading: u32,
    untimed: u32,
}

impl Timings {
    /// An empty timing for a program's next run. Only its first allocates.
    pub fn begin(&mut self, serial: u64, tasks: usize) -> &mut Timing {
        let call = self.calls;
        if self.programs.len() >= MAX_PROGRAMS && !self.programs.contains_key(&serial) {
            self.programs.retain(|_, timing| call - timing.call < FEW_CALLS);
        }
        let first = || Timing { tasks: vec![TaskTime::default(); tasks], is_whole: false, call };
        let timing = self.programs.entry(serial).or_insert_with(first);
        (timing.is_whole, timing.call) = (false, call);
        timing.tasks.iter_mut().for_each(|task| (task.runs, task.nanoseconds) = (0, 0));
        timing
    }

    /// Counts a call, which may have run several programs.
    pub fn end_call(&mut self) {
        self.calls += 1;
    }

    /// A program's latest run, unless that failed.
    pub fn latest(&self, serial: u64) -> Option<&Timing> {
        self.programs.get(&serial).filter(|timing| timing.is_whole)
    }
}

impl Timing {
    /// Counts a task that has nothing to do.
    pub(super) fn pass(&mut self, task: TaskId) {
        self.tasks[task.0].runs += 1;
    }

    /// Counts a task that is about to run, and gives the time if this run of it is to be timed.
    pub(super) fn start(&mut self, task: TaskId) -> Option<Instant> {
        let time = &mut self.tasks[task.0];
        time.runs += 1;
        if time.untimed == 0 {
            return Some(Instant::now());
        }
        time.untimed -= 1;
        time.nanoseconds += u64::from(time.reading);
        None
    }

    /// Notes what a task took. Only if it `is_steady` does that say anything of its next runs.
    pub(super) fn stop(&mut self, task: TaskId, nanoseconds: u64, is_steady: bool) {
        let time = &mut self.tasks[task.0];
        time.nanoseconds += nanoseconds;
        if is_steady && nanoseconds <= WORK_PER_READING {
            (time.reading, time.untimed) = (nanoseconds as u32, (WORK_PER_READING / nanoseconds.max(SHORTEST)) as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a task's 1,000 runs are timed, if each takes so long, and what they all come to.
    fn readings(nanoseconds: u64, is_steady: bool) -> (usize, u64) {
        let mut timings = Timings::default();
        let (timing, task) = (timings.begin(0, 1), TaskId(0));
        let timed =
            (0..1000).filter_map(|_| timing.start(task).map(|_| timing.stop(task, nanoseconds, is_steady))).count();
        assert_eq!(timing.tasks[0].runs, 1000);
        (timed, timing.tasks[0].nanoseconds)
    }

    #[test]
    fn only_short_and_steady_tasks_go_untimed() {
        assert_eq!(readings(50, true), (4, 50_000));
        assert_eq!(readings(0, true), (4, 0));
        assert_eq!(readings(50, false), (1000, 50_000));
        assert_eq!(readings(30_000, true), (1000, 30_000_000));
    }

    #[test]
    fn old_programs_are_forgotten_but_no_stage_of_this_call() {
        let mut timings = Timings::default();
        for serial in 0..1000 {
            timings.begin(serial, 1);
            timings.end_call();
            assert!(timings.programs.len() <= MAX_PROGRAMS);
        }
        (1000..1100).for_each(|serial| timings.begin(serial, 1).is_whole = true);
        assert!((1000..1100).all(|serial| timings.latest(serial).is_some()));
    }
}
