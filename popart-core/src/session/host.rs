//! Serves what a running program asks of the host.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::remote::Remote;
use super::{StepIo, lock};
use crate::program::{Host, Operands, Program, Request, Task};
use crate::types::{RemoteBuffer, Result, TensorData, bail, with_element};

/// A host function, which is given its task's buffers and their bytes.
pub(super) type Function = dyn FnMut(&Program, &Task, Operands<'_, '_>) -> Result<()> + Send;

/// The connected host functions, by handle. Forks share them.
pub(super) type Functions = FxHashMap<Arc<str>, Arc<Mutex<Box<Function>>>>;

pub(super) struct Services<'a, 'io> {
    pub functions: &'a Functions,
    pub remote: &'a mut Remote,
    pub io: Option<&'a mut StepIo<'io>>,
}

impl<'io> Services<'_, 'io> {
    fn io(&mut self, stream: &str) -> Result<&mut StepIo<'io>> {
        let Some(io) = &mut self.io else { bail!("stream '{stream}' needs `run` and a StepIo") };
        Ok(io)
    }
}

impl Host for Services<'_, '_> {
    fn serve(&mut self, program: &Program, task: &Task, request: &Request, operands: Operands<'_, '_>) -> Result<()> {
        let entry = |buffer: &RemoteBuffer| {
            let offset = with_element!(program[task.reads[0]].info.data_type(), T => {
                crate::types::Element::to_f64(<T as crate::types::Bits>::from_bytes(operands.reads[0])[0])
            }, _ => bail!("an offset must be an integer"));
            buffer.entry(offset as i128)
        };
        match request {
            Request::Function(handle) => match self.functions.get(handle) {
                Some(function) => lock(function)(program, task, operands)?,
                None => bail!("host function '{handle}' isn't connected"),
            },
            Request::Load(name, info) => {
                operands.writes[0].copy_from_slice(self.io(name)?.next_item(name, info)?.bytes())
            }
            Request::Store(name, info) => {
                self.io(name)?.give(name, TensorData::from_bytes(info.clone(), operands.reads[0])?)?
            }
            Request::RemoteLoad(buffer) => {
                let data = self.remote.read(buffer, entry(buffer)?)?;
                operands.writes[0].copy_from_slice(data.bytes());
            }
            Request::RemoteStore(buffer) => self.remote.write_bytes(buffer, entry(buffer)?, operands.reads[1])?,
            Request::Print(title, info) => {
                eprintln!("{title}: {}", TensorData::from_bytes(info.clone(), operands.reads[0])?)
            }
        }
        Ok(())
    }
}
