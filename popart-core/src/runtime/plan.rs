//! The memory planner, which alone decides what shares storage.
//!
//! Two buffers are coalesced where that saves a copy or lets a kernel run in place, and no point needs both values.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use crate::program::{Action, BufferId, Kernel, Point, Program, Span, Storage, Task, TaskId, spans, timeline};

/// Which buffers share storage, and when each storage is in use.
pub struct MemoryPlan {
    /// The program's [`timeline`].
    pub points: Vec<Point>,
    /// For each buffer, one that it has been merged into, or itself.
    parents: Vec<BufferId>,
    /// For each buffer that is its own parent, its spans and those of all that were merged into it: start to end.
    spans: Vec<BTreeMap<usize, usize>>,
}

/// What planning needs to know.
struct MemoryPlanner<'a> {
    program: &'a Program,
    /// For each task that has one.
    kernels: &'a [Option<Arc<dyn Kernel>>],
    is_laid_out_alike: &'a dyn Fn(BufferId, BufferId) -> bool,
    /// The last point at which a run can fail. No weight is overwritten before it.
    last_failure: usize,
}

impl MemoryPlanner<'_> {
    /// Whether a task is right even when its read and its write of these numbers are the same bytes.
    fn can_run_in_place(&self, task: TaskId, read: usize, write: usize) -> bool {
        let is_copy = matches!(self.program[task].action, Action::Copy);
        self.kernels[task.0].as_ref().map_or(is_copy, |kernel| kernel.can_run_in_place(read, write))
    }
}

impl MemoryPlan {
    /// Plans a program. Two buffers share storage only if the device lays them out alike.
    pub(super) fn new(
        program: &Program,
        kernels: &[Option<Arc<dyn Kernel>>],
        is_laid_out_alike: &dyn Fn(BufferId, BufferId) -> bool,
    ) -> Self {
        let points = timeline(program);
        let ordered = |spans: Vec<Span>| spans.into_iter().map(|span| (span.start, span.end)).collect();
        let spans = spans(program, &points).into_iter().map(ordered).collect();
        let can_fail = |point: &Point| match point {
            Point::Run(task) if !matches!(program[*task].action, Action::Copy) => {
                let is_fallible = kernels[task.0].as_ref().is_none_or(|kernel| kernel.can_fail());
                program.is_checked || (is_fallible && !program[*task].origin.marks.in_range)
            }
            // A loop can be cancelled.
            Point::End(start) => matches!(points[*start], Point::Repeat(_) | Point::While(_)),
            _ => false,
        };
        let last_failure = points.iter().rposition(can_fail).unwrap_or(0);
        let planner = MemoryPlanner { program, kernels, is_laid_out_alike, last_failure };
        let mut plan = Self { points, parents: program.buffers().map(|(id, _)| id).collect(), spans };

        // The last copies go first, since they fill variables and outputs.
        let (copies, others): (Vec<_>, Vec<_>) =
            (0..program.tasks.len()).map(TaskId).partition(|&task| matches!(program[task].action, Action::Copy));
        for task in copies.into_iter().rev().chain(others) {
            for (write, &to) in program[task].writes.iter().enumerate() {
                let reads = program[task].reads.iter().enumerate();
                let sources = reads.filter(|&(read, _)| planner.can_run_in_place(task, read, write));
                sources.for_each(|(_, &from)| plan.merge(&planner, from, to));
            }
        }
        plan.parents = program.buffers().map(|(id, _)| plan.find(id)).collect();
        plan
    }

    /// The buffer whose storage this one uses.
    pub fn owner(&self, id: BufferId) -> BufferId {
        self.parents[id.0]
    }

    /// When a buffer's storage is in use, in order. It is never, if it uses another's.
    pub fn spans(&self, id: BufferId) -> impl DoubleEndedIterator<Item = Span> {
        self.spans[id.0].iter().map(|(&start, &end)| Span { start, end })
    }

    /// The points from a storage's first use to its last.
    pub(super) fn lifetime(&self, id: BufferId) -> Option<Span> {
        Some(Span { start: self.spans(id).next()?.start, end: self.spans(id).next_back()?.end })
    }

    /// Whether a task is a copy that has nothing left to do.
    pub fn is_elided(&self, task: &Task) -> bool {
        matches!(task.action, Action::Copy) && self.owner(task.reads[0]) == self.owner(task.writes[0])
    }

