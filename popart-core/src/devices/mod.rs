//! What programs run on: the host's processor, or a simulated IPU.

mod cpu;

pub mod ipu;

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use popart_kernels::{Isa, ThreadPool};

use crate::ir::Graph;
use crate::lowering::{Plain, lower};
use crate::program::Executable;
use crate::types::{Error, Result, ensure};
use cpu::Cpu;
use ipu::{Decisions, IpuModel, IpuOptions, Profile};

/// The most threads that a device can be given.
const MAX_THREADS: usize = 1024;

/// Where a session runs. Clones share their threads.
#[derive(Clone, Debug)]
pub struct Device {
    kind: Kind,
    threads: Option<usize>,
    pool: Arc<OnceLock<Result<ThreadPool>>>,
}

#[derive(Clone, Debug)]
enum Kind {
    Cpu,
    Ipu(IpuModel),
}

/// What a session asks of the compilation for its device.
#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceOptions {
    /// Whether each primitive keeps a task of its own, with its plain kernel.
    pub is_plain: bool,
    /// Whether an observer may end a run after any kernel.
    pub is_checked: bool,
    /// What only the IPU model heeds.
    pub ipu: IpuOptions,
    /// Whether the CPU takes products of `f32` in `bf16`.
    pub bf16_products: bool,
}

impl Device {
    /// The host's processor, with all its cores and its best instruction set.
    pub fn cpu() -> Self {
        Self { kind: Kind::Cpu, threads: None, pool: Arc::default() }
    }

    /// A simulated GC200, which computes values and estimates cycles and tile memory.
    pub fn ipu_model() -> Self {
        Self::ipu(IpuModel::default())
    }

    /// Simulated chips of any kind, size and number.
    pub fn ipu(model: IpuModel) -> Self {
        Self { kind: Kind::Ipu(model), ..Self::cpu() }
    }

    /// The same device on this many of the host's threads. Results don't depend on the number.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), pool: Arc::default(), ..self }
    }

    /// Whether it is a simulated IPU.
    pub fn is_ipu_model(&self) -> bool {
        !matches!(self.kind, Kind::Cpu)
    }

    /// The same device for one of a process's `replicas`, on a host whose cores serve this many `processes`.
    pub(crate) fn divided(&self, replicas: usize, processes: usize) -> Self {
        let threads = self.threads.unwrap_or_else(|| cores() / processes);
        self.clone().with_threads((threads / replicas).max(1))
    }

    pub(crate) fn pool(&self) -> Result<&ThreadPool> {
        let start = || {
            let threads = self.threads.unwrap_or_else(cores);
            ensure!((1..=MAX_THREADS).contains(&threads), "a device has 1 to {MAX_THREADS} threads, not {threads}");
            static WARNED: OnceLock<()> = OnceLock::new();
            if !popart_kernels::is_optimised() && WARNED.set(()).is_ok() {
                eprintln!(
                    "warning: popart's kernels aren't optimised, and are tens of times slower than they could be. Build with \
                     --release, or add `[profile.dev.package.popart-kernels]` with `opt-level = 3` to Cargo.toml."
                );
            }
            Ok(ThreadPool::new(threads, Isa::from_env().map_err(Error::new)?))
        };
        self.pool.get_or_init(start).as_ref().map_err(Error::clone)
    }

    /// Refuses options that don't suit it.
    pub(crate) fn check(&self, options: &DeviceOptions) -> Result<()> {
        let model = if let Kind::Ipu(model) = self.kind { model } else { IpuModel::default() };
        model.check(&options.ipu)
    }

    /// Gives a graph the variables that the device needs for itself. They change only in a run that `has_effects`.
    pub(crate) fn equip(&self, graph: Graph, options: &DeviceOptions, has_effects: bool) -> Result<Graph> {
        match self.is_ipu_model() && options.ipu.engine.stochastic_rounding {
            true => ipu::with_rounding_key(&graph, has_effects),
            false => Ok(graph),
        }
    }

    /// What a program of its own would take over this many batches, if it is a simulated IPU.
    pub(crate) fn profile(
        &self,
        executable: &Executable,
        options: &DeviceOptions,
        batches: usize,
        decisions: Option<&Decisions>,
    ) -> Option<Profile> {
        let Kind::Ipu(model) = self.kind else { return None };
        Some(model.profile(executable, &options.ipu, batches, decisions))
    }

    /// Lowers a graph of primitives, and plans its memory.
    pub(crate) fn compile(&self, graph: &Graph, options: &DeviceOptions) -> Result<Executable> {
        let pool = self.pool()?;
        let mut program = match self.kind {
            Kind::Cpu if !options.is_plain => lower(graph, &mut Cpu { pool, bf16_products: options.bf16_products })?,
            Kind::Cpu => lower(graph, &mut Plain(pool))?,
            Kind::Ipu(model) => lower(graph, &mut model.target(&options.ipu, pool))?,
        };
        program.is_checked = options.is_checked;
        Ok(Executable::new(program))
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}
