//! Reading images between their pixels, at points that are known only on the device.
//!
//! A filter's weights are polynomials in a coordinate's fraction. So the slope along an axis is another such filter, and
//! [`Sample`] and its adjoint give all of each other's derivatives.

use popart_kernels::interpolation::{MAX_AXES, Outside, Sampler, Sampling};

use super::interpolation::Interpolation;
use super::prelude::*;
use crate::trace::Infer;
use crate::types::Result;

/// With fewer channels than this, moving them last costs more than it saves.
const MIN_LANES: usize = 6;

/// `x` of `[batch, channels, spatial…]` at the points of `[batch, points]`, as `[batch, channels, points]`.
///
/// There is a tensor of coordinates for each spatial axis, which count elements. All are `f32`, or all `f64`.
pub(crate) fn sampled(x: Tensor, coordinates: &[Tensor], mode: Interpolation, outside: Outside) -> Tensor {
    let (shape, points) = (x.dims(), coordinates[0].dim(1));
    let pixels = shape[2..].iter().product();
    require!(coordinates.len() <= MAX_AXES && pixels < 1 << 31, "{} is too large to be sampled", x.info());
    require!(pixels > 0 || shape[0] * shape[1] * points == 0, "{} has no pixels to sample", x.info());
    let sampler = |&length: &usize| Sampler { length, outside, weights: polynomials(mode) };
    let whole = |&at| reshape_axes(if mode == Interpolation::Nearest { round(at) } else { at }, 0, 0, &[1]);
    let op = Sample { axes: Vec::from_iter(shape[2..].iter().map(sampler)).into() };
    let x = reshaped(x, &[shape[0], shape[1], pixels, 1]);
    let arrange = |x| if shape[1] < MIN_LANES { x } else { swapped(x, 1, 3) };
    squeezed(arrange(op.apply((arrange(x), concatenate(&Vec::from_iter(coordinates.iter().map(whole)), 0)))), &[3])
}

/// The weights of a filter's taps. The cubic is Keys's, as PyTorch has it.
fn polynomials(mode: Interpolation) -> Vec<Vec<f64>> {
    const A: f64 = -0.75;
    match mode {
        Interpolation::Nearest => vec![vec![1.0]],
        Interpolation::Linear => vec![vec![-1.0, 1.0], vec![1.0, 0.0]],
        Interpolation::Cubic => vec![
            vec![A, -2.0 * A, A, 0.0],
            vec![A + 2.0, -(A + 3.0), 0.0, 1.0],
            vec![-(A + 2.0), 2.0 * A + 3.0, -A, 0.0],
            vec![-A, A, 0.0, 0.0],
        ],
    }
}

/// A coordinate along an axis of this length, moved to where it reads the same within that.
pub(super) fn brought_inside(at: Tensor, length: usize, outside: Outside) -> Tensor {
    match outside {
        Outside::Zeros => at,
        Outside::Reflection { margin } if let span @ 0.5.. = length as f64 - 1.0 + 2.0 * margin => {
            let (shifted, period) = (at + margin, 2.0 * span);
            span - margin - abs(shifted - floor(shifted / period) * period - span)
        }
        _ => clip(at, 0, length.saturating_sub(1)),
    }
}

/// The values of images at points. The channels are either the groups or the lanes.
#[custom_op(signature = <T: Float>(x: T[batch, groups, _, lanes], at: T[_, batch, points]) -> T[batch, groups, points, lanes])]
struct Sample {
    axes: Planned<Vec<Sampler>>,
}

/// The adjoint of [`Sample`]: images that are the sums of the values, each spread over its taps.
#[custom_op(signature = <T: Float>(values: T[batch, groups, points, lanes], at: T[_, batch, points]) -> T[batch, groups, _, lanes])]
struct Splat {
    axes: Planned<Vec<Sampler>>,
}

