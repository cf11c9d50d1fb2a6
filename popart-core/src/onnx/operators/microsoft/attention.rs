//! Attention for encoders and older decoders, with or without its input's projection.

use super::caches::written;
use super::off::Off;
use super::products::scaled;
use crate::onnx::operators::attention::{Scoring, Sight, after, attend, heads, merged_like};
use crate::onnx::operators::prelude::*;
use crate::onnx::operators::quantization::integer_product;
use crate::ops::recurrence::{joined, picked};

operators! {
    // The rotary width means nothing without `do_rotary`, nor the past's length without a shared buffer.
    Attention 1 (
        x, weights, bias: Option<Tensor>, mask: Option<Setting>, past: Option<Tensor>, attention_bias: Option<Tensor>,
        past_length: Option<Setting>
    ) [
        num_heads: usize, unidirectional: bool = false, scale: f64 = 0.0, mask_filter_value: f64 = -1e4,
        qkv_hidden_sizes: Option<Vec<usize>>, do_rotary: Off, rotary_embedding_dim: i64 = 0, past_present_share_buffer: Off,
    ] => {
        let layer = Layer { num_heads, unidirectional, scale, mask_filter_value, mask, attention_bias };
        layer.attend_to_itself(plus(matmul(x, weights), bias), qkv_hidden_sizes, past)?
    };
    QAttention 1 (
        x, weights: Quantized, bias, x_scale: Setting, weight_scale: Setting, mask: Option<Setting>,
        x_zero: Option<Tensor>, weight_zero: Option<Tensor>, past: Option<Tensor>
    ) [
        num_heads: usize, unidirectional: bool = false, scale: f64 = 0.0, mask_filter_value: f64 = -1e4,
        do_rotary: Off, past_present_share_buffer: Off,
    ] => {
        let product = scaled(integer_product((x, x_zero), (weights.0, weight_zero))?, x_scale.0, weight_scale.0);
        let layer = Layer { num_heads, unidirectional, scale, mask_filter_value, mask, attention_bias: None };
        layer.attend_to_itself(converted(product, bias.data_type()) + bias, None, past)?
    };
    MultiHeadAttention 1 (
        node: Node, q, k: Option<Tensor>, v: Option<Tensor>, bias: Option<Tensor>, mask: Option<Setting>, attention_bias: Option<Tensor>,
        past_k: Option<Tensor>, past_v: Option<Tensor>, past_length: Option<Setting>, beams: Option<Setting>
    ) [num_heads: usize, unidirectional: bool = false, scale: f64 = 0.0, mask_filter_value: f64 = -1e4] => {
        ensure!(past_k.is_some() == past_v.is_some(), "the past keys and values must come together");
        let (Some(k), Some(v)) = (k, v) else { bail!("`key` and `value` must be inputs of their own, and not packed") };
        let layer = Layer { num_heads, unidirectional, scale, mask_filter_value, mask, attention_bias };
        let inputs = with_biases([q, k, v], bias)?;
        match (past_k.zip(past_v), past_length) {
            (Some(past), Some(length)) => {
                ensure!(!node.wants(3), "the scores can't be an output together with `past_sequence_length`");
                layer.attend_in_place(inputs, past, length.0, beams.map(|it| it.0))?.to_vec()
            }
            (past, _) => {
                ensure!(beams.is_none(), "`cache_indirection` needs a past and its length");
                layer.attend_after(inputs, past)?.to_vec()
            }
        }
    };
}

/// What the three ops share.
struct Layer {
    num_heads: usize,
    unidirectional: bool,
    /// 0 is the usual one.
    scale: f64,
    /// What is added to the score of a key that `mask` hides.
    mask_filter_value: f64,
    mask: Option<Setting>,
    attention_bias: Option<Tensor>,
}

impl Layer {
    /// The result and the present, from queries, keys and values that lie side by side. A cache stacks its keys and values.
    fn attend_to_itself(&self, all: Tensor, widths: Option<Vec<usize>>, past: Option<Tensor>) -> Result<[Tensor; 2]> {
        let [_, _, width] = lengths("input", all)?;
        let widths = widths.filter(|it| !it.is_empty()).unwrap_or_else(|| vec![width / 3; 3]);
        let Ok(widths) = widths.try_into() else { bail!("`qkv_hidden_sizes` must have three numbers") };
        ensure!(past.is_none_or(|it| it.rank() == 5 && it.dim(0) == 2), "`past` must be a stack of keys and values");
        let past = past.map(|past| (picked(past, 0, 0), picked(past, 0, 1)));
        let [y, keys, values, _] = self.attend_after(side_by_side(all, widths)?, past)?;
        // Keys and values of different widths can't be stacked, and such a node has no present.
        Ok([y, joined([keys, if values.dims() == keys.dims() { values } else { keys }], 0)])
    }

    /// The result, all the keys, all the values and the scores, for a past that grows.
    fn attend_after(&self, [q, k, v]: [Tensor; 3], past: Option<(Tensor, Tensor)>) -> Result<[Tensor; 4]> {
        let (k, v) = self.new_heads([q, k, v])?;
        let (k, v) = past.map_or((k, v), |past| (concatenate(&[past.0, k], 2), concatenate(&[past.1, v], 2)));
        let [y, scores] = self.attend([q, k, v], after(past.map(|past| past.0)), None)?;
        Ok([y, k, v, converted(maximum(scores, f32::MIN), q.data_type())])
    }

