//! A session's options.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use crate::devices::{DeviceOptions, IpuOptions};
use crate::ir::Quantization;
use crate::passes::Patterns;
use crate::replicas::Replicas;
use crate::training::TrainingOptions;
use crate::types::Result;

/// How a session compiles and runs. Assigning checks nothing; building the session does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionOptions {
    /// What initialisers and random numbers are made from. The default is 0.
    pub seed: u64,
    /// Which rewrites run. With none, the CPU fuses nothing either.
    pub patterns: Patterns,
    /// Whether the CPU rounds the operands of `f32` matrix products and convolutions to `bf16`, and keeps their sums in
    /// `f32`. That is quicker where the processor has `bf16` instructions, and leaves two or three digits.
    pub enable_bf16_products: bool,
    /// Holds in 8 or 4 bits each large `f32` matrix of weights that only products and look-ups use, and that isn't trained.
    pub quantization: Option<Quantization>,
    /// Whether repeated sequences of ops become one called subgraph on the IPU model, to save code. The default is true.
    pub enable_outlining: bool,
    /// Whether `run` overlaps micro-batches on several IPUs: in training those of an update, and otherwise those of a step.
    pub enable_pipelining: bool,
    /// Whether the IPU model searches for the fastest program that fits, among the choices that the model leaves open.
    pub auto_fit: bool,
    /// Rust source files that declare vertices. Preparing the device checks that those are linked into the program.
    pub custom_codelets: Vec<String>,
    /// Options for the IPU model's arithmetic and reports, under Poplar's names.
    pub engine_options: BTreeMap<String, String>,
    /// Options for planning convolutions on the IPU model.
    pub convolution_options: BTreeMap<String, String>,
    /// Options for planning matrix products on the IPU model.
    pub matmul_options: BTreeMap<String, String>,
    /// Options for the profile's text summary.
    pub report_options: BTreeMap<String, String>,
    /// How many tiles of each IPU only carry transfers, which then overlap with compute: 0, or an even number from 32 up.
    pub num_io_tiles: usize,
    /// Whether the IPU model counts the cycles of each run.
    pub instrument_with_hardware_cycle_counter: bool,
    /// The extension points at which each graph is written as a Graphviz file, or `ALL`.
    pub dot_checks: BTreeSet<String>,
    /// The folder for those files, which is created if it is missing. The default is the working directory.
    pub log_dir: PathBuf,
    /// The variables that [`buffers_from_host`](crate::session::Session::buffers_from_host) uploads.
    pub updatable_named_buffers: Vec<String>,
    /// Whether the device makes up its inputs, so that a run needs no data and transfers none in.
    pub synthetic_data_mode: SyntheticDataMode,
    /// Whether the first NaN or infinity that an op makes is an error. Nothing is fused, so runs are slower.
    pub enable_floating_point_checks: bool,
    /// Is told how far each compilation has come.
    pub compilation_progress_logger: Option<ProgressLogger>,
    /// The most bytes of host memory that one program's variables, temporaries and outputs may take together.
    pub memory_budget: Option<usize>,
    /// About how many bytes of compiled programs are kept for input shapes that may come again. The default is 32 MiB.
    /// What they share with the program in use doesn't count, and that program always stays.
    pub program_cache_bytes: usize,
    /// How many copies of the model run side by side, each on its share of a batch, and where. The default is one.
    pub replicas: Replicas,
    /// The inputs and streams that every replica gets whole, instead of a share.
    pub broadcast_inputs: BTreeSet<String>,
    /// Whether an MPI rank is given only its own share of each batch, and gives only its own results.
    pub local_inputs: bool,
    /// Accumulation, recomputation and precision in training.
    pub training: TrainingOptions,
    /// What PopART calls experimental.
    pub experimental_settings: ExperimentalSettings,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            seed: 0,
            patterns: Patterns::default(),
            enable_bf16_products: false,
            quantization: None,
            enable_outlining: true,
            enable_pipelining: false,
            auto_fit: false,
            custom_codelets: Vec::new(),
            engine_options: BTreeMap::new(),
            convolution_options: BTreeMap::new(),
            matmul_options: BTreeMap::new(),
            report_options: BTreeMap::new(),
            num_io_tiles: 0,
            instrument_with_hardware_cycle_counter: false,
            dot_checks: BTreeSet::new(),
            log_dir: PathBuf::new(),
            updatable_named_buffers: Vec::new(),
            synthetic_data_mode: SyntheticDataMode::Off,
            enable_floating_point_checks: false,
            compilation_progress_logger: None,
            memory_budget: None,
            program_cache_bytes: 32 << 20,
            replicas: Replicas::default(),
            broadcast_inputs: BTreeSet::new(),
            local_inputs: false,
            training: TrainingOptions::default(),
            experimental_settings: ExperimentalSettings::default(),
        }
    }
}

impl SessionOptions {
    /// The axes that a `run`'s arrays have within each batch.
    pub(crate) fn micro_batches(&self) -> Vec<usize> {
        vec![self.training.accumulation_factor]
    }

    /// The replicas whose inputs and results this process has in its arrays.
    pub(crate) fn seen_replicas(&self) -> Range<usize> {
        if self.local_inputs { self.replicas.local() } else { 0..self.replicas.count() }
    }

    /// Checks the patterns' names, and gives the options that concern devices.
    pub(crate) fn for_devices(&self) -> Result<DeviceOptions> {
        self.patterns.check()?;
        let Self { engine_options, convolution_options, matmul_options, report_options, .. } = self;
        let ipu = IpuOptions {
            io_tiles: self.num_io_tiles,
            staggers_transfers: self.experimental_settings.create_host_transferable_tensor_with_offset,
            outlines: self.enable_outlining,
            ..IpuOptions::parse(engine_options, convolution_options, matmul_options, report_options)?
        };
        let (is_checked, bf16_products) = (self.enable_floating_point_checks, self.enable_bf16_products);
        Ok(DeviceOptions { switches: self.patterns.switches(), is_checked, bf16_products, ipu })
    }
}

/// The options that PopART calls experimental.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExperimentalSettings {
    /// For each extension point, the names of the registered transforms that run there, in order.
    pub custom_transform_applier_settings: BTreeMap<String, Vec<String>>,
    /// Whether each transferred tensor starts on the tile after the last one's, so that small ones don't pile up.
    pub create_host_transferable_tensor_with_offset: bool,
}

/// What a device makes up in place of its inputs. Integers and `bool`s are always zero, so that they are valid indices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SyntheticDataMode {
    /// Nothing: inputs come from the host.
    #[default]
    Off,
    /// Zeros.
    Zeros,
    /// Draws from the standard normal distribution.
    RandomNormal,
    /// Draws from 0 to 1.
    RandomUniform,
}

/// A callback for the progress of a compilation.
#[derive(Clone)]
pub struct ProgressLogger(pub(super) Arc<dyn Fn(usize, usize) + Send + Sync>);

impl ProgressLogger {
    /// Wraps a function that takes the stages done and the stages in all.
    pub fn new(report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self(Arc::new(report))
    }
}

impl fmt::Debug for ProgressLogger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ProgressLogger")
    }
}
