//! The profile of programs that have run, from the times of their tasks and the plans of their memory.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::{Allocation, Footprint, Loop, MEASURED, Measured, Memory, Op, Profile, Step};
use crate::program::{Buffer, Point, Span, Task};
use crate::runtime::{Executable, Timing};
use crate::types::Origin;

/// How many of the things that are alive at the peak are listed.
const MAX_ALIVE: usize = 100;

impl Profile {
    /// The profile of programs that ran one after another. `held` is what they use outside the arena and the scratch space,
    /// and `variables` are those things one by one.
    pub(crate) fn of_runs(
        device: String,
        runs: &[(&Executable, &Timing)],
        held: Footprint,
        mut variables: Vec<Allocation>,
    ) -> Self {
        let largest = |bytes: fn(&Executable) -> usize| runs.iter().map(|(it, _)| bytes(it)).max().unwrap_or(0);
        let bytes = Footprint { arena: largest(|it| it.arena_bytes), scratch: largest(|it| it.scratch_bytes), ..held };
        let mut listing = Listing { always_live_bytes: bytes.total() - bytes.arena, ..Listing::default() };
        runs.iter().for_each(|(executable, timing)| listing.add(executable, timing));

        let Listing { ops, steps, loops, always_live_bytes, peak_step, mut alive_at_peak, .. } = listing;
        alive_at_peak.extend_from_slice(&variables);
        [&mut variables, &mut alive_at_peak].into_iter().for_each(|all| all.sort_by_key(|it| Reverse(it.bytes)));
        alive_at_peak.truncate(MAX_ALIVE);
        let total_bytes = bytes.total();
        let memory =
            Memory { total_bytes, always_live_bytes, peak_step, alive_at_peak, variables, ..Memory::default() };
        let measured = Some(Measured { device, nanoseconds: ops.iter().map(|op| op.nanoseconds).sum(), bytes });
        let (machine, cycles, tile_average, guesses_control_flow, codelets, stages, choices, sections) =
            Default::default();
        Self {
            version: MEASURED,
            model: String::new(),
            inputs: Vec::new(),
            measured,
            machine,
            cycles,
            tile_average,
            guesses_control_flow,
            memory,
            ops,
            codelets,
            steps,
            loops,
            stages,
            choices,
            remedies: Vec::new(),
            sections,
        }
    }
}

impl Allocation {
    /// A whole buffer, under a name.
    pub(crate) fn of(name: &str, Buffer { info, origin, .. }: &Buffer) -> Self {
        Self { name: format!("{name}: {info}"), source: origin.source.to_string(), bytes: info.bytes(), tile_bytes: 0 }
    }
}

/// The tasks that ran, end to end on a clock, with the first round of each loop.
#[derive(Default)]
struct Listing {
    ops: Vec<Op>,
    /// Each op's index, by its origin with no mark but `backward`.
    numbers: FxHashMap<(Origin, bool), usize>,
    steps: Vec<Step>,
    loops: Vec<Loop>,
    clock: u64,
    always_live_bytes: usize,
    peak_step: Option<usize>,
    alive_at_peak: Vec<Allocation>,
}

/// The program, a loop or a pair of branches, while its tasks are being listed.
#[derive(Default)]
struct Block {
    start: u64,
    /// How often the run came to it, and how often it has been through the body or the branch that is being listed.
    entries: u64,
    passes: u64,
    /// What all that took.
    nanoseconds: u64,
}

