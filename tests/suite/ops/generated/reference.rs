//! Ops by their definitions, an element at a time, in `f64`.

use popart::ndarray::{ArrayD, Axis, Dimension, indices};

pub type Array = ArrayD<f64>;

/// The array whose element at each place is `element(place)`.
pub fn tabulate(shape: &[usize], element: impl Fn(&[usize]) -> f64) -> Array {
    Array::from_shape_fn(shape, |place| element(place.slice()))
}

/// The element that a place of a broadcast array holds.
pub fn at(x: &Array, place: &[usize]) -> f64 {
    let own = place[place.len() - x.ndim()..].iter().zip(x.shape()).map(|(&at, &length)| at % length);
    x[&*Vec::from_iter(own)]
}

/// `place` with another position along an axis.
pub fn moved(place: &[usize], axis: usize, position: usize) -> Vec<usize> {
    [&place[..axis], &[position], &place[axis + 1..]].concat()
}

pub fn broadcast_shape(shapes: &[&[usize]]) -> Vec<usize> {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap();
    let length = |back| shapes.iter().filter_map(|shape| shape.iter().rev().nth(back).copied()).find(|&it| it != 1);
    (0..rank).rev().map(|back| length(back).unwrap_or(1)).collect()
}

pub fn elementwise(operands: &[Array], function: impl Fn(&[f64]) -> f64) -> Array {
    let shape = broadcast_shape(&Vec::from_iter(operands.iter().map(Array::shape)));
    tabulate(&shape, |place| function(&Vec::from_iter(operands.iter().map(|x| at(x, place)))))
}

/// The larger, or NaN if either is.
pub fn larger(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

/// Folds some axes, which stay with length 1.
pub fn reduce(x: &Array, axes: &[usize], first: f64, combine: fn(f64, f64) -> f64) -> Array {
    let fold = |x: Array, &axis| x.fold_axis(Axis(axis), first, |&a, &b| combine(a, b)).insert_axis(Axis(axis));
    axes.iter().fold(x.clone(), fold)
}

/// Replaces each line along an axis by a function of it.
pub fn lines(x: &Array, axis: usize, function: impl Fn(&[f64]) -> Vec<f64>) -> Array {
    let mut result = x.clone();
    for mut line in result.lanes_mut(Axis(axis)) {
        let new = function(&line.to_vec());
        line.iter_mut().zip(new).for_each(|(to, from)| *to = from);
    }
    result
}

pub fn log_softmax(line: &[f64]) -> Vec<f64> {
    let largest = line.iter().copied().fold(f64::NEG_INFINITY, larger);
    let total: f64 = line.iter().map(|x| (x - largest).exp()).sum();
    line.iter().map(|x| x - largest - total.ln()).collect()
}

pub fn standardise(line: &[f64], eps: f64) -> Vec<f64> {
    let mean = line.iter().sum::<f64>() / line.len() as f64;
    let variance = line.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / line.len() as f64;
    line.iter().map(|x| (x - mean) / (variance + eps).sqrt()).collect()
}

pub fn matmul(a: &Array, b: &Array) -> Array {
    let ((a_batch, &[rows, depth]), (b_batch, &[_, columns])) =
        (a.shape().split_last_chunk().unwrap(), b.shape().split_last_chunk().unwrap());
    let shape = [broadcast_shape(&[a_batch, b_batch]), vec![rows, columns]].concat();
    let last = shape.len() - 1;
    tabulate(&shape, |place| {
        (0..depth).map(|k| at(a, &moved(place, last, k)) * at(b, &moved(place, last - 1, k))).sum()
    })
}

/// A window over the last two of four axes.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

impl Window {
    /// How many positions it has along each axis.
    pub fn positions(&self, shape: &[usize]) -> [usize; 2] {
        [0, 1].map(|axis| {
            let room =
                (shape[axis + 2] + 2 * self.padding[axis]).checked_sub((self.size[axis] - 1) * self.dilation[axis] + 1);
            room.map_or(0, |room| room / self.stride[axis] + 1)
        })
    }

    /// Each tap of the window that gives `place`, with the element of a channel that it covers, unless that is padding.
    fn taps(&self, x: &Array, place: &[usize], channel: usize) -> impl Iterator<Item = ([usize; 2], Option<f64>)> {
        indices(self.size).into_iter().map(move |(i, j)| {
            let along = |axis: usize, tap: usize| {
                (place[axis + 2] * self.stride[axis] + tap * self.dilation[axis]).wrapping_sub(self.padding[axis])
            };
            ([i, j], x.get([place[0], channel, along(0, i), along(1, j)]).copied())
        })
    }

    pub fn pool(&self, x: &Array, first: f64, combine: fn(f64, f64) -> f64) -> Array {
        let shape = [&x.shape()[..2], &self.positions(x.shape())].concat();
        tabulate(&shape, |place| self.taps(x, place, place[1]).filter_map(|(_, element)| element).fold(first, combine))
    }

    pub fn convolve(&self, x: &Array, weight: &Array, groups: usize) -> Array {
        let (filters, depth) = (weight.shape()[0], weight.shape()[1]);
        tabulate(&[[x.shape()[0], filters], self.positions(x.shape())].concat(), |place| {
            let term = |channel| {
                let taps = self.taps(x, place, place[1] / (filters / groups) * depth + channel);
                taps.map(|([i, j], element)| element.unwrap_or(0.0) * weight[[place[1], channel, i, j]]).sum::<f64>()
            };
            (0..depth).map(term).sum()
        })
    }
}
