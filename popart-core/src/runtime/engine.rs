//! Running a planned program.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use popart_kernels::ThreadPool;
use popart_kernels::copy::copy_bytes;
use popart_kernels::memory::{Access, Memory, Operands, Region};
use rustc_hash::FxHashMap;

use super::workspace::{ARENA, FIRST_EXTERNAL, Needs, SCRATCH};
use super::{MemoryPlan, Timing, Workspace, arena};
use crate::primitives::Primitive;
use crate::program::{
    Action, Buffer, BufferId, CallStack, Computation, Kernel, Operation, Point, Program, Request, Span, Step, Storage,
    Task, TaskId,
};
use crate::types::{Error, ErrorKind, Result, TensorData, Unpack, bail, catch_panic};

/// Serves a program's requests.
pub trait Host {
    /// Does what `task` asks, with its operands.
    fn serve(&mut self, program: &Program, task: &Task, request: &Request, operands: Operands<'_, '_>) -> Result<()>;
}

/// A program that runs alone has no host.
impl Host for () {
    fn serve(&mut self, _: &Program, _: &Task, request: &Request, _: Operands<'_, '_>) -> Result<()> {
        bail!("{request:?} needs a session")
    }
}

/// For each condition that a run has read: how often it was false, and how often true.
pub type Decisions = FxHashMap<BufferId, [u64; 2]>;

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
    /// Where the tasks' times go.
    pub timing: &'a mut Timing,
    /// Ends the run as it starts or at a loop's next round, once it is set.
    pub cancelled: &'a AtomicBool,
}

/// Gives the kernel of a task's computation.
type PickKernel<'a> = dyn FnMut(TaskId, &Arc<Computation>) -> Arc<dyn Kernel> + 'a;

/// A program with a kernel for every task and a place for every buffer.
#[derive(Clone)]
pub struct Executable {
    /// The program.
    pub program: Arc<Program>,
    /// What shares storage in it.
    pub plan: Arc<MemoryPlan>,
    /// The size of its temporaries together.
    pub arena_bytes: usize,
    /// The most scratch space that one of its kernels needs.
    pub scratch_bytes: usize,
    /// A number that no other program has, and that changes with its sizes.
    serial: u64,
    /// For each task but the copies and the requests.
    kernels: Vec<Option<Arc<dyn Kernel>>>,
    externals: Vec<BufferId>,
    regions: Vec<Region>,
    /// For each task, unless it has nothing to do.
    accesses: Vec<Option<Access>>,
}

impl Executable {
    /// Verifies a program, has a device pick the `kernel` of each computation, and plans the memory around those. Two
    /// buffers may share storage only if the device lays them out alike.
    pub fn new(
        program: Arc<Program>,
        kernel: &mut PickKernel<'_>,
        is_laid_out_alike: &dyn Fn(BufferId, BufferId) -> bool,
    ) -> Result<Self> {
        program.verify()?;
        let kernel_of = |(number, task): (usize, &Task)| match &task.action {
            Action::Compute(computation) => Some(kernel(TaskId(number), computation)),
            Action::Custom(custom) => Some(custom.kernel.clone()),
            Action::Copy | Action::Host(_) => None,
        };
        let kernels: Vec<_> = program.tasks.iter().enumerate().map(kernel_of).collect();
        let plan = Arc::new(MemoryPlan::new(&program, &kernels, is_laid_out_alike));
        let (arena_bytes, scratch_bytes, serial, externals, regions, accesses) = Default::default();
        let mut executable =
            Self { program, plan, arena_bytes, scratch_bytes, serial, kernels, externals, regions, accesses };
        executable.lay_out();
        Ok(executable)
    }

