//! Pooling over one, two and three spatial axes, as in PyTorch.

use super::prelude::*;
use super::windows::{Sliding, ceiled, window};
use crate::primitives::{Window, WindowAxis};

macro_rules! pools {
    ($($axes:literal, $spatial:literal: $Max:ident, $Average:ident;)*) => {$(
        #[doc = concat!(" The largest element of each window over `x` of `[batch, channels, ", $spatial, "]`.")]
        ///
        /// The first of equals gets the gradient. A window's attribute is one number, or one for each spatial axis.
        #[custom_op(
            signature = <T: Number>(x: T[..]) -> _,
            rule = pool_shape($axes, x, [self.kernel_size, self.stride, self.padding, self.dilation], self.ceil_mode),
        )]
        pub struct $Max {
            /// The size of a window.
            kernel_size: Vec<usize>,
            /// The distance between windows. `None` is their size.
            stride: Option<Vec<usize>>,
            /// Places on both sides of an axis that take no part. Two numbers for each axis go before and after it.
            #[default(0)]
            padding: Vec<usize>,
            /// The distance between taps.
            #[default(1)]
            dilation: Vec<usize>,
            /// Whether a last window may overhang the end.
            #[default(false)]
            ceil_mode: bool,
        }

        impl Expand for $Max {
            fn expand(&self, x: Tensor) -> Tensor {
                let stride = self.stride.as_ref().unwrap_or(&self.kernel_size);
                let window = window($axes, [&self.kernel_size, stride, &self.padding, &self.dilation]);
                primitive(Primitive::Pool { window: placed_over(x, &window, self.ceil_mode), reduction: Reduction::Max }, &[x])
            }
        }

        #[doc = concat!(" The mean of each window over `x` of `[batch, channels, ", $spatial, "]`.")]
        ///
        /// A window's attribute is one number, or one for each spatial axis.
        #[custom_op(
            signature = <T: Float>(x: T[..]) -> _,
            rule = pool_shape($axes, x, [self.kernel_size, self.stride, self.padding, Value::Int(1).listed()], self.ceil_mode),
        )]
        pub struct $Average {
            /// The size of a window.
            kernel_size: Vec<usize>,
            /// The distance between windows. `None` is their size.
            stride: Option<Vec<usize>>,
            /// Zeros on both sides of an axis. Two numbers for each axis go before and after it.
            #[default(0)]
            padding: Vec<usize>,
            /// Whether a last window may overhang the end.
            #[default(false)]
            ceil_mode: bool,
            /// Whether the padding counts towards the mean. An overhang never does.
            #[default(true)]
            count_include_pad: bool,
        }

        impl Expand for $Average {
            fn expand(&self, x: Tensor) -> Tensor {
                let stride = self.stride.as_ref().unwrap_or(&self.kernel_size);
                let window = window($axes, [&self.kernel_size, stride, &self.padding, &[1]]);
                window_means(x, &window, self.ceil_mode, self.count_include_pad)
            }
        }
    )*};
}

pools! {
    1, "length": MaxPool1d, AvgPool1d;
    2, "height, width": MaxPool2d, AvgPool2d;
    3, "depth, height, width": MaxPool3d, AvgPool3d;
}

const fn pool_shape(axes: usize, x: Shape, [size, stride, padding, dilation]: [Value; 4], ceil_mode: Value) -> Ruling {
    let sliding = Sliding { size, stride: if stride.is_none() { size } else { stride }, padding, dilation };
    sliding.over(check!(shape::expect_rank("x", x, axes + 2)), ceil_mode.bool())
}

/// The window, with room to overhang the ends of `x` if `ceil_mode`.
pub(crate) fn placed_over(x: Tensor, window: &Window, ceil_mode: bool) -> Window {
    let place = |(&axis, &length)| if ceil_mode { ceiled(axis, length) } else { axis };
    window.iter().zip(&x.dims()[2..]).map(place).collect()
}

/// The mean of each window, of any number of axes.
pub(crate) fn window_means(x: Tensor, window: &Window, ceil_mode: bool, counts_padding: bool) -> Tensor {
    in_full_precision(x, |x| {
        let pool = Primitive::Pool { window: placed_over(x, window, ceil_mode), reduction: Reduction::Sum };
        let sums = primitive(pool, &[x]);
        let (lengths, positions) = (&x.dims()[2..], &sums.dims()[2..]);
        let counts: Vec<Vec<_>> = (0..window.len())
            .map(|axis| (0..positions[axis]).map(|at| taps(window[axis], at, lengths[axis], counts_padding)).collect())
            .collect();
        // Along an axis where every window has as many taps, one count serves.
        let shape: Dims =
            counts.iter().map(|line| if line.iter().all(|n| *n == line[0]) { 1 } else { line.len() }).collect();
        let divisor = |mut index: usize| {
            let along = |(line, length): (&Vec<usize>, &usize)| {
                let at = index % length;
                index /= length;
                line.get(at).map_or(1.0, |&count| count as f64)
            };
            counts.iter().zip(&shape).rev().map(along).product()
        };
        sums / constant_from_fn(x.info().with_shape(&shape), divisor)
    })
}

/// How many taps of the window at position `at` are on an axis of `length` elements, or on its padding if that counts.
fn taps(window: WindowAxis, at: usize, length: usize, counts_padding: bool) -> usize {
    let length = length as isize;
    let counted = if counts_padding { -window.before..length + window.after } else { 0..length };
    let place = |tap: usize| (at * window.stride + tap * window.dilation) as isize - window.before;
    (0..window.size).filter(|&tap| counted.contains(&place(tap))).count()
}
