//! Kernels that gather and scatter.

use popart_kernels::ThreadPool;
use popart_kernels::copy::copy_bytes;
use popart_kernels::index::Indexing;

use crate::primitives::Reduction;
use crate::program::{Kernel, Operands};
use crate::types::{Error, Result, TensorInfo};

/// The indexing of `(table, indices)`.
pub fn indexing(operands: &[TensorInfo], wrap: bool) -> Indexing {
    let [table, indices] = [0, 1].map(|operand| std::array::from_fn(|axis| operands[operand].shape()[axis]));
    Indexing { data_type: operands[0].data_type(), table, index_type: operands[1].data_type(), indices, wrap }
}

pub struct Gather(pub Indexing);

impl Kernel for Gather {
    fn run(&self, Operands { reads, writes, .. }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        self.0.gather(pool, reads[0], reads[1], writes[0]).map_err(Error::other)
    }

    fn can_fail(&self) -> bool {
        true
    }
}

pub struct Scatter(pub Indexing, pub Option<Reduction>);

impl Kernel for Scatter {
    fn run(&self, Operands { reads, shared, writes, .. }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        if shared[0].is_none() {
            copy_bytes(pool, reads[0], writes[0]);
        }
        self.0.scatter(pool, self.1, writes[0], reads[1], reads[2]).map_err(Error::other)
    }

    fn can_run_in_place(&self, read: usize, _: usize) -> bool {
        read == 0
    }

    fn can_fail(&self) -> bool {
        true
    }
}
