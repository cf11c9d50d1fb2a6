//! The `popart` command, for programs that link ops of their own into it.

mod arrays;
mod bench;
mod inputs;
mod inspect;
mod ipu;
mod npy;
mod npz;
mod outputs;
mod profile;
mod quantize;
mod run;
mod runtime;
mod training;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use outputs::{advised, print};

/// Runs, times, profiles, describes and quantises ONNX models, on the CPU or a simulated IPU.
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
    /// Estimate a model's cycles and tile memory on an IPU, or measure its time and memory on the CPU
    Profile(profile::Profile),
    /// List a model's inputs, outputs, opsets, ops and weights, and what is unsupported; or print its layers or its program
    Inspect(inspect::Inspect),
    /// Write a model with its weights in 8 or 4 bits, for popart and other runtimes
    Quantize(quantize::Quantize),
    /// List the ONNX ops that can be loaded, as Markdown
    Ops,
}

/// The process's arguments. In `--pipeline model.onnx` the file would pass for the flag's optional count, so it goes first.
fn arguments() -> Vec<OsString> {
    let mut all = Vec::from_iter(std::env::args_os());
    let is_file = |word: &OsString| word.to_str().is_none_or(|it| !it.starts_with('-') && it.parse::<f64>().is_err());
    if let Some(at) = all.windows(2).position(|pair| pair[0] == "--pipeline" && is_file(&pair[1])) {
        all.swap(at, at + 1);
    }
    all
}

/// Runs the command on the process's arguments. It finds every `#[custom_op]` of the program that calls it.
pub fn main() -> ExitCode {
    let command = match Cli::try_parse_from(arguments()) {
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
        Command::Quantize(quantize) => quantize.execute(),
        Command::Ops => print(popart_core::onnx::supported_ops().trim()),
    };
    // The message includes the error's source, so that isn't printed again.
    outcome
        .map_err(|error| writeln!(io::stderr(), "error: {}", advised(&error.to_string())))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
