//! The load that training puts in place of a remote weight's.
//!
//! Its offset may come from the device, in a loop, so only the run knows whose gradient it has. The backward pass
//! therefore adds that to the same entry of a second remote buffer, from which the update reads it.

use popart_macros::custom_op;

use super::{RemoteLoad, remote_load, remote_store};
use crate::ir::{Site, Tensor};
use crate::ops::basis::widened;
use crate::program::Value;
use crate::trace::{Grad, Lower, or_fail};
use crate::types::{DataType, RemoteBuffer, Result};

/// A load of a weight. It reads `source`, so that differentiating with respect to that reaches every such load.
///
/// It has no side effect, since nothing stores to its entry before the update.
#[custom_op(signature = <I: Integer>(like: T[..s], offset: I[..o], source: f32[]) -> T[..s])]
pub struct RemoteLoadWeight {
    buffer: String,
    entries: usize,
}

impl Lower for RemoteLoadWeight {
    fn lower(&self, site: Site<'_>) -> Result<Vec<Value>> {
        RemoteLoad { buffer: self.buffer.clone(), entries: self.entries }.lower(site)
    }
}

impl Grad for RemoteLoadWeight {
    fn grad(&self, (like, offset, _): Self::Inputs, _: Tensor, dy: Tensor) -> Self::Inputs {
        let buffer = RemoteBuffer::new(&self.buffer, like.info(), self.entries).and_then(|it| gradients_of(&it));
        if let Some(gradients) = or_fail(buffer) {
            remote_store(&gradients, offset, remote_load(&gradients, offset) + widened(dy));
        }
        (0.0.into(), 0.into(), 0.0.into())
    }
}

/// Where the gradients of a buffer's entries are summed. They are never halves.
pub fn gradients_of(weights: &RemoteBuffer) -> Result<RemoteBuffer> {
    let data_type = if weights.info().data_type() == DataType::F64 { DataType::F64 } else { DataType::F32 };
    let name = format!("popart.gradient/{}", weights.name());
    RemoteBuffer::new(&name, weights.info().with_data_type(data_type), weights.entries())
}
