//! Host functions, which tile code calls by their handles.

use std::sync::{Arc, Mutex};

use popart_kernels::ThreadPool;
use rustc_hash::FxHashMap;

use crate::host::{Operand, OperandMut, call_function};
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
    pub fn call(
        &self,
        handle: &str,
        program: &Program,
        task: &Task,
        operands: Operands<'_, '_>,
        pool: &ThreadPool,
    ) -> Result<()> {
        let Some(function) = self.by_handle.get(handle) else {
            bail!("host function '{handle}' isn't connected: call `connect_host_function`")
        };
        let info = |&buffer: &BufferId| &program[buffer].info;
        let infos = [&task.reads, &task.writes].map(|buffers| buffers.iter().map(info));
        catch_panic(|| call_function(operands, infos, pool, &mut *lock(function)))
            .map_err(|error| error.context(format_args!("host function '{handle}'")))
    }
}
