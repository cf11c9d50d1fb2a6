//! Convolution and its gradients, pooling, im2col ([`Unfold`]) and col2im ([`Fold`]).
//!
//! The kernels here take NCHW tensors of any number type and any rank. [`Planar`] and those in [`nhwc`] are faster, but
//! take only `f32` with up to three spatial axes. A *tap* is one element of a window, and a *position* is one place of the
//! window, and so one output pixel.

mod combine;
pub(crate) mod geometry;
mod im2col;
mod nchw;
pub mod nhwc;
mod planar;
mod spec;
#[cfg(test)]
mod tests;

pub(crate) use im2col::Im2col;
pub use im2col::{Conv, ConvTranspose, ConvWeights};
pub use nchw::{Fold, Pooling, Unfold, Unpool};
pub use planar::Planar;
pub use spec::ConvSpec;
