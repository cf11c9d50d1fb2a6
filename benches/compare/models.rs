//! The models of vectors and sequences that are trained. The worker is given their weights.

use popart::ops::lstm;
use popart::prelude::*;

graph! {
    pub fn dense(x: f32[..lead, inputs], width: usize) -> f32[..lead, width] {
        var w: f32[inputs, width] = init::zeros();
        var b: f32[width] = init::zeros();
        x @ w + b
    }

    pub fn norm(x: f32[..lead, width]) -> f32[..lead, width] {
        var scale: f32[width] = init::ones();
        var shift: f32[width] = init::zeros();
        layer_norm(x, scale, shift)
    }

    fn block(x: f32[batch, length, 256]) -> f32[batch, length, 256] {
        let qkv = dense(norm(x) as "before", 768) as "qkv";
        let heads = swapaxes(reshape(qkv, [batch, length, 12, 64]), 1, 2);
        let mixed = attention(heads[.., 0..4], heads[.., 4..8], heads[.., 8..12], causal = true);
        let x = x + (dense(reshape(swapaxes(mixed, 1, 2), [batch, length, 256]), 256) as "out");
        let hidden = gelu(dense(norm(x) as "between", 1024) as "up");
        x + (dense(hidden, 256) as "down")
    }

    pub fn mlp(x: f32[batch, 784], labels: i32[batch]) -> f32[] {
        let x = relu(dense(x, 512) as "0");
        let x = relu(dense(x, 512) as "1");
        cross_entropy(dense(x, 10) as "head", labels)
    }

    pub fn transformer(ids: i32[batch, 128], labels: i32[batch, 128]) -> f32[] {
        var tokens: f32[256, 256] = init::zeros();
        var positions: f32[128, 256] = init::zeros();
        let mut x = tokens[ids] + positions;
        for layer in 0..4 {
            x = block(x) as "{layer}";
        }
        let scores = dense(norm(x) as "last", 256) as "head";
        cross_entropy(reshape(scores, [-1, 256]), reshape(labels, [-1]))
    }

    fn layer(x: f32[time, batch, 256]) -> f32[time, batch, 256] {
        var w_ih: f32[1024, 256] = init::zeros();
        var w_hh: f32[1024, 256] = init::zeros();
        var bias: f32[1024] = init::zeros();
        let (all, _, _) = lstm(x, w_ih, w_hh, bias, None, None, None);
        all
    }

    pub fn recurrent(ids: i32[time, batch], labels: i32[time, batch]) -> f32[] {
        var tokens: f32[256, 256] = init::zeros();
        let x = layer(layer(tokens[ids]) as "0") as "1";
        cross_entropy(dense(x, 256) as "head", labels)
    }
}
