//! Trains a classifier of handwritten digits on the CPU, and then tests it on the simulated IPU.
//!
//! The README beside this file credits the images.

use std::error::Error;

use indicatif::{ProgressBar, ProgressStyle};
use popart::data::Batches;
use popart::ndarray::{Axis, s};
use popart::prelude::*;

const PIXELS: usize = 64;
const EPOCHS: u64 = 60;
const BATCH: usize = 32;

graph! {
    /// Class scores for 8×8 images, whose pixels run from 0 to 16.
    fn classify(x: f32[batch, PIXELS]) -> f32[batch, 10] {
        let hidden = relu(nn::linear(x / 16.0, 128) as "hidden");
        nn::linear(hidden, 10) as "scores"
    }

    fn loss(x: f32[batch, PIXELS], labels: i32[batch]) -> f32[] {
        cross_entropy(classify(x), labels)
    }

    fn predict(x: f32[batch, PIXELS]) -> i32[batch] {
        argmax(classify(x), axis = -1) as i32
    }
}

struct Digits {
    images: Array2<f32>,
    labels: Array1<i32>,
}

impl Digits {
    fn load() -> Result<Self, Box<dyn Error>> {
        let fields = include_str!("digits.csv").lines().flat_map(|line| line.split(','));
        let numbers = fields.map(str::parse::<u8>).collect::<Result<Vec<u8>, _>>()?;
        let table = Array2::from_shape_vec((numbers.len() / (PIXELS + 1), PIXELS + 1), numbers)?;
        Ok(Self { images: table.slice(s![.., ..PIXELS]).mapv(f32::from), labels: table.column(PIXELS).mapv(i32::from) })
    }

    fn select(&self, rows: &[usize]) -> Self {
        Self { images: self.images.select(Axis(0), rows), labels: self.labels.select(Axis(0), rows) }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let digits = Digits::load()?;
    let mut rows = Vec::from_iter(0..digits.labels.len());
    fastrand::Rng::with_seed(0).shuffle(&mut rows);
    let (test_rows, training_rows) = rows.split_at(digits.labels.len() / 5);
    let (test, Digits { images, labels }) = (digits.select(test_rows), digits.select(training_rows));
    let batches = Batches::new((images, labels), BATCH)?.shuffle(0);

    let mut training = TrainingSession::new(loss::model(), Adam::new(1e-3), &Device::cpu())?;
    let style = ProgressStyle::with_template("epoch {pos:>2}/{len} {bar:40} {msg}")?;
    let progress = ProgressBar::new(EPOCHS).with_style(style);
    for epoch in 0..EPOCHS {
        let mut total = 0.0;
        for (images, labels) in batches.epoch(epoch) {
            total += training.step((&images, &labels))? * labels.len() as f32;
        }
        progress.set_message(format!("loss {:.4}", total / training_rows.len() as f32));
        progress.inc(1);
    }
    progress.finish_and_clear();
    println!("trained on {} images in {:.1?}, to {}", training_rows.len(), progress.elapsed(), progress.message());

    let mut session = InferenceSession::new(predict::model(), &Device::ipu_model())?;
    session.write_weights(&training.read_weights()?)?;
    let predictions: Array1<i32> = session.call(&test.images)?;
    let profile = session.profile()?;
    println!(
        "{} other images on the simulated IPU: an estimated {} cycles, and {} bytes on the fullest tile",
        test_rows.len(),
        profile.cycles.total,
        profile.memory.max_tile_bytes
    );

    let correct = predictions.iter().zip(&test.labels).filter(|(prediction, label)| prediction == label).count();
    println!("test accuracy: {:.1}%", 100.0 * correct as f64 / test_rows.len() as f64);
    Ok(())
}
