//! Running a planned program.

use std::sync::atomic::{AtomicBool, Ordering};

use popart_kernels::ThreadPool;
use popart_kernels::memory::{Access, Bytes, Memory, Operands, Region, Table};

use super::{Action, BufferId, Plan, Program, Request, Span, Step, Storage, Task, TaskId, arena};
use crate::types::memory::no_room;
use crate::types::{Error, ErrorKind, Result, catch_panic};

const ARENA: usize = 0;
const SCRATCH: usize = 1;
/// Each buffer that isn't a temporary is a block of its own, from this number on.
const FIRST_EXTERNAL: usize = 2;

/// Serves a program's requests.
pub trait Host {
    /// Does what `task` asks, with its operands.
    fn serve(&mut self, program: &Program, task: &Task, request: &Request, operands: Operands<'_, '_>) -> Result<()>;
}

/// Watches a run, to count, time or check it.
pub trait Observer {
    /// Is told of each task that has run, and what it wrote. An error ends the run.
    fn ran(&mut self, program: &Program, task: TaskId, writes: &[&mut [u8]]) -> Result<()>;

    /// Is told each time that a loop or a branch reads its condition.
    fn decided(&mut self, _condition: BufferId, _holds: bool) {}
}

/// What a run needs besides memory.
pub struct Context<'a> {
    /// The threads.
    pub pool: &'a ThreadPool,
    /// Who serves requests.
    pub host: &'a mut dyn Host,
    /// Who watches.
    pub observer: Option<&'a mut dyn Observer>,
    /// Ends the run as it starts or at a loop's next round, once it is set.
    pub cancelled: &'a AtomicBool,
}

/// The memory that programs work in, one at a time.
#[derive(Default)]
pub struct Workspace {
    arena: Bytes,
    scratch: Bytes,
    table: Table,
}

impl Workspace {
    /// How many bytes [`open`](Self::open) would add.
    pub fn growth(&self, executable: &Executable) -> usize {
        let arena = executable.arena_bytes.saturating_sub(self.arena.len());
        arena.saturating_add(executable.scratch_bytes.saturating_sub(self.scratch.len()))
    }

    /// Grows to suit `executable`, and lends it all but its [externals](Executable::externals).
    pub fn open<'a>(&'a mut self, executable: &'a Executable) -> Result<Memory<'a>> {
        for (block, bytes) in [(&mut self.arena, executable.arena_bytes), (&mut self.scratch, executable.scratch_bytes)]
        {
            if block.len() < bytes {
                // The old block goes first, so that both are never held.
                *block = Bytes::default();
                *block = Bytes::zeroed(bytes).ok_or_else(|| no_room("temporaries", bytes))?;
            }
        }
        let mut memory = self.table.open(FIRST_EXTERNAL + executable.externals.len());
        memory.lend_mut(ARENA, &mut self.arena);
        memory.lend_mut(SCRATCH, &mut self.scratch);
        Ok(memory)
    }
}

/// A program with a place for every buffer.
pub struct Executable {
    /// The program.
    pub program: Program,
    /// What shares storage in it.
    pub plan: Plan,
    /// The size of its temporaries together.
    pub arena_bytes: usize,
    /// The most scratch space that one of its kernels needs.
    pub scratch_bytes: usize,
    externals: Vec<BufferId>,
    regions: Vec<Region>,
    /// For each task, unless it has nothing to do.
    accesses: Vec<Option<Access>>,
}

