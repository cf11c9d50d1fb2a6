//! Generates text with GPT-2, and fine-tunes it.

mod generate;
mod model;
mod output;
mod pretrained;
mod train;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use pretrained::Pretrained;

#[derive(Parser)]
#[command(about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// A folder with model.safetensors, config.json and tokenizer.json [default: fetch distilbert/distilgpt2]
    #[arg(long, global = true, value_name = "DIR")]
    model: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Print a prompt and its continuation
    Generate(generate::Generate),
    /// Fine-tune on a text file. Run it again to resume from the last checkpoint
    Train(train::Train),
}

fn main() -> ExitCode {
    let Arguments { command, model } = Arguments::parse();
    let outcome = Pretrained::open(model).and_then(|pretrained| match command {
        Command::Generate(generate) => generate.run(&pretrained),
        Command::Train(train) => train.run(&pretrained),
    });
    outcome
        .inspect_err(|error| eprintln!("gpt2: {}", hub::one_line(error)))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
