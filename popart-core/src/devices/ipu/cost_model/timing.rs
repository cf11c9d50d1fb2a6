//! Puts a program's phases on the clock. A loop's body is timed once and then scaled, and branches are weighted by how
//! often they were taken.

use std::ops::Range;

use super::clock::{Clock, Snapshot};
use super::listing::{Listing, PhaseAt};
use super::phases::{CostModel, Executor, sync};
use super::stages::Stages;
use crate::profile::{Cycles, Loop};
use crate::program::Point;
use crate::runtime::Decisions;

/// When each phase first starts, and how often it runs.
#[derive(Default)]
pub struct Timing {
    pub cycles: Cycles,
    pub steps: Vec<(u64, f64)>,
    pub loops: Vec<Loop>,
    pub stages: Stages,
}

/// A loop or a pair of branches that hasn't ended yet.
struct OpenScope {
    snapshot: Snapshot,
    first_step: usize,
    /// How many runs of stages came before it.
    first_stage: usize,
    /// What the first branch took, and the second's first step.
    then: (Cycles, usize),
}

impl Timing {
    pub fn new(model: &CostModel<'_>, listing: &Listing<'_>, batches: usize, decisions: Option<&Decisions>) -> Self {
        let (program, points, ipus) = (model.program, &model.plan.points, model.machine.ipus);
        let (mut timing, mut clock) = (Self::default(), Clock::new(ipus));
        let counts = |condition| decisions.map(|seen| seen.get(&condition).map_or([0.0; 2], |it| it.map(|n| n as f64)));
        let chips = chips_of_scopes(model, listing);
        // When each buffer was last written.
        let mut written = vec![0; program.buffers.len()];
        let mut scopes = vec![timing.open(clock.snapshot(0..ipus))];
        for (at, &point) in points.iter().enumerate() {
            let task = if let Point::Run(id) = point { Some(&program[id]) } else { None };
            // A transfer has one buffer on the IO tiles, so it also waits until its last load has left that.
            let buffers = task.iter().flat_map(|task| task.reads.iter().chain(&task.writes));
            let ready = buffers.map(|id| written[id.0]).max().unwrap_or(0);
            listing.origins[at].inspect(|origin| timing.stages.enter(origin.marks, &clock));
            for PhaseAt { phase, .. } in &listing.entries[listing.during(at..at + 1)] {
                timing.steps.push((clock.run(phase, ready), 1.0));
                task.iter().flat_map(|task| &task.writes).for_each(|id| written[id.0] = clock.now(phase.ipu));
            }
            match point {
                Point::Start | Point::Run(_) => {}
                Point::Repeat(_) | Point::While(_) | Point::If(_) => {
                    // Broadcasting a condition to all tiles takes a sync.
                    clock.spend(chips[at].clone(), sync(u64::from(!matches!(point, Point::Repeat(_)))));
                    scopes.push(timing.open(clock.snapshot(chips[at].clone())));
                }
                Point::Else => {
                    let scope = scopes.last_mut().expect("a scope is open");
                    scope.then = (clock.rewind(&scope.snapshot), timing.steps.len());
                }
                Point::End(start) => {
                    let scope = scopes.pop().expect("a scope is open");
                    match points[start] {
                        Point::If(condition) => timing.branch(&mut clock, &scope, counts(condition)),
                        Point::While(condition) => {
                            clock.spend(scope.snapshot.chips.clone(), sync(1));
                            let [ends, rounds] = counts(condition).unwrap_or([1.0; 2]);
                            timing.repeat(&mut clock, &scope, rounds / ends.max(1.0));
                        }
                        Point::Repeat(rounds) => {
                            timing.repeat(&mut clock, &scope, rounds as f64);
                            timing.loops.last().inspect(|it| timing.stages.repeat(scope.first_stage, rounds, it));
                        }
                        _ => timing.repeat(&mut clock, &scope, batches as f64),
                    }
                }
            }
            timing.stages.extend(&clock);
        }
        Self { cycles: clock.finish(), ..timing }
    }

    fn open(&self, snapshot: Snapshot) -> OpenScope {
        let (first_step, first_stage) = (self.steps.len(), self.stages.runs.len());
        OpenScope { snapshot, first_step, first_stage, then: Default::default() }
    }

    fn repeat(&mut self, clock: &mut Clock, scope: &OpenScope, rounds: f64) {
        if rounds != 1.0 {
            self.loops.push(clock.repeat(&scope.snapshot, rounds));
            self.steps[scope.first_step..].iter_mut().for_each(|(_, runs)| *runs *= rounds);
        }
    }

    /// `counts` are how often the condition was false and true.
    fn branch(&mut self, clock: &mut Clock, scope: &OpenScope, counts: Option<[f64; 2]>) {
        let ((then, second), otherwise) = (scope.then, clock.rewind(&scope.snapshot));
        // Until the program has run, assume that the slower branch is taken.
        let slower = if then.total >= otherwise.total { [0.0, 1.0] } else { [1.0, 0.0] };
        let [falses, trues] = counts.unwrap_or(slower);
        let part = trues / (trues + falses).max(1.0);
        let start = clock.spend(scope.snapshot.chips.clone(), then.scaled(part).plus(otherwise.scaled(1.0 - part)));
        self.steps[scope.first_step..second].iter_mut().for_each(|(_, runs)| *runs *= part);
        for (first_start, runs) in &mut self.steps[second..] {
            *first_start = (*first_start).max(start).saturating_add(then.scaled(part).total);
            *runs *= 1.0 - part;
        }
    }
}

/// For the point at which each loop or branch begins, the chips that take part: one, if it stays on one, or else all.
fn chips_of_scopes(
    CostModel { plan, tables, machine, .. }: &CostModel<'_>,
    listing: &Listing<'_>,
) -> Vec<Range<usize>> {
    let mut chips = vec![0..machine.ipus; plan.points.len()];
    for (end, point) in plan.points.iter().enumerate() {
        let &Point::End(start) = point else { continue };
        let body = &listing.entries[listing.during(start..end)];
        let Some(chip) = body.first().map(|entry| entry.phase.ipu) else { continue };
        let decides_here = match plan.points[start] {
            Point::While(id) | Point::If(id) => tables.mappings.get(&id).is_none_or(|mapping| mapping.chip == chip),
            _ => true,
        };
        if decides_here && body.iter().all(|it| it.phase.ipu == chip && it.phase.executor != Executor::Chips) {
            chips[start] = chip..chip + 1;
        }
    }
    chips
}
