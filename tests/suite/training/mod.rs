//! Training sessions.

mod averages;
mod bad_batches;
mod checkpoints;
mod files;
mod forks;
mod frozen;
mod gradients;
mod layers;
mod memory;
mod modes;
mod optimizers;
mod precision;
mod remote;
mod serving;
mod sharing;
mod steps;
mod together;

use popart::prelude::*;
use popart::{Arrays, Model, Result, TensorData};

graph! {
    fn dense(x: f32[batch, inputs], width: usize) -> f32[batch, width] {
        var w: f32[inputs, width] = init::he_normal();
        var b: f32[width] = init::zeros();
        x @ w + b
    }

    fn classify(x: f32[batch, 4]) -> f32[batch, 3] {
        let hidden = tanh(dense(x, 8) as "hidden");
        dense(hidden, 3) as "scores"
    }

    fn loss(x: f32[batch, 4], labels: i32[batch]) -> f32[] {
        cross_entropy(classify(x), labels)
    }
}

/// Points whose class is the largest of their first three coordinates.
fn batch(size: usize, seed: u64) -> (Array2<f32>, Array1<i32>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let x = Array2::from_shape_simple_fn((size, 4), || random.f32() * 2. - 1.);
    let class = |row: usize| (0..3).max_by(|&a, &b| x[[row, a]].total_cmp(&x[[row, b]])).unwrap() as i32;
    let labels = Array1::from_shape_fn(size, class);
    (x, labels)
}

fn session(
    model: Model,
    optimizer: impl Optimizer,
    device: &Device,
    configure: impl FnOnce(&mut SessionOptions),
) -> Result<TrainingSession> {
    let mut options = SessionOptions::default();
    configure(&mut options);
    TrainingSession::builder(model, optimizer, device).options(options).build()
}

fn floats(data: &TensorData) -> &[f32] {
    data.as_slice().unwrap()
}

#[track_caller]
fn assert_near(found: &[f32], expected: &[f32], tolerance: f32) {
    let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance * b.abs().max(1.);
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(is_near), "{found:?} isn't {expected:?}");
}

#[track_caller]
fn assert_weights_near(found: &Arrays, expected: &Arrays, tolerance: f32) {
    assert!(found.names().eq(expected.names()));
    expected.iter().for_each(|(name, data)| assert_near(floats(&found[name]), floats(data), tolerance));
}
