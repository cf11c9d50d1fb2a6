//! Ops that compute on arrays.

use std::sync::Arc;

use popart_kernels::ThreadPool;

use super::{Operand, OperandMut, lend};
use crate::ir::{Attributes, LowerHook, Site, Slots, Tensors};
use crate::program::{Action, Custom, Kernel, Operands, Value};
use crate::trace::Op;
use crate::trace::hooks::{Probe, rebuild};
use crate::types::{Result, TensorInfo};

/// An op that is plain Rust on arrays.
///
/// This is host code, so the IPU model charges it a trip to the host and back.
pub trait Compute: Op + Send + Sync {
    /// Fills the outputs. Both arguments are grouped as the signature groups the tensors.
    fn compute(
        &self,
        inputs: <Self::Inputs as Tensors>::Of<Operand<'_>>,
        outputs: <Self::Outputs as Tensors>::Of<OperandMut<'_>>,
    ) -> Result<()>;
}

impl<O: Compute> Probe<O> {
    /// A schema's `lower`.
    pub const COMPUTE: Option<LowerHook> = Some(lower::<O>);
}

fn lower<O: Compute>(attributes: &Attributes, site: Site<'_>) -> Result<Vec<Value>> {
    let Site { lowerer, origin, inputs, outputs } = site;
    let infos = inputs.iter().map(|input| input.as_ref().map(|input| input.info.clone())).collect();
    let kernel = ComputeKernel { op: rebuild::<O>(attributes)?, inputs: infos, outputs: outputs.to_vec() };
    let attributes = attributes.iter().map(|(name, value)| format!(", {name} = {value}"));
    let name = [O::schema().function.into()].into_iter().chain(attributes).collect();
    let reads = inputs.iter().flatten().map(|input| input.buffer).collect();
    Ok(lowerer.program().run_into(Action::Custom(Custom { name, kernel: Arc::new(kernel) }), reads, outputs, origin))
}

struct ComputeKernel<O> {
    op: O,
    inputs: Vec<Option<TensorInfo>>,
    outputs: Vec<TensorInfo>,
}

impl<O: Compute> Kernel for ComputeKernel<O> {
    fn run(&self, operands: Operands<'_, '_>, _: &ThreadPool) -> Result<()> {
        let (present, outputs) = lend(operands, self.inputs.iter().flatten(), &self.outputs);
        let mut present = present.into_iter();
        let inputs = self.inputs.iter().map(|input| input.as_ref().and_then(|_| present.next())).collect();
        self.op.compute(Slots::from_slots(inputs), Slots::from_list(outputs))
    }

    fn can_fail(&self) -> bool {
        true
    }
}
