//! A decoder's attention, with its rotary positions and its cache.
//!
//! Each row of the batch has its own length, which is data. So the new keys and values are written into the cache at an offset
//! that the device computes, and nothing but the cache's capacity is part of the program.

use super::off::Off;
use super::rotary::{Caches, counted_from};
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
        sliding_window_cache: Off, k_quant_type: Off, v_quant_type: Off, kv_cache_bit_width: Off,
    ] => {
        ensure!(k_scale.is_none() && v_scale.is_none(), "a quantised cache is unsupported");
        ensure!(past_k.is_some() == past_v.is_some(), "the past keys and values must come together");
        ensure!(local_window_size == -1 || (causal && local_window_size > 0), "a window must be causal, and hold a key");
        let [q, k, v] = split(query, key, value, [num_heads, kv_num_heads])?;
        let norm = |x, weight: Option<Tensor>, epsilon: Option<f64>| {
            let norm = Norm { axis: 3, epsilon: epsilon.unwrap_or(qk_norm_epsilon), stash: FLOAT };
            weight.map_or(x, |weight| norm.rms(x, weight, false)[0])
        };
        let (mut q, mut k) = (norm(q, q_norm, q_norm_epsilon), norm(k, k_norm, k_norm_epsilon));
        let step = Step::new(q, last_keys, query_counts)?;
        if do_rotary {
            let (Some(cos), Some(sin)) = (cos, sin) else { bail!("`do_rotary` needs `cos_cache` and `sin_cache`") };
            let (caches, positions) = (Caches::new(cos, sin, rotary_interleaved)?, step.positions(position_ids));
            (q, k) = (caches.rotated(q, positions)?, caches.rotated(k, positions)?);
        }
        let capacity = { at_total }.next_length(past_k.map_or(0, |past| past.dim(2)))?;
        let (keys, values) = (step.cached(past_k, k, capacity)?, step.cached(past_v, v, capacity)?);

        let sight = Sight {
            mask: bias.map(|bias| lengths::<4>("attention_bias", bias).map(|_| fitted(bias, 3, capacity, 0.0))).transpose()?,
            past: 0,
            valid: Some(if causal { step.starts + step.length } else { step.ends }),
            left: (local_window_size > 0).then(|| local_window_size - 1),
            right: causal.then_some(0),
        };
        let sink = sink.or_else(|| (smooth_softmax == 1).then(|| scalar(DataType::F32, 0.0)));
        let scoring = Scoring { scale: Some(scale).filter(|it| *it != 0.0), cap: softcap, precision: None, sink };
        let (y, [_, _, scores, weights]) = attend([q, keys, values], &sight, scoring)?;
        let Some(&shown) = [None, Some(scores), Some(weights)].get(qk_output) else { bail!("`qk_output` must be from 0 to 2") };
        (merged_like(y, query), keys, values, shown.map(|it| converted(it, query.data_type())))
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

/// Where the new tokens go, for each row of the batch.
struct Step {
    /// How many there are, with any padding at their end.
    length: usize,
    /// How many tokens the cache holds before them, and with them.
    starts: Tensor,
    ends: Tensor,
}

impl Step {
    fn new(queries: Tensor, last_keys: Tensor, query_counts: Option<Tensor>) -> Result<Self> {
        let per_row = |name, x| shaped(name, converted(x, DataType::I64), &[queries.dim(0)]);
        let (length, ends) = (queries.dim(2), per_row("seqlens_k", last_keys)? + 1);
        let starts = match query_counts {
            Some(counts) => ends - per_row("query_seqlens", counts)?,
            None => maximum(ends - length, 0),
        };
        Ok(Self { length, starts, ends })
    }

    fn positions(&self, given: Option<Tensor>) -> Tensor {
        given.unwrap_or_else(|| counted_from(self.starts, self.length))
    }

    /// The past, lengthened to `capacity` if it has no room, with the new heads in their place.
    fn cached(&self, past: Option<Tensor>, new: Tensor, capacity: usize) -> Result<Tensor> {
        let past = past.unwrap_or_else(|| sliced(new, 2, 0, 0));
        expect_shape("the past", Some(past), new.info().with_length(2, lengths::<4>("the past", past)?[2]).shape())?;
        ensure!(new.dim(2) <= capacity, "`total_sequence_length` is less than the {} new tokens", new.dim(2));
        Ok(DynamicUpdate::new().axis(2).apply((fitted(past, 2, capacity, 0.0), new, self.starts)))
    }
}