    /// Catches up with new sizes in its program, which have changed each of these groups of tasks alike. It keeps its plan, and
    /// is of no more use if that doesn't suit the new sizes.
    pub fn resize<'a>(
        &mut self,
        changed: impl Iterator<Item = &'a [TaskId]>,
        kernel: impl Fn(&Computation) -> Arc<dyn Kernel>,
    ) -> Option<()> {
        for tasks in changed {
            let Action::Compute(computation) = &self.program[tasks[0]].action else { return None };
            let kernel = kernel(computation);
            tasks.iter().all(|&task| self.plan.suits_kernel(&self.program[task], &*kernel)).then_some(())?;
            tasks.iter().for_each(|task| self.kernels[task.0] = Some(kernel.clone()));
        }
        self.plan.suits_sizes(&self.program).then(|| self.lay_out())
    }

    /// Gives each storage of the plan its place.
    fn lay_out(&mut self) {
        static LAYOUTS: AtomicU64 = AtomicU64::new(0);
        self.serial = LAYOUTS.fetch_add(1, Ordering::Relaxed);
        let Self { program, plan, .. } = &*self;
        let lifetime = |(id, buffer): (_, &Buffer)| match (&buffer.storage, plan.lifetime(id)) {
            (Storage::Temporary, Some(span)) => (span, buffer.info.bytes()),
            _ => (Span { start: 0, end: 0 }, 0),
        };
        // As a decoder's cache grows, its temporaries often stay as they are.
        let is_same = |(id, buffer): (BufferId, &Buffer)| {
            !matches!(buffer.storage, Storage::Temporary) || self.regions[id.0].length == buffer.info.bytes()
        };
        let (offsets, arena_bytes) =
            match !self.regions.is_empty() && program.buffers().filter(|(id, _)| plan.owner(*id) == *id).all(is_same) {
                true => (self.regions.iter().map(|region| region.start).collect(), self.arena_bytes),
                false => arena::lay_out(&program.buffers().map(lifetime).collect::<Vec<_>>()),
            };
        let mut externals = Vec::new();
        let mut place = |(id, buffer): (BufferId, &Buffer)| {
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
        self.accesses.resize_with(self.program.tasks.len(), || None);
        self.scratch_bytes = 0;
        for point in &self.plan.points {
            let &Point::Run(id) = point else { continue };
            let (task, length) = (&self.program[id], self.kernels[id.0].as_ref().map_or(0, |it| it.scratch_bytes()));
            self.scratch_bytes = self.scratch_bytes.max(length);
            let [reads, writes] = [&task.reads, &task.writes].map(|ids| ids.iter().map(|id| regions[id.0]));
            let (access, scratch) = (&mut self.accesses[id.0], Region { block: SCRATCH, start: 0, length });
            if !access.as_ref().is_some_and(|it| it.is(reads.clone(), writes.clone(), scratch)) {
                *access = (!self.plan.is_elided(task)).then(|| Access::new(reads, writes, scratch));
            }
        }
        (self.arena_bytes, self.externals, self.regions) = (arena_bytes, externals, regions);
    }

    /// The buffers that aren't temporaries, each with the block that the caller must lend for it.
    pub fn externals(&self) -> impl Iterator<Item = (usize, BufferId)> {
        (FIRST_EXTERNAL..).zip(self.externals.iter().copied())
    }

    /// The buffers that have places of their own in the arena, each with the points during which it has that.
    pub fn temporaries(&self) -> impl Iterator<Item = (&Buffer, Span)> {
        let temporaries = self.program.buffers().filter(|(_, buffer)| matches!(buffer.storage, Storage::Temporary));
        temporaries.filter_map(|(id, buffer)| Some((buffer, self.plan.lifetime(id)?)))
    }

    /// What it asks of a workspace.
    pub fn needs(&self) -> Needs {
        let (externals, tasks) = (self.externals.len(), self.kernels.len());
        Needs { bytes: [self.arena_bytes, self.scratch_bytes], externals, serial: self.serial, tasks }
    }

    /// Runs the program.
    pub fn run(&self, memory: &mut Memory<'_>, context: &mut Context<'_>) -> Result<()> {
        self.run_round(&self.program.steps, CallStack::default(), memory, context)
            .map(|()| context.timing.is_whole = true)
    }

    /// Runs a program that has no variables, derived buffers or requests, in memory of its own, and gives its outputs.
    pub fn call(&self, inputs: &[TensorData], pool: &ThreadPool, cancelled: &AtomicBool) -> Result<Vec<TensorData>> {
        let (mut workspace, mut outputs) = (Workspace::default(), Vec::new());
        let (mut memory, timing) = workspace.open(self.needs())?;
        for (block, id) in self.externals() {
            match &self.program[id].storage {
                Storage::Input(index) => memory.lend(block, inputs[*index].bytes()),
                Storage::Constant(data) => memory.lend(block, data.bytes()),
                Storage::Output(_) => outputs.push((block, TensorData::zeros(self.program[id].info.clone())?)),
                _ => bail!("a program with variables needs a session"),
            }
        }
        for (block, data) in &mut outputs {
            memory.lend_mut(*block, data.bytes_mut()?);
        }
        let mut context = Context { pool, host: &mut (), observer: None, timing, cancelled };
        self.run_steps(&self.program.steps, CallStack::default(), &mut memory, &mut context)?;
        Ok(outputs.into_iter().map(|(_, data)| data).collect())
    }

    /// The way from its one output back to its one input, if it only rearranges that.
    pub fn inverse(&self) -> Option<Unpack> {
        if let [Some(only)] = &self.kernels[..] { only.inverse() } else { None }
    }

    fn run_steps<'a>(
        &'a self,
        steps: &'a [Step],
        stack: CallStack<'a, '_>,
        memory: &mut Memory<'_>,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let holds = |condition: &BufferId, memory: &Memory<'_>, context: &mut Context<'_>| {
            let holds = memory.read(self.regions[condition.0])[0] != 0;
            context.observer.iter_mut().for_each(|observer| observer.decided(*condition, holds));
            holds
        };
        for step in steps {
            match step {
                Step::Run(task) => self.run_task(*task, stack, memory, context)?,
                Step::Repeat(count, body) => {
                    (0..*count).try_for_each(|_| self.run_round(body, stack, memory, context))?
                }
                Step::While(condition, body) => {
                    while holds(condition, memory, context) {
                        self.run_round(body, stack, memory, context)?;
                    }
                }
                Step::If(condition, then, otherwise) => {
                    self.run_steps(
                        if holds(condition, memory, context) { then } else { otherwise },
                        stack,
                        memory,
                        context,
                    )?;
                }
                Step::Call(function, site) => {
                    self.run_steps(&self.program.functions[*function], stack.enter(site), memory, context)?
                }
            }
        }
        Ok(())
    }

    fn run_round<'a>(
        &'a self,
        body: &'a [Step],
        stack: CallStack<'a, '_>,
        memory: &mut Memory<'_>,
        context: &mut Context<'_>,
    ) -> Result<()> {
        if context.cancelled.load(Ordering::Relaxed) {
            return Err(Error::of(ErrorKind::Cancelled, "the run was cancelled"));
        }
        self.run_steps(body, stack, memory, context)
    }

    fn run_task<'a>(
        &'a self,
        id: TaskId,
        stack: CallStack<'a, '_>,
        memory: &mut Memory<'_>,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let Some(access) = &self.accesses[id.0] else {
            context.timing.pass(id);
            return Ok(());
        };
        let (task, started) = (&self.program[id], context.timing.start(id));
        let act = |operands: Operands<'_, '_>| match (&self.kernels[id.0], &task.action) {
            (Some(kernel), _) => kernel.run(operands, context.pool),
            (None, Action::Host(request)) => context.host.serve(&self.program, task, request, operands),
            (None, _) => {
                copy_bytes(context.pool, operands.reads[0], operands.writes[0]);
                Ok(())
            }
        };
        let mut outcome = catch_panic(|| memory.with(access, act));
        if let Some(started) = started {
            context.timing.stop(id, started.elapsed().as_nanos() as u64, is_steady(task));
        }
        if let (Ok(()), Some(observer)) = (&outcome, &mut context.observer) {
            outcome = memory.with(access, |operands| observer.ran(&self.program, id, operands.writes));
        }
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Invalid => error.with_kind(ErrorKind::Run).at(stack.origin(&task.origin)),
            _ => error.at(stack.origin(&task.origin)),
        })
    }
}

/// Whether a task's shapes say how much work it is. Attention's offset and a recurrence's lengths are data.
fn is_steady(task: &Task) -> bool {
    match &task.action {
        Action::Compute(computation) => !matches!(
            computation.operation,
            Operation::Attention(_)
                | Operation::Recurrence(_)
                | Operation::Primitive(Primitive::Attention { .. } | Primitive::Recurrence(_))
        ),
        Action::Copy => true,
        Action::Custom(_) | Action::Host(_) => false,
    }
}
