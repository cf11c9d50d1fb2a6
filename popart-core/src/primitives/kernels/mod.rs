//! A plain kernel for each primitive, which fuses nothing and which faster paths are tested against.

mod arithmetic;
mod assert;
mod copies;
mod indexed;
mod products;

use std::sync::Arc;

use popart_kernels::{Layout, ThreadPool};

pub use arithmetic::{lines, sources};
pub use copies::Assemble;
pub use products::{conv_spec, planned};

use super::Primitive;
use crate::program::Kernel;
use crate::types::TensorInfo;

/// The kernel that computes `result` from `operands`, which [`Primitive::infer`] has accepted, on pools like `pool`.
pub fn plain(
    primitive: &Primitive,
    operands: &[TensorInfo],
    result: &TensorInfo,
    pool: &ThreadPool,
) -> Arc<dyn Kernel> {
    use Primitive::*;
    let (x, isa) = (&operands[0], pool.isa());
    match primitive {
        Map(function) => Arc::new(arithmetic::map(*function, operands, result, isa)),
        Reduce { reduction, axes } => Arc::new(arithmetic::reduce(*reduction, x, axes, isa)),
        ArgReduce { .. } | Scan { .. } | Sort { .. } | Softmax { .. } | Normalize { .. } => {
            Arc::new(arithmetic::lines(primitive, x, isa))
        }
        Assert(message) => Arc::new(assert::Assert(message)),
        RandomBits(_) => Arc::new(arithmetic::RandomBits),
        Reshape(_) | Transpose(_) | Slice(_) | Broadcast(_) | Concat { .. } | Pad(_) => {
            let layouts: Vec<_> = operands.iter().map(|operand| Layout::contiguous(operand.shape())).collect();
            Arc::new(Assemble::new(primitive, &layouts, result))
        }
        DynamicSlice { axis, .. } => Arc::new(copies::Dynamic::slice(x, result, *axis, &operands[1])),
        DynamicUpdate { axis } => Arc::new(copies::Dynamic::update(x, &operands[1], *axis, &operands[2])),
        Gather { wrap } => Arc::new(indexed::Gather::new(operands, *wrap)),
        Scatter { wrap, reduction } => Arc::new(indexed::Scatter::new(operands, *wrap, *reduction)),
        MatMul
        | Conv { .. }
        | ConvTranspose { .. }
        | ConvWeights { .. }
        | Pool { .. }
        | Unpool { .. }
        | Unfold { .. }
        | Fold { .. } => products::plain(primitive, operands, result, pool),
    }
}
