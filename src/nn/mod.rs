//! Layers with PyTorch's weight names, layouts, defaults and initial values, so that a `state_dict` loads as it is.
//!
//! Each is a graph function that takes its input sizes and its element type from the tensor. `as "…"` names its weights.
//!
//! ```
//! use popart::prelude::*;
//!
//! graph! {
//!     fn classify(x: f32[batch, 64]) -> f32[batch, 10] {
//!         let hidden = relu(nn::linear(x, 128) as "hidden");
//!         nn::linear(hidden, 10, bias = false) as "head"
//!     }
//! }
//!
//! let mut session = InferenceSession::new(classify::model(), &Device::cpu())?;
//! assert!(session.read_weights()?.names().eq(["head.weight", "hidden.bias", "hidden.weight"]));
//! # Ok::<(), popart::Error>(())
//! ```

mod attention;
mod common;
mod convolutions;
mod dense;
mod norms;
mod recurrent;
mod transformers;

pub use attention::multihead_attention;
pub use convolutions::{conv_transpose1d, conv_transpose2d, conv_transpose3d, conv1d, conv2d, conv3d};
pub use dense::{embedding, linear};
pub use norms::{batch_norm, group_norm, layer_norm, rms_norm};
pub use recurrent::{gru, lstm, rnn};
pub use transformers::{transformer_decoder_layer, transformer_encoder_layer};
