//! The code that a task runs.

use popart_kernels::ThreadPool;
use popart_kernels::memory::Operands;

use crate::types::{DataType, Result, TensorData, TensorInfo, Unpack};

/// Code that is planned for operands of known types and shapes, and allocates nothing when it runs.
pub trait Kernel: Send + Sync {
    /// Fills the writes. An error needn't name the op, which the engine adds.
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()>;

    /// The scratch space that it needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// Whether it can run in place, with this read and this write as the same bytes. The planner asks only of buffers
    /// of one size.
    fn shares(&self, _read: usize, _write: usize) -> bool {
        false
    }

    /// Whether `run` can return an error or panic. No weight is overwritten until every such kernel has run.
    fn can_fail(&self) -> bool {
        false
    }

    /// The way from its one write back to its one read, if it only rearranges that.
    fn inverse(&self) -> Option<Unpack> {
        None
    }
}

/// Runs a kernel of one write with no program around it.
pub fn run_kernel(kernel: &dyn Kernel, reads: &[&[u8]], result: TensorInfo, pool: &ThreadPool) -> Result<TensorData> {
    let mut result = TensorData::zeros(result)?;
    let mut scratch = TensorData::zeros(TensorInfo::new(DataType::U8, [kernel.scratch_bytes()]))?;
    let (shared, writes) = (&vec![None; reads.len()], &mut [result.bytes_mut()?]);
    kernel.run(Operands { reads, shared, writes, scratch: scratch.bytes_mut()? }, pool)?;
    Ok(result)
}