impl Infer for Splat {
    fn infer(&self, (values, _): (TensorInfo, TensorInfo)) -> Result<TensorInfo> {
        Ok(values.with_length(2, self.axes.iter().map(|axis| axis.length).product()))
    }
}

/// For each corner of the cells that the points lie in, its pixel and its weight, as `[batch × groups, points, 1]`.
fn corners(axes: &[Sampler], at: Tensor, groups: usize) -> Vec<(Tensor, Tensor)> {
    let (batch, points) = (at.dim(1), at.dim(2));
    let taps = |(index, axis): (usize, &Sampler)| {
        let at = reshaped(sliced(at, 0, index, 1), &[batch, 1, points]);
        let at = reshaped(broadcasted(at, &[batch, groups, points]), &[batch * groups, points, 1]);
        let (below, last) = (floor(at), axis.length.saturating_sub(1));
        let tap = |(tap, terms): (usize, &Vec<f64>)| {
            let place = below + axis.offset(tap);
            let weight = terms.iter().fold(zeros_like(at), |sum, &term| sum * (at - below) + term);
            // Every tap reads a valid element. With zeros outside, one that lay there gets no weight.
            let is_inside = greater_equal(place, 0) & less_equal(place, last);
            let weight = if axis.outside == Outside::Zeros { select(is_inside, weight, 0) } else { weight };
            (clip(converted(brought_inside(place, axis.length, axis.outside), DataType::I64), 0, last), weight)
        };
        (axis.length, axis.weights.iter().enumerate().map(tap).collect::<Vec<_>>())
    };
    let combine = |(outer, rows): (usize, Vec<(Tensor, Tensor)>), (inner, taps): (usize, Vec<(Tensor, Tensor)>)| {
        let with_inner = |(row, a): (Tensor, Tensor)| taps.iter().map(move |&(at, b)| (row * inner + at, a * b));
        (outer * inner, rows.into_iter().flat_map(with_inner).collect())
    };
    axes.iter().enumerate().map(taps).reduce(combine).map_or(Vec::new(), |all| all.1)
}

/// `x` with its batch and its groups as one axis.
fn planes(x: Tensor) -> Tensor {
    reshape_axes(x, 0, 2, &[x.dim(0) * x.dim(1)])
}

impl Expand for Sample {
    fn expand(&self, (x, at): (Tensor, Tensor)) -> Tensor {
        let read = |(pixels, weights)| gather_rows(planes(x), pixels, false) * weights;
        let values = corners(&self.axes, at, x.dim(1)).into_iter().map(read).reduce(add).expect("there is a corner");
        reshape_axes(values, 0, 1, &x.dims()[..2])
    }
}

impl Expand for Splat {
    fn expand(&self, (values, at): (Tensor, Tensor)) -> Tensor {
        let info = planes(values).info().with_length(1, self.axes.iter().map(|axis| axis.length).product());
        let spread = |sums, (pixels, weights)| {
            let scatter = Primitive::Scatter { wrap: false, reduction: Some(Reduction::Sum) };
            primitive(scatter, &[sums, pixels, planes(values) * weights])
        };
        let sums = corners(&self.axes, at, values.dim(1)).into_iter().fold(filled(&info, 0.0), spread);
        reshape_axes(sums, 0, 1, &values.dims()[..2])
    }
}

fn kernel<'a>(axes: &'a [Sampler], data_type: DataType, values: &[usize]) -> Sampling<'a> {
    Sampling { data_type, axes, shape: std::array::from_fn(|axis| values[axis]) }
}

impl Compute for Sample {
    fn scratch(&self, _: (TensorInfo, TensorInfo)) -> Scratch {
        Scratch::new().per_thread::<u8>(Sampling::worker_bytes(&self.axes))
    }

    fn compute(&self, (x, at): (Operand<'_>, Operand<'_>), mut y: OperandMut<'_>) -> Result<()> {
        let (pool, scratch) = x.threads().for_kernel();
        kernel(&self.axes, x.data_type(), y.shape()).sample(pool, [x.bytes(), at.bytes()], y.unzeroed(), scratch);
        Ok(())
    }
}

