//! What a convolution is asked to compute.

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

    /// The shape of the NHWC input.
    pub fn input_shape(&self) -> Vec<usize> {
        [&[self.batch], &self.spatial[..], &[self.channels]].concat()
    }

    /// The shape of the NHWC output.
    pub fn output_shape(&self) -> Vec<usize> {
        let positions = self.window.iter().zip(&self.spatial).map(|(axis, &length)| axis.positions(length));
        [self.batch].into_iter().chain(positions).chain([self.filters]).collect()
    }

    /// The shape of the HWIO filters that go with NHWC images.
    pub fn filters_shape(&self) -> Vec<usize> {
        self.window.iter().map(|axis| axis.size).chain([self.channels / self.groups, self.filters]).collect()
    }
}
