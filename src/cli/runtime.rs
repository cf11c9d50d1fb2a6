//! The options that the commands which compile a model share.

use clap::{Args, ValueEnum};

use super::quantize::Quantizing;
use crate::{Device, InferenceSession, IpuModel, Model, Patterns, SessionBuilder, SessionOptions};

/// Where and how a model runs.
#[derive(Args)]
pub struct Runtime {
    /// Where the model runs
    #[arg(long, value_enum, default_value_t = DeviceName::Cpu)]
    device: DeviceName,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Whether the graph is rewritten and fused
    #[arg(long, value_enum, default_value_t = PatternSet::Default)]
    patterns: PatternSet,
    /// Switch off the rewrite of this name, such as winograd or attention
    #[arg(long, value_name = "PATTERN")]
    without: Vec<String>,
    /// Multiply f32 matrices and convolve in bf16, with f32 sums
    #[arg(long)]
    bf16: bool,
    #[command(flatten)]
    quantizing: Quantizing,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceName {
    Cpu,
    IpuModel,
}

#[derive(Clone, Copy, ValueEnum)]
enum PatternSet {
    None,
    Default,
}

impl Runtime {
    /// It takes the model, so that quantising can free its floats.
    pub fn session(&self, model: Model, ipus: usize) -> SessionBuilder<InferenceSession> {
        InferenceSession::builder(model, &self.device(IpuModel::default().with_ipus(ipus))).options(self.options())
    }

    pub fn is_simulated(&self) -> bool {
        matches!(self.device, DeviceName::IpuModel)
    }

    /// The device, which has these chips if it is simulated.
    pub fn device(&self, chips: IpuModel) -> Device {
        let device = match self.device {
            DeviceName::Cpu => Device::cpu(),
            DeviceName::IpuModel => Device::ipu(chips),
        };
        self.threads.into_iter().fold(device, Device::with_threads)
    }

    pub fn options(&self) -> SessionOptions {
        let mut options = SessionOptions::default();
        options.enable_bf16_products = self.bf16;
        options.quantization = self.quantizing.option();
        let patterns = match self.patterns {
            PatternSet::None => Patterns::none(),
            PatternSet::Default => Patterns::default(),
        };
        options.patterns = self.without.iter().fold(patterns, |patterns, name| patterns.with(name, false));
        options
    }
}
