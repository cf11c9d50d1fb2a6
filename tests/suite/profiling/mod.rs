//! Summaries of models by layer, and measured profiles. The tests are of structure and sums, and never of speed.

mod layers;
mod measured;

use popart::prelude::*;

graph! {
    fn dense(x: f32[n, inputs], outputs: usize) -> f32[n, outputs] {
        var w: f32[inputs, outputs] = init::normal(0.0, 0.1);
        var b: f32[outputs] = init::zeros();
        x @ w + b
    }

    fn block(x: f32[n, 32]) -> f32[n, 16] {
        let wide = relu(dense(x, 64) as "up");
        dense(wide, 16) as "down"
    }

    fn classify(x: f32[n, 32]) -> f32[n, 4] {
        let hidden = tanh(block(x) as "body");
        dense(hidden, 4) as "head"
    }

    fn loss(x: f32[n, 32], y: f32[n, 4]) -> f32[] {
        mse_loss(dropout(classify(x), 0.1), y)
    }

    /// Its shapes depend on the data.
    fn chosen(x: f32[n, 32], keep: bool[n]) -> f32[_, 4] {
        let rows = reshape(ops::nonzero(keep), [-1]);
        dense(take(x, rows, axis = 0), 4) as "head"
    }
}

/// The elements of the weights of `classify`.
const WEIGHTS: usize = 33 * 64 + 65 * 16 + 17 * 4;

fn rows(count: usize, width: usize) -> Array2<f32> {
    Array2::from_shape_fn((count, width), |(row, column)| ((row * 7 + column) as f32).sin())
}
