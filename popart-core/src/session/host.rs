//! Serves what a running program asks of the host.

use popart_kernels::ThreadPool;

use super::StepIo;
use super::functions::Functions;
use super::pipelined::MicroBatches;
use super::remote::Remote;
use super::replicated::stacked;
use crate::compile::SessionOptions;
use crate::program::{Collective, Groups, Operands, Program, Request, Task};
use crate::replicas::Link;
use crate::runtime::Host;
use crate::types::{RemoteBuffer, Result, TensorData, TensorInfo, bail, with_element};

pub(super) struct Services<'a, 'io, 'out> {
    pub micro_batches: MicroBatches<'a, 'out>,
    pub functions: &'a Functions,
    pub remote: &'a mut Remote,
    /// Only the first replica of a process has this.
    pub io: Option<&'a mut StepIo<'io>>,
    pub link: Link<'a>,
    pub pool: &'a ThreadPool,
    pub options: &'a SessionOptions,
}

impl<'io> Services<'_, 'io, '_> {
    fn io(&mut self, stream: &str) -> Result<&mut StepIo<'io>> {
        let Some(io) = &mut self.io else { bail!("stream '{stream}' needs `run` and a StepIo") };
        Ok(io)
    }

    /// The first replica of a process takes a stream's next item, and gives each of the others its share.
    fn load(&mut self, name: &str, info: &TensorInfo, room: &mut [u8]) -> Result<()> {
        let (link, local, seen) = (self.link, self.options.replicas.local(), self.options.seen_replicas());
        if link.replica != local.start {
            return link.exchange(name, &[], &mut [(local.start, room)]);
        }
        let count = if self.options.broadcast_inputs.contains(name) { 1 } else { seen.len() };
        let item = self.io(name)?.next_item(name, &stacked(info, count))?;
        let share = |replica: usize| &item.bytes()[(replica - seen.start) % count * info.bytes()..][..info.bytes()];
        room.copy_from_slice(share(link.replica));
        link.exchange(name, &local.skip(1).map(|other| (other, share(other))).collect::<Vec<_>>(), &mut [])
    }

    /// What the replicas store makes one item.
    fn store(&mut self, name: &str, info: &TensorInfo, own: &[u8]) -> Result<()> {
        let seen = Groups::whole(self.options.seen_replicas().len());
        let mut item = TensorData::zeros(stacked(info, seen.size))?;
        self.link.collect(name, Collective::AllGather, seen, own, item.bytes_mut()?)?;
        if self.link.replica == self.options.replicas.local().start { self.io(name)?.give(name, item) } else { Ok(()) }
    }
}

impl Host for Services<'_, '_, '_> {
    fn serve(&mut self, program: &Program, task: &Task, request: &Request, operands: Operands<'_, '_>) -> Result<()> {
        let entry = |buffer: &RemoteBuffer| {
            let offset = with_element!(program[task.reads[0]].info.data_type(), T => {
                crate::types::Element::to_f64(<T as crate::types::Bits>::from_bytes(operands.reads[0])[0])
            }, _ => bail!("an offset must be an integer"));
            buffer.entry(offset as i128)
        };
        match request {
            Request::Function(handle) => self.functions.call(handle, program, task, operands, self.pool)?,
            Request::Load(name, _) if let Some(item) = self.micro_batches.next_input(name) => {
                operands.writes[0].copy_from_slice(item)
            }
            Request::Store(name, _) if let Some(item) = self.micro_batches.next_output(name) => {
                item.copy_from_slice(operands.reads[0])
            }
            Request::Load(name, info) => self.load(name, info, operands.writes[0])?,
            Request::Store(name, info) => self.store(name, info, operands.reads[0])?,
            Request::ReplicaIndex => operands.writes[0].copy_from_slice(&(self.link.replica as i64).to_ne_bytes()),
            Request::Collective(collective, groups) => {
                let topic = (task.origin.op, &program[task.reads[0]].info);
                self.link.collect(topic, *collective, *groups, operands.reads[0], operands.writes[0])?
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
