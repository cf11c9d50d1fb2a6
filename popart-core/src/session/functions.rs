//! Host functions, which tile code calls by their handles.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::host::{Operand, OperandMut, lend};
use crate::program::{BufferId, Operands, Program, Task};
use crate::types::{Result, bail, catch_panic, lock};

pub(super) type Function = dyn FnMut(&[Operand<'_>], &mut [OperandMut<'_>]) -> Result<()> + Send;

/// The connected host functions. Forks share each one.
#[derive(Clone, Default)]
pub(super) struct Functions {
    pub by_handle: FxHashMap<Arc<str>, Arc<Mutex<Function>>>,
    /// The handles that were connected before there was a program to check them against.
    pub unchecked: Vec<Arc<str>>,
}

impl Functions {
    pub fn call(&self, handle: &str, program: &Program, task: &Task, operands: Operands<'_, '_>) -> Result<()> {
        let Some(function) = self.by_handle.get(handle) else {
            bail!("host function '{handle}' isn't connected: call `connect_host_function`")
        };
        let info = |&buffer: &BufferId| &program[buffer].info;
        let (inputs, mut outputs) = lend(operands, task.reads.iter().map(info), task.writes.iter().map(info));
        catch_panic(|| lock(function)(&inputs, &mut outputs))
            .map_err(|error| error.context(format_args!("host function '{handle}'")))
    }
}
