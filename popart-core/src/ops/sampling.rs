//! Reading images between their pixels, at places that are known only on the device.

use super::choices::choices;
use super::interpolation::{Interpolation, cubic_piece};
use super::prelude::*;
use crate::trace::or_fail;

choices!(Outside: Zeros = "zeros", Border = "border", Reflection = "reflection");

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
        let (Some(mode), Some(outside)) = (or_fail(self.mode.parse()), or_fail(self.padding_mode.parse())) else {
            return x;
        };
        let fits = (3..=6).contains(&x.rank()) && grid.rank() >= 2 && grid.dim(-1) == x.rank() - 2;
        require!(fits, "a grid of {} doesn't fit {}", grid.info(), x.info());
        let (shape, points) = (x.dims(), &grid.dims()[1..grid.rank() - 1]);
        let (spatial, count) = (&shape[2..], points.iter().product());
        in_full_precision(x, |x| {
            let grid = reshaped(converted(grid, x.data_type()), &[shape[0], count, spatial.len()]);
            let line = |(axis, &length): (usize, &usize)| {
                let line = Line { length, outside, margin: if self.align_corners { 0.0 } else { 0.5 } };
                line.taps((sliced(grid, 2, spatial.len() - 1 - axis, 1) + 1) * (line.span() / 2.0) - line.margin, mode)
            };
            let pixels = swapped(reshape_axes(x, 2, spatial.len(), &[spatial.iter().product()]), 1, 2);
            let values = corners(pixels, spatial.iter().enumerate().map(line)).into_iter().reduce(add);
            reshape_axes(swapped(values.expect("there is a corner"), 1, 2), 2, 1, points)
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
        let column = |at| reshape_axes(sliced(theta, 2, at, 1), 1, 2, &[&vec![1; axes][..], &[axes]].concat());
        self.size.iter().enumerate().fold(column(axes), |grid, (axis, &length)| {
            let info = theta.info().with_shape([&[length], &vec![1; axes - axis][..]].concat());
            let coordinates = constant_from_fn(info, |at| match self.align_corners {
                true => 2.0 * at as f64 / (length - 1).max(1) as f64 - 1.0,
                false => (2.0 * at as f64 + 1.0) / length as f64 - 1.0,
            });
            grid + coordinates * column(axes - 1 - axis)
        })
    }
}

/// An axis that is sampled.
pub(crate) struct Line {
    pub length: usize,
    pub outside: Outside,
    /// How far its ends are beyond the outermost centres.
    pub margin: f64,
}

/// The elements of an axis that each point reads, with their weights. Each tensor is `[batch, points, 1]`.
pub(crate) struct Taps {
    pub length: usize,
    pub taps: Vec<(Tensor, Tensor)>,
}

impl Line {
    /// The taps at coordinates that count elements.
    pub fn taps(&self, at: Tensor, mode: Interpolation) -> Taps {
        let at = if mode == Interpolation::Nearest { round(at) } else { at };
        let at = if mode == Interpolation::Cubic { at } else { self.brought_inside(at) };
        let (below, fraction) = (floor(at), at - floor(at));
        let cubic = |offset: i32| {
            let distance = if offset > 0 { offset - fraction } else { fraction - offset };
            let [first, rest @ ..] = cubic_piece(-0.75, !(0..=1).contains(&offset));
            (offset, rest.into_iter().fold(Tensor::from(first), |sum, term| sum * distance + term))
        };
        let weights = match mode {
            Interpolation::Nearest => vec![(0, ones_like(at))],
            Interpolation::Linear => vec![(0, 1 - fraction), (1, fraction)],
            Interpolation::Cubic => (-1..=2).map(cubic).collect(),
        };
        let tap = |(offset, weight): (i32, Tensor)| {
            let place = converted(round(self.brought_inside(below + offset)), DataType::I64);
            // Every tap reads a valid element. With zero padding, one that lay outside gets no weight.
            let nearest = clip(place, 0, self.length.saturating_sub(1));
            (nearest, if self.outside == Outside::Zeros { select(equal(place, nearest), weight, 0) } else { weight })
        };
        Taps { length: self.length, taps: weights.into_iter().map(tap).collect() }
    }

    fn span(&self) -> f64 {
        self.length as f64 - 1.0 + 2.0 * self.margin
    }

    fn brought_inside(&self, at: Tensor) -> Tensor {
        let span = self.span();
        match self.outside {
            Outside::Zeros => at,
            Outside::Reflection if span > 0.0 => span - self.margin - abs((at + self.margin) % (2.0 * span) - span),
            _ => clip(at, 0, self.length.saturating_sub(1)),
        }
    }
}

/// For each corner of the cells that the points lie in, its weighted value, as `[batch, points, channels]`. `pixels` is
/// `[batch, all the axes together, channels]`.
pub(crate) fn corners(pixels: Tensor, axes: impl IntoIterator<Item = Taps>) -> Vec<Tensor> {
    let combine = |outer: Taps, inner: Taps| {
        let with_inner =
            |&(row, a): &(Tensor, Tensor)| inner.taps.iter().map(move |&(at, b)| (row * inner.length + at, a * b));
        Taps { length: outer.length * inner.length, taps: outer.taps.iter().flat_map(with_inner).collect() }
    };
    let read = |(places, weights)| gather_rows(pixels, places, false) * weights;
    axes.into_iter().reduce(combine).into_iter().flat_map(|all| all.taps).map(read).collect()
}
