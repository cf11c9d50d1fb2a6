//! How many samples a second two MPI ranks train on, against one rank. Each has one thread and a batch of its own.
//!
//! `cargo bench --features mpi --bench scaling` starts itself under `mpirun` in three ways, which take turns: one rank,
//! two that train together, and two that train apart. The last shows what the machine's second core is worth.

#[allow(dead_code)] // The example uses the rest.
#[path = "../examples/train_models/models.rs"]
mod models;

use std::env;
use std::process::Command;
use std::time::Instant;

use popart::prelude::*;
use popart::{Error, Result};

const BATCH: usize = 8;
const LENGTH: usize = 128;
const LAYERS: usize = 4;
const WIDTH: usize = 256;

const ROUNDS: usize = 3;
const WARM_UP_STEPS: usize = 1;
const TIMED_STEPS: usize = 5;

fn main() -> Result<()> {
    match env::args().nth(1).as_deref() {
        Some("together") => train(true),
        Some("apart") => train(false),
        _ => compare(),
    }
}

fn compare() -> Result<()> {
    let (mut gains, mut limits) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let [(one, bytes), (together, _), (apart, _)] =
            [launch(1, "apart")?, launch(2, "together")?, launch(2, "apart")?];
        println!(
            "ms a step: {one:.0} on one rank, {together:.0} on two that reduce {bytes} bytes, {apart:.0} on two apart"
        );
        gains.push(2.0 * one / together);
        limits.push(2.0 * one / apart);
    }
    println!("samples a second, against one rank's: {:.2} times together, {:.2} apart", median(gains), median(limits));
    Ok(())
}

/// The milliseconds that a step takes on the first of this many ranks, and the bytes of its gradients.
fn launch(ranks: usize, manner: &str) -> Result<(f64, usize)> {
    let output =
        Command::new("mpirun").args(["-n", &ranks.to_string()]).arg(env::current_exe()?).arg(manner).output()?;
    let failed = |_| Error::new(format!("mpirun failed: {}", String::from_utf8_lossy(&output.stderr)));
    serde_json::from_slice(&output.stdout).map_err(failed)
}

fn train(together: bool) -> Result<()> {
    let (ranks, mut options) = (popart::mpi::replicas()?, SessionOptions::default());
    let rank = ranks.local().start;
    if together {
        (options.replicas, options.local_inputs) = (ranks, true);
    }
    let (model, device) = (models::transformer::model(LAYERS, WIDTH, false), Device::cpu().with_threads(1));
    let mut training = TrainingSession::builder(model, AdamW::new(1e-4), &device).options(options).build()?;

    let (mut random, mut times) = (fastrand::Rng::with_seed(rank as u64), Vec::new());
    for _ in 0..WARM_UP_STEPS + TIMED_STEPS {
        let batch = [(); 2].map(|()| Array2::from_shape_simple_fn((BATCH, LENGTH), || i64::from(random.u8(..))));
        let start = Instant::now();
        training.step(batch)?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    if rank == 0 {
        let bytes: usize = training.read_weights()?.iter().map(|(_, weight)| weight.bytes().len()).sum();
        println!("[{}, {bytes}]", median(times.split_off(WARM_UP_STEPS)));
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
