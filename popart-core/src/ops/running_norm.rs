//! Batch normalisation in evaluation mode, which is an op of its own so that an export can tell it.

use super::prelude::*;

/// Each channel less its `mean`, over the root of its `variance`, times `weight`, plus `bias`.
#[custom_op(signature = <T: Float>(x: T[..s], mean, variance, weight: Option<_>, bias: Option<_>) -> T[..s], function = by_running_statistics)]
pub struct RunningNorm {
    pub eps: f64,
}

impl Expand for RunningNorm {
    fn expand(&self, (x, mean, variance, weight, bias): Self::Inputs) -> Tensor {
        let factor = weight.map_or(1.into(), |it| across(it, x)) / sqrt(across(variance, x) + self.eps);
        let shift = bias.map_or_else(|| -across(mean, x) * factor, |bias| across(bias, x) - across(mean, x) * factor);
        in_full_precision(x, |x| x * factor + shift)
    }
}

/// A vector, shaped to broadcast along the channels of `x`.
pub(super) fn across(vector: Tensor, x: Tensor) -> Tensor {
    reshape_axes(widened(vector), 1, 0, &vec![1; x.rank() - 2])
}
