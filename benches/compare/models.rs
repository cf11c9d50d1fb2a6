//! The models of vectors and sequences that are trained. The worker is given their weights.

use popart::prelude::*;

graph! {
    pub fn mlp(x: f32[batch, 784], labels: i32[batch]) -> f32[] {
        let x = relu(nn::linear(x, 512) as "0");
        let x = relu(nn::linear(x, 512) as "1");
        cross_entropy(nn::linear(x, 10) as "head", labels)
    }

    pub fn transformer(ids: i32[batch, 128], labels: i32[batch, 128]) -> f32[] {
        var positions: f32[128, 256] = init::zeros();
        let mut x = (nn::embedding(ids, 256, 256) as "tokens") + positions;
        for layer in 0..4 {
            x = nn::transformer_encoder_layer(
                x, 4, dim_feedforward = 1024, dropout = 0.0, activation = gelu, batch_first = true, norm_first = true, causal = true,
            ) as "{layer}";
        }
        let scores = nn::linear(nn::layer_norm(x) as "last", 256) as "head";
        cross_entropy(reshape(scores, [-1, 256]), reshape(labels, [-1]))
    }

    pub fn recurrent(ids: i32[time, batch], labels: i32[time, batch]) -> f32[] {
        let (x, _, _) = nn::lstm(nn::embedding(ids, 256, 256) as "tokens", 256, num_layers = 2) as "lstm";
        cross_entropy(nn::linear(x, 256) as "head", labels)
    }
}
