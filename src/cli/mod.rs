//! The `popart` command, for programs that link ops of their own into it.

mod bench;
mod inputs;
mod inspect;
mod npy;
mod outputs;
mod profile;
mod run;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::{Device, Error, InferenceSession, IpuModel, Model, Patterns, Result, SessionOptions};

/// Runs, times, profiles and describes ONNX models, on the CPU or a simulated IPU.
#[derive(Parser)]
#[command(name = "popart", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model once, and write its outputs to files
    Run(run::Run),
    /// Time loading a model and calling it
    Bench(bench::Bench),
    /// Estimate a model's cycles and tile memory on an IPU
    Profile(profile::Profile),
    /// List a model's inputs, outputs, opsets, ops and weights, and what is unsupported
    Inspect(inspect::Inspect),
    /// List the ONNX ops that can be loaded, as Markdown
    Ops,
}

/// Runs the command on the process's arguments. It finds every `#[custom_op]` of the program that calls it.
pub fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(message) => {
            _ = message.print();
            return if message.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    let outcome = match command {
        Command::Run(run) => run.execute(),
        Command::Bench(bench) => bench.execute(),
        Command::Profile(profile) => profile.execute(),
        Command::Inspect(inspect) => inspect.execute(),
        Command::Ops => print(popart_core::onnx::supported_ops().trim()),
    };
    // The message includes the error's source, so that isn't printed again.
    outcome.map_err(|error| writeln!(io::stderr(), "error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Where and how a model runs.
#[derive(Args)]
struct Runtime {
    /// Where the model runs
    #[arg(long, value_enum, default_value_t = DeviceName::Cpu)]
    device: DeviceName,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Whether the graph is rewritten and fused
    #[arg(long, value_enum, default_value_t = PatternSet::Default)]
    patterns: PatternSet,
    /// Multiply f32 matrices and convolve in bf16, with f32 sums
    #[arg(long)]
    bf16: bool,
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
    fn session(&self, model: &Model, ipus: usize) -> Result<InferenceSession> {
        let device = match self.device {
            DeviceName::Cpu => Device::cpu(),
            DeviceName::IpuModel => Device::ipu(IpuModel::default().with_ipus(ipus)),
        };
        let device = self.threads.into_iter().fold(device, Device::with_threads);
        let mut options = SessionOptions::default();
        options.enable_bf16_products = self.bf16;
        options.patterns = match self.patterns {
            PatternSet::None => Patterns::none(),
            PatternSet::Default => Patterns::default(),
        };
        InferenceSession::builder(model, &device).options(options).build()
    }
}

/// Writes a line to standard output, whose reader may have left.
fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// An error that names a file.
fn in_file<E: Into<Error>>(path: &Path) -> impl Fn(E) -> Error {
    move |error| error.into().reworded(|error| format!("{}: {error}", path.display()))
}
