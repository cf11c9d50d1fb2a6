//! Ops that compute on arrays.

use std::sync::Arc;

use popart_kernels::ThreadPool;

use super::scratch::Space;
use super::threads::Loops;
use super::{Operand, OperandMut, Scratch, Threads};
use crate::ir::{Attributes, LowerHook, Site, Slots, Tensors};
use crate::program::{self, Action, Custom, Kernel, Value};
use crate::trace::Op;
use crate::trace::hooks::{Probe, rebuild};
use crate::types::{Result, TensorInfo};

/// An op that is plain Rust on arrays.
///
/// This is host code, so the IPU model charges it a trip to the host and back.
pub trait Compute: Op + Send + Sync {
    /// Fills the outputs. Both arguments are grouped as the signature groups the tensors.
    ///
    /// [`OperandMut::for_each_chunk`] and [`Threads`] share the work among the session's threads.
    fn compute(&self, inputs: <Self as Operands>::Inputs<'_>, outputs: <Self as Operands>::Outputs<'_>) -> Result<()>;

    /// The memory that it works in, given a `TensorInfo` for each input. By default there is none.
    fn scratch(&self, _inputs: <Self::Inputs as Tensors>::Infos) -> Scratch {
        Scratch::new()
    }
}

/// The parameters of an op's [`compute`](Compute::compute): an operand for one tensor, and a tuple such as
/// `(Operand, Option<Operand>)` for several.
pub trait Operands {
    /// Its inputs, as [`Operand`]s.
    type Inputs<'a>;
    /// Its outputs, as [`OperandMut`]s.
    type Outputs<'a>;
}

impl<O: Op> Operands for O {
    type Inputs<'a> = <O::Inputs as Tensors>::Of<Operand<'a>>;
    type Outputs<'a> = <O::Outputs as Tensors>::Of<OperandMut<'a>>;
}

impl<O: Compute> Probe<O> {
    /// A schema's `compute`.
    pub const COMPUTE: Option<LowerHook> = Some(lower::<O>);
}

fn lower<O: Compute>(attributes: &Attributes, site: Site<'_>) -> Result<Vec<Value>> {
    let Site { lowerer, origin, inputs, outputs } = site;
    let infos: Vec<_> = inputs.iter().map(|input| input.as_ref().map(|input| input.info.clone())).collect();
    let op = rebuild::<O>(attributes)?;
    let (scratch, threads) = (op.scratch(Slots::from_slots(infos.clone())), lowerer.threads());
    let kernel =
        ComputeKernel { op, inputs: infos, outputs: outputs.to_vec(), scratch, threads, loops: Loops::default() };
    let attributes = attributes.iter().map(|(name, value)| format!(", {name} = {value}"));
    let name = [O::schema().function.into()].into_iter().chain(attributes).collect();
    let reads = inputs.iter().flatten().map(|input| input.buffer).collect();
    Ok(lowerer.program().run_into(Action::Custom(Custom { name, kernel: Arc::new(kernel) }), reads, outputs, origin))
}

struct ComputeKernel<O> {
    op: O,
    inputs: Vec<Option<TensorInfo>>,
    outputs: Vec<TensorInfo>,
    scratch: Scratch,
    threads: usize,
    loops: Loops,
}

impl<O: Compute> Kernel for ComputeKernel<O> {
    fn run(&self, operands: program::Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let space = &Space::new(operands.scratch, self.scratch);
        let (threads, mut reads) =
            (Threads { pool, loops: &self.loops, scratch: self.scratch, space }, operands.reads.iter());
        let mut inputs = self.inputs.iter().map(|info| Some(Operand::new(info.as_ref()?, reads.next()?, threads)));
        let mut outputs =
            self.outputs.iter().zip(operands.writes).map(|(info, bytes)| Some(OperandMut::new(info, bytes, threads)));
        let mut arguments = Some((Slots::take(&mut inputs), Slots::take(&mut outputs)));
        // An output that the op doesn't take is zeroed as it is dropped.
        outputs.for_each(drop);
        threads.vectorised(
            #[inline(always)]
            || {
                let (inputs, outputs) = arguments.take().expect("it is called once");
                self.op.compute(inputs, outputs)
            },
        )
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes(self.threads)
    }

    fn can_fail(&self) -> bool {
        true
    }
}
