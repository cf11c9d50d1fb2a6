//! The IPU model: a compiler for a machine of tiles. The host runs its programs and estimates what a chip would take.
//!
//! `fusion` gathers primitives into compute sets, which `target` lowers.
//! `implementation` chooses its plan and its host kernel, `planner`
//! partitions matrix products and convolutions, and `placement` and `schedule` give tile mappings and supersteps.
//! `arithmetic` computes values in the planned order. `cost_model` then counts the finished program's cycles and bytes,
//! for `profiler` to report.

mod arithmetic;
mod cost_model;
mod costs;
mod cutout;
mod formula_kernels;
mod fusion;
mod implementation;
mod memo;
mod model;
mod options;
mod order;
mod partition;
mod placement;
mod planner;
mod profiler;
mod rounding_key;
mod schedule;
mod stages;
mod streaming;
mod target;

pub use model::{IpuModel, MAX_IPUS};
pub use options::IpuOptions;
use popart_kernels::ThreadPool;

use super::backend::{Backend, Capabilities, Profiler};
use crate::ir::{Graph, Way};
use crate::lowering::lower;
use crate::passes::{Switches, outline};
use crate::profile::Machine;
use crate::program::Program;
use crate::runtime::Executable;
use crate::types::Result;

/// Simulated chips, under one session's options.
pub(super) struct Ipu {
    pub model: IpuModel,
    pub options: IpuOptions,
    pub switches: Switches,
    pub is_checked: bool,
}

impl Backend for Ipu {
    fn capabilities(&self) -> Capabilities {
        // The estimates must be of the types and ops that the user wrote, so nothing is widened or replaced.
        Capabilities { ways: Way::ON_TILES, profiles: true, ..Capabilities::default() }
    }

    fn machine(&self) -> Option<Machine> {
        Some(self.model.machine(&self.options))
    }

    fn transform(&self, mut graph: Graph, has_effects: bool) -> Result<Graph> {
        if self.options.engine.stochastic_rounding {
            graph = rounding_key::with_rounding_key(&graph, has_effects)?;
        }
        let sizes = cost_model::Estimates(self.model.tiles - self.options.io_tiles);
        Ok(if self.options.outlines { outline(graph, &sizes) } else { graph })
    }

    fn compile(&self, graph: &Graph, pool: &ThreadPool) -> Result<(Executable, Option<Box<dyn Profiler>>)> {
        // A check looks at each primitive's own result.
        let switches = if self.is_checked { Switches::default() } else { self.switches };
        let mut target = target::IpuTarget::new(self.model, &self.options, switches, pool);
        let program = Program {
            is_checked: self.is_checked,
            ..lower(graph, &mut target, self.capabilities().ways, pool.threads())?
        };
        let (executable, tables) = target.finish(program)?;
        let profiler =
            profiler::IpuProfiler::new(self.model.machine(&self.options), &self.options, &executable, tables);
        Ok((executable, Some(Box::new(profiler))))
    }
}
