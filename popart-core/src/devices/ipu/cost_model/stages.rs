//! When each stage of a pipeline works on each micro-batch.

use super::clock::Clock;
use crate::profile::{Loop, StageRun};
use crate::types::Marks;

#[derive(Default)]
pub struct Stages {
    pub runs: Vec<StageRun>,
    /// Whether the last run is still going on.
    is_open: bool,
    /// How many micro-batches each stage has had.
    counts: Vec<usize>,
}

impl Stages {
    /// Notes a task that is about to run. No stage runs twice in a row.
    pub fn enter(&mut self, marks: Marks, clock: &Clock) {
        if let (Some(stage), Some(ipu)) = (marks.stage.map(|stage| stage as usize), marks.ipu.map(usize::from))
            && self.runs.last().is_none_or(|last| last.stage != stage)
        {
            self.push(StageRun { stage, ipu, micro_batch: 0, start: clock.now(ipu), end: clock.now(ipu) });
        }
        self.is_open = marks.stage.is_some();
    }

    /// Brings the run that is going on up to the present.
    pub fn extend(&mut self, clock: &Clock) {
        if let Some(last) = self.runs.last_mut().filter(|_| self.is_open) {
            last.end = clock.now(last.ipu);
        }
    }

    /// Adds the later rounds of a loop, whose first round has the runs from `first` on.
    pub fn repeat(&mut self, first: usize, rounds: usize, span: &Loop) {
        let body = self.runs[first..].to_vec();
        for round in (1..rounds as u64).take_while(|_| !body.is_empty()) {
            let period = (span.end - span.first_round_end) / (rounds as u64 - 1);
            let shift = span.first_round_end - span.start + (round - 1) * period;
            body.iter().for_each(|run| self.push(StageRun { start: run.start + shift, end: run.end + shift, ..*run }));
        }
    }

    fn push(&mut self, run: StageRun) {
        self.counts.resize(self.counts.len().max(run.stage + 1), 0);
        self.runs.push(StageRun { micro_batch: self.counts[run.stage], ..run });
        self.counts[run.stage] += 1;
    }
}