impl Listing {
    fn add(&mut self, executable: &Executable, timing: &Timing) {
        let (program, plan) = (&executable.program, &executable.plan);
        let (levels, mut peak_point) = (levels(executable), None);
        // A task of a function has several points, and is listed at the first.
        let (mut times, mut blocks) = (timing.tasks.clone(), vec![Block { passes: 1, ..Block::default() }]);
        for (at, point) in plan.points.iter().enumerate() {
            let block = blocks.last_mut().expect("a block is open");
            match *point {
                Point::Run(id) => {
                    let time = std::mem::take(&mut times[id.0]);
                    block.passes = block.passes.max(time.runs);
                    block.nanoseconds += time.nanoseconds;
                    if time.runs == 0 || plan.is_elided(&program[id]) {
                        continue;
                    }
                    let live_bytes = self.always_live_bytes + levels[at];
                    if live_bytes > self.peak_step.map_or(self.always_live_bytes, |step| self.steps[step].live_bytes) {
                        (self.peak_step, peak_point) = (Some(self.steps.len()), Some(at));
                    }
                    self.add_step(&program[id], time.runs, time.nanoseconds, live_bytes);
                }
                Point::Else => block.passes = block.entries.saturating_sub(block.passes),
                Point::Start | Point::End(0) => {}
                Point::Repeat(_) | Point::While(_) | Point::If(_) => {
                    let entries = block.passes.max(1);
                    let passes = if let Point::Repeat(rounds) = *point { block.passes * rounds as u64 } else { 0 };
                    blocks.push(Block { start: self.clock, entries, passes, nanoseconds: 0 });
                }
                Point::End(opening) => {
                    let Block { start, entries, passes, nanoseconds } = blocks.pop().expect("a block is open");
                    blocks.last_mut().expect("a block is open").nanoseconds += nanoseconds;
                    if matches!(plan.points[opening], Point::Repeat(_) | Point::While(_)) && passes > 0 {
                        let (first_round_end, rounds) = (self.clock, passes as f64 / entries as f64);
                        self.clock = first_round_end.max(start + nanoseconds / entries);
                        self.loops.push(Loop { start, first_round_end, end: self.clock, rounds });
                    }
                }
            }
        }
        if let Some(at) = peak_point {
            let alive = executable.temporaries().filter(|(_, Span { start, end })| (*start..=*end).contains(&at));
            let named = |(buffer, _): (&Buffer, _)| {
                let made = || format!("result of {}", Op::at(&buffer.origin).label());
                Allocation::of(&buffer.name.as_deref().map_or_else(made, String::from), buffer)
            };
            self.alive_at_peak = alive.map(named).collect();
        }
    }

    /// A task can't be timed in parts, so the op that it was built around takes all the credit.
    fn add_step(&mut self, task: &Task, runs: u64, nanoseconds: u64, live_bytes: usize) {
        let origin = &task.origin;
        let key = (Origin { marks: Default::default(), ..origin.clone() }, origin.marks.backward);
        let number = *self.numbers.entry(key).or_insert_with(|| {
            self.ops.push(Op { layer: origin.layer.as_deref().unwrap_or_default().into(), ..Op::at(origin) });
            self.ops.len() - 1
        });
        let op = &mut self.ops[number];
        (op.runs, op.nanoseconds) = (op.runs.max(runs), op.nanoseconds + nanoseconds);
        let mut names = vec![op.name.as_str()];
        for other in task.fused.iter().map(|it| it.op).filter(|name| !name.is_empty() && *name != origin.op) {
            if !names.contains(&other) {
                names.push(other);
            }
            if !op.fused.iter().any(|name| name == other) {
                op.fused.push(other.into());
            }
        }
        let (name, start, nanoseconds) = (names.join(" + "), self.clock, nanoseconds / runs);
        self.steps.push(Step { name, op: number, start, nanoseconds, runs, live_bytes, ..Step::default() });
        self.clock += nanoseconds;
    }
}

/// The bytes of the arena that are in use at each point.
fn levels(executable: &Executable) -> Vec<usize> {
    let mut changes = vec![[0, 0]; executable.plan.points.len() + 1];
    for (buffer, Span { start, end }) in executable.temporaries() {
        changes[start][0] += buffer.info.bytes();
        changes[end + 1][1] += buffer.info.bytes();
    }
    let mut level = 0;
    Vec::from_iter(changes.into_iter().map(|[taken, freed]| {
        level = level + taken - freed;
        level
    }))
}