impl Compute for Splat {
    fn scratch(&self, _: (TensorInfo, TensorInfo)) -> Scratch {
        Scratch::new().per_thread::<u8>(Sampling::worker_bytes(&self.axes))
    }

    fn compute(&self, (y, at): (Operand<'_>, Operand<'_>), mut x: OperandMut<'_>) -> Result<()> {
        let (pool, scratch) = y.threads().for_kernel();
        kernel(&self.axes, y.data_type(), y.shape()).splat(pool, [y.bytes(), at.bytes()], x.unzeroed(), scratch);
        Ok(())
    }
}

/// The gradient of the coordinates, of the sum of `factors` times the values of `x` there.
fn slopes(axes: &[Sampler], x: Tensor, at: Tensor, factors: Tensor) -> Tensor {
    let along = |axis: usize| {
        let mut axes = axes.to_vec();
        for terms in &mut axes[axis].weights {
            terms.pop();
            terms.iter_mut().rev().zip(1..).for_each(|(term, power)| *term *= f64::from(power));
        }
        reshaped(summed(Sample { axes: axes.into() }.apply((x, at)) * factors, &[1, 3]), &[1, at.dim(1), at.dim(2)])
    };
    concatenate(&Vec::from_iter((0..axes.len()).map(along)), 0)
}

impl Grad for Sample {
    fn grad(&self, (x, at): (Tensor, Tensor), _: Tensor, dy: Tensor) -> (Tensor, Tensor) {
        (Splat { axes: self.axes.clone() }.apply((dy, at)), slopes(&self.axes, x, at, dy))
    }
}

impl Grad for Splat {
    fn grad(&self, (values, at): (Tensor, Tensor), _: Tensor, dx: Tensor) -> (Tensor, Tensor) {
        (Sample { axes: self.axes.clone() }.apply((dx, at)), slopes(&self.axes, dx, at, values))
    }
}

#[cfg(test)]
mod tests {
    use popart_kernels::interpolation::{Outside, Sampler};

    use super::{Sample, Splat, polynomials};
    use crate::op_check::{OpCheck, noise};
    use crate::ops::Interpolation::{Cubic, Linear, Nearest};

    #[test]
    fn the_kernels_agree_with_the_expansions() {
        let mirrors = [0.0, 0.5].map(|margin| Outside::Reflection { margin });
        let cases: [(&[usize], _, _, _); 6] = [
            (&[5], Cubic, mirrors[0], [2, 3, 70, 1]),
            (&[4, 6], Linear, Outside::Zeros, [2, 1, 9, 21]),
            (&[3, 1], Cubic, mirrors[1], [1, 2, 5, 1]),
            (&[4, 5], Nearest, Outside::Border, [2, 2, 7, 1]),
            (&[2, 3, 4], Linear, Outside::Border, [1, 1, 6, 7]),
            (&[7, 6], Linear, Outside::Zeros, [2, 1, 700, 85]),
        ];
        for (lengths, mode, outside, shape @ [batch, groups, points, lanes]) in cases {
            let axes = || {
                Vec::from_iter(lengths.iter().map(|&length| Sampler { length, outside, weights: polynomials(mode) }))
            };
            let (x, at) = (
                noise(&[batch, groups, lengths.iter().product(), lanes], -1.0..1.0),
                noise(&[lengths.len(), batch, points], -7.0..9.0),
            );
            // Finite differences mustn't straddle the corner at a whole coordinate.
            let at = at.mapv(|at| at.floor() + 0.2 + 0.6 * (at - at.floor()));
            let checks = [OpCheck::new(Sample { axes: axes().into() }), OpCheck::new(Splat { axes: axes().into() })];
            for (check, input) in checks.into_iter().zip([x, noise(&shape, -1.0..1.0)]) {
                if points < 100 { check } else { check.without_gradient() }.run((input, &at)).unwrap();
            }
        }
    }
}
