//! A plain kernel for each primitive, which fuses nothing and which faster paths are tested against.

use std::sync::Arc;

use popart_kernels::Pool;

use super::Primitive;
use crate::program::Kernel;
use crate::types::TensorInfo;

/// The kernel that computes `result` from `operands`, which [`Primitive::infer`] has accepted, on pools like `pool`.
pub fn plain(primitive: &Primitive, operands: &[TensorInfo], result: &TensorInfo, pool: &Pool) -> Arc<dyn Kernel> {
    unimplemented!("{primitive:?} of {operands:?} to {result} on {pool:?}")
}
