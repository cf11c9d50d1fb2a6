//! The rewrites that any device can use. Each stays within the documented error of what it replaces, for every input.

mod activations;
mod attention;
mod batch_norm;
mod joins;
mod norms;
mod products;
mod quantization;
mod transposes;
mod windows;

use super::graph::Rewrite;
use crate::passes::BuiltIn;
pub use products::{before_rounding, before_widening};
pub use quantization::Quantize;

/// In the order in which they are tried.
pub const REWRITES: &[Rewrite] = &[
    (BuiltIn::Attention, attention::attention),
    (BuiltIn::KeepQuantized, quantization::requantize),
    (BuiltIn::KeepQuantized, quantization::max_pool),
    (BuiltIn::QuantizedWeights, quantization::look_up),
    (BuiltIn::MulAdd, quantization::mul_add),
    (BuiltIn::HalfWeights, products::half_weights),
    (BuiltIn::MixedPrecision, products::mixed_precision),
    (BuiltIn::SinkTransposes, products::transposed_product),
    (BuiltIn::SinkTransposes, transposes::gather),
    (BuiltIn::SinkTransposes, transposes::lines),
    (BuiltIn::SimplerWindows, windows::global_pool),
    (BuiltIn::SimplerWindows, windows::separable_pool),
    (BuiltIn::SimplerWindows, windows::polyphase),
    (BuiltIn::FoldedBatchNorm, batch_norm::fold),
    (BuiltIn::JoinedProducts, joins::join),
    (BuiltIn::Gelu, activations::gelu),
    (BuiltIn::LeakyRelu, activations::leaky_relu),
    (BuiltIn::Powers, activations::power),
    (BuiltIn::Norms, norms::norm),
    (BuiltIn::Norms, norms::deviation),
    (BuiltIn::Softmax, norms::softmax),
];
