//! What programs run on: the host's processor, or a simulated IPU.

mod backend;
mod cpu;
mod ipu;

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use popart_kernels::{Isa, ThreadPool};

use crate::passes::Switches;
use crate::types::{Error, Result, ensure};
pub(crate) use backend::{Backend, Profiler};
pub use ipu::IpuModel;
pub(crate) use ipu::{IpuOptions, MAX_IPUS};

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

/// The options that concern devices.
#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceOptions {
    /// Which rewrites run.
    pub switches: Switches,
    /// Whether an observer may end a run after any kernel. Each primitive then keeps a task of its own.
    pub is_checked: bool,
    /// Whether products of `f32` are taken in `bf16`.
    pub bf16_products: bool,
    /// What only the IPU model heeds.
    pub ipu: IpuOptions,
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
            Ok(ThreadPool::new(threads, Isa::from_env().map_err(Error::other)?))
        };
        self.pool.get_or_init(start).as_ref().map_err(Error::clone)
    }

    /// The device under these options. All of them are checked, whichever device heeds them.
    pub(crate) fn backend(&self, options: DeviceOptions) -> Result<Box<dyn Backend>> {
        let fuses = !self.is_ipu_model() && options.switches.has_fusion() && !options.is_checked;
        ensure!(
            !options.bf16_products || fuses,
            "enable_bf16_products needs the CPU device, with patterns on and floating-point checks off"
        );
        let DeviceOptions { switches, is_checked, bf16_products, ipu } = options;
        Ok(match self.kind {
            Kind::Cpu => IpuModel::default()
                .check(&ipu)
                .map(|()| Box::new(cpu::Cpu::new(switches, bf16_products, is_checked)))?,
            Kind::Ipu(model) => {
                model.check(&ipu).map(|()| Box::new(ipu::Ipu { model, options: ipu, switches, is_checked }))?
            }
        })
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}
