//! The geometry of sliding windows, which convolution and pooling share.

use smallvec::SmallVec;

/// How a window slides along each spatial axis of `[batch, channels, spatial…]`.
pub type Window = SmallVec<[WindowAxis; 3]>;

/// How a window slides along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowAxis {
    /// Taps in the window.
    pub size: usize,
    /// Distance between windows.
    pub stride: usize,
    /// Distance between taps.
    pub dilation: usize,
    /// Padding before the first element. Negative padding skips elements.
    pub before: isize,
    /// Padding after the last element.
    pub after: isize,
}

impl WindowAxis {
    /// How many windows fit along an axis of `length` elements.
    pub const fn positions(&self, length: usize) -> usize {
        let padded = length as i128 + self.before as i128 + self.after as i128;
        let span = (self.size as i128 - 1) * self.dilation as i128 + 1;
        if padded < span { 0 } else { ((padded - span) / self.stride as i128 + 1) as usize }
    }
}
