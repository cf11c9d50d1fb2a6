//! Ops that call a graph, assign a variable or speak to the host.

use std::sync::Arc;

use popart_macros::custom_op;

use crate::host::{Compute, Operand};
use crate::onnx::body::Body;
use crate::onnx::operators::prelude::*;
use crate::onnx::operators::table::Target;
use crate::trace::{Expand, Grad, assign};
use crate::types::RemoteBuffer;

operators! {
    Call 1 (node: Node, inputs: Vec<Tensor>) [callee: Arc<Body>] => {
        ensure!(callee.inputs.len() == inputs.len(), "its graph takes {} inputs, but is given {}", callee.inputs.len(), inputs.len());
        node.run(&callee, &inputs)
    };
    CopyVarUpdate 1 (target: Target, x) => assign(target.0, x);

    PrintTensor 1 (x) [title: String = String::new(), print_gradient: bool = true] => {
        let x = print_tensor(x, &title);
        if print_gradient { PrintGradient { title }.apply(x) } else { x }
    };
    Abort 1 (condition: Option<Tensor>) => {
        Abort.apply(converted(condition.unwrap_or(true.into()), DataType::Bool));
        Vec::<Tensor>::new()
    };

    HostLoad 1 (like: Setting) [streamid: String] => host_load(&streamid, like.0.info());
    HostStore 1 (x) [streamid: String] => {
        host_store(&streamid, x);
        Vec::<Tensor>::new()
    };
    RemoteLoad 1 (like: Setting, offset: Option<Tensor>) [bufferid: i64] => {
        remote_load(&numbered(bufferid, like.0)?, offset.unwrap_or(0.into()))
    };
    RemoteLoadInplace 1 (target: Target, offset: Option<Tensor>) [bufferid: i64] => {
        remote_load_(&numbered(bufferid, target.0)?, offset.unwrap_or(0.into()), target.0)
    };
    RemoteStore 1 (x, offset: Option<Tensor>) [bufferid: i64] => {
        remote_store(&numbered(bufferid, x)?, offset.unwrap_or(0.into()), x);
        Vec::<Tensor>::new()
    };
}

/// A file doesn't say how many entries a buffer has, and those that aren't written take no room.
fn numbered(id: i64, entry: Tensor) -> Result<RemoteBuffer> {
    RemoteBuffer::new(&id.to_string(), entry.info(), i32::MAX as usize)
}

/// Its input, whose gradient is printed as it passes.
#[custom_op(signature = (x: T[..s]) -> T[..s])]
struct PrintGradient {
    title: String,
}

impl Expand for PrintGradient {
    fn expand(&self, x: Tensor) -> Tensor {
        x
    }
}

impl Grad for PrintGradient {
    fn grad(&self, _: Tensor, _: Tensor, dy: Tensor) -> Tensor {
        print_tensor(dy, &format!("{}_gradient", self.title))
    }
}

/// Fails the run if any element is true.
#[custom_op(side_effect, no_grad, signature = (condition: bool[..s]))]
struct Abort;

impl Compute for Abort {
    fn compute(&self, condition: Operand<'_>, (): ()) -> Result<()> {
        ensure!(!condition.as_slice::<bool>()?.contains(&true), "the model stopped the run");
        Ok(())
    }
}
