//! Three networks, each as its loss. `scripts/torch_training.py` has the same in PyTorch.

use popart::prelude::*;

graph! {
    fn linear(x: f32[..lead, inputs], outputs: usize) -> f32[..lead, outputs] {
        var weight: f32[inputs, outputs] = init::lecun_normal();
        var bias: f32[outputs] = init::zeros();
        x @ weight + bias
    }

    pub fn mlp(x: f32[batch, 64], labels: i64[batch]) -> f32[] {
        let first = relu(linear(x, 128) as "first");
        let second = relu(linear(first, 128) as "second");
        cross_entropy(linear(second, 10) as "scores", labels)
    }

    fn convolve(x: f32[batch, channels, height, width], filters: usize) -> f32[batch, filters, height, width] {
        var filter: f32[filters, channels, 3, 3] = init::normal(0.0, 0.2);
        var weight: f32[filters] = init::ones();
        var bias: f32[filters] = init::zeros();
        buffer centre: f32[filters] = init::zeros();
        buffer spread: f32[filters] = init::ones();
        relu(batch_norm(conv2d(x, filter, padding = 1), centre, spread, weight, bias))
    }

    pub fn convnet(x: f32[batch, 3, 8, 8], labels: i64[batch]) -> f32[] {
        let first = max_pool2d(convolve(x, 8) as "first", 2);
        let second = avg_pool2d(convolve(first, 16) as "second", 2);
        cross_entropy(linear(flatten(second, start = 1), 10) as "scores", labels)
    }

    fn norm(x: f32[..lead, width]) -> f32[..lead, width] {
        var weight: f32[width] = init::ones();
        var bias: f32[width] = init::zeros();
        layer_norm(x, weight, bias)
    }

    fn layer(x: f32[batch, n, width]) -> f32[batch, n, width] {
        let normed = norm(x) as "before";
        let all = transpose(reshape(linear(normed, 3 * width) as "in", [batch, n, 3, 4, -1]), axes = [2, 0, 3, 1, 4]);
        let mixed = attention(all[0], all[1], all[2], causal = true);
        let x = x + (linear(reshape(swapaxes(mixed, 1, 2), [batch, n, width]), width) as "out");
        let normed = norm(x) as "between";
        let wide = gelu(linear(normed, 4 * width) as "up");
        x + (linear(wide, width) as "down")
    }

    /// It has four heads and a vocabulary of 256. Its layers may be `marked` for recomputation.
    pub fn transformer(tokens: i64[batch, n], labels: i64[batch, n], layers: usize, width: usize, marked: bool) -> f32[] {
        var words: f32[256, width] = init::normal(0.0, 0.5);
        var places: f32[128, width] = init::normal(0.0, 0.5);
        let mut x = embedding(words, tokens) + places[..n];
        for i in 0..layers {
            x = if marked { #[recompute] { layer(x) as "{i}" } } else { layer(x) as "{i}" };
        }
        let normed = norm(x) as "last";
        cross_entropy(linear(normed, 256) as "scores", labels)
    }
}
