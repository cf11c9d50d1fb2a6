//! Prints how alike sentences are.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use embed::{Pretrained, embeddings, finish};
use popart::onnx;
use popart::prelude::*;

/// The length that sentence-transformers cuts this model's texts to.
const MAX_TOKENS: usize = 256;

/// Prints the cosine similarity of each pair of sentences, by MiniLM.
#[derive(Parser)]
struct Arguments {
    /// The sentences, each of which is read up to its 256th token
    #[arg(num_args = 2.., default_values = ["A cat sits on the mat.", "A kitten rests on a rug.", "Shares fell sharply."])]
    sentences: Vec<String>,
    /// A folder with tokenizer.json, and model.onnx or onnx/model.onnx [default: fetch Xenova/all-MiniLM-L6-v2]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
}

fn run(Arguments { sentences, model }: Arguments) -> Result<()> {
    let pretrained = Pretrained::open(model, MAX_TOKENS)?;
    let mut session = InferenceSession::new(embeddings::model(&onnx::load(&pretrained.path)?), &Device::cpu())?;
    let vectors: Array2<f32> = session.call(pretrained.encode(sentences.iter().map(String::as_str).collect())?)?;
    for (at, first) in sentences.iter().enumerate() {
        for (other, second) in sentences.iter().enumerate().skip(at + 1) {
            println!("{:7.4}  {first:?}  {second:?}", vectors.row(at).dot(&vectors.row(other)));
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    finish(run(Arguments::parse()))
}
