//! The host's kernels for maps, reductions and plain primitives. Faster paths are tested against these.

mod arithmetic;
mod assert;
mod copies;
mod indexed;
mod products;

use std::sync::Arc;

pub use arithmetic::{formula, lines, sources};
pub use indexed::indexing;
use popart_kernels::{Isa, ThreadPool, map, reduce};
pub use products::{conv_spec, planned};

use crate::primitives::Primitive;
use crate::program::{Computation, Kernel, Operands, Operation, Strided};
use crate::types::{DataType, Result, TensorData, TensorInfo};

/// The kernel of a map, a reduction, or a primitive that has nothing fused after it, for pools like `pool`.
pub fn plain(computation: &Computation, pool: &ThreadPool) -> Arc<dyn Kernel> {
    use Primitive::*;
    let (Computation { operation, views, result, .. }, isa) = (computation, pool.isa());
    let primitive = match operation {
        Operation::Map => return Arc::new(map::Map::new(formula(computation, isa).0)),
        Operation::Reduce { reduction, shape, axes } => {
            let (formula, value) = formula(computation, isa);
            return Arc::new(reduce::Reduce::new(*reduction, formula, value, shape, axes));
        }
        Operation::Primitive(primitive) => primitive,
        other => unreachable!("only the device that chose {other} has its kernel"),
    };
    let operands: Vec<_> = views.iter().map(Strided::info).collect();
    let x = &operands[0];
    match primitive {
        ArgReduce { .. } | Scan { .. } | Sort { .. } | Softmax { .. } | Normalize { .. } => {
            Arc::new(lines(primitive, x, isa))
        }
        Assert(message) => Arc::new(assert::Assert(message)),
        RandomBits(_) => Arc::new(arithmetic::RandomBits),
        Reshape(_) | Transpose(_) | Slice(_) | Broadcast(_) | Concat { .. } | Pad(_) => {
            let layouts: Vec<_> = views.iter().map(|view| view.layout.clone()).collect();
            Arc::new(copies::Assemble::new(primitive, &layouts, result))
        }
        DynamicSlice { axis, .. } => Arc::new(copies::Dynamic::new(x, result, *axis, &operands[1], false)),
        DynamicUpdate { axis } => Arc::new(copies::Dynamic::new(x, &operands[1], *axis, &operands[2], true)),
        Gather { wrap } => Arc::new(indexed::Gather(indexing(&operands, *wrap))),
        Scatter { wrap, reduction } => Arc::new(indexed::Scatter(indexing(&operands, *wrap), *reduction)),
        _ => products::plain(primitive, &operands, result, pool),
    }
}

/// The calling thread alone, for what is computed outside any session.
pub fn this_thread() -> ThreadPool {
    // A session reports a bad `POPART_ISA`.
    ThreadPool::new(1, Isa::from_env().unwrap_or_else(|_| Isa::best()))
}

impl Primitive {
    /// Computes the result at once, on this thread, with the plain kernel.
    pub fn evaluate(&self, operands: &[TensorData]) -> Result<TensorData> {
        let infos: Vec<TensorInfo> = operands.iter().map(|operand| operand.info().clone()).collect();
        let result = self.infer(&infos)?;
        if let Self::Reshape(_) = self {
            return Ok(operands[0].reinterpreted(result));
        }
        let pool = this_thread();
        let kernel = plain(&Computation::plain(self, &infos, &result), &pool);
        let mut result = TensorData::zeros(result)?;
        let mut scratch = TensorData::zeros(TensorInfo::new(DataType::U8, [kernel.scratch_bytes()]))?;
        let reads: &Vec<_> = &operands.iter().map(TensorData::bytes).collect();
        let (shared, writes) = (&vec![None; reads.len()], &mut [result.bytes_mut()?]);
        kernel.run(Operands { reads, shared, writes, scratch: scratch.bytes_mut()? }, &pool)?;
        Ok(result)
    }
}
