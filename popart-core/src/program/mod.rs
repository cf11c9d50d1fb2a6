//! The one program form that every device runs, with its memory planner and its engine.
//!
//! A [`Program`] has buffers, tasks that read and write them, and steps that say when each task runs. On the IPU model
//! a buffer is a variable with a tile mapping, and a task is a compute set.

mod arena;
mod builder;
mod collective;
mod engine;
pub mod grid;
mod kernel;
mod liveness;
pub mod mapping;
mod plan;
pub mod work;

use std::ops::{Index, IndexMut};
use std::sync::Arc;

pub use builder::{ProgramBuilder, Value};
pub use collective::{Collective, Groups};
pub use engine::{Context, Executable, Host, Observer, Workspace, check_cancelled};
pub use kernel::{Kernel, run_kernel};
pub use liveness::{Point, Span, timeline};
pub use mapping::Mapping;
pub use plan::Plan;
pub use popart_kernels::memory::Operands;
pub use work::Work;

use crate::types::{Origin, RemoteBuffer, TensorData, TensorInfo};

/// Buffers, tasks, and the order in which the tasks run.
#[derive(Default)]
pub struct Program {
    /// Indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    /// Indexed by [`TaskId`].
    pub tasks: Vec<Task>,
    /// What [`Step::Call`] calls.
    pub functions: Vec<Vec<Step>>,
    /// What runs.
    pub steps: Vec<Step>,
    /// Whether an [`Observer`] may end a run after any kernel.
    pub is_checked: bool,
}

/// A buffer's number in its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(pub usize);

/// Contiguous elements.
#[derive(Clone)]
pub struct Buffer {
    /// Its type and shape. A task may see the same bytes under another shape.
    pub info: TensorInfo,
    /// Who keeps its bytes.
    pub storage: Storage,
    /// What reports call it, if it has a name.
    pub name: Option<Arc<str>>,
    /// The op that made it.
    pub origin: Origin,
    /// The tiles that hold it, on a device that has tiles.
    pub mapping: Option<Mapping>,
}

/// Who keeps a buffer's bytes.
#[derive(Clone)]
pub enum Storage {
    /// The arena, for as long as they are needed.
    Temporary,
    /// The caller, whose input of this number it is. It is never written.
    Input(usize),
    /// The caller, whose output of this number it is.
    Output(usize),
    /// The session, from run to run.
    Variable {
        /// Its name there.
        name: Arc<str>,
        /// Whether a failed run must leave it as it was.
        is_atomic: bool,
    },
    /// The program. It is never written.
    Constant(TensorData),
    /// The session, which makes it from buffers that the program never writes, and again when those change.
    Derived(Derivation),
}

/// How a packed or folded form of some weights is made.
#[derive(Clone)]
pub struct Derivation {
    /// The same for any two derivations that make the same bytes from the same sources, so that programs share them.
    pub key: String,
    /// Variables, constants, and earlier derived buffers.
    pub sources: Vec<BufferId>,
    /// Reads the sources and writes the buffer.
    pub kernel: Arc<dyn Kernel>,
}

/// A task's number in its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub usize);

/// Work on buffers. It replaces all of what it writes, unless it lists that buffer among its reads too.
#[derive(Clone)]
pub struct Task {
    /// The op that it serves.
    pub origin: Origin,
    /// What it does.
    pub action: Action,
    /// The buffers that it reads.
    pub reads: Vec<BufferId>,
    /// The buffers that it writes, all different.
    pub writes: Vec<BufferId>,
    /// What each tile does, on a device that has tiles.
    pub work: Option<Work>,
}

/// What a task does.
#[derive(Clone)]
pub enum Action {
    /// Runs a kernel.
    Compute(Arc<dyn Kernel>),
    /// Copies its one read to its one write. It does nothing if the planner has put them in the same place.
    Copy,
    /// Waits for the host.
    Host(Request),
}

/// What a program asks of the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// To call the host function that is connected to this handle.
    Function(Arc<str>),
    /// To fill the one write with the next item of the stream of this name, which has this type and shape.
    Load(Arc<str>, TensorInfo),
    /// To add the one read to the stream of this name, which has this type and shape.
    Store(Arc<str>, TensorInfo),
    /// To fill the one write from the entry that the one read numbers.
    RemoteLoad(RemoteBuffer),
    /// To put the second read in the entry that the first numbers.
    RemoteStore(RemoteBuffer),
    /// To print the one read, which has this type and shape, under this title.
    Print(Arc<str>, TensorInfo),
    /// To fill the one write, an `i64`, with this replica's number.
    ReplicaIndex,
    /// To fill the one write from the one read of each replica in this one's group.
    Collective(Collective, Groups),
}

/// Control flow. A condition is a buffer of one `bool`.
#[derive(Clone, Debug)]
pub enum Step {
    /// Runs a task.
    Run(TaskId),
    /// Runs steps a fixed number of times.
    Repeat(usize, Vec<Step>),
    /// Runs steps for as long as a condition holds, which is read before each round.
    While(BufferId, Vec<Step>),
    /// Runs the first steps if a condition holds, and otherwise the second.
    If(BufferId, Vec<Step>, Vec<Step>),
    /// Runs the function of this number.
    Call(usize),
}

impl Task {
    /// Whether it can end a run with an error.
    fn can_fail(&self, is_checked: bool) -> bool {
        match &self.action {
            Action::Compute(kernel) => is_checked || (kernel.can_fail() && !self.origin.marks.in_range),
            Action::Copy => false,
            Action::Host(_) => is_checked || !self.origin.marks.in_range,
        }
    }

    /// Whether it is right even when its read and its write of these numbers are the same bytes.
    fn shares(&self, read: usize, write: usize) -> bool {
        match &self.action {
            Action::Compute(kernel) => kernel.shares(read, write),
            Action::Copy => true,
            Action::Host(_) => false,
        }
    }
}

impl Program {
    /// Each buffer with its number.
    pub fn buffers(&self) -> impl Iterator<Item = (BufferId, &Buffer)> {
        self.buffers.iter().enumerate().map(|(index, buffer)| (BufferId(index), buffer))
    }
}

impl Index<BufferId> for Program {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }
}

impl IndexMut<BufferId> for Program {
    fn index_mut(&mut self, id: BufferId) -> &mut Buffer {
        &mut self.buffers[id.0]
    }
}

impl Index<TaskId> for Program {
    type Output = Task;

    fn index(&self, id: TaskId) -> &Task {
        &self.tasks[id.0]
    }
}

impl IndexMut<TaskId> for Program {
    fn index_mut(&mut self, id: TaskId) -> &mut Task {
        &mut self.tasks[id.0]
    }
}
