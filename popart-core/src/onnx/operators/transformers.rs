//! Attention, and the other layers of language models.

use super::attention::{Scoring, Sight, after, attend, heads, merged_like, partly_rotated};
use super::prelude::*;
use super::windows::biased;
use crate::ops::loops::{looped, row};

operators! {
    Attention 23 (q, k, v, mask: Option<Setting>, past_k: Option<Tensor>, past_v: Option<Tensor>, valid: Option<Tensor>) [
        is_causal: bool = false, q_num_heads: Option<usize>, kv_num_heads: Option<usize>, scale: Option<f64>,
        softcap: f64 = 0.0, softmax_precision: Option<Code>, qk_matmul_output_mode: usize = 0,
        left_window_size: i64 = -1, right_window_size: i64 = -1,
    ] => {
        ensure!(past_k.is_some() == past_v.is_some(), "the past keys and values must come together");
        ensure!(past_k.is_none() || valid.is_none(), "`nonpad_kv_seqlen` can't go with past keys");
        ensure!(left_window_size.min(right_window_size) >= -1, "a window's size must be -1 or more");
        let cached = |past: Option<Tensor>, x| heads(x, kv_num_heads).map(|x| past.map_or(x, |past| concatenate(&[past, x], 2)));
        let (queries, keys, values) = (heads(q, q_num_heads)?, cached(past_k, k)?, cached(past_v, v)?);
        let right = if is_causal { Some(0) } else { (right_window_size >= 0).then_some(right_window_size) };
        let sight = Sight {
            mask: mask.map(|mask| mask.0),
            first: valid.map(|valid| valid - queries.dim(2)).or_else(|| after(past_k)),
            // A causal mask hides the padding already.
            valid: valid.filter(|_| right != Some(0)),
            left: (left_window_size >= 0).then_some(left_window_size),
            right,
        };
        let scoring = Scoring { scale, cap: softcap, precision: softmax_precision, sink: None };
        let (y, stages) = attend([queries, keys, values], &sight, scoring)?;
        let Some(&stage) = stages.get(qk_matmul_output_mode) else { bail!("`qk_matmul_output_mode` must be from 0 to 3") };
        [merged_like(y, q), keys, values, converted(stage, q.data_type())]
    };
    RotaryEmbedding 23 (x, cos: Setting, sin: Setting, positions: Option<Tensor>)
    [interleaved: bool = false, num_heads: usize = 0, rotary_embedding_dim: usize = 0] => {
        let split = heads(x, (num_heads > 0).then_some(num_heads))?;
        let turned = if rotary_embedding_dim == 0 { split.dim(3) } else { rotary_embedding_dim };
        let [cos, sin] = [cos.0, sin.0].map(|table| positions.map_or(table, |positions| Take::new().axis(0).apply((table, positions))));
        merged_like(partly_rotated(split, [cos, sin], turned, interleaved)?, x)
    };
    // The size of a chunk is a hint that changes no result.
    LinearAttention 27 (node: Node, q, k, v, past: Option<Tensor>, decay: Option<Tensor>, beta: Option<Tensor>) [
        q_num_heads: usize, kv_num_heads: usize, v_num_heads: usize = 0, scale: f64 = 0.0,
        update_rule: Update = Update::GatedDelta, chunk_size: i64 = 64,
    ] => {
        let needs = (matches!(update_rule, Update::Gated | Update::GatedDelta), matches!(update_rule, Update::Delta | Update::GatedDelta));
        ensure!(needs == (decay.is_some(), beta.is_some()), "`decay` and `beta` don't fit the update rule");
        let counts = [q_num_heads, kv_num_heads, if v_num_heads == 0 { kv_num_heads } else { v_num_heads }];
        attend_linearly([q, k, v], counts, [past, decay, beta], scale, node.wants(2))?
    };
    CausalConvWithState 27 (x, weights, bias: Option<Tensor>, past: Option<Tensor>)
    [activation: Activation = Activation::None, dilation: u32 = 1] => {
        let ([batch, channels, length], [_, _, taps]) = (lengths("input", x)?, lengths("weight", weights)?);
        let history = [batch, channels, taps.saturating_sub(1).saturating_mul(dilation as usize)];
        expect_shape("past_state", past, &history)?;
        let all = concatenate(&[past.unwrap_or_else(|| filled(&x.info().with_shape(history), 0.0)), x], 2);
        let convolve = |all| Conv1d::new().dilation(dilation).groups(channels).apply((all, widened(weights), None));
        let y = biased(if length == 0 { widened(x) } else { convolve(widened(all)) }, bias.map(widened))?;
        (converted(if activation == Activation::Silu { silu(y) } else { y }, x.data_type()), sliced(all, 2, length, history[2]))
    };
}

