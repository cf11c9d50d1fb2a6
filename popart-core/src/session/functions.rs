//! Host functions, which tile code calls by their handles.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::{Compiled, Session, Variant, lock};
use crate::program::{BufferId, Operands, Program, Request, Task};
use crate::tiles::{Operand, OperandMut, lend};
use crate::types::{Result, bail, catch_panic, near_miss};

pub(super) type Function = dyn FnMut(&[Operand<'_>], &mut [OperandMut<'_>]) -> Result<()> + Send;

/// The connected host functions. Forks share each one.
#[derive(Clone, Default)]
pub(super) struct Functions {
    by_handle: FxHashMap<Arc<str>, Arc<Mutex<Function>>>,
    /// The handles that were connected before there was a program to check them against.
    unchecked: Vec<Arc<str>>,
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

impl Session {
    /// Makes `function` serve the calls that tile code makes to `handle`, in place of any that did before.
    ///
    /// It is given the call's inputs and outputs, in order. Its error or its panic ends the run. A handle that nothing
    /// calls is an error: at once if a program has been compiled, and otherwise when the first one is. It serves all replicas, one at a time.
    pub fn connect_host_function(
        &mut self,
        handle: &str,
        function: impl FnMut(&[Operand<'_>], &mut [OperandMut<'_>]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let function: Arc<Mutex<Function>> = Arc::new(Mutex::new(function));
        self.connect(handle, function.clone())?;
        self.others.iter_mut().for_each(|other| _ = other.functions.by_handle.insert(handle.into(), function.clone()));
        Ok(())
    }

    pub(super) fn connect(&mut self, handle: &str, function: Arc<Mutex<Function>>) -> Result<()> {
        match self.recent.first().cloned() {
            Some(compiled) => self.check_handle(handle, &compiled)?,
            None => self.functions.unchecked.push(handle.into()),
        }
        self.functions.by_handle.insert(handle.into(), function);
        Ok(())
    }

    /// Checks the handles that were connected early. One that is unknown is reported once, and disconnected.
    pub(super) fn check_handles(&mut self, compiled: &Arc<Compiled>) -> Result<()> {
        while let Some(handle) = self.functions.unchecked.pop() {
            self.check_handle(&handle, compiled).inspect_err(|_| _ = self.functions.by_handle.remove(&handle))?;
        }
        Ok(())
    }

    fn check_handle(&mut self, handle: &str, compiled: &Arc<Compiled>) -> Result<()> {
        let mut known: Vec<_> = self.recent.iter().chain([compiled]).flat_map(|program| handles(program)).collect();
        // A model may call it in only one of its modes.
        for entry in 0..self.shared.entries.len() {
            if !known.iter().any(|known| **known == *handle) {
                let other = self.specialise_for(
                    Variant { entry, micro_batches: 1, ..compiled.variant },
                    &compiled.input_infos,
                    None,
                );
                known.extend(other.iter().flat_map(|program| handles(program)));
            }
        }
        if !known.iter().any(|known| **known == *handle) {
            bail!("host function '{handle}' is unknown: no op calls it{}", near_miss(handle, &known));
        }
        Ok(())
    }
}

fn handles(compiled: &Compiled) -> impl Iterator<Item = Arc<str>> {
    compiled
        .requests
        .iter()
        .filter_map(|it| if let Request::Function(handle) = it { Some(handle.clone()) } else { None })
}
