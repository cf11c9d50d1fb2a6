//! How many samples a second two MPI ranks train on, against one rank. Each has one thread and a batch of its own.
//!
//! `cargo bench --features mpi --bench scaling` starts itself under `mpirun`, with one rank and with two in turn.

use std::env;
use std::process::Command;
use std::time::Instant;

use popart::prelude::*;
use popart::{Error, Result};

const BATCH: usize = 8;
const LENGTH: usize = 128;
const WIDTH: usize = 256;
const HEADS: usize = 4;
const VOCABULARY: usize = 256;

const ROUNDS: usize = 3;
const WARM_UP_STEPS: usize = 2;
const TIMED_STEPS: usize = 5;

graph! {
    fn dense(x: f32[..lead, inputs], width: usize) -> f32[..lead, width] {
        var w: f32[inputs, width] = init::lecun_normal();
        var b: f32[width] = init::zeros();
        x @ w + b
    }

    fn norm(x: f32[..lead, WIDTH]) -> f32[..lead, WIDTH] {
        var scale: f32[WIDTH] = init::ones();
        var shift: f32[WIDTH] = init::zeros();
        layer_norm(x, scale, shift)
    }

    fn heads(x: f32[BATCH, LENGTH, WIDTH]) -> f32[BATCH, HEADS, LENGTH, WIDTH / HEADS] {
        swapaxes(reshape(dense(x, WIDTH), [BATCH, LENGTH, HEADS, WIDTH / HEADS]), 1, 2)
    }

    fn block(x: f32[BATCH, LENGTH, WIDTH]) -> f32[BATCH, LENGTH, WIDTH] {
        let y = norm(x) as "before";
        let mixed = attention(heads(y) as "query", heads(y) as "key", heads(y) as "value", causal = true);
        let x = x + (dense(reshape(swapaxes(mixed, 1, 2), [BATCH, LENGTH, WIDTH]), WIDTH) as "out");
        let hidden = gelu(dense(norm(x) as "between", 4 * WIDTH) as "up");
        x + (dense(hidden, WIDTH) as "down")
    }

    fn transformer(ids: i32[BATCH, LENGTH], labels: i32[BATCH * LENGTH]) -> f32[] {
        var tokens: f32[VOCABULARY, WIDTH] = init::lecun_normal();
        var positions: f32[LENGTH, WIDTH] = init::zeros();
        let mut x = tokens[ids] + positions;
        for layer in 0..4 {
            x = block(x) as "{layer}";
        }
        let scores = dense(norm(x) as "last", VOCABULARY) as "head";
        cross_entropy(reshape(scores, [BATCH * LENGTH, VOCABULARY]), labels)
    }
}

fn main() -> Result<()> {
    if env::args().any(|argument| argument == "--rank") {
        return train();
    }
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let ((one, bytes), (two, _)) = (launch(1)?, launch(2)?);
        let [rate_of_one, rate_of_two] = [BATCH as f64 / one, 2.0 * BATCH as f64 / two];
        println!(
            "one rank: {:.0} ms a step, {rate_of_one:.1} samples/s; two: {:.0} ms, {rate_of_two:.1} samples/s; {bytes} bytes reduced",
            one * 1e3,
            two * 1e3,
        );
        ratios.push(rate_of_two / rate_of_one);
    }
    println!("two ranks train on {:.2} times the samples a second of one", median(ratios));
    Ok(())
}

/// The seconds that a step takes on this many ranks, and the bytes of its gradients.
fn launch(ranks: usize) -> Result<(f64, usize)> {
    let output =
        Command::new("mpirun").args(["-n", &ranks.to_string()]).arg(env::current_exe()?).arg("--rank").output()?;
    let failed = |_| Error::new(format!("mpirun failed: {}", String::from_utf8_lossy(&output.stderr)));
    serde_json::from_slice(&output.stdout).map_err(failed)
}

fn train() -> Result<()> {
    let mut options = SessionOptions::default();
    options.replicas = popart::mpi::replicas()?;
    options.local_inputs = true;
    let (rank, device) = (options.replicas.local().start, Device::cpu().with_threads(1));
    let mut training =
        TrainingSession::builder(transformer::model(), AdamW::new(1e-4), &device).options(options).build()?;

    let (mut random, mut times) = (fastrand::Rng::with_seed(rank as u64), Vec::new());
    let mut token = || random.i32(0..VOCABULARY as i32);
    for _ in 0..WARM_UP_STEPS + TIMED_STEPS {
        let ids = Array2::from_shape_simple_fn((BATCH, LENGTH), &mut token);
        let labels = Array1::from_shape_simple_fn(BATCH * LENGTH, &mut token);
        let start = Instant::now();
        training.step((&ids, &labels))?;
        times.push(start.elapsed().as_secs_f64());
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
