//! Trains a classifier on several replicas, each on its own share of the data, and prints a checksum of its weights.
//!
//! ```sh
//! cargo run --example data_parallel -- --replicas 2
//! cargo build --example data_parallel --features mpi
//! mpirun -n 2 target/debug/examples/data_parallel --mpi
//! ```

use std::f32::consts::TAU;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;

use clap::Parser;
use popart::Result;
use popart::prelude::*;

const CLASSES: usize = 3;
/// How many points each replica takes in a step.
const SHARE: usize = 64;
const STEPS_PER_CHECKPOINT: u64 = 50;

#[derive(Parser)]
struct Arguments {
    /// How many replicas to run in this process
    #[arg(long, default_value_t = 1)]
    replicas: usize,
    /// Run one replica in each rank of an MPI job
    #[arg(long, conflicts_with = "replicas")]
    mpi: bool,
    /// What the first weights, the dropout and the data are made from
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The step to stop at
    #[arg(long, default_value_t = 300)]
    steps: u64,
    /// A file to save progress in, and to resume from if it exists
    #[arg(long)]
    checkpoint: Option<PathBuf>,
}

graph! {
    fn loss(points: f32[batch, 2], labels: i32[batch]) -> f32[] {
        let hidden = relu(nn::linear(points, 64) as "first");
        let hidden = dropout(relu(nn::linear(hidden, 64) as "second"), 0.05);
        cross_entropy(nn::linear(hidden, CLASSES) as "scores", labels)
    }
}

fn main() -> Result<()> {
    let Arguments { replicas, mpi, seed, steps, checkpoint } = Arguments::parse();
    let mut options = SessionOptions::default();
    options.replicas = if mpi { ranks()? } else { Replicas::new(replicas) };
    options.local_inputs = true;
    options.seed = seed;
    let local = options.replicas.local();
    let mut training =
        TrainingSession::builder(loss::model(), Adam::new(1e-2), &Device::cpu()).options(options).build()?;

    let report = |line: String| local.contains(&0).then(|| println!("{line}"));
    if let Some(path) = checkpoint.as_ref().filter(|path| path.exists()) {
        training.load_checkpoint(path)?;
        report(format!("resumed at step {}", training.step_count()));
    }
    for step in training.batch_count() + 1..=steps {
        let samples: Vec<_> = local.clone().flat_map(|replica| spirals(seed, step, replica)).collect();
        let points = Array2::from_shape_fn((samples.len(), 2), |(row, axis)| samples[row].0[axis]);
        let loss = training.step((&points, &Array1::from_iter(samples.iter().map(|sample| sample.1))))?;
        if step.is_multiple_of(STEPS_PER_CHECKPOINT) || step == steps {
            report(format!("step {step}: loss {loss:.3}"));
            checkpoint.iter().try_for_each(|path| training.save_checkpoint(path))?;
        }
    }

    let mut checksum = DefaultHasher::new();
    training.read_weights()?.iter().for_each(|(_, weight)| checksum.write(weight.bytes()));
    println!("weights: {:016x}", checksum.finish());
    Ok(())
}

/// One replica's share of a step: points on interlaced spirals, each with the number of its spiral.
fn spirals(seed: u64, step: u64, replica: usize) -> impl Iterator<Item = ([f32; 2], i32)> {
    let mut key = DefaultHasher::new();
    [seed, step, replica as u64].into_iter().for_each(|part| key.write_u64(part));
    let mut random = fastrand::Rng::with_seed(key.finish());
    (0..SHARE).map(move |_| {
        let (class, radius) = (random.usize(..CLASSES), 0.1 + random.f32());
        let angle = TAU * (class as f32 / CLASSES as f32 + 0.7 * radius + 0.1 * random.f32());
        ([radius * angle.cos(), radius * angle.sin()], class as i32)
    })
}

#[cfg(feature = "mpi")]
use popart::mpi::replicas as ranks;

#[cfg(not(feature = "mpi"))]
fn ranks() -> Result<Replicas> {
    Err(popart::Error::new("--mpi needs a build with `--features mpi`"))
}
