//! GPT-2, with the names that its published weights have.

use popart::ops::random_uniform;
use popart::prelude::*;

use crate::pretrained::Config;

/// How many tokens the caches have room for, and how many they hold.
type Cache = Option<(usize, Tensor)>;

graph! {
    /// `transformers` calls this `Conv1D`. Its published `weight` is the transpose of `nn::linear`'s.
    fn project(x: f32[batch, n, inputs], outputs: usize) -> f32[batch, n, outputs] {
        var weight: f32[inputs, outputs] = init::normal(0.0, 0.02);
        var bias: f32[outputs] = init::zeros();
        x @ weight + bias
    }

    /// Adds keys or values to those of the earlier tokens, and gives them all.
    fn remember(x: f32[batch, heads, n, depth], room: usize, start: i64[]) -> f32[batch, heads, room, depth] {
        state seen: f32[batch, heads, room, depth] = init::zeros();
        seen[.., .., start..start + n] = x;
        seen
    }

    fn attend(x: f32[batch, n, width], cache: Cache, config: &Config) -> f32[batch, n, width] {
        let all = reshape(project(x, 3 * width) as "c_attn", [batch, n, 3, config.n_head, -1]);
        let all = transpose(all, axes = [2, 0, 3, 1, 4]);
        let (query, key, value) = (all[0], all[1], all[2]);
        let mixed = if let Some((room, start)) = cache {
            let (keys, values) = (remember(key, room, start) as "keys", remember(value, room, start) as "values");
            attention(query, keys, values, offset = start, causal = true)
        } else {
            attention(query, key, value, causal = true, dropout = config.attn_pdrop)
        };
        project(reshape(swapaxes(mixed, 1, 2), [batch, n, width]), width) as "c_proj"
    }

    fn block(x: f32[batch, n, width], cache: Cache, config: &Config) -> f32[batch, n, width] {
        let normed = nn::layer_norm(x, eps = config.layer_norm_epsilon) as "ln_1";
        let x = x + dropout(attend(normed, cache, config) as "attn", config.resid_pdrop);
        let normed = nn::layer_norm(x, eps = config.layer_norm_epsilon) as "ln_2";
        let wide = project(normed, config.n_inner.unwrap_or(4 * width)) as "mlp.c_fc";
        x + dropout(project(gelu(wide, approximate = "tanh"), width) as "mlp.c_proj", config.resid_pdrop)
    }

    fn features(tokens: u32[batch, n], cache: Cache, config: &Config) -> f32[batch, n, config.n_embd] {
        let positions = if let Some((_, start)) = cache { arange(n) + start } else { arange(n) };
        let words = nn::embedding(tokens, config.vocab_size, config.n_embd) as "wte";
        let places = nn::embedding(positions, config.n_positions, config.n_embd) as "wpe";
        let mut x = dropout(words + places, config.embd_pdrop);
        for i in 0..config.n_layer {
            x = block(x, cache, config) as "h.{i}";
        }
        nn::layer_norm(x, eps = config.layer_norm_epsilon) as "ln_f"
    }

    /// Scores for the next token. Their matrix is the table of words.
    fn head(x: f32[..lead, _], config: &Config) -> f32[..lead, config.vocab_size] {
        #[shared] { nn::linear(x, config.vocab_size, bias = false) as "wte" }
    }

    /// How badly each token's successor is predicted.
    pub fn loss(tokens: u32[batch, n], successors: u32[batch, n], config: &Config) -> f32[] {
        cross_entropy(head(features(tokens, None, config), config), successors)
    }

    /// The token that follows these and those of earlier calls: the likeliest, or above a temperature of 0 a sample.
    pub fn next_token(tokens: u32[1, n], room: usize, temperature: f32, config: &Config) -> u32[] {
        state filled: i64[] = init::zeros();
        let x = features(tokens, Some((room, filled)), config);
        filled += n;
        let mut scores = head(x[.., -1], config);
        if temperature > 0.0 {
            scores -= log(-log(random_uniform([config.vocab_size]))) * temperature; // The Gumbel-max trick.
        }
        argmax(scores[0], axis = 0) as u32
    }
}
