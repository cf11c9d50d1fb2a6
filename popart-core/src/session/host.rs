//! Serves what a running program asks of the host.

use super::StepIo;
use super::functions::Functions;
use super::remote::Remote;
use crate::program::{Host, Operands, Program, Request, Task};
use crate::types::{RemoteBuffer, Result, TensorData, bail, with_element};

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
            Request::Function(handle) => self.functions.call(handle, program, task, operands)?,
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
