//! Moving data between the device and the host while a program runs: streams, remote buffers and printing.

mod requests;
mod weights;

pub(super) use requests::ask;
use requests::{HostLoad, HostStore, Placeholder, PrintTensor};
pub(crate) use requests::{RemoteLoad, RemoteLoadInplace, RemoteStore};
pub(crate) use weights::{RemoteLoadWeight, gradients_of};

use crate::ir::{Init, Tensor, VariableKind};
use crate::trace::{self, Op, or_fail};
use crate::types::{DataType, RemoteBuffer, TensorInfo};

/// The next item of the stream `name`, which a `StepIo` feeds.
#[track_caller]
pub fn host_load(name: &str, info: TensorInfo) -> Tensor {
    HostLoad { stream: name.into() }.apply(placeholder(&info))
}

/// Adds `x` to the stream `name`, whose items `run` returns.
#[track_caller]
pub fn host_store(name: &str, x: Tensor) {
    HostStore { stream: name.into() }.apply(x);
}

/// Prints `x` to standard error, after `title`, each time the program comes here. Gives `x`.
#[track_caller]
pub fn print_tensor(x: Tensor, title: &str) -> Tensor {
    PrintTensor { title: title.into() }.apply(x);
    x
}

/// Entry `offset` of a remote buffer. The offset is one integer, and may be computed on the device.
#[track_caller]
pub fn remote_load(buffer: &RemoteBuffer, offset: impl Into<Tensor>) -> Tensor {
    let offset = entry(buffer, offset.into());
    RemoteLoad { buffer: buffer.name().into(), entries: buffer.entries() }.apply((placeholder(buffer.info()), offset))
}

/// As [`remote_load`], into `target`: the result is its next value, and is assigned to it if it is a variable.
#[track_caller]
pub fn remote_load_(buffer: &RemoteBuffer, offset: impl Into<Tensor>, target: Tensor) -> Tensor {
    or_fail(buffer.check(&target.info()).map_err(|error| error.context("remote_load_")));
    let op = RemoteLoadInplace { buffer: buffer.name().into(), entries: buffer.entries() };
    let loaded = op.apply((target, entry(buffer, offset.into())));
    if target.is_assignable() { trace::assign(target, loaded) } else { loaded }
}

/// Puts `x` in entry `offset` of a remote buffer.
#[track_caller]
pub fn remote_store(buffer: &RemoteBuffer, offset: impl Into<Tensor>, x: Tensor) {
    or_fail(buffer.check(&x.info()).map_err(|error| error.context("remote_store")));
    RemoteStore { buffer: buffer.name().into(), entries: buffer.entries() }.apply((x, entry(buffer, offset.into())));
}

/// Declares a weight that lives in entry `offset` of a remote buffer, where the graph loads it from. It is read, written
/// and saved under `name`, and trained there. If the model itself stores to that entry, training leaves it alone.
#[track_caller]
pub fn remote_variable(name: &str, buffer: &RemoteBuffer, offset: usize, init: impl Into<Init>) {
    let mut init = init.into();
    init.home = or_fail(buffer.entry(offset as i128)).map(|entry| (buffer.clone(), entry));
    trace::variable(VariableKind::Weight, name, buffer.info().clone(), init);
}

#[track_caller]
fn placeholder(info: &TensorInfo) -> Tensor {
    Placeholder { data_type: info.data_type(), shape: info.shape().to_vec() }.apply(())
}

/// A host offset is checked at once.
#[track_caller]
fn entry(buffer: &RemoteBuffer, offset: Tensor) -> Tensor {
    offset.scalar().map(|scalar| or_fail(buffer.entry(scalar.to_f64() as i128)));
    offset.typed(Some(DataType::U32))
}
