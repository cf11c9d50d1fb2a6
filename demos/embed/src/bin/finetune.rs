//! Loads MiniLM from ONNX, adds a head, trains them to classify sentences, and exports the result.

use std::collections::BTreeSet;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use embed::output::{LABELS, MODEL, Output, SAMPLE};
use embed::{Pretrained, embeddings, finish};
use popart::ndarray::Axis;
use popart::prelude::*;
use popart::{Arrays, Configured, Model, TensorData, onnx};

graph! {
    fn classify(input_ids: i64[batch, n], attention_mask: i64[batch, n], body: &Model, classes: usize) -> f32[batch, classes] {
        let vectors = embeddings(input_ids, attention_mask, body);
        nn::linear(dropout(vectors, 0.1), classes) as "head"
    }

    fn loss(ids: i64[batch, n], mask: i64[batch, n], labels: i64[batch], body: &Model, classes: usize) -> f32[] {
        cross_entropy(classify(ids, mask, body, classes), labels)
    }
}

/// Fine-tunes MiniLM to classify sentences, and exports it as ONNX.
#[derive(Parser)]
struct Arguments {
    /// A file whose lines are a label, a tab and a sentence
    file: PathBuf,
    /// The folder for model.onnx, labels.txt and sample.safetensors [default: tuned, unless that has them]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Train only the head and these layers, such as 4,5, or with no list only the head [default: train everything]
    #[arg(long, value_name = "LIST", value_delimiter = ',', num_args = 0..=1)]
    layers: Option<Vec<usize>>,
    /// How many updates to make
    #[arg(long, value_name = "N", default_value_t = 20)]
    steps: u64,
    /// How many sentences each update sees
    #[arg(long, value_name = "N", default_value = "8")]
    batch: NonZeroUsize,
    /// How many tokens of a sentence are read
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16).range(3..))]
    tokens: u16,
    /// A folder with tokenizer.json, and model.onnx or onnx/model.onnx [default: fetch Xenova/all-MiniLM-L6-v2]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
}

/// Each line's label and sentence.
fn examples(text: &str) -> Result<Vec<(&str, &str)>> {
    // Files that were joined have a byte order mark at the start of each.
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}'));
    let lines = lines.zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let example = |(line, number)| match Vec::from_iter(str::trim_end(line).split('\t').map(str::trim))[..] {
        [label, sentence] if !label.is_empty() => Ok((label, sentence)),
        _ => bail!("line {number} must be a label, one tab and a sentence"),
    };
    lines.map(example).collect()
}

/// The new head learns fast, and the body slowly.
fn optimizer(body: &Path, layers: Option<&[usize]>) -> Result<Configured> {
    let optimizer = AdamW::new(5e-5).with("head.*", "learning_rate", 0.05).clip_norm(1);
    let Some(layers) = layers else { return Ok(optimizer) };
    let (mut optimizer, weights) = (optimizer.freeze("body.*"), onnx::inspect(body)?.weights);
    for layer in layers {
        // The matrices have names like `onnx::MatMul_853`, but the nodes that read them have their layer's.
        let scope = format!("/layer.{layer}/");
        let own: Vec<_> =
            weights.iter().filter(|it| it.reader.as_ref().is_some_and(|node| node.contains(&scope))).collect();
        ensure!(!own.is_empty(), "{} has no layer {layer}", body.display());
        optimizer =
            own.iter().fold(optimizer, |optimizer, weight| optimizer.unfreeze(&format!("body.{}", weight.name)));
    }
    Ok(optimizer)
}

fn run(Arguments { file, output, layers, steps, batch, tokens, model }: Arguments) -> Result<()> {
    let text = fs::read_to_string(&file).context(file.display().to_string())?;
    let (labels, sentences): (Vec<_>, Vec<_>) =
        examples(&text).context(file.display().to_string())?.into_iter().unzip();
    let classes = Vec::from_iter(BTreeSet::from_iter(labels.iter().copied()));
    ensure!(classes.len() > 1, "{}: there must be two labels or more", file.display());
    let is_alone = |label: &str| labels.iter().filter(|other| **other == label).count() == 1;
    if let Some(label) = classes.iter().find(|label| is_alone(label)) {
        bail!("{}: only one line has the label '{label}'; remove it if it is a heading", file.display());
    }
    let labels = Array1::from_iter(labels.iter().map(|label| classes.partition_point(|class| class < label) as i64));

    let pretrained = Pretrained::open(model, tokens.into())?;
    let output = Output::open(output, &[&file, &pretrained.path])?;
    let (body, [ids, mask]) = (onnx::load(&pretrained.path)?, pretrained.encode(sentences)?);
    let optimizer = optimizer(&pretrained.path, layers.as_deref())?;
    let mut training = TrainingSession::new(loss::model(&body, classes.len()), optimizer, &Device::cpu())?;
    let mut random = fastrand::Rng::with_seed(0);
    let mut draw = || {
        let rows = Vec::from_iter((0..batch.get()).map(|_| random.usize(..labels.len())));
        (ids.select(Axis(0), &rows), mask.select(Axis(0), &rows), labels.select(Axis(0), &rows))
    };
    for step in 1..=steps {
        println!("step {step}: loss {:.4}", training.step(draw())?);
    }

    let mut session = InferenceSession::new(classify::model(&body, classes.len()), &Device::cpu())?;
    session.write_weights(&training.read_weights()?)?;
    let first = Vec::from_iter(0..batch.get().min(labels.len()));
    let [ids, mask] = [ids, mask].map(|rows| TensorData::from(rows.select(Axis(0), &first)));
    let infos = [ids.info().clone(), mask.info().clone()];

    // What another runtime should make of the first batch.
    let scores: TensorData = session.call((&ids, &mask))?;
    let sample = Arrays::from_iter([("input_ids", ids), ("attention_mask", mask), ("output_0", scores)]);
    let path = output.write(|folder| {
        session.export_onnx(folder.join(MODEL), &infos)?;
        fs::write(folder.join(LABELS), classes.join("\n") + "\n")?;
        Ok(sample.save(folder.join(SAMPLE))?)
    })?;
    println!("{}: it scores {classes:?}", path.display());
    Ok(())
}

fn main() -> ExitCode {
    finish(run(Arguments::parse()))
}
