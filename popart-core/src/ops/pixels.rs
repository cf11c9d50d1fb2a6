//! Trading an image's channels for its height and width.

use super::prelude::*;

/// `[batch, channels × factor², height, width]` as `[batch, channels, height × factor, width × factor]`.
#[custom_op(signature = (x: T[..]) -> _, rule = shuffle_shape(x, self.factor))]
pub struct PixelShuffle {
    /// The side of the square that each pixel becomes.
    factor: usize,
}

const fn shuffle_shape(x: Shape, factor: Value) -> Ruling {
    let (x, side) = (check!(image(x, factor)), factor.dim());
    let channels = check!(divided(x, 1, side.times(side)));
    Accept(x.with_dim(1, channels).with_dim(2, x.dim(2).times(side)).with_dim(3, x.dim(3).times(side)))
}

impl Expand for PixelShuffle {
    fn expand(&self, x: Tensor) -> Tensor {
        let (shape, side) = (x.dims(), self.factor);
        let channels = shape[1] / (side * side);
        let squares = permuted(reshape_axes(x, 1, 1, &[channels, side, side]), &[0, 1, 4, 2, 5, 3]);
        reshaped(squares, &[shape[0], channels, shape[2] * side, shape[3] * side])
    }
}

/// The inverse of `pixel_shuffle`.
#[custom_op(signature = (x: T[..]) -> _, rule = unshuffle_shape(x, self.factor))]
pub struct PixelUnshuffle {
    /// The side of the square that becomes one pixel.
    factor: usize,
}

const fn unshuffle_shape(x: Shape, factor: Value) -> Ruling {
    let (x, side) = (check!(image(x, factor)), factor.dim());
    let (height, width) = (check!(divided(x, 2, side)), check!(divided(x, 3, side)));
    Accept(x.with_dim(1, x.dim(1).times(side).times(side)).with_dim(2, height).with_dim(3, width))
}

impl Expand for PixelUnshuffle {
    fn expand(&self, x: Tensor) -> Tensor {
        let (shape, side) = (x.dims(), self.factor);
        let (height, width) = (shape[2] / side, shape[3] / side);
        let squares = permuted(reshape_axes(x, 2, 2, &[height, side, width, side]), &[0, 1, 3, 5, 2, 4]);
        reshaped(squares, &[shape[0], shape[1] * side * side, height, width])
    }
}

const fn image(x: Shape, factor: Value) -> Ruling {
    check!(expect_at_least("factor", factor, 1));
    shape::expect_rank("x", x, 4)
}

/// The length of an axis, divided by a number that must leave no remainder.
const fn divided(x: Shape, axis: usize, by: Dim) -> Ruling<Dim> {
    let (Dim::Known(length), Dim::Known(by)) = (x.dim(axis), by) else { return Accept(Dim::Unknown) };
    if !length.is_multiple_of(by) {
        refuse!("the length of axis ", axis, " of ", x, " isn't a multiple of ", by);
    }
    Accept(Dim::Known(length / by))
}