impl Executable {
    /// Plans a program's memory.
    pub fn new(program: Program) -> Self {
        let plan = Plan::new(&program);
        let lifetime = |(id, buffer): (_, &super::Buffer)| match (&buffer.storage, plan.spans(id).next()) {
            (Storage::Temporary, Some(Span { start, end })) => {
                (Span { start, end: plan.spans(id).next_back().map_or(end, |last| last.end) }, buffer.info.bytes())
            }
            _ => (Span { start: 0, end: 0 }, 0),
        };
        let (offsets, arena_bytes) = arena::lay_out(&program.buffers().map(lifetime).collect::<Vec<_>>());
        let mut externals = Vec::new();
        let mut place = |(id, buffer): (BufferId, &super::Buffer)| {
            let length = buffer.info.bytes();
            if matches!(buffer.storage, Storage::Temporary) {
                return Region { block: ARENA, start: offsets[id.0], length };
            }
            externals.push(id);
            Region { block: FIRST_EXTERNAL + externals.len() - 1, start: 0, length }
        };
        let places: Vec<_> = program.buffers().map(&mut place).collect();
        let regions: Vec<_> = program.buffers().map(|(id, _)| places[plan.owner(id).0]).collect();

        // A task that no step runs has no spans, and so no places.
        let mut accesses: Vec<_> = program.tasks.iter().map(|_| None).collect();
        let mut scratch_bytes = 0;
        for point in &plan.points {
            let &super::Point::Run(id) = point else { continue };
            let task = &program[id];
            let length = if let Action::Compute(kernel) = &task.action { kernel.scratch_bytes() } else { 0 };
            scratch_bytes = scratch_bytes.max(length);
            let of = |ids: &[BufferId]| ids.iter().map(|id| regions[id.0]).collect();
            let access = || Access::new(of(&task.reads), of(&task.writes), Region { block: SCRATCH, start: 0, length });
            accesses[id.0] = (!plan.is_elided(task)).then(access);
        }
        Self { program, plan, arena_bytes, scratch_bytes, externals, regions, accesses }
    }

    /// The buffers that aren't temporaries, each with the block that the caller must lend for it.
    pub fn externals(&self) -> impl Iterator<Item = (usize, BufferId)> {
        (FIRST_EXTERNAL..).zip(self.externals.iter().copied())
    }

    /// Runs the program.
    pub fn run(&self, memory: &mut Memory<'_>, context: &mut Context<'_>) -> Result<()> {
        self.run_round(&self.program.steps, memory, context)
    }

    fn run_steps(&self, steps: &[Step], memory: &mut Memory<'_>, context: &mut Context<'_>) -> Result<()> {
        let holds = |condition: &BufferId, memory: &Memory<'_>, context: &mut Context<'_>| {
            let holds = memory.read(self.regions[condition.0])[0] != 0;
            context.observer.iter_mut().for_each(|observer| observer.decided(*condition, holds));
            holds
        };
        for step in steps {
            match step {
                Step::Run(task) => self.run_task(*task, memory, context)?,
                Step::Repeat(count, body) => (0..*count).try_for_each(|_| self.run_round(body, memory, context))?,
                Step::While(condition, body) => {
                    while holds(condition, memory, context) {
                        self.run_round(body, memory, context)?;
                    }
                }
                Step::If(condition, then, otherwise) => {
                    self.run_steps(if holds(condition, memory, context) { then } else { otherwise }, memory, context)?;
                }
                Step::Call(function) => self.run_steps(&self.program.functions[*function], memory, context)?,
            }
        }
        Ok(())
    }

    fn run_round(&self, body: &[Step], memory: &mut Memory<'_>, context: &mut Context<'_>) -> Result<()> {
        check_cancelled(context.cancelled)?;
        self.run_steps(body, memory, context)
    }

    fn run_task(&self, id: TaskId, memory: &mut Memory<'_>, context: &mut Context<'_>) -> Result<()> {
        let Some(access) = &self.accesses[id.0] else { return Ok(()) };
        let task = &self.program[id];
        let act = |operands: Operands<'_, '_>| match &task.action {
            Action::Compute(kernel) => kernel.run(operands, context.pool),
            Action::Copy => {
                operands.writes[0].copy_from_slice(operands.reads[0]);
                Ok(())
            }
            Action::Host(request) => context.host.serve(&self.program, task, request, operands),
        };
        let mut outcome = catch_panic(|| memory.with(access, act));
        if let (Ok(()), Some(observer)) = (&outcome, &mut context.observer) {
            outcome = memory.with(access, |operands| observer.ran(&self.program, id, operands.writes));
        }
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Invalid => error.with_kind(ErrorKind::Run).at(&task.origin),
            _ => error.at(&task.origin),
        })
    }
}

/// Fails once another thread has asked for the run to stop.
pub fn check_cancelled(cancelled: &AtomicBool) -> Result<()> {
    match cancelled.load(Ordering::Relaxed) {
        true => Err(Error::of(ErrorKind::Cancelled, "the run was cancelled")),
        false => Ok(()),
    }
}
