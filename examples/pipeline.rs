//! Trains a model that doesn't fit one IPU on four, as a pipeline.
//!
//! With a file name as its argument, it writes the profile's page there.

use popart::prelude::*;
use popart::{Chip, ErrorKind, IpuModel};

const BLOCKS: usize = 8;
const WIDTH: usize = 1024;
const CLASSES: usize = 16;
const MICRO_BATCHES: usize = 12;
const ROWS: usize = 8;

graph! {
    fn block(x: f32[batch, WIDTH]) -> f32[batch, WIDTH] {
        var up: f32[WIDTH, WIDTH] = init::he_normal();
        var down: f32[WIDTH, WIDTH] = init::normal(0.0, 0.01);
        x + relu(x @ up) @ down
    }

    /// Gives each chip as many blocks. What follows the last block stays on its chip.
    fn loss(mut x: f32[ROWS, WIDTH], labels: i32[ROWS], ipus: usize) -> f32[] {
        for index in 0..BLOCKS {
            #[ipu(index * ipus / BLOCKS)]
            {
                x = block(x) as "block.{index}";
            }
        }
        var scores: f32[WIDTH, CLASSES] = init::zeros();
        cross_entropy(x @ scores, labels)
    }
}

fn session(ipus: usize, enable_pipelining: bool) -> popart::Result<TrainingSession> {
    let mut options = SessionOptions::default();
    options.training.accumulation_factor = MICRO_BATCHES;
    options.enable_pipelining = enable_pipelining;
    options.instrument_with_hardware_cycle_counter = true;
    let device = Device::ipu(IpuModel::new(Chip::Gc2).with_ipus(ipus));
    TrainingSession::builder(loss::model(ipus), Adam::new(4e-4), &device).options(options).build()
}

/// One update, and its mean loss. The inputs are noise, with a faint wave whose frequency is the class.
fn update(training: &mut TrainingSession, seed: u64) -> popart::Result<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let labels = Array2::from_shape_fn((MICRO_BATCHES, ROWS), |_| random.i32(0..CLASSES as i32));
    let x = Array3::from_shape_fn((MICRO_BATCHES, ROWS, WIDTH), |(batch, row, at)| {
        let frequency = 0.1 * (labels[[batch, row]] + 1) as f32;
        (frequency * at as f32).sin() + 4.0 * random.f32() - 2.0
    });
    let losses: Array1<f32> = training.run(StepIo::new().input("x", &x).input("labels", &labels))?.array("output_0")?;
    Ok(losses.sum() / MICRO_BATCHES as f32)
}

fn main() -> popart::Result<()> {
    let too_large = session(1, false)?.prepare_device().expect_err("it doesn't fit one chip");
    assert_eq!(too_large.kind(), ErrorKind::OutOfMemory);
    println!("one IPU: {}", too_large.message().lines().next().unwrap_or_default());

    let (mut in_turn, mut pipelined) = (session(4, false)?, session(4, true)?);
    let (first, _) = (update(&mut pipelined, 0)?, update(&mut in_turn, 0)?);
    assert!(pipelined.read_weights()? == in_turn.read_weights()?, "a pipeline changes no result");
    println!("four IPUs, one after another: {} cycles an update", in_turn.cycle_count()?);
    println!("four IPUs, as a pipeline: {} cycles an update, and the same weights", pipelined.cycle_count()?);

    let mut last = first;
    for seed in 1..6 {
        last = update(&mut pipelined, seed)?;
        println!("loss after update {seed}: {last:.3}");
    }
    assert!(last < first / 2.0, "it should learn");

    let profile = pipelined.profile()?;
    println!("\n{profile}");
    if let Some(path) = std::env::args_os().nth(1) {
        std::fs::write(path, profile.to_html())?;
    }
    Ok(())
}
