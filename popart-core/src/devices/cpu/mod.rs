//! The host's processor.
//!
//! It adds `planar`, `channels_last` and the products of quantised tensors to the rewrites of fusion, and then runs the `passes` that
//! pick Winograd's algorithm and pack weights. `kernels` turns the finished tasks into code.

mod block_products;
mod channels_last;
mod integer_epilogues;
mod integer_products;
mod kernels;
mod packed;
mod passes;
mod planar;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use popart_kernels::{Isa, ThreadPool};
use rustc_hash::FxHashMap;

use super::backend::{Backend, Capabilities, Profiler};
use crate::fusion::{FusionGraph, FusionOptions, REWRITES, Rewrite};
use crate::ir::{Graph, Way};
use crate::lowering::{BasicBlock, Plain, Target, lower};
use crate::passes::{BuiltIn, Switches};
use crate::program::{Computation, Kernel, Program};
use crate::runtime::Executable;
use crate::trace::LayerKernels;
use crate::types::Result;

/// These are tried after those that any device can use.
const OWN_REWRITES: &[Rewrite] = &[
    (BuiltIn::IntegerProducts, integer_products::product),
    (BuiltIn::IntegerProducts, integer_epilogues::scaling),
    (BuiltIn::IntegerProducts, integer_epilogues::requantizing),
    (BuiltIn::IntegerProducts, integer_epilogues::residual),
    (BuiltIn::QuantizedWeights, block_products::product),
    (BuiltIn::Planar, planar::planar),
    (BuiltIn::ChannelsLast, channels_last::channels_last),
];

/// The device that fuses and packs.
pub struct Cpu {
    fusion: FusionOptions,
    is_checked: bool,
}

impl Cpu {
    pub fn new(switches: Switches, bf16_products: bool, is_checked: bool) -> Self {
        Self {
            fusion: FusionOptions { switches, bf16_products, rewrites: [REWRITES, OWN_REWRITES].concat() },
            is_checked,
        }
    }
}

impl Backend for Cpu {
    fn capabilities(&self) -> Capabilities {
        let has = |rewrite| self.fusion.switches.has(rewrite) && !self.is_checked;
        Capabilities {
            ways: Way::ON_HOST,
            excess_precision: true,
            layer_kernels: LayerKernels { attention: has(BuiltIn::Attention), recurrence: has(BuiltIn::Recurrence) },
            derives: has(BuiltIn::PrecomputeWeights),
            profiles: false,
        }
    }

    fn compile(&self, graph: &Graph, pool: &ThreadPool) -> Result<(Executable, Option<Box<dyn Profiler>>)> {
        // A check must blame the very op that made a NaN, so nothing is fused for it.
        let target: &mut dyn Target = if self.is_checked { &mut Plain } else { &mut Fusing(&self.fusion, pool.isa()) };
        let program =
            Program { is_checked: self.is_checked, ..lower(graph, target, self.capabilities().ways, pool.threads())? };
        // Layers repeat their computations, and so share their kernels.
        let mut known = FxHashMap::<_, Arc<dyn Kernel>>::default();
        let kernel = &mut |_, it: &Arc<_>| known.entry(Arc::clone(it)).or_insert_with(|| self.kernel(it, pool)).clone();
        Ok((Executable::new(Arc::new(program), kernel, &|_, _| true)?, None))
    }

    fn kernel(&self, computation: &Computation, pool: &ThreadPool) -> Arc<dyn Kernel> {
        kernels::kernel(computation, pool)
    }
}

struct Fusing<'a>(&'a FusionOptions, Isa);

impl Target for Fusing<'_> {
    fn lower(&mut self, block: &mut BasicBlock<'_>) -> Result<()> {
        let mut graph = FusionGraph::new(block, self.0);
        if graph.is_on(BuiltIn::Winograd) {
            passes::winograd(&mut graph, self.1);
        }
        passes::pack(&mut graph, self.1);
        passes::gather_from_packings(&mut graph, self.1);
        graph.emit(block);
        Ok(())
    }
}
