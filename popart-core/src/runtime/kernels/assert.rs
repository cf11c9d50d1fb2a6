//! The kernel that ends a run whose data are wrong.

use popart_kernels::ThreadPool;

use crate::program::{Kernel, Operands};
use crate::types::{Result, ensure};

pub struct Assert(pub &'static str);

impl Kernel for Assert {
    fn run(&self, operands: Operands<'_, '_>, _: &ThreadPool) -> Result<()> {
        ensure!(!operands.reads[0].contains(&0), "{}", self.0);
        operands.writes[0].fill(1);
        Ok(())
    }

    fn can_fail(&self) -> bool {
        true
    }
}
