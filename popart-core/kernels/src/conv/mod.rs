//! Sliding windows: convolution and its gradients, pooling, unfolding and folding.

pub mod nhwc;
mod planes;
mod runs;
#[cfg(test)]
mod tests;
mod unfolded;

pub use planes::{Fold, Pooling, Unfold, Unpool};
pub use unfolded::{Conv, ConvTranspose, ConvWeights};

use crate::{DataType, Window};

/// A convolution of `[batch, channels, spatial…]` with `[filters, channels / groups, taps…]`, which gives
/// `[batch, filters, positions…]`. Halves are summed in `f32`, and integers wrap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvSpec {
    /// The type of all three.
    pub data_type: DataType,
    /// How many images there are.
    pub batch: usize,
    /// The input's channels.
    pub channels: usize,
    /// The output's channels.
    pub filters: usize,
    /// How many separate convolutions the channels and the filters are shared between.
    pub groups: usize,
    /// The input's size along each spatial axis.
    pub spatial: Vec<usize>,
    /// How the filters slide.
    pub window: Window,
}

impl ConvSpec {
    /// Whether each channel has a filter to itself.
    pub fn is_depthwise(&self) -> bool {
        self.groups == self.channels && self.groups == self.filters
    }
}
