//! Attention, and the other layers of language models.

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
        let sight = Sight {
            mask: mask.map(|mask| mask.0),
            past: past_k.map_or(0, |past| past.dim(2)),
            valid,
            left: (left_window_size >= 0).then_some(left_window_size),
            right: if is_causal { Some(0) } else { (right_window_size >= 0).then_some(right_window_size) },
        };
        let (y, stages) = attend([queries, keys, values], &sight, scale, softcap, softmax_precision)?;
        let Some(&stage) = stages.get(qk_matmul_output_mode) else { bail!("`qk_matmul_output_mode` must be from 0 to 3") };
        [merged_like(y, q), keys, values, converted(stage, q.data_type())]
    };
    RotaryEmbedding 23 (x, cos: Setting, sin: Setting, positions: Option<Tensor>)
    [interleaved: bool = false, num_heads: usize = 0, rotary_embedding_dim: usize = 0] => {
        let split = heads(x, (num_heads > 0).then_some(num_heads))?;
        let turned = if rotary_embedding_dim == 0 { split.dim(3) } else { rotary_embedding_dim };
        let [cos, sin] = [cos.0, sin.0].map(|table| positions.map_or(table, |positions| Take::new().axis(0).apply((table, positions))));
        let ([_, _, pairs], [_, _, _]) = (lengths("cos_cache", cos)?, lengths("sin_cache", sin)?);
        ensure!(2 * pairs == turned && turned <= split.dim(3), "{} doesn't turn {turned} elements of {}", cos.info(), split.info());
        let [cos, sin] = [cos, sin].map(|table| widened(reshape_axes(table, 1, 0, &[1])));
        let first = in_full_precision(sliced(split, 3, 0, turned), |first| rotated(first, cos, sin, interleaved));
        merged_like(concatenate(&[first, sliced(split, 3, turned, split.dim(3) - turned)], 3), x)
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

/// `[batch, heads, length, width]`, from that or from `[batch, length, heads * width]`.
fn heads(x: Tensor, count: Option<usize>) -> Result<Tensor> {
    match (&x.dims()[..], count) {
        (&[_, heads, _, _], _) if count.is_none_or(|count| count == heads) => Ok(x),
        (&[_, _, width], Some(count @ 1..)) if width % count == 0 => {
            Ok(swapped(reshape_axes(x, 2, 1, &[count, width / count]), 1, 2))
        }
        (_, Some(count)) => bail!("{} doesn't have {count} heads", x.info()),
        _ => bail!("{} needs rank 4, or rank 3 and a number of heads", x.info()),
    }
}

/// Undoes what [`heads`] did to `original`.
fn merged_like(x: Tensor, original: Tensor) -> Tensor {
    let x = converted(x, original.data_type());
    if original.rank() == 3 { reshape_axes(swapped(x, 1, 2), 2, 2, &[x.dim(1) * x.dim(3)]) } else { x }
}

/// Which keys each query sees.
struct Sight {
    mask: Option<Tensor>,
    /// How many keys come before the queries, unless each example has its own number of `valid` keys.
    past: usize,
    valid: Option<Tensor>,
    /// How far back and forward a query sees.
    left: Option<i64>,
    right: Option<i64>,
}

impl Sight {
    /// The first query's position among the keys, for all examples or for each.
    fn position(&self, scores: Tensor) -> Result<Tensor> {
        let valid = self.valid.map(|valid| along(valid, scores, 0)).transpose()?;
        Ok(valid.map_or(Tensor::from(self.past).typed(None), |valid| valid - scores.dim(2)))
    }

    /// What is added to the scores, if anything. It hides the keys beyond `left` and `right` only if those are given.
    fn bias(&self, scores: Tensor, [left, right]: [Option<i64>; 2]) -> Result<Option<Tensor>> {
        let ([_, _, queries, keys], data_type) = (lengths("scores", scores)?, scores.data_type());
        let never = scalar(data_type, f64::NEG_INFINITY);
        let as_bias = |mask: Tensor| match mask.data_type() {
            DataType::Bool => select(mask, scalar(data_type, 0.0), never),
            _ => converted(mask, data_type),
        };
        let lengthened = |bias: Tensor| match bias.dims().last() {
            Some(&length) if length < keys => fitted(bias, bias.rank() - 1, keys, f64::NEG_INFINITY),
            _ => bias,
        };
        let mask = self.mask.map(as_bias).map(lengthened);
        // A causal mask hides the padding already.
        let valid = self.valid.filter(|_| self.right != Some(0)).map(|valid| along(valid, scores, 0)).transpose()?;
        let key = iota(DataType::I64, keys, 0);
        let ahead = key - (iota(DataType::I64, queries, 1) + self.position(scores)?);
        let limits = [
            valid.map(|valid| less(key, valid)),
            left.map(|left| greater_equal(ahead, -left)),
            right.map(|right| less_equal(ahead, right)),
        ];
        Ok(limits.into_iter().flatten().reduce(bitwise_and).map(as_bias).into_iter().chain(mask).reduce(add))
    }
}

/// The result, and the scores at first, capped, biased and as probabilities.
fn attend(
    inputs: [Tensor; 3],
    sight: &Sight,
    scale: Option<f64>,
    cap: f64,
    precision: Option<Code>,
) -> Result<(Tensor, [Tensor; 4])> {
    let q = widened(inputs[0]);
    let [k, v] = [inputs[1], inputs[2]].map(|x| converted(x, q.data_type()));
    let ([batch, heads, queries, width], [_, groups, _, _]) = (lengths("Q", q)?, lengths("K", k)?);
    let are_shared = heads.checked_rem(groups) == Some(0) && v.dim(1) == groups;
    ensure!(are_shared, "{heads} heads can't share {} and {}", k.info(), v.info());
    // The queries that share a head of keys are rows of one matrix.
    let by_group = |left: Tensor, right| {
        let product = matmul(reshape_axes(left, 1, 2, &[groups, heads / groups * queries]), right);
        reshaped(product, &[batch, heads, queries, product.dim(3)])
    };
    let raw = by_group(q, swapped(k, 2, 3)) * scale.unwrap_or((width as f64).sqrt().recip());
    let capped = if cap > 0.0 { tanh(raw / cap) * cap } else { raw };
    let weigh =
        |scores| converted(softmax(converted(scores, precision.map_or(q.data_type(), |code| code.0))), q.data_type());
    let bias = sight.bias(raw, [sight.left, sight.right])?;
    let (biased, probabilities) = match bias {
        None => (capped, weigh(capped)),
        Some(bias) => {
            let largest = reduced(bias, Reduction::Max, bias.rank().checked_sub(1).as_slice());
            let is_blind = equal(largest, f64::NEG_INFINITY);
            (capped + bias, select(is_blind, 0, weigh(capped + select(is_blind, 0, bias))))
        }
    };
    ensure!(biased.dims() == raw.dims(), "`attn_mask` doesn't broadcast to the scores, {}", raw.info());
    // The usual case is an op that devices fuse, and that needs no mask to be causal. Stages that no output names are pruned.
    let y = if cap <= 0.0 && precision.is_none_or(|code| code.0 == q.data_type()) {
        let has_offset = sight.past > 0 || sight.valid.is_some() || sight.right != Some(0);
        let position = sight.position(raw)?;
        // A window that reaches right is a causal one that starts later.
        let right = sight.right.map(|right| right.min(k.dim(2) as i64 + queries as i64));
        let offset = right.filter(|_| has_offset).map(|right| position + right);
        let window = sight.left.zip(right).map(|(left, right)| left.saturating_add(right + 1) as usize);
        let attention = Attention::new().causal(right.is_some()).window(window).scale(scale);
        attention.with_offsets((q, k, v, sight.bias(raw, [sight.left.filter(|_| window.is_none()), None])?, offset))
    } else {
        by_group(probabilities, v)
    };
    Ok((y, [raw, capped, biased, probabilities]))
}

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
