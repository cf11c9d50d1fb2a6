//! Following a program's control flow on the clock.

use super::clock::{Clock, Mark};
use super::phases::sync;
use super::{Decisions, Entry};
use crate::devices::ipu::profile::{Cycles, Loop};
use crate::program::{Point, Program};

/// When each entry first starts, and how often it runs.
pub struct Timing {
    pub cycles: Cycles,
    pub steps: Vec<(u64, f64)>,
    pub loops: Vec<Loop>,
}

/// A loop or a pair of branches that hasn't ended yet.
struct Block {
    mark: Mark,
    first_step: usize,
    /// What the first branch took, and the second's first step.
    then: (Cycles, usize),
}

impl Timing {
    pub fn new(
        program: &Program,
        points: &[Point],
        entries: &[Entry],
        ipus: usize,
        batches: usize,
        decisions: Option<&Decisions>,
    ) -> Self {
        let mut timing = Self { cycles: Cycles::default(), steps: Vec::new(), loops: Vec::new() };
        let (mut clock, mut entries, mut written) =
            (Clock::new(ipus), entries.iter().peekable(), vec![0; program.buffers.len()]);
        let mut blocks = vec![Block { mark: clock.mark(), first_step: 0, then: Default::default() }];
        for (at, &point) in points.iter().enumerate() {
            let task = if let Point::Run(id) = point { Some(&program[id]) } else { None };
            // A transfer has one buffer on the IO tiles, so it also waits until its last load has left that.
            let ready = task
                .iter()
                .flat_map(|task| task.reads.iter().chain(&task.writes))
                .map(|id| written[id.0])
                .max()
                .unwrap_or(0);
            while let Some(Entry { phase, .. }) = entries.next_if(|entry| entry.point == at) {
                timing.steps.push((clock.run(phase, ready), 1.0));
                task.iter().flat_map(|task| &task.writes).for_each(|id| written[id.0] = clock.now(phase.ipu));
            }
            match point {
                Point::Start | Point::Run(_) => {}
                Point::Repeat(_) | Point::While(_) | Point::If(_) => {
                    // Every tile must hear a condition.
                    clock.all_spend(sync(u64::from(!matches!(point, Point::Repeat(_)))));
                    blocks.push(Block { mark: clock.mark(), first_step: timing.steps.len(), then: Default::default() });
                }
                Point::Else => {
                    let block = blocks.last_mut().expect("a block is open");
                    block.then = (clock.rewind(&block.mark), timing.steps.len());
                }
                Point::End(start) => {
                    let block = blocks.pop().expect("a block is open");
                    match points[start] {
                        Point::If(condition) => {
                            timing.branch(&mut clock, &block, decisions.map(|seen| seen.of(condition)))
                        }
                        Point::While(condition) => {
                            clock.all_spend(sync(1));
                            let [ends, rounds] = decisions.map_or([1.0; 2], |seen| seen.of(condition));
                            timing.repeat(&mut clock, &block, rounds / ends.max(1.0));
                        }
                        Point::Repeat(rounds) => timing.repeat(&mut clock, &block, rounds as f64),
                        _ => timing.repeat(&mut clock, &block, batches as f64),
                    }
                }
            }
        }
        Self { cycles: clock.finish(), ..timing }
    }

    fn repeat(&mut self, clock: &mut Clock, block: &Block, rounds: f64) {
        if rounds != 1.0 {
            self.loops.push(clock.repeat(&block.mark, rounds));
            self.steps[block.first_step..].iter_mut().for_each(|(_, runs)| *runs *= rounds);
        }
    }

    /// `counts` are how often the condition was false and true.
    fn branch(&mut self, clock: &mut Clock, block: &Block, counts: Option<[f64; 2]>) {
        let ((then, second), otherwise) = (block.then, clock.rewind(&block.mark));
        let slower = if then.total >= otherwise.total { [0.0, 1.0] } else { [1.0, 0.0] };
        let [falses, trues] = counts.unwrap_or(slower);
        let part = trues / (trues + falses).max(1.0);
        let start = clock.all_spend(then.scaled(part).plus(otherwise.scaled(1.0 - part)));
        self.steps[block.first_step..second].iter_mut().for_each(|(_, runs)| *runs *= part);
        for (first_start, runs) in &mut self.steps[second..] {
            *first_start = (*first_start).max(start).saturating_add(then.scaled(part).total);
            *runs *= 1.0 - part;
        }
    }
}
