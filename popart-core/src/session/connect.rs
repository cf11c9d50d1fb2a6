//! Connecting host functions, and checking their handles against the programs.

use std::sync::{Arc, Mutex};

use super::Session;
use super::functions::Function;
use super::linked::Linked;
use crate::compile::Variant;
use crate::host::{Operand, OperandMut};
use crate::program::Request;
use crate::types::{Result, bail, near_miss};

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
            Some(linked) => self.check_handle(handle, &linked)?,
            None => self.functions.unchecked.push(handle.into()),
        }
        self.functions.by_handle.insert(handle.into(), function);
        Ok(())
    }

    /// Checks the handles that were connected early. One that is unknown is reported once, and disconnected.
    pub(super) fn check_handles(&mut self, linked: &Arc<Linked>) -> Result<()> {
        while let Some(handle) = self.functions.unchecked.pop() {
            self.check_handle(&handle, linked).inspect_err(|_| _ = self.functions.by_handle.remove(&handle))?;
        }
        Ok(())
    }

    fn check_handle(&mut self, handle: &str, linked: &Arc<Linked>) -> Result<()> {
        let mut known: Vec<_> = self.recent.iter().chain([linked]).flat_map(|program| handles(program)).collect();
        // A model may call it in only one of its modes.
        for entry in 0..self.shared.compiler.entries.len() {
            if !known.iter().any(|known| **known == *handle) {
                let variant = Variant { entry, micro_batches: 1, ..linked.variant };
                let other = self.specialise_for(variant, &linked.input_infos, None);
                known.extend(other.iter().flat_map(|program| handles(program)));
            }
        }
        if !known.iter().any(|known| **known == *handle) {
            bail!("host function '{handle}' is unknown: no op calls it{}", near_miss(handle, &known));
        }
        Ok(())
    }
}

fn handles(linked: &Linked) -> impl Iterator<Item = Arc<str>> {
    let handle = |request: &Request| if let Request::Function(handle) = request { Some(handle.clone()) } else { None };
    linked.requests.iter().filter_map(handle)
}
