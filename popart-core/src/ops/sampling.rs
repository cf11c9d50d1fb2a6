//! Warping images by a grid of points.

use popart_kernels::interpolation::Outside;

use super::choices::choices;
use super::interpolation::Interpolation;
use super::points::{brought_inside, sampled};
use super::prelude::*;
use crate::trace::or_fail;

choices!(Padding: Zeros = "zeros", Border = "border", Reflection = "reflection");

/// Reads `x` of `[batch, channels, spatial…]` at each point of `grid`, which is `[batch, points…, coordinates]`.
///
/// As in PyTorch, coordinates run from -1 to 1, and the first is along the last axis. There are at most four.
#[custom_op(signature = <T: Float, U: Float>(x: T[batch, channels, ..spatial], grid: U[batch, ..points, coordinates]) -> T[batch, channels, ..points])]
pub struct GridSample {
    /// `"nearest"`, `"linear"` or `"cubic"`.
    #[default("linear")]
    mode: String,
    /// What lies outside: `"zeros"`, `"border"` or `"reflection"`.
    #[default("zeros")]
    padding_mode: String,
    /// Whether -1 and 1 are the centres of the outermost elements, and not their outer edges.
    #[default(false)]
    align_corners: bool,
}

impl Expand for GridSample {
    fn expand(&self, (x, grid): (Tensor, Tensor)) -> Tensor {
        let (Some(mode), Some(padding)) = (or_fail(self.mode.parse()), or_fail(self.padding_mode.parse())) else {
            return x;
        };
        let fits = (3..=6).contains(&x.rank()) && grid.rank() >= 2 && grid.dim(-1) == x.rank() - 2;
        require!(fits, "a grid of {} doesn't fit {}", grid.info(), x.info());
        let (shape, points) = (x.dims(), &grid.dims()[1..grid.rank() - 1]);
        let (spatial, count) = (&shape[2..], points.iter().product());
        let margin = if self.align_corners { 0.0 } else { 0.5 };
        let outside = match padding {
            Padding::Zeros => Outside::Zeros,
            Padding::Border => Outside::Border,
            Padding::Reflection => Outside::Reflection { margin },
        };
        in_full_precision(x, |x| {
            let grid = reshaped(converted(grid, x.data_type()), &[shape[0], count, spatial.len()]);
            let coordinate = |(axis, &length): (usize, &usize)| {
                let at = squeezed(sliced(grid, 2, spatial.len() - 1 - axis, 1), &[2]);
                let at = (at + 1) * ((length as f64 - 1.0) / 2.0 + margin) - margin;
                // Other filters bring each tap inside, and not the point.
                if mode == Interpolation::Linear { brought_inside(at, length, outside) } else { at }
            };
            let coordinates: Vec<_> = spatial.iter().enumerate().map(coordinate).collect();
            reshape_axes(sampled(x, &coordinates, mode, outside), 2, 1, points)
        })
    }
}

/// The grid with which [`grid_sample()`] maps an image by `theta`, which is `[batch, 2, 3]`, or `[batch, 3, 4]` for volumes.
#[custom_op(signature = <T: Float>(theta: T[batch, rows, columns]) -> T[..])]
pub struct AffineGrid {
    /// The result's spatial lengths.
    size: Vec<usize>,
    /// As for [`grid_sample()`].
    #[default(false)]
    align_corners: bool,
}

impl Expand for AffineGrid {
    fn expand(&self, theta: Tensor) -> Tensor {
        let axes = self.size.len();
        require!(theta.dims()[1..] == [axes, axes + 1], "`theta` is {}, which doesn't map {axes} axes", theta.info());
        let Some((&width, outer)) = self.size.split_last() else { return reshaped(theta, &[theta.dim(0), 0]) };
        // A row of points is one axis, since a last axis of two or three would leave the vectors empty.
        let column = |at| {
            let tiled = broadcasted(swapped(sliced(theta, 2, at, 1), 1, 2), &[theta.dim(0), width, axes]);
            reshape_axes(tiled, 1, 2, &[&vec![1; axes - 1][..], &[width * axes]].concat())
        };
        let rows = self.size.iter().enumerate().rev().fold(column(axes), |grid, (axis, &length)| {
            let repeats = if axis == outer.len() { axes } else { 1 };
            let info = theta.info().with_shape([&[length * repeats], &vec![1; outer.len() - axis][..]].concat());
            let coordinates = constant_from_fn(info, |at| match self.align_corners {
                true => 2.0 * (at / repeats) as f64 / (length - 1).max(1) as f64 - 1.0,
                false => (2.0 * (at / repeats) as f64 + 1.0) / length as f64 - 1.0,
            });
            grid + coordinates * column(axes - 1 - axis)
        });
        reshape_axes(rows, axes, 1, &[width, axes])
    }
}
