//! Multi-head attention.

use super::common::require;
use super::dense::linear;
use crate::ops::{self, reshape, select, swapaxes, transpose};
use crate::{DataType, Init, Tensor, graph, init};

graph! {
    /// Attention of `query` to itself, or to `key` and `value`. PyTorch's `MultiheadAttention`, without its second result.
    ///
    /// Tensors are `[positions, batch, width]`, or with `batch_first` `[batch, positions, width]`. `value` defaults to `key`. The
    /// weights are `in_proj_weight`, `in_proj_bias`, `out_proj.weight` and `out_proj.bias`. If the widths differ, the first is
    /// `q_proj_weight`, `k_proj_weight` and `v_proj_weight`.
    ///
    /// A mask is either added to the scores, or a `bool` that is true where a key is **hidden**. `attn_mask` is `[queries, keys]`
    /// or `[batch * heads, queries, keys]`, and `key_padding_mask` is `[batch, keys]`. `causal` needs no mask.
    ///
    /// `cache` gives causal self-attention room for that many positions in `state`. Each call then takes only the new positions,
    /// with their own `key_padding_mask`, and sees those of the earlier calls too.
    #[track_caller]
    pub fn multihead_attention<T: Float>(
        query: T[first, second, width],
        heads: usize,
        key: Option<T[_, _, _]> = None,
        value: Option<T[_, _, _]> = None,
        attn_mask: Option<Tensor> = None,
        key_padding_mask: Option<Tensor> = None,
        causal: bool = false,
        cache: Option<usize> = None,
        dropout: f64 = 0.0,
        bias: bool = true,
        batch_first: bool = false,
    ) -> T[first, second, width] {
        require!(heads > 0 && width.is_multiple_of(heads), "a width of {width} can't be shared between {heads} heads");
        require!(key.is_some() || value.is_none(), "`value` needs a `key`");
        require!(cache.is_none() || causal && key.is_none(), "`cache` is for self-attention with `causal = true`");

        let (time, batch) = if batch_first { (1, 0) } else { (0, 1) };
        let split = |x: Tensor| transpose(reshape(x, [x.dim(0), x.dim(1), heads, width / heads]), axes = [batch, 2, time, 3]);
        let [query, mut key, mut value] = projected(query, key.zip(value.or(key)), bias).map(split);
        require!(key.dim(0) == query.dim(0), "`query` has a batch of {}, and `key` of {}", query.dim(0), key.dim(0));

        let (mut padding, mut offset) = (key_padding_mask.map(|mask| for_keys(mask, key)), None);
        if let Some(room) = cache {
            let (keys, values, hidden, start) = remembered(key, value, padding, room) as "cache";
            (key, value, padding, offset) = (keys, values, Some(hidden), Some(start));
        }
        let masks = [attn_mask.map(|mask| for_pairs(mask, query, key)), padding.map(|mask| mask[.., None, None])];
        let mask = masks.into_iter().flatten().reduce(|a, b| a + b);
        let mixed = ops::attention(query, key, value, mask, offset, causal = causal, dropout = dropout);

        let mixed = if batch_first { swapaxes(mixed, 1, 2) } else { transpose(mixed, axes = [2, 0, 1, 3]) };
        projected_back(reshape(mixed, [first, second, width]), bias) as "out_proj"
    }

    /// The queries, keys and values.
    fn projected(query: T[_, _, width], others: Option<(Tensor, Tensor)>, bias: bool) -> [Tensor; 3] {
        let (key, value) = others.unwrap_or((query, query));
        let third = |part: usize| part * width..(part + 1) * width;
        let bias = bias.then(|| {
            var in_proj_bias: T[3 * width] = init::zeros();
            in_proj_bias
        });
        let weights = if key.dim(-1) == width && value.dim(-1) == width {
            var in_proj_weight: T[3 * width, width] = xavier(width, 3 * width);
            if others.is_none() {
                let all = biased(query @ transpose(in_proj_weight), bias);
                return [0, 1, 2].map(|part| all[..., third(part)]);
            }
            [0, 1, 2].map(|part| in_proj_weight[third(part)])
        } else {
            var q_proj_weight: T[width, width] = xavier(width, width);
            var k_proj_weight: T[width, key.dim(-1)] = xavier(key.dim(-1), width);
            var v_proj_weight: T[width, value.dim(-1)] = xavier(value.dim(-1), width);
            [q_proj_weight, k_proj_weight, v_proj_weight]
        };
        let inputs = [query, key, value];
        [0, 1, 2].map(|part| biased(inputs[part] @ transpose(weights[part]), bias.map(|bias: Tensor| bias[third(part)])))
    }

    /// A linear layer whose bias starts at zero.
    fn projected_back(x: T[..lead, width], bias: bool) -> T[..lead, width] {
        let bias = bias.then(|| {
            var bias: T[width] = init::zeros();
            bias
        });
        biased(linear(x, width, bias = false), bias)
    }

    /// Adds these positions to the cache. It gives all that the cache holds, and where they start in it.
    fn remembered(
        key: T[batch, heads, n, depth], value: T[batch, heads, n, depth], mask: Option<T[batch, n]>, room: usize,
    ) -> (T[batch, heads, room, depth], T[batch, heads, room, depth], T[batch, room], i64[]) {
        require!(n <= room, "the cache has room for {room} positions, but is given {n}");
        state keys: T[batch, heads, room, depth] = init::zeros();
        state values: T[batch, heads, room, depth] = init::zeros();
        state padding: T[batch, room] = init::zeros();
        state filled: i64[] = init::zeros();
        let start = filled;
        keys[.., .., start..start + n] = key;
        values[.., .., start..start + n] = value;
        if let Some(mask) = mask {
            padding[.., start..start + n] = mask;
        }
        filled += n;
        (keys, values, padding, start)
    }

    /// What a `key_padding_mask` adds to the scores.
    fn for_keys(mask: Tensor, key: T[batch, _, keys, _]) -> Tensor {
        let fits = mask.shape() == [batch, keys];
        require!(fits, "`key_padding_mask` is {}, but the batch is {batch} and there are {keys} keys", mask.info());
        additive(mask, T)
    }

    /// What an `attn_mask` adds to the scores.
    fn for_pairs(mask: Tensor, query: T[batch, heads, queries, _], key: T[_, _, keys, _]) -> Tensor {
        let (shared, each) = ([queries, keys], [batch * heads, queries, keys]);
        let fits = mask.shape() == shared || mask.shape() == each;
        require!(fits, "`attn_mask` is {}, but must be {shared:?} or {each:?}", mask.info());
        additive(if mask.rank() == 3 { reshape(mask, [batch, heads, queries, keys]) } else { mask }, T)
    }

    fn additive(mask: Tensor, dtype: DataType) -> Tensor {
        let given = mask.data_type();
        require!(given == DataType::Bool || given.is_float(), "a mask is {}, but must be of bools or floats", mask.info());
        ops::cast(if given == DataType::Bool { select(mask, f32::NEG_INFINITY, 0.0) } else { mask }, dtype)
    }
}

fn xavier(inputs: usize, outputs: usize) -> Init {
    init::xavier_uniform().fans(inputs, outputs)
}

fn biased(y: Tensor, bias: Option<Tensor>) -> Tensor {
    bias.map_or(y, |bias| y + bias)
}
