//! Resizing: each axis in turn is filtered at places that are known while tracing.

use super::choices::choices;
use super::prelude::*;
use crate::trace::{Infer, or_fail};
use crate::types::{Result, ensure};

choices!(Interpolation: Nearest = "nearest", Linear = "linear" | "bilinear", Cubic = "cubic" | "bicubic");

/// `x` with other lengths along its last axes. PyTorch's `interpolate`.
#[custom_op(signature = <T: Float>(x: T[..]) -> T[..])]
pub struct Resize {
    /// The new lengths.
    size: Vec<usize>,
    /// `"nearest"`, `"linear"` or `"cubic"`.
    #[default("nearest")]
    mode: String,
    /// Whether the centres of the first and last elements stay in place, and not their outer edges.
    #[default(false)]
    align_corners: bool,
    /// Whether shrinking widens the filter, so that every element counts.
    #[default(false)]
    antialias: bool,
}

impl Infer for Resize {
    fn infer(&self, x: TensorInfo) -> Result<TensorInfo> {
        let is_nearest = self.mode.parse::<Interpolation>()? == Interpolation::Nearest;
        ensure!(self.size.len() <= x.rank(), "`size` is {:?}, too long for {x}", self.size);
        let is_filtered = self.align_corners || self.antialias;
        ensure!(!is_nearest || !is_filtered, "`align_corners` and `antialias` mean nothing in mode \"nearest\"");
        Ok(x.with_shape([&x.shape()[..x.rank() - self.size.len()], &self.size].concat()))
    }
}

impl Expand for Resize {
    fn expand(&self, x: Tensor) -> Tensor {
        let Some(mode) = or_fail(self.mode.parse()) else { return x };
        let first = x.rank() - self.size.len();
        let along = |x: Tensor, (axis, &length): (usize, &usize)| {
            let (from, to) = (x.dims()[axis] as f64, length as f64);
            if from == to {
                return x;
            }
            let filter = Filter {
                mode,
                cubic: if self.antialias { -0.5 } else { -0.75 },
                stretch: if self.antialias { (from / to).max(1.0) } else { 1.0 },
                excludes_outside: self.antialias,
            };
            filter.apply(x, axis, length, |at| match mode {
                Interpolation::Nearest => (at * from / to).floor(),
                _ if self.align_corners => at * (from - 1.0) / (to - 1.0).max(1.0),
                _ => (at + 0.5) * from / to - 0.5,
            })
        };
        in_full_precision(x, |x| (first..).zip(&self.size).fold(x, along))
    }
}

/// How a value is found between the elements of an axis.
pub(crate) struct Filter {
    pub mode: Interpolation,
    /// The coefficient of Keys's cubic.
    pub cubic: f64,
    /// How many times wider than usual it is.
    pub stretch: f64,
    /// Whether taps beyond the ends are left out. Otherwise they read the ends.
    pub excludes_outside: bool,
}

impl Filter {
    /// `length` elements along an axis, each from where `source` says. For the nearest, that is a whole number.
    pub fn apply(&self, x: Tensor, axis: usize, length: usize, source: impl Fn(f64) -> f64) -> Tensor {
        if axis < 2 {
            return self.along(x, axis, length, source);
        }
        // With channels last, as convolutions leave them, each index takes a run of elements and not one.
        let order: Vec<_> = [0].into_iter().chain(2..x.rank()).chain([1]).collect();
        permuted(self.along(permuted(x, &order), axis - 1, length, source), &invert_order(&order))
    }

    fn along(&self, x: Tensor, axis: usize, length: usize, source: impl Fn(f64) -> f64) -> Tensor {
        let last = x.dims()[axis] as f64 - 1.0;
        let inside = |place: f64| place.min(last).max(0.0);
        if self.mode == Interpolation::Nearest || length == 0 {
            let places = constant_from_fn(TensorInfo::new(DataType::I64, [length]), |at| inside(source(at as f64)));
            return take_axis(x, places, axis, false);
        }
        let reach = (self.stretch * if self.mode == Interpolation::Linear { 1.0 } else { 2.0 }).ceil();
        let shape = [&[(2.0 * reach) as usize, length], &vec![1; x.rank() - axis - 1][..]].concat();
        let tap = |index: usize| {
            let centre = source((index % length) as f64);
            (centre.ceil() - reach + (index / length) as f64, centre)
        };
        let places = constant_from_fn(TensorInfo::new(DataType::I64, &shape[..2]), |index| inside(tap(index).0));
        let weights = constant_from_fn(x.info().with_shape(&shape), |index| match tap(index) {
            (place, _) if self.excludes_outside && place != inside(place) => 0.0,
            (place, centre) => self.weight((place - centre).abs() / self.stretch),
        });
        let total = summed(weights, &[0]);
        let weights = weights / select(equal(total, 0), 1, total);
        squeezed(summed(take_axis(x, places, axis, false) * weights, &[axis]), &[axis])
    }

    fn weight(&self, distance: f64) -> f64 {
        match distance {
            _ if self.mode == Interpolation::Linear => (1.0 - distance).max(0.0),
            ..2.0 => cubic_piece(self.cubic, distance > 1.0).iter().fold(0.0, |sum, term| sum * distance + term),
            _ => 0.0,
        }
    }
}

/// The coefficients of Keys's cubic, the highest power's first, for distances from 0 to 1, or from 1 to 2.
pub(super) fn cubic_piece(a: f64, is_outer: bool) -> [f64; 4] {
    if is_outer { [a, -5.0 * a, 8.0 * a, -4.0 * a] } else { [a + 2.0, -(a + 3.0), 0.0, 1.0] }
}
