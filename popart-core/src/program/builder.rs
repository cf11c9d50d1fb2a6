//! Writing a program step by step.

use std::mem;

use super::{Action, Buffer, BufferId, Program, Step, Storage, Task, TaskId};
use crate::types::{Origin, TensorInfo};

/// A tensor in a program: all of a buffer's bytes, in row-major order under some shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    /// The buffer.
    pub buffer: BufferId,
    /// The tensor's type and shape.
    pub info: TensorInfo,
}

impl Program {
    /// Adds a buffer with no name.
    pub fn buffer(&mut self, info: TensorInfo, storage: Storage, origin: &Origin) -> Value {
        self.buffers.push(Buffer { info: info.clone(), storage, name: None, origin: origin.clone() });
        Value { buffer: BufferId(self.buffers.len() - 1), info }
    }

    /// Adds a buffer in the arena.
    pub fn temporary(&mut self, info: TensorInfo, origin: &Origin) -> Value {
        self.buffer(info, Storage::Temporary, origin)
    }

    /// Adds several.
    pub fn temporaries(&mut self, infos: &[TensorInfo], origin: &Origin) -> Vec<Value> {
        infos.iter().map(|info| self.temporary(info.clone(), origin)).collect()
    }

    /// Adds a task, and a step that runs it.
    pub fn run(&mut self, action: Action, reads: Vec<BufferId>, writes: Vec<BufferId>, origin: &Origin) -> TaskId {
        let task = TaskId(self.tasks.len());
        self.tasks.push(Task { origin: origin.clone(), fused: Vec::new(), action, reads, writes });
        self.steps.push(Step::Run(task));
        task
    }

    /// Adds a task that writes new temporaries of these types and shapes, and gives those.
    pub fn run_into(
        &mut self,
        action: Action,
        reads: Vec<BufferId>,
        infos: &[TensorInfo],
        origin: &Origin,
    ) -> Vec<Value> {
        let results = self.temporaries(infos, origin);
        self.run(action, reads, results.iter().map(|result| result.buffer).collect(), origin);
        results
    }

    /// Copies a buffer to another of the same size.
    pub fn copy(&mut self, from: BufferId, to: BufferId, origin: &Origin) {
        if from != to {
            self.run(Action::Copy, vec![from], vec![to], origin);
        }
    }

    /// Adds a copy, for which the caller will add the step.
    pub fn unplaced_copy(&mut self, from: BufferId, to: BufferId, origin: &Origin) -> TaskId {
        let task = self.run(Action::Copy, vec![from], vec![to], origin);
        self.steps.pop();
        task
    }

    /// Starts a block, which gets the steps that are added until it is closed, and gives the steps around it.
    #[must_use]
    pub fn open_block(&mut self) -> Vec<Step> {
        mem::take(&mut self.steps)
    }

    /// Goes back to the `outer` steps, and gives those of the block.
    pub fn close_block(&mut self, outer: Vec<Step>) -> Vec<Step> {
        mem::replace(&mut self.steps, outer)
    }
}
