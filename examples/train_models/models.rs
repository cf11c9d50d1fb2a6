//! Three networks, each as its loss. `scripts/torch_training.py` has the same in PyTorch.

use popart::prelude::*;

graph! {
    pub fn mlp(x: f32[batch, 64], labels: i64[batch]) -> f32[] {
        let first = relu(nn::linear(x, 128) as "first");
        let second = relu(nn::linear(first, 128) as "second");
        cross_entropy(nn::linear(second, 10) as "scores", labels)
    }

    fn convolve(x: f32[batch, _, height, width], filters: usize) -> f32[batch, filters, height, width] {
        relu(nn::batch_norm(nn::conv2d(x, filters, 3, padding = 1, bias = false) as "conv") as "norm")
    }

    pub fn convnet(x: f32[batch, 3, 8, 8], labels: i64[batch]) -> f32[] {
        let first = max_pool2d(convolve(x, 8) as "first", 2);
        let second = avg_pool2d(convolve(first, 16) as "second", 2);
        cross_entropy(nn::linear(flatten(second, start = 1), 10) as "scores", labels)
    }

    fn layer(x: f32[batch, n, width]) -> f32[batch, n, width] {
        nn::transformer_encoder_layer(
            x, 4, dim_feedforward = 4 * width, dropout = 0.0, activation = gelu, batch_first = true, norm_first = true, causal = true,
        )
    }

    /// It has four heads and a vocabulary of 256. Its layers may be `marked` for recomputation.
    pub fn transformer(tokens: i64[batch, n], labels: i64[batch, n], layers: usize, width: usize, marked: bool) -> f32[] {
        let mut x = (nn::embedding(tokens, 256, width) as "words") + (nn::embedding(arange(n), 128, width) as "places");
        for i in 0..layers {
            x = if marked { #[recompute] { layer(x) as "layers.{i}" } } else { layer(x) as "layers.{i}" };
        }
        cross_entropy(nn::linear(nn::layer_norm(x) as "last", 256) as "scores", labels)
    }
}
