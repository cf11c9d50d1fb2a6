//! The ops behind transfers. Each becomes one request to the host.

use popart_macros::custom_op;

use crate::ir::Site;
use crate::program::{Action, Request, Value};
use crate::trace::{Infer, Lower};
use crate::types::{DataType, RemoteBuffer, Result, TensorInfo, ensure};

/// A tensor that has a type and a shape, for a load to take, but no value and no storage.
#[custom_op(name = "Init", no_grad, signature = () -> _)]
pub struct Placeholder {
    pub data_type: DataType,
    pub shape: Vec<usize>,
}

impl Infer for Placeholder {
    fn infer(&self, (): ()) -> Result<TensorInfo> {
        Ok(TensorInfo::new(self.data_type, &self.shape))
    }
}

impl Lower for Placeholder {
    fn lower(&self, site: Site<'_>) -> Result<Vec<Value>> {
        Ok(vec![site.lowerer.program().temporary(site.outputs[0].clone(), site.origin)])
    }
}

#[custom_op(side_effect, no_grad, signature = (like: T[..s]) -> T[..s])]
pub struct HostLoad {
    pub stream: String,
}

impl Lower for HostLoad {
    fn lower(&self, site: Site<'_>) -> Result<Vec<Value>> {
        Ok(ask(Request::Load(self.stream.as_str().into(), site.outputs[0].clone()), &[], site))
    }
}

#[custom_op(side_effect, no_grad, signature = (x))]
pub struct HostStore {
    pub stream: String,
}

impl Lower for HostStore {
    fn lower(&self, site: Site<'_>) -> Result<Vec<Value>> {
        Ok(ask(Request::Store(self.stream.as_str().into(), input(&site, 0).info.clone()), &[0], site))
    }
}

#[custom_op(side_effect, no_grad, signature = (x))]
pub struct PrintTensor {
    pub title: String,
}

impl Lower for PrintTensor {
    fn lower(&self, site: Site<'_>) -> Result<Vec<Value>> {
        Ok(ask(Request::Print(self.title.as_str().into(), input(&site, 0).info.clone()), &[0], site))
    }
}

#[custom_op(side_effect, no_grad, signature = <I: Integer>(like: T[..s], offset: I[..o]) -> T[..s])]
pub struct RemoteLoad {
    pub buffer: String,
    pub entries: usize,
}

impl Lower for RemoteLoad {
    fn lower(&self, site: Site<'_>) -> Result<Vec<Value>> {
        Ok(ask(Request::RemoteLoad(remote_buffer(&self.buffer, self.entries, &site)?), &[1], site))
    }
}

#[custom_op(side_effect, no_grad, signature = <I: Integer>(target: T[..s], offset: I[..o]) -> T[..s])]
pub struct RemoteLoadInplace {
    pub buffer: String,
    pub entries: usize,
}

impl Lower for RemoteLoadInplace {
    fn lower(&self, site: Site<'_>) -> Result<Vec<Value>> {
        RemoteLoad { buffer: self.buffer.clone(), entries: self.entries }.lower(site)
    }
}

#[custom_op(side_effect, no_grad, signature = <I: Integer>(x, offset: I[..o]))]
pub struct RemoteStore {
    pub buffer: String,
    pub entries: usize,
}

impl Lower for RemoteStore {
    fn lower(&self, site: Site<'_>) -> Result<Vec<Value>> {
        Ok(ask(Request::RemoteStore(remote_buffer(&self.buffer, self.entries, &site)?), &[1, 0], site))
    }
}

/// The buffer whose entries are like an op's first input, and are numbered by its second.
fn remote_buffer(name: &str, entries: usize, site: &Site<'_>) -> Result<RemoteBuffer> {
    let offset = &input(site, 1).info;
    ensure!(offset.elements() == 1, "the offset must be one integer, not {offset}");
    RemoteBuffer::new(name, input(site, 0).info.clone(), entries)
}

fn input<'a>(site: &Site<'a>, index: usize) -> &'a Value {
    site.inputs[index].as_ref().expect("the input isn't optional")
}

/// Asks the host to read these of an op's inputs and to write its outputs.
pub fn ask(request: Request, inputs: &[usize], site: Site<'_>) -> Vec<Value> {
    let reads = inputs.iter().map(|&index| input(&site, index).buffer).collect();
    site.lowerer.program().run_into(Action::Host(request), reads, site.outputs, site.origin)
}
