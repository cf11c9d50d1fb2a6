//! A decoder's attention, with its rotary positions and its cache.
//!
//! Each row of the batch has its own length, which is data. So the new keys and values are written into the cache at an offset
//! that the device computes, and nothing but the cache's capacity is part of the program.

use super::caches::{Coding, Scaling, Sliding, runs, written};
use super::rotary::{Angles, counted_from};
use crate::onnx::operators::attention::{Scoring, Sight, attend, heads, merged_like};
use crate::onnx::operators::normalization::{FLOAT, Norm};
use crate::onnx::operators::prelude::*;

operators! {
    GroupQueryAttention 1 (
        query, key: Option<Tensor>, value: Option<Tensor>, past_k: Option<Tensor>, past_v: Option<Tensor>, last_keys,
        at_total: Node, total: Setting, cos: Option<Setting>, sin: Option<Setting>, position_ids: Option<Tensor>,
        bias: Option<Tensor>, sink: Option<Tensor>, k_scale: Option<Setting>, v_scale: Option<Setting>,
        q_norm: Option<Tensor>, k_norm: Option<Tensor>, query_counts: Option<Tensor>
    ) [
        num_heads: usize, kv_num_heads: usize, causal: bool = true, local_window_size: i64 = -1, scale: f64 = 0.0,
        softcap: f64 = 0.0, smooth_softmax: i64 = -1, do_rotary: bool = false, rotary_interleaved: bool = false,
        qk_norm_epsilon: f64 = 1e-6, q_norm_epsilon: Option<f64>, k_norm_epsilon: Option<f64>, qk_output: usize = 0,
        sliding_window_cache: bool = false, kv_cache_bit_width: usize = 0,
        k_quant_type: Scaling = Scaling::None, v_quant_type: Scaling = Scaling::None,
    ] => {
        ensure!(past_k.is_some() == past_v.is_some(), "the past keys and values must come together");
        ensure!(local_window_size == -1 || (causal && local_window_size > 0), "a window must be causal, and hold a key");
        let [q, k, v] = split(query, key, value, [num_heads, kv_num_heads])?;
        let norm = |x, weight: Option<Tensor>, epsilon: Option<f64>| {
            let norm = Norm { axis: 3, epsilon: epsilon.unwrap_or(qk_norm_epsilon), stash: FLOAT };
            weight.map_or(x, |weight| norm.rms(x, weight, false)[0])
        };
        let (mut q, mut k) = (norm(q, q_norm, q_norm_epsilon), norm(k, k_norm, k_norm_epsilon));
        let mut step = Step::new(q, last_keys, query_counts)?;
        if do_rotary {
            let (Some(cos), Some(sin)) = (cos, sin) else { bail!("`do_rotary` needs `cos_cache` and `sin_cache`") };
            let angles = Angles::new(cos, sin, rotary_interleaved)?;
            let positions = match position_ids {
                Some(ids) if query_counts.is_none() => given_positions(ids, total.0)?,
                ids => ids.unwrap_or_else(|| counted_from(step.starts, q.dim(2))),
            };
            (q, k) = (angles.rotated(q, positions)?, angles.rotated(k, positions)?);
        }

        let held = past_k.map_or(Ok(0), |past| lengths::<4>("past_key", past).map(|shape| shape[2]))?;
        let window = usize::try_from(local_window_size).ok();
        if sliding_window_cache {
            let Some(window) = window.filter(|it| *it <= held) else { bail!("a sliding cache must hold `local_window_size` keys") };
            step.slide(Sliding { capacity: held, window });
        }
        let capacity = if sliding_window_cache { held + q.dim(2) } else { { at_total }.next_length(held)? };
        let cached = |past, new, scaling, scale| step.cached(past, new, capacity, Coding::of(new, scaling, scale, kv_cache_bit_width)?);
        let ([keys, present_k], [values, present_v]) = (cached(past_k, k, k_quant_type, k_scale)?, cached(past_v, v, v_quant_type, v_scale)?);

        let sight = Sight {
            mask: bias.map(|bias| step.for_keys(bias, capacity)).transpose()?,
            first: Some(step.starts),
            // A causal mask hides the padding from a lone query.
            valid: (!causal || q.dim(2) > 1 || query_counts.is_some()).then_some(step.ends),
            left: (local_window_size > 0).then(|| local_window_size - 1),
            right: causal.then_some(0),
        };
        let sink = sink.or_else(|| (smooth_softmax == 1).then(|| scalar(DataType::F32, 0.0)));
        let scoring = Scoring { scale: Some(scale).filter(|it| *it != 0.0), cap: softcap, precision: None, sink };
        let (y, [_, _, scores, weights]) = attend([q, keys, values], &sight, scoring)?;
        let shown = match qk_output {
            0 => None,
            1 => Some(select(equal(scores, f64::NEG_INFINITY), 0, scores)),
            2 => Some(weights),
            _ => bail!("`qk_output` is {qk_output}, but must be from 0 to 2"),
        };
        (merged_like(y, query), present_k, present_v, shown.map(|it| converted(it, query.data_type())))
    };
}

