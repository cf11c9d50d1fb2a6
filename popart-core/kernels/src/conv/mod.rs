//! Sliding windows: convolution and its gradients, pooling, unfolding and folding.

pub mod nhwc;
mod planes;
mod runs;
mod spec;
#[cfg(test)]
mod tests;
mod unfolded;

pub use planes::{Fold, Pooling, Unfold, Unpool};
pub use spec::ConvSpec;
pub(crate) use unfolded::Im2col;
pub use unfolded::{Conv, ConvTranspose, ConvWeights};
