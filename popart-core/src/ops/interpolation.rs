//! Resizing: each axis in turn is filtered at places that are known while tracing.

use popart_kernels::interpolation::Table;

use super::choices::choices;
use super::prelude::*;
use super::resampling::resampled;
use crate::trace::{Infer, or_fail};
use crate::types::{Result, bail, ensure};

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
        let table = |(axis, &length): (usize, &usize)| {
            let (from, to) = (x.dims()[axis] as f64, length as f64);
            let filter = Filter {
                mode,
                cubic: if self.antialias { -0.5 } else { -0.75 },
                stretch: if self.antialias { (from / to).max(1.0) } else { 1.0 },
                excludes_outside: self.antialias,
            };
            let source = |at: f64| match mode {
                Interpolation::Nearest => (at * from / to).floor(),
                _ if self.align_corners => at * (from - 1.0) / (to - 1.0).max(1.0),
                _ => (at + 0.5) * from / to - 0.5,
            };
            Ok((axis, filter.table([x.dims()[axis], length], source)?))
        };
        let changed = (x.rank() - self.size.len()..).zip(&self.size).filter(|&(axis, &to)| x.dims()[axis] != to);
        let Some(tables) = or_fail(changed.map(table).collect()) else { return x };
        if mode == Interpolation::Nearest {
            resampled(x, tables)
        } else {
            in_full_precision(x, |x| resampled(x, tables))
        }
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
    /// The table from one length to another, with each element where `source` says. For the nearest, that is a whole number.
    pub fn table(&self, [from, to]: [usize; 2], source: impl Fn(f64) -> f64) -> Result<Table> {
        ensure!(from > 0 || to == 0, "an empty axis can't be resized to {to}");
        let reach = match self.mode {
            Interpolation::Nearest => 0.5,
            Interpolation::Linear => self.stretch.ceil(),
            Interpolation::Cubic => (2.0 * self.stretch).ceil(),
        };
        let count = (2.0 * reach) as usize;
        let Some(mut table) = Table::with_room(from, to, count) else {
            bail!("there is no memory to resize {from} to {to}")
        };
        let inside = |place: f64| place.min(from as f64 - 1.0).max(0.0);
        for centre in (0..to).map(|at| source(at as f64)) {
            if self.mode == Interpolation::Nearest {
                table.push([(inside(centre) as usize, 1.0)]);
                continue;
            }
            let places = (0..count).map(|tap| centre.ceil() - reach + tap as f64);
            let taps = places.filter(|&place| !self.excludes_outside || place == inside(place));
            let taps = taps.map(|place| (inside(place) as usize, self.weight((place - centre).abs() / self.stretch)));
            let total: f64 = taps.clone().map(|tap| tap.1).sum();
            table.push(taps.map(|(place, weight)| (place, if total == 0.0 { weight } else { weight / total })));
        }
        Ok(table)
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
fn cubic_piece(a: f64, is_outer: bool) -> [f64; 4] {
    if is_outer { [a, -5.0 * a, 8.0 * a, -4.0 * a] } else { [a + 2.0, -(a + 3.0), 0.0, 1.0] }
}
