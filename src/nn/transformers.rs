//! The layers of a transformer's encoder and decoder.

use super::attention::multihead_attention;
use super::dense::linear;
use super::norms::layer_norm;
use crate::{Tensor, graph, ops};

graph! {
    /// Self-attention and a feed-forward network, each with a residual sum and a norm. PyTorch's `TransformerEncoderLayer`.
    ///
    /// Its parts are `self_attn`, `linear1`, `linear2`, `norm1` and `norm2`. The layout, the masks and `cache` are those of
    /// [`multihead_attention()`].
    #[track_caller]
    pub fn transformer_encoder_layer<T: Float>(
        x: T[first, second, width],
        heads: usize,
        dim_feedforward: usize = 2048,
        dropout: f64 = 0.1,
        activation: fn(Tensor) -> Tensor = ops::relu,
        layer_norm_eps: f64 = 1e-5,
        batch_first: bool = false,
        norm_first: bool = false,
        bias: bool = true,
        src_mask: Option<Tensor> = None,
        src_key_padding_mask: Option<Tensor> = None,
        causal: bool = false,
        cache: Option<usize> = None,
    ) -> T[first, second, width] {
        let block = Block { dropout, layer_norm_eps, norm_first, bias };
        let x = block.around(x, "norm1", |x| {
            multihead_attention(
                x, heads, attn_mask = src_mask, key_padding_mask = src_key_padding_mask, causal = causal, cache = cache,
                dropout = dropout, bias = bias, batch_first = batch_first,
            ) as "self_attn"
        });
        block.around(x, "norm2", |x| block.feed_forward(x, dim_feedforward, activation))
    }

    /// As [`transformer_encoder_layer()`], with attention to `memory` in between. PyTorch's `TransformerDecoderLayer`.
    ///
    /// It has the further parts `multihead_attn` and `norm3`. `causal` and `cache` are for its self-attention.
    #[track_caller]
    pub fn transformer_decoder_layer<T: Float>(
        x: T[first, second, width],
        memory: T[_, _, width],
        heads: usize,
        dim_feedforward: usize = 2048,
        dropout: f64 = 0.1,
        activation: fn(Tensor) -> Tensor = ops::relu,
        layer_norm_eps: f64 = 1e-5,
        batch_first: bool = false,
        norm_first: bool = false,
        bias: bool = true,
        tgt_mask: Option<Tensor> = None,
        memory_mask: Option<Tensor> = None,
        tgt_key_padding_mask: Option<Tensor> = None,
        memory_key_padding_mask: Option<Tensor> = None,
        causal: bool = false,
        cache: Option<usize> = None,
    ) -> T[first, second, width] {
        let block = Block { dropout, layer_norm_eps, norm_first, bias };
        let x = block.around(x, "norm1", |x| {
            multihead_attention(
                x, heads, attn_mask = tgt_mask, key_padding_mask = tgt_key_padding_mask, causal = causal, cache = cache,
                dropout = dropout, bias = bias, batch_first = batch_first,
            ) as "self_attn"
        });
        let x = block.around(x, "norm2", |x| {
            multihead_attention(
                x, heads, key = memory, attn_mask = memory_mask, key_padding_mask = memory_key_padding_mask,
                dropout = dropout, bias = bias, batch_first = batch_first,
            ) as "multihead_attn"
        });
        block.around(x, "norm3", |x| block.feed_forward(x, dim_feedforward, activation))
    }

    impl Block {
        /// Adds a branch's result to `x`, with the norm of this name before the branch or after the sum.
        fn around(&self, x: Tensor, norm: &str, branch: impl FnOnce(Tensor) -> Tensor) -> Tensor {
            let normed = |x| layer_norm(x, eps = self.layer_norm_eps, bias = self.bias) as "{norm}";
            if self.norm_first {
                x + ops::dropout(branch(normed(x)), self.dropout)
            } else {
                normed(x + ops::dropout(branch(x), self.dropout))
            }
        }

        fn feed_forward(&self, x: Tensor, hidden: usize, activation: fn(Tensor) -> Tensor) -> Tensor {
            let wide = activation(linear(x, hidden, bias = self.bias) as "linear1");
            linear(ops::dropout(wide, self.dropout), x.dim(-1), bias = self.bias) as "linear2"
        }
    }
}

/// The settings that a layer's residual branches share.
struct Block {
    dropout: f64,
    layer_norm_eps: f64,
    norm_first: bool,
    bias: bool,
}