    /// Whether the buffers that share storage still have one size in a program that differs only in its sizes.
    pub(super) fn suits_sizes(&self, program: &Program) -> bool {
        program.buffers().all(|(id, buffer)| buffer.info.bytes() == program[self.owner(id)].info.bytes())
    }

    /// Whether a kernel can run in place wherever its task does.
    pub(super) fn suits_kernel(&self, task: &Task, kernel: &dyn Kernel) -> bool {
        task.reads.iter().enumerate().all(|(read, &from)| {
            let write = task.writes.iter().position(|&to| self.owner(to) == self.owner(from));
            write.is_none_or(|write| kernel.can_run_in_place(read, write))
        })
    }

    /// The root of a buffer's set, by union-find with path halving.
    fn find(&mut self, mut id: BufferId) -> BufferId {
        while self.parents[id.0] != id {
            self.parents[id.0] = self.parents[self.parents[id.0].0];
            id = self.parents[id.0];
        }
        id
    }

    fn merge(&mut self, planner: &MemoryPlanner<'_>, a: BufferId, b: BufferId) {
        let MemoryPlanner { program, last_failure, .. } = *planner;
        let (a, b) = (self.find(a), self.find(b));
        let (owner, guest) = if matches!(program[b].storage, Storage::Temporary) { (a, b) } else { (b, a) };
        let first_write = self.spans[guest.0].keys().next().copied().unwrap_or(usize::MAX);
        let has_room = match program[owner].storage {
            Storage::Variable { is_atomic: true, .. } => first_write > last_failure,
            Storage::Temporary | Storage::Output(_) | Storage::Variable { .. } => true,
            Storage::Input(_) | Storage::Constant(_) | Storage::Derived(_) => false,
        };
        let is_alike = program[a].info.bytes() == program[b].info.bytes()
            && program[a].info.data_type().size() == program[b].info.data_type().size()
            && (planner.is_laid_out_alike)(a, b);
        let is_free = a != b && matches!(program[guest].storage, Storage::Temporary);
        if !(is_free && has_room && is_alike) {
            return;
        }
        let (few, many) = if self.spans[a.0].len() < self.spans[b.0].len() { (a, b) } else { (b, a) };
        if self.live_ranges_compatible(planner, few, many) {
            let mut spans = mem::take(&mut self.spans[many.0]);
            for (start, end) in mem::take(&mut self.spans[few.0]) {
                spans.entry(start).and_modify(|other| *other = end.max(*other)).or_insert(end);
            }
            self.spans[owner.0] = spans;
            self.parents[guest.0] = owner;
        }
    }

    /// Whether two storages meet only at tasks that can turn one's last read into the other's write.
    fn live_ranges_compatible(&mut self, planner: &MemoryPlanner<'_>, a: BufferId, b: BufferId) -> bool {
        let mut meetings = Vec::new();
        for span in self.spans(a) {
            for (&start, &end) in self.spans[b.0].range(..=span.end).rev().take_while(|(_, end)| **end >= span.start) {
                match (end == span.start && start < end, start == span.end && span.start < start) {
                    (true, _) => meetings.push((end, b, a)),
                    (_, true) => meetings.push((start, a, b)),
                    _ => return false,
                }
            }
        }
        meetings.into_iter().all(|(at, from, to)| self.can_run_in_place(planner, at, from, to))
    }

    /// Whether the task at a point can write one storage over another that it reads for the last time.
    fn can_run_in_place(&mut self, planner: &MemoryPlanner<'_>, at: usize, from: BufferId, to: BufferId) -> bool {
        // What the first branch leaves and what the second starts from never exist together.
        let Point::Run(id) = self.points[at] else { return self.points[at] == Point::Else };
        let task = &planner.program[id];
        let mut among =
            |ids: &[BufferId], owner| (0..ids.len()).filter(|&i| self.find(ids[i]) == owner).collect::<Vec<_>>();
        let (reads, writes) = (among(&task.reads, from), among(&task.writes, to));
        let is_one_way = among(&task.reads, to).is_empty() && among(&task.writes, from).is_empty();
        is_one_way && writes.len() == 1 && reads.iter().all(|&read| planner.can_run_in_place(id, read, writes[0]))
    }
}
