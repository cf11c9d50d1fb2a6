//! Writing a program step by step.

use std::mem;
use std::ops::{Deref, DerefMut};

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

/// A program whose `steps` are those of the block that is being written.
#[derive(Default)]
pub struct ProgramBuilder {
    program: Program,
    outer_blocks: Vec<Vec<Step>>,
}

impl ProgramBuilder {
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

    /// Starts a block, which gets the steps that are added until it is closed.
    pub fn open_block(&mut self) {
        self.outer_blocks.push(mem::take(&mut self.program.steps));
    }

    /// The steps of the innermost open block.
    pub fn close_block(&mut self) -> Vec<Step> {
        mem::replace(&mut self.program.steps, self.outer_blocks.pop().expect("a block is open"))
    }

    /// The finished program.
    pub fn finish(self) -> Program {
        assert!(self.outer_blocks.is_empty(), "a block is still open");
        self.program
    }
}

impl Deref for ProgramBuilder {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}

impl DerefMut for ProgramBuilder {
    fn deref_mut(&mut self) -> &mut Program {
        &mut self.program
    }
}
