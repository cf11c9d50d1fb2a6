//! Convolutions over one, two and three spatial axes, and their transposes.

use super::common::{require, uniform_for};
use crate::{Tensor, graph, ops};

// The result types spell out the lengths, so that `cargo check` follows them. They can't overflow or divide by zero, so that
// a wrong window gets as far as the op's own error.
macro_rules! convolutions {
    ($($conv:ident, $transposed:ident, $axes:tt: $($length:ident $at:tt),+;)*) => {$(graph! {
        /// Slides filters over `x`. PyTorch's layer of this name. In `graph!`, one number serves all of a window's axes.
        ///
        /// `weight` is `[filters, channels / groups, kernel_size…]`, and `bias` is `[filters]`. `padding_mode` is `"zeros"`,
        /// `"reflect"`, `"replicate"` or `"circular"`.
        #[track_caller]
        pub fn $conv<T: Float>(
            x: T[batch, channels, $($length),+],
            filters: usize,
            kernel_size: [usize; $axes],
            stride: [usize; $axes] = [1; $axes],
            padding: [usize; $axes] = [0; $axes],
            dilation: [usize; $axes] = [1; $axes],
            groups: usize = 1,
            bias: bool = true,
            padding_mode: &str = "zeros",
        ) -> T[batch, filters, $(
            ($length + 2 * padding[$at] + dilation[$at]).saturating_sub(dilation[$at] * kernel_size[$at]).div_ceil(stride[$at].max(1))
        ),+] {
            let (weight, bias) = weights(x, [filters, channels], &kernel_size, groups, bias.then_some(filters));
            let (x, padding) = if padding_mode == "zeros" { (x, padding) } else { (padded(x, &padding, padding_mode), [0; $axes]) };
            ops::$conv(x, weight, bias, stride = stride, padding = padding, dilation = dilation, groups = groups)
        }

        /// The transpose of a convolution, which spreads `x` out. PyTorch's layer of this name.
        ///
        /// `weight` is `[channels, filters / groups, kernel_size…]`, and `bias` is `[filters]`.
        #[track_caller]
        pub fn $transposed<T: Float>(
            x: T[batch, channels, $($length),+],
            filters: usize,
            kernel_size: [usize; $axes],
            stride: [usize; $axes] = [1; $axes],
            padding: [usize; $axes] = [0; $axes],
            output_padding: [usize; $axes] = [0; $axes],
            dilation: [usize; $axes] = [1; $axes],
            groups: usize = 1,
            bias: bool = true,
        ) -> T[batch, filters, $(
            ($length * stride[$at] + dilation[$at] * kernel_size[$at] + output_padding[$at] + 1)
                .saturating_sub(stride[$at] + 2 * padding[$at] + dilation[$at])
        ),+] {
            let (weight, bias) = weights(x, [channels, filters], &kernel_size, groups, bias.then_some(filters));
            ops::$transposed(
                x, weight, bias,
                stride = stride, padding = padding, output_padding = output_padding, dilation = dilation, groups = groups,
            )
        }
    })*};
}

convolutions! {
    conv1d, conv_transpose1d, 1: length 0;
    conv2d, conv_transpose2d, 2: height 0, width 1;
    conv3d, conv_transpose3d, 3: depth 0, height 1, width 2;
}

graph! {
    /// A weight of `[first, second / groups, taps…]`, and a bias if that has a length.
    fn weights(like: T[..], counts: [usize; 2], taps: &[usize], groups: usize, bias: Option<usize>) -> (Tensor, Option<Tensor>) {
        let [first, second] = counts;
        let divides = groups > 0 && first.is_multiple_of(groups) && second.is_multiple_of(groups);
        require!(divides, "`groups` is {groups}, but must divide the channels and the filters, {first} and {second}");
        let shape = [&[first, second / groups.max(1)], taps].concat();
        // PyTorch takes the fan-in from the second axis on, even in a transposed convolution.
        let first_value = uniform_for(shape[1..].iter().product());
        var weight: T[..shape] = first_value.clone();
        let bias = bias.map(|length| {
            var bias: T[length] = first_value;
            bias
        });
        (weight, bias)
    }

    fn padded(x: Tensor, padding: &[usize], mode: &str) -> Tensor {
        let modes = [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")];
        let found = modes.into_iter().find(|(name, _)| *name == mode);
        require!(found.is_some(), r#"`padding_mode` is {mode:?}, but must be "zeros", "reflect", "replicate" or "circular""#);
        let widths = Vec::from_iter([0, 0].iter().chain(padding).map(|&width| [width, width]));
        found.map_or(x, |(_, mode)| ops::pad(x, widths, mode = mode))
    }
}
