//! Normalising by a tensor's own mean and variance along any axes, as batch norm does in training.

use super::prelude::*;

/// The mean and the variance, which keep the axes.
pub(crate) fn moments(x: Tensor, axes: &[usize]) -> (Tensor, Tensor) {
    let mean = averaged(x, axes);
    (mean, averaged(square(x - mean), axes))
}

/// `x` less its mean, times `weight` over the root of its variance. `weight` has the shape of those [`moments`].
pub(crate) fn rescaled(x: Tensor, (mean, variance): (Tensor, Tensor), weight: Option<Tensor>, eps: f64) -> Tensor {
    let weight = broadcasted(weight.unwrap_or_else(|| scalar(x.data_type(), 1.0)), &mean.dims());
    Rescaled { eps }.apply((x, mean, variance, weight))
}

/// An op of its own for the sake of its gradient, which takes two reductions and one map.
#[custom_op(signature = <T: Float>(x: T[..s], mean, variance, weight) -> T[..s], function = by_own_moments)]
pub struct Rescaled {
    pub eps: f64,
}

impl Expand for Rescaled {
    fn expand(&self, (x, mean, variance, weight): Self::Inputs) -> Tensor {
        (x - mean) * (weight / sqrt(variance + self.eps))
    }
}

/// The gradient of `x` includes what flows through the moments, so those get none.
impl Grad for Rescaled {
    fn grad(&self, (x, mean, variance, weight): Self::Inputs, _: Tensor, dy: Tensor) -> Self::Inputs {
        let axes: Dims = (0..x.rank()).filter(|&axis| mean.dims()[axis] == 1).collect();
        let (deviation, variance) = (x - mean, variance + self.eps);
        let along = summed(dy * deviation, &axes);
        let dx = dy - averaged(dy, &axes) - deviation * (along / (variance * count(x, &axes) as f64));
        (dx * (weight / sqrt(variance)), 0.into(), 0.into(), along / sqrt(variance))
    }
}
