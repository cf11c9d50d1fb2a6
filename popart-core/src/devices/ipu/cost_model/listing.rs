//! The phases of a program in order, and the ops that they belong to.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::phases::{CostModel, Phase};
use super::transfers::Transfer;
use crate::profile::Op;
use crate::program::{Action, BufferId, CallStack, Point, Program, Storage, Task, TaskId};
use crate::types::{Credit, Origin, Source};

/// The ops that a program's inputs and outputs are credited to.
static HOST: LazyLock<[Origin; 2]> =
    LazyLock::new(|| ["inputs", "outputs"].map(|op| Origin::new(op, Source::Text("the host".into()))));

/// A phase at its point in the program.
pub struct PhaseAt {
    pub point: usize,
    /// Its index in the profile's ops. The calls of a function share its phases, but each has its own ops.
    pub op: usize,
    pub phase: Rc<Phase>,
}

#[derive(Default)]
pub struct Listing<'a> {
    pub entries: Vec<PhaseAt>,
    pub ops: Vec<Op>,
    /// Each input, with the points of the outermost statements that use it.
    pub uses: FxHashMap<BufferId, Range<usize>>,
    /// For each point at which a task runs, the op that it serves there.
    pub origins: Vec<Option<&'a Origin>>,
    /// Each op's index.
    numbers: FxHashMap<Credit<'a>, usize>,
}

/// A task that has been costed.
struct Costed {
    phases: Vec<Rc<Phase>>,
    code_bytes: usize,
    /// The ops that it has served.
    ops: BTreeSet<usize>,
}

impl Costed {
    fn new(phases: Vec<Phase>, model: &mut CostModel<'_>) -> Self {
        let phases = phases.into_iter().map(Rc::new).collect();
        Self { phases, code_bytes: std::mem::take(&mut model.code_bytes), ops: BTreeSet::new() }
    }
}

impl<'a> Listing<'a> {
    pub fn new(model: &mut CostModel<'a>) -> Self {
        let (program, plan) = (model.program, model.plan);
        let mut listing = Self { uses: uses_of_inputs(program, &plan.points), ..Self::default() };
        listing.origins = origins(program, &plan.points);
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
        let (mut tasks, mut transfers) = (Vec::from_iter(program.tasks.iter().map(|_| None)), Vec::new());
        for (point, arrivals) in arrivals.iter().enumerate() {
            if !arrivals.is_empty() {
                let costed = transfers.push_mut(Costed::new(model.transfers(arrivals, Transfer::INPUT), model));
                listing.add(point, &HOST[0], costed);
            }
            match (plan.points[point], listing.origins[point]) {
                (Point::Run(id), Some(origin))
                    if !plan.is_elided(&program[id]) && !listing.is_move(model, &program[id], point) =>
                {
                    listing.add(
                        point,
                        origin,
                        tasks[id.0].get_or_insert_with(|| Costed::new(task_phases(model, id), model)),
                    );
                }
                (Point::End(0), _) if !outputs.is_empty() => {
                    let costed = transfers.push_mut(Costed::new(model.transfers(&outputs, Transfer::OUTPUT), model));
                    listing.add(point, &HOST[1], costed);
                }
                _ => {}
            }
        }
        // The ops that share code have equal parts of it.
        for Costed { code_bytes, ops, .. } in tasks.into_iter().flatten().chain(transfers) {
            for (rank, &op) in ops.iter().enumerate() {
                listing.ops[op].code_bytes += (code_bytes + rank) / ops.len();
            }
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

    /// Lists phases at a point, and credits them to the op at `origin`.
    fn add(&mut self, point: usize, origin: &'a Origin, costed: &mut Costed) {
        let op = *self.numbers.entry(origin.credit()).or_insert_with(|| {
            self.ops.push(Op { layer: origin.layer.as_deref().unwrap_or_default().into(), ..Op::at(origin) });
            self.ops.len() - 1
        });
        costed.ops.insert(op);
        self.entries.extend(costed.phases.iter().map(|phase| PhaseAt { point, op, phase: phase.clone() }));
    }
}

fn origins<'a>(program: &'a Program, points: &[Point]) -> Vec<Option<&'a Origin>> {
    let mut origins = Vec::new();
    program.visit(&program.steps, CallStack::default(), &mut |_, origin| origins.push(origin));
    let mut origins = origins.into_iter();
    points.iter().map(|point| if matches!(point, Point::Run(_)) { origins.next() } else { None }).collect()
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
