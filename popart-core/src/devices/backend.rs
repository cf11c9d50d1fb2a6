//! All that the compiler and the session know of a device.

use std::sync::Arc;

use popart_kernels::ThreadPool;

use crate::ir::{Graph, Way};
use crate::profile::{Machine, Profile};
use crate::program::{Computation, Kernel};
use crate::runtime::{Decisions, Executable, kernels};
use crate::trace::LayerKernels;
use crate::types::Result;

/// A device, under one session's options.
pub trait Backend: Send + Sync {
    /// What the passes before it may leave to it.
    fn capabilities(&self) -> Capabilities;

    /// Its chips, if programs must be fitted to them.
    fn machine(&self) -> Option<Machine> {
        None
    }

    /// Its own passes over a graph of primitives. What state they add changes only in a run that `has_effects`.
    fn transform(&self, graph: Graph, _has_effects: bool) -> Result<Graph> {
        Ok(graph)
    }

    /// Lowers that graph to a program, and turns the tasks into kernels for pools like `pool`.
    fn compile(&self, graph: &Graph, pool: &ThreadPool) -> Result<(Executable, Option<Box<dyn Profiler>>)>;

    /// The kernel of a computation that has no place in the device's side tables, such as that of a derived buffer.
    fn kernel(&self, computation: &Computation, pool: &ThreadPool) -> Arc<dyn Kernel> {
        kernels::plain(computation, pool)
    }
}

/// The ways in which devices differ before lowering.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// The ways to run an op, from the one that it prefers.
    pub ways: &'static [Way],
    /// Whether the ops that allow it keep halves in `f32` from one to the next.
    pub excess_precision: bool,
    /// The layers that it has kernels for.
    pub layer_kernels: LayerKernels,
    /// Whether it computes what depends on weights and constants alone once, for all of a session's programs.
    pub derives: bool,
    /// Whether its programs come with a [`Profiler`], which must then see all of a model in one program.
    pub profiles: bool,
}

/// What a device can tell of one of its programs.
pub trait Profiler: Send + Sync {
    /// Has the compiler add what only it knows to the profile, and then writes the reports that the options ask for.
    fn publish(&mut self, describe: &mut dyn FnMut(&mut Profile)) -> Result<()>;

    /// Fails if the program doesn't fit the device.
    fn check_fit(&self) -> Result<()>;

    /// What the program takes over this many batches. Its `decisions` are known once it has run.
    fn profile(&self, executable: &Executable, batches: usize, decisions: Option<&Decisions>) -> Profile;

    /// Is told that a run has ended, and writes any reports that waited for that.
    fn report_run(&self, profile: &dyn Fn() -> Profile) -> Result<()>;

    /// About how much memory it keeps alive.
    fn bytes(&self) -> usize;
}
