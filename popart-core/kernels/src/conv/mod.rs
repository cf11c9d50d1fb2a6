//! Sliding windows: convolution and its gradients, pooling, unfolding and folding.

mod geometry;
mod im2col;
mod nchw;
pub mod nhwc;
mod spec;
#[cfg(test)]
mod tests;

pub(crate) use im2col::Im2col;
pub use im2col::{Conv, ConvTranspose, ConvWeights};
pub use nchw::{Fold, Pooling, Unfold, Unpool};
pub use spec::ConvSpec;
