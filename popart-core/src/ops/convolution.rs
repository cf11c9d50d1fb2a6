//! Convolutions over one, two and three spatial axes, and their transposes, as in PyTorch.

use super::prelude::*;
use super::windows::{Sliding, expect_per_axis, for_axis, window};
use crate::primitives::WindowAxis;

macro_rules! convolutions {
    ($($axes:literal, $spatial:literal: $Conv:ident, $Transpose:ident;)*) => {$(
        #[doc = concat!(" Slides filters over `x` of `[batch, channels, ", $spatial, "]`, without flipping them.")]
        ///
        /// `weight` is `[filters, channels / groups, taps…]` and `bias` is `[filters]`. The result has a channel for each
        /// filter. A window's attribute is one number, or one for each spatial axis. Two 8-bit floats give `f16`.
        #[custom_op(
            signature = (x, weight, bias: Option<_>) -> _,
            rule = conv_shape($axes, x, weight, bias, [self.stride, self.padding, self.dilation, self.groups]),
        )]
        pub struct $Conv {
            /// The distance between windows.
            #[default(1)]
            stride: Vec<usize>,
            /// Zeros on both sides of an axis. Two numbers for each axis go before and after it.
            #[default(0)]
            padding: Vec<usize>,
            /// The distance between taps.
            #[default(1)]
            dilation: Vec<usize>,
            /// How many separate convolutions the channels and the filters are shared between.
            #[default(1)]
            groups: usize,
        }

        impl Expand for $Conv {
            fn expand(&self, (x, weight, bias): Self::Inputs) -> Tensor {
                let window = window($axes, [&weight.dims()[2..], &self.stride, &self.padding, &self.dilation]);
                biased(primitive(Primitive::Conv { window, groups: self.groups }, &[x, weight].map(factor)), bias)
            }
        }

        #[doc = concat!(" The transpose of a convolution, which spreads out `x` of `[batch, channels, ", $spatial, "]`.")]
        ///
        /// `weight` is `[channels, filters / groups, taps…]` and `bias` is `[filters]`. The attributes are those of the
        /// convolution that leads from the result's shape back to that of `x`.
        #[custom_op(
            signature = (x, weight, bias: Option<_>) -> _,
            rule = transposed_shape($axes, x, weight, bias, [self.stride, self.padding, self.dilation, self.groups, self.output_padding]),
        )]
        pub struct $Transpose {
            /// The distance between windows.
            #[default(1)]
            stride: Vec<usize>,
            /// What is cut from both sides of an axis. Two numbers for each axis are for its start and its end.
            #[default(0)]
            padding: Vec<usize>,
            /// What is added to the end of an axis.
            #[default(0)]
            output_padding: Vec<usize>,
            /// The distance between taps.
            #[default(1)]
            dilation: Vec<usize>,
            /// How many separate convolutions the channels and the filters are shared between.
            #[default(1)]
            groups: usize,
        }

        impl Expand for $Transpose {
            fn expand(&self, (x, weight, bias): Self::Inputs) -> Tensor {
                let mut window = window($axes, [&weight.dims()[2..], &self.stride, &self.padding, &self.dilation]);
                for (axis, more) in window.iter_mut().zip(self.output_padding.iter().cycle()) {
                    axis.after -= *more as isize;
                }
                let spatial = window.iter().zip(&x.dims()[2..]).map(|(axis, &count)| covered(*axis, count) as usize).collect();
                biased(primitive(Primitive::ConvTranspose { window, groups: self.groups, spatial }, &[x, weight].map(factor)), bias)
            }
        }
    )*};
}

convolutions! {
    1, "length": Conv1d, ConvTranspose1d;
    2, "height, width": Conv2d, ConvTranspose2d;
    3, "depth, height, width": Conv3d, ConvTranspose3d;
}

fn biased(y: Tensor, bias: Option<Tensor>) -> Tensor {
    bias.map_or(y, |bias| y + reshape_axes(bias, 1, 0, &vec![1; y.rank() - 2]))
}

/// The length of an axis that `count` windows cover exactly.
const fn covered(window: WindowAxis, count: usize) -> i128 {
    let span = (window.size as i128 - 1) * window.dilation as i128 + 1;
    (count as i128 - 1) * window.stride as i128 + span - window.before as i128 - window.after as i128
}

/// Checks what both directions share, and gives `x` and `weight` their ranks.
const fn operands(axes: usize, x: Shape, weight: Shape, groups: Value) -> Ruling<(Shape, Shape)> {
    let x = check!(shape::expect_rank("x", x, axes + 2)).with_type(check!(product_type("x", x, weight)));
    let weight = check!(shape::expect_rank("weight", weight, axes + 2));
    check!(expect_at_least("groups", groups, 1));
    if let (Dim::Known(count), Dim::Known(groups)) = (weight.dim(0), groups.dim())
        && count % groups != 0
    {
        refuse!("`weight` is ", weight, ", and ", count, " can't be shared between ", groups, " groups");
    }
    Accept((x, weight))
}

/// `y` with a channel for each filter, which `bias` must match.
const fn with_filters(y: Shape, filters: Dim, bias: Option<Shape>) -> Ruling {
    if let Some(bias) = bias {
        check!(shape::conform("`bias`", bias, Shape::scalar(y.data_type()).push(filters)));
    }
    Accept(y.with_dim(1, filters))
}

/// Refuses an `x` that hasn't the `channels` that `weight` is for. Gives the window whose size is that of `weight`.
const fn sliding<'a>(x: Shape, weight: Shape, channels: Dim, window: [Value<'a>; 3]) -> Ruling<Sliding<'a>> {
    if x.dim(1).differs(channels) {
        refuse!("channels differ: `x` is ", x, ", with ", x.dim(1), ", but `weight` is ", weight, ", for ", channels);
    }
    let [stride, padding, dilation] = window;
    Accept(Sliding { size: Value::Lengths(weight.trim(2, 0).with_type(None)), stride, padding, dilation })
}

const fn conv_shape(axes: usize, x: Shape, weight: Shape, bias: Option<Shape>, attributes: [Value; 4]) -> Ruling {
    let [window @ .., groups] = attributes;
    let (x, weight) = check!(operands(axes, x, weight, groups));
    let sliding = check!(sliding(x, weight, weight.dim(1).times(groups.dim()), window));
    with_filters(check!(sliding.over(x, Some(false))), weight.dim(0), bias)
}

const fn transposed_shape(axes: usize, x: Shape, weight: Shape, bias: Option<Shape>, attributes: [Value; 5]) -> Ruling {
    let [window @ .., groups, output_padding] = attributes;
    let (x, weight) = check!(operands(axes, x, weight, groups));
    let (sliding, mut y, mut axis) = (check!(sliding(x, weight, weight.dim(0), window)), x, 0);
    check!(sliding.check(axes));
    check!(expect_per_axis("output_padding", output_padding, axes, 0));
    while axis < axes {
        let length = match (sliding.along(axis, axes), x.dim(axis + 2), for_axis(output_padding, axis)) {
            (Some(window), Dim::Known(count), Some(more)) => match covered(window, count) + more as i128 {
                length if count > 0 && length > 0 => Dim::Known(length as usize),
                _ => refuse!("nothing is left of ", x, " with `weight` ", weight, " and padding ", sliding.padding),
            },
            _ => Dim::Unknown,
        };
        y = y.with_dim(axis + 2, length);
        axis += 1;
    }
    with_filters(y, weight.dim(1).times(groups.dim()), bias)
}
