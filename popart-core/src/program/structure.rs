//! Buffers, tasks and control flow.

use std::hash::{Hash, Hasher};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Computation, Custom, Request};
use crate::types::{Origin, TensorData, TensorInfo};

/// Buffers, tasks, and the order in which the tasks run. `Display` gives its printed form.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Program {
    /// Indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    /// Indexed by [`TaskId`].
    pub tasks: Vec<Task>,
    /// What [`Step::Call`] calls.
    pub functions: Vec<Vec<Step>>,
    /// What runs.
    pub steps: Vec<Step>,
    /// Whether an observer may end a run after any kernel.
    pub is_checked: bool,
}

/// A buffer's number in its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(pub usize);

/// Contiguous elements.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Buffer {
    /// Its type and shape. A task may see the same bytes under another shape.
    pub info: TensorInfo,
    /// Who keeps its bytes.
    pub storage: Storage,
    /// What reports call it, if it has a name.
    pub name: Option<Arc<str>>,
    /// The op that made it.
    pub origin: Origin,
}

/// Who keeps a buffer's bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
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
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Derivation {
    /// Variables, constants, and earlier derived buffers.
    pub sources: Vec<BufferId>,
    /// Takes the sources, and gives the buffer. Equal programs make equal bytes, so a session makes those once.
    pub program: Arc<Program>,
}

/// A task's number in its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub usize);

/// Work on buffers. It replaces all of what it writes, unless it lists that buffer among its reads too.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Task {
    /// The op that it serves, which takes the credit and the blame.
    pub origin: Origin,
    /// Every op that has been fused into it, if it serves more than one.
    pub fused: Vec<Origin>,
    /// What it does.
    pub action: Action,
    /// The buffers that it reads.
    pub reads: Vec<BufferId>,
    /// The buffers that it writes, all different.
    pub writes: Vec<BufferId>,
}

/// What a task does.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Action {
    /// Computes, with whatever kernel the device picks.
    Compute(Arc<Computation>),
    /// Runs a user's code.
    Custom(Custom),
    /// Copies its one read to its one write. It does nothing if the planner has put them in the same place.
    Copy,
    /// Waits for the host.
    Host(Request),
}

/// Control flow. A condition is a buffer of one `bool`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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
    Call(usize, CallSite),
}

/// For the origins of a function's tasks, those that stand for them in one call, if they differ.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallSite(pub Arc<FxHashMap<Origin, Origin>>);

impl Hash for CallSite {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.len().hash(state);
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