    /// The result, all the keys and all the values, for a past that has room after its `length` tokens.
    fn attend_in_place(
        &self,
        [q, k, v]: [Tensor; 3],
        past: (Tensor, Tensor),
        length: Tensor,
        beams: Option<Tensor>,
    ) -> Result<[Tensor; 3]> {
        let ((k, v), [_, _, capacity, _]) = (self.new_heads([q, k, v])?, lengths("past_key", past.0)?);
        let length = shaped("past_sequence_length", converted(length, DataType::I64), &[])?;
        let (keys, values) = (written(Some(past.0), k, length, capacity)?, written(Some(past.1), v, length, capacity)?);
        let seen = |cache| beams.map_or(Ok(cache), |beams| along_beams(cache, beams, length));
        let [y, _] = self.attend([q, seen(keys)?, seen(values)?], Some(length), Some(length + k.dim(2)))?;
        Ok([y, keys, values])
    }

    fn new_heads(&self, [q, k, v]: [Tensor; 3]) -> Result<(Tensor, Tensor)> {
        let ([_, queries, _], k) = (lengths("query", q)?, heads(k, Some(self.num_heads))?);
        // onnxruntime's kernels disagree on how they would line up.
        ensure!(
            !self.unidirectional || [1, k.dim(2)].contains(&queries),
            "`unidirectional` needs a key for each query"
        );
        Ok((k, heads(v, Some(self.num_heads))?))
    }

    /// The result and the scores. `first` and `valid` are as in a [`Sight`].
    fn attend(&self, [q, k, v]: [Tensor; 3], first: Option<Tensor>, valid: Option<Tensor>) -> Result<[Tensor; 2]> {
        let [batch, queries, _] = lengths("query", q)?;
        // A mask needn't cover the spare room.
        let to_all_keys =
            |x: Tensor| if valid.is_some() && x.rank() > 1 { fitted(x, x.rank() - 1, k.dim(2), 0.0) } else { x };
        let is_seen = self.mask.map(|mask| seen_keys(to_all_keys(mask.0), [batch, queries, k.dim(2)])).transpose()?;
        let filter = is_seen.map(|it| select(it, 0, scalar(widened(q).data_type(), self.mask_filter_value)));
        let mask = filter.into_iter().chain(self.attention_bias.map(widened).map(to_all_keys)).reduce(add);
        let sight = Sight { mask, first, valid, left: None, right: (self.unidirectional && queries > 1).then_some(0) };
        let scoring = Scoring { scale: Some(self.scale).filter(|it| *it != 0.0), ..Scoring::default() };
        let (y, [_, _, scores, _]) = attend([heads(q, Some(self.num_heads))?, k, v], &sight, scoring)?;
        Ok([merged_like(y, q), scores])
    }
}

/// A beam search's cache, with each of the first `length` tokens taken from the beam that `beams` names for it.
fn along_beams(cache: Tensor, beams: Tensor, length: Tensor) -> Result<Tensor> {
    let ([searches, width, _], [_, heads, capacity, depth]) =
        (lengths("cache_indirection", beams)?, lengths("past", cache)?);
    let beams = shaped("cache_indirection", converted(beams, DataType::I64), &[searches, width, 1, capacity, 1])?;
    let beams = select(less(iota(DataType::I64, capacity, 1), length), beams, iota(DataType::I64, width, 3));
    let by_search = shaped("past", cache, &[searches, width, heads, capacity, depth])?;
    Ok(reshaped(gather_elements(by_search, broadcasted(beams, &by_search.dims()), 1, false), &cache.dims()))
}

/// The last axis, cut into three.
fn side_by_side(all: Tensor, widths: [usize; 3]) -> Result<[Tensor; 3]> {
    let (last, total) = (at_least_rank(all, 1)?.len() - 1, widths.into_iter().try_fold(0, usize::checked_add));
    ensure!(total == Some(all.dim(-1)), "{} doesn't hold queries, keys and values of {widths:?}", all.info());
    Ok([0, 1, 2].map(|part| sliced(all, last, widths[..part].iter().sum(), widths[part])))
}

/// Keys and values that are in heads already come from a cache, and have had their biases.
fn with_biases(inputs: [Tensor; 3], bias: Option<Tensor>) -> Result<[Tensor; 3]> {
    let Some(bias) = bias else { return Ok(inputs) };
    let width = |x: Tensor| if x.rank() == 4 { x.dim(1) * x.dim(3) } else { x.dim(-1) };
    let biases = side_by_side(bias, inputs.map(width))?;
    Ok([0, 1, 2].map(|at| if inputs[at].rank() == 4 { inputs[at] } else { inputs[at] + biases[at] }))
}

/// Whether a mask shows each key, in a shape that broadcasts to the scores.
fn seen_keys(mask: Tensor, [batch, queries, keys]: [usize; 3]) -> Result<Tensor> {
    let key = || iota(mask.data_type(), keys, 0);
    let bounds = |part: usize| reshaped(sliced(mask, 0, part * batch, batch), &[batch, 1, 1, 1]);
    Ok(match mask.dims()[..] {
        // Each row's end, which the longer form follows with offsets for a GPU's kernels.
        [count] if count == batch || count == 3 * batch + 2 => less(key(), bounds(0)),
        [count] if count == 2 * batch => less(key(), bounds(0)) & greater_equal(key(), bounds(1)),
        // One column stands for all, and so changes no row's weights.
        [rows, columns] if [1, batch].contains(&rows) && [1, keys].contains(&columns) => {
            broadcasted(reshaped(greater(mask, 0), &[rows, 1, 1, columns]), &[rows, 1, 1, keys])
        }
        [_, _, _] if *mask.dims() == [batch, queries, keys] => reshape_axes(greater(mask, 0), 1, 0, &[1]),
        _ => bail!("the mask is {}, which doesn't fit {batch} rows of {queries} queries and {keys} keys", mask.info()),
    })
}
