//! distilgpt2, a token at a time, with matrices of any float type.

use popart::prelude::*;

const LAYERS: usize = 6;
const HEADS: usize = 12;
const WIDTH: usize = 768;
const VOCABULARY: usize = 50257;
const POSITIONS: usize = 1024;

graph! {
    fn table(rows: usize, columns: usize, matrices: DataType) -> matrices[rows, columns] {
        var weight: matrices[rows, columns] = init::zeros();
        weight
    }

    /// GPT-2's matrices are `[inputs, outputs]`, and may be narrower than `x`, so this is no `nn::linear`.
    fn project(x: f32[1, inputs], outputs: usize, matrices: DataType) -> f32[1, outputs] {
        var bias: f32[outputs] = init::zeros();
        x @ (table(inputs, outputs, matrices) as f32) + bias
    }

    fn remember(x: f32[HEADS, 1, depth], place: i64[], room: usize) -> f32[HEADS, room, depth] {
        state seen: f32[HEADS, room, depth] = init::zeros();
        seen[.., place..place + 1] = x;
        seen
    }

    fn block(x: f32[1, WIDTH], place: i64[], room: usize, matrices: DataType) -> f32[1, WIDTH] {
        let all = reshape(project(nn::layer_norm(x) as "ln_1", 3 * WIDTH, matrices) as "attn.c_attn", [3, HEADS, 1, WIDTH / HEADS]);
        let (keys, values) = (remember(all[1], place, room) as "keys", remember(all[2], place, room) as "values");
        let mixed = reshape(attention(all[0], keys, values, offset = place, causal = true), [1, WIDTH]);
        let x = x + (project(mixed, WIDTH, matrices) as "attn.c_proj");
        let wide = project(nn::layer_norm(x) as "ln_2", 4 * WIDTH, matrices) as "mlp.c_fc";
        x + (project(gelu(wide, approximate = "tanh"), WIDTH, matrices) as "mlp.c_proj")
    }

    pub fn next_token(token: i64[], room: usize, matrices: DataType) -> i64[] {
        state place: i64[] = init::zeros();
        let words = table(VOCABULARY, WIDTH, matrices) as "wte";
        let places = table(POSITIONS, WIDTH, matrices) as "wpe";
        let mut x = reshape((words[token] as f32) + (places[place] as f32), [1, WIDTH]);
        for layer in 0..LAYERS {
            x = block(x, place, room, matrices) as "h.{layer}";
        }
        place += 1;
        let scores = (nn::layer_norm(x) as "ln_f") @ transpose(words as f32);
        argmax(scores[0], axis = 0)
    }
}
