//! The phases of a program in order, and the ops that they belong to.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::phases::{CostModel, Phase};
use super::transfers::Transfer;
use crate::profile::Op;
use crate::program::{Action, BufferId, Point, Program, Storage, Task, TaskId};
use crate::types::{Origin, Source};

/// A phase at its point in the program.
pub struct PhaseAt {
    pub point: usize,
    pub phase: Rc<Phase>,
}

#[derive(Default)]
pub struct Listing {
    pub entries: Vec<PhaseAt>,
    pub ops: Vec<Op>,
    /// Each input, with the points of the outermost statements that use it.
    pub uses: FxHashMap<BufferId, Range<usize>>,
    /// Each op's index, by its name, its source and whether it is of the backward pass.
    numbers: FxHashMap<(&'static str, Source, bool), usize>,
}

impl Listing {
    pub fn new(model: &mut CostModel<'_>) -> Self {
        let (program, plan) = (model.program, model.plan);
        let mut listing = Self { uses: uses_of_inputs(program, &plan.points), ..Self::default() };
        let (mut arrivals, mut outputs) = (vec![Vec::new(); plan.points.len()], Vec::new());
        for (id, buffer) in program.buffers() {
            match (&buffer.storage, listing.uses.get(&id)) {
                // IO tiles hand an input over when it is first needed.
                (_, Some(points)) => arrivals[if model.machine.io_tiles > 0 { points.start } else { 0 }].push(id),
                (Storage::Output(_), _) => outputs.push(id),
                _ => {}
            }
        }

        // A task in a function is costed once, as its code exists once.
        let mut costed = vec![None; program.tasks.len()];
        for (point, arrivals) in arrivals.iter().enumerate() {
            let mut phases = Vec::new();
            if !arrivals.is_empty() {
                phases = listing.charge(&host("inputs"), model.transfers(arrivals, Transfer::INPUT), model);
            }
            match plan.points[point] {
                Point::Run(id) if !plan.is_elided(&program[id]) && !listing.is_move(model, &program[id], point) => {
                    let cost = || listing.charge(&program[id].origin, task_phases(model, id), model);
                    phases.extend_from_slice(costed[id.0].get_or_insert_with(cost));
                }
                Point::End(0) if !outputs.is_empty() => {
                    let transfers = model.transfers(&outputs, Transfer::OUTPUT);
                    phases.extend(listing.charge(&host("outputs"), transfers, model));
                }
                _ => {}
            }
            listing.entries.extend(phases.into_iter().map(|phase| PhaseAt { point, phase }));
        }
        listing
    }

    /// The indices of the phases at these points.
    pub fn during(&self, points: Range<usize>) -> Range<usize> {
        let first_at = |point| self.entries.partition_point(|entry| entry.point < point);
        first_at(points.start)..first_at(points.end)
    }

    /// Whether a task at this point is an input's last use, and copies it to the same mapping. The host must make that
    /// copy, since the input is the caller's, but tiles would just go on using the input.
    fn is_move(&self, model: &CostModel<'_>, task: &Task, point: usize) -> bool {
        matches!(task.action, Action::Copy)
            && self.uses.get(&task.reads[0]).is_some_and(|points| points.end == point + 1)
            && model.tables.mappings.get(&task.reads[0]) == model.tables.mappings.get(&task.writes[0])
    }

    /// Attributes the phases that have just been costed, and their code, to the op at `origin`.
    fn charge(&mut self, origin: &Origin, phases: Vec<Phase>, model: &mut CostModel<'_>) -> Vec<Rc<Phase>> {
        let backward = origin.marks.backward;
        let op = *self.numbers.entry((origin.op, origin.source.clone(), backward)).or_insert_with(|| {
            self.ops.push(Op::at(origin));
            self.ops.len() - 1
        });
        self.ops[op].code_bytes += std::mem::take(&mut model.code_bytes);
        phases.into_iter().map(|phase| Rc::new(Phase { op, ..phase })).collect()
    }
}

fn task_phases(model: &mut CostModel<'_>, id: TaskId) -> Vec<Phase> {
    let task = &model.program[id];
    match (model.tables.work.get(&id), &task.action) {
        (Some(work), _) => model.work(task, work),
        (None, Action::Copy) => model.copy(task.reads[0], task.writes[0]),
        (None, Action::Host(request)) => model.request(task, request),
        (None, Action::Compute(_) | Action::Custom(_)) => model.host_call(task, "Host op"),
    }
}

fn uses_of_inputs(program: &Program, points: &[Point]) -> FxHashMap<BufferId, Range<usize>> {
    let (mut uses, mut read, mut depth, mut statement) = (FxHashMap::default(), Vec::new(), 0, 0);
    for (at, point) in points.iter().enumerate() {
        // The program itself is the block at depth 1, so a deeper point belongs to the statement around it.
        statement = if depth <= 1 { at } else { statement };
        match *point {
            Point::Run(task) => read.extend(&program[task].reads),
            Point::While(condition) | Point::If(condition) => read.push(condition),
            _ => {}
        }
        match point {
            Point::Start | Point::Repeat(_) | Point::While(_) | Point::If(_) => depth += 1,
            Point::End(_) => depth -= 1,
            Point::Run(_) | Point::Else => {}
        }
        if depth <= 1 {
            for id in read.drain(..).filter(|&id| matches!(program[id].storage, Storage::Input(_))) {
                uses.entry(id).or_insert(statement..at).end = at + 1;
            }
        }
    }
    uses
}

fn host(op: &'static str) -> Origin {
    Origin::new(op, Source::Text("the host".into()))
}
