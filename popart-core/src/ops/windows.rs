//! How a window slides over `[batch, channels, spatial…]`, for the shape rules and the expansions of the ops that have one.
//!
//! An attribute of a window is one number for all spatial axes, or a list with one for each.

use super::prelude::*;
use crate::primitives::{Window, WindowAxis};

/// A window's attributes, as far as they are known.
#[derive(Clone, Copy)]
pub(super) struct Sliding<'a> {
    pub size: Value<'a>,
    pub stride: Value<'a>,
    /// It may also have two numbers for each axis: before it, and after it.
    pub padding: Value<'a>,
    pub dilation: Value<'a>,
}

impl Sliding<'_> {
    /// Refuses attributes that don't suit this many spatial axes.
    pub const fn check(self, axes: usize) -> Ruling<()> {
        check!(expect_per_axis("kernel_size", self.size, axes, 1));
        check!(expect_per_axis("stride", self.stride, axes, 1));
        check!(expect_per_axis("dilation", self.dilation, axes, 1));
        let has_pairs = known_count(self.padding) == 2 * axes;
        expect_per_axis("padding", self.padding, if has_pairs { 2 * axes } else { axes }, 0)
    }

    /// The window along one of `axes` spatial axes, if that is known. The attributes have been checked.
    pub const fn along(self, axis: usize, axes: usize) -> Option<WindowAxis> {
        let (first, second) =
            if known_count(self.padding) == 2 * axes { (2 * axis, 2 * axis + 1) } else { (axis, axis) };
        let (Some(before), Some(after)) = (for_axis(self.padding, first), for_axis(self.padding, second)) else {
            return None;
        };
        match (for_axis(self.size, axis), for_axis(self.stride, axis), for_axis(self.dilation, axis)) {
            (Some(size), Some(stride), Some(dilation)) => {
                Some(WindowAxis { size, stride, dilation, before: before as isize, after: after as isize })
            }
            _ => None,
        }
    }

    /// `x`, whose rank is known, with the number of the window's positions along each spatial axis.
    pub const fn over(self, x: Shape, ceil_mode: Option<bool>) -> Ruling {
        let (axes, mut result, mut axis) = (x.count() - 2, x, 0);
        check!(self.check(axes));
        while axis < axes {
            let count = match (self.along(axis, axes), x.dim(axis + 2), ceil_mode) {
                (Some(window), Dim::Known(length), Some(true)) => Dim::Known(ceiled(window, length).positions(length)),
                (Some(window), Dim::Known(length), Some(false)) => Dim::Known(window.positions(length)),
                _ => Dim::Unknown,
            };
            if count.is(0) {
                let Self { size, padding, dilation, .. } = self;
                refuse!("a window of ", size, " doesn't fit ", x, " (padding ", padding, ", dilation ", dilation, ")");
            }
            result = result.with_dim(axis + 2, count);
            axis += 1;
        }
        Accept(result)
    }
}

/// Refuses an attribute that has neither one number nor one for each axis, or that has one below `least`.
pub(super) const fn expect_per_axis(name: &str, value: Value, axes: usize, least: i64) -> Ruling<()> {
    if matches!(value.count(), Some(count) if count != 1 && count != axes) {
        refuse!("`", name, "` is ", value, ", but the window has ", axes, " axes");
    }
    expect_at_least(name, value, least)
}

/// What an attribute says of an axis.
pub(super) const fn for_axis(value: Value, axis: usize) -> Option<usize> {
    value.item(if known_count(value) == 1 { 0 } else { axis }).dim().known()
}

/// The window with room for a last position that overhangs, unless that would start in the padding after the axis.
pub(super) const fn ceiled(window: WindowAxis, length: usize) -> WindowAxis {
    let roomier = WindowAxis { after: window.after.saturating_add(window.stride as isize - 1), ..window };
    let last_start = roomier.positions(length).saturating_sub(1).saturating_mul(window.stride);
    if last_start < length.saturating_add(window.before as usize) { roomier } else { window }
}

/// The window of attributes that [`Sliding::check`] has accepted.
pub(crate) fn window(axes: usize, [size, stride, padding, dilation]: [&[usize]; 4]) -> Window {
    let values = |list: &[usize]| list.iter().map(|&number| Value::from_dim(Dim::Known(number))).collect::<Vec<_>>();
    let lists = [size, stride, padding, dilation].map(values);
    let [size, stride, padding, dilation] = lists.each_ref().map(|list| Value::List(list));
    (0..axes).filter_map(|axis| Sliding { size, stride, padding, dilation }.along(axis, axes)).collect()
}