/// The heads of the queries, keys and values. Without inputs of their own, the last two follow the first.
fn split(query: Tensor, key: Option<Tensor>, value: Option<Tensor>, [own, shared]: [usize; 2]) -> Result<[Tensor; 3]> {
    lengths::<3>("query", query)?;
    match (key, value) {
        (Some(key), Some(value)) => {
            Ok([heads(query, Some(own))?, heads(key, Some(shared))?, heads(value, Some(shared))?])
        }
        (None, None) => {
            let all = heads(query, Some(own.saturating_add(shared.saturating_mul(2))))?;
            Ok([(0, own), (own, shared), (own + shared, shared)].map(|(first, count)| sliced(all, 1, first, count)))
        }
        _ => bail!("`key` and `value` must come together"),
    }
}

/// A first prompt counts on from the first id, whatever the others are.
fn given_positions(ids: Tensor, total: Tensor) -> Result<Tensor> {
    let ([_, length], total) = (lengths("position_ids", ids)?, shaped("total_sequence_length", total, &[])?);
    let counted = counted_from(sliced(flatten(ids), 0, 0, 1), length);
    Ok(select(equal(total, length), counted, converted(ids, DataType::I64)))
}

/// Where in the cache the new tokens go, for each row of the batch.
struct Step {
    starts: Tensor,
    /// Any tokens from here on are padding.
    ends: Tensor,
    /// If the cache slides, how many tokens it had dropped before this step.
    sliding: Option<(Sliding, Tensor)>,
}

impl Step {
    fn new(queries: Tensor, last_keys: Tensor, query_counts: Option<Tensor>) -> Result<Self> {
        let per_row = |name, x| shaped(name, converted(x, DataType::I64), &[queries.dim(0)]);
        let ends = per_row("seqlens_k", last_keys)? + 1;
        let starts = match query_counts {
            Some(counts) => ends - per_row("query_seqlens", counts)?,
            None => maximum(ends - queries.dim(2), 0),
        };
        Ok(Self { starts, ends, sliding: None })
    }

    fn slide(&mut self, cache: Sliding) {
        let dropped = cache.dropped(self.starts);
        *self = Self { starts: self.starts - dropped, ends: self.ends - dropped, sliding: Some((cache, dropped)) };
    }

    /// The `capacity` keys or values that are attended to, and the present.
    fn cached(
        &self,
        past: Option<Tensor>,
        new: Tensor,
        capacity: usize,
        coding: Option<Coding>,
    ) -> Result<[Tensor; 2]> {
        let all = written(past, coding.map_or(new, |it| it.encoded(new)), self.starts, capacity)?;
        let kept = |(cache, dropped): (Sliding, Tensor)| {
            runs(all, 2, cache.dropped(self.ends + dropped) - dropped, cache.capacity)
        };
        Ok([coding.map_or(all, |it| it.decoded(all)), self.sliding.map_or(all, kept)])
    }

    /// A bias with a column for each token so far, as one for each of `capacity` keys.
    fn for_keys(&self, bias: Tensor, capacity: usize) -> Result<Tensor> {
        lengths::<4>("attention_bias", bias)?;
        Ok(self.sliding.map_or_else(|| fitted(bias, 3, capacity, 0.0), |(_, dropped)| runs(bias, 3, dropped, capacity)))
    }
}