choices!(Update: Linear = "linear", Gated = "gated", Delta = "delta", GatedDelta = "gated_delta");
choices!(Activation: None = "none", Silu = "silu" | "swish");

/// The result, the last state, and if wanted every state. `counts` are the heads of the queries, keys and values.
fn attend_linearly(
    inputs: [Tensor; 3],
    counts: [usize; 3],
    [past, decay, beta]: [Option<Tensor>; 3],
    scale: f64,
    keeps_states: bool,
) -> Result<Vec<Tensor>> {
    let ([batch, time, _], states) = (lengths("query", inputs[0])?, counts[2]);
    let by_time = |x, count| heads(converted(x, DataType::F32), Some(count)).map(|x| permuted(x, &[2, 0, 1, 3]));
    let (q, k, v) = (by_time(inputs[0], counts[0])?, by_time(inputs[1], counts[1])?, by_time(inputs[2], states)?);
    let (width, outputs) = (k.dim(3), counts[0].max(states));
    let fits = states % counts[1] == 0 && outputs % states == 0 && outputs % counts[0] == 0;
    ensure!(
        fits && [q, k, v].iter().all(|x| x.dims()[..2] == [time, batch]) && q.dim(3) == width,
        "the heads don't fit each other"
    );
    let repeated = |x: Tensor, count: usize| RepeatInterleave::new(count / x.dim(2)).axis(2).apply(x);
    let q = reshape_axes(repeated(q, outputs), 2, 1, &[states, outputs / states]);
    let [k, v] = [repeated(k, states), v].map(|x| reshape_axes(x, 3, 0, &[1]));
    let column = |x, count| by_time(x, count).map(|x| reshape_axes(x, 4, 0, &[1]));
    let decay = decay.map(|decay| column(decay, states).map(exp)).transpose()?;
    let beta = beta.map(|beta| column(beta, beta.dim(-1))).transpose()?;

    let shape = [batch, states, width, v.dim(4)];
    expect_shape("past_state", past, &shape)?;
    let first = past.map_or_else(|| filled(&q.info().with_shape(shape), 0.0), |past| converted(past, DataType::F32));
    let results = looped(time, &[first], |now, state| {
        let (k, v) = (row(k, now), row(v, now));
        let decayed = decay.map_or(state[0], |decay| state[0] * row(decay, now));
        let update = beta.map_or(v, |beta| row(beta, now) * (v - matmul(k, decayed)));
        let next = decayed + swapped(k, 2, 3) * update;
        [next, matmul(row(q, now), next)].into_iter().chain(keeps_states.then_some(next)).collect()
    });
    let y = swapped(results[1], 0, 1) * if scale == 0.0 { (width as f64).sqrt().recip() } else { scale };
    let y = converted(reshaped(y, &[batch, time, outputs * shape[3]]), inputs[0].data_type());
    let states = [results[0]].into_iter().chain(results.get(2).map(|&all| swapped(all, 0, 1)));
    Ok([y].into_iter().chain(states.map(|state| converted(state, past.unwrap_or(inputs[0]).data_type()))).collect())
}
