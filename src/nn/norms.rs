//! The layers that normalise.

use super::common::require;
use crate::ops::{self, swapaxes};
use crate::{Tensor, assign, cond, graph, init, training};

graph! {
    /// A mean of 0 and a variance of 1 over the axes from `axis` on, times `weight`, plus `bias`. PyTorch's `LayerNorm`.
    #[track_caller]
    pub fn layer_norm<T: Float>(
        x: T[..shape],
        axis: i64 = -1,
        eps: f64 = 1e-5,
        elementwise_affine: bool = true,
        bias: bool = true,
    ) -> T[..shape] {
        let normalized = from_axis(x, axis);
        let weight = elementwise_affine.then(|| scale(x, &normalized));
        let bias = (elementwise_affine && bias).then(|| shift(x, &normalized));
        ops::layer_norm(x, weight, bias, axis = axis, eps = eps)
    }

    /// A mean square of 1 over the axes from `axis` on, times `weight`. PyTorch's `RMSNorm`.
    #[track_caller]
    pub fn rms_norm<T: Float>(
        x: T[..shape],
        axis: i64 = -1,
        eps: Option<f64> = None,
        elementwise_affine: bool = true,
    ) -> T[..shape] {
        let weight = elementwise_affine.then(|| scale(x, &from_axis(x, axis)));
        ops::rms_norm(x, weight, axis = axis, eps = eps)
    }

    /// A mean of 0 and a variance of 1 in each group of a sample's channels, times `weight`, plus `bias`. PyTorch's `GroupNorm`.
    #[track_caller]
    pub fn group_norm<T: Float>(
        x: T[batch, channels, ..rest],
        groups: usize,
        eps: f64 = 1e-5,
        affine: bool = true,
    ) -> T[batch, channels, ..rest] {
        let (weight, bias) = affine.then(|| (scale(x, &[channels]), shift(x, &[channels]))).unzip();
        ops::group_norm(x, weight, bias, groups, eps = eps)
    }

    /// A mean of 0 and a variance of 1 in each channel, times `weight`, plus `bias`. PyTorch's `BatchNorm1d`, `2d` and `3d`.
    ///
    /// Training uses the batch's statistics, moves the buffers `running_mean` and `running_var` towards them, and counts
    /// `num_batches_tracked`. Evaluation uses the buffers. Without `track_running_stats` there are none, and both use the batch's.
    #[track_caller]
    pub fn batch_norm<T: Float>(
        x: T[batch, channels, ..rest],
        eps: f64 = 1e-5,
        momentum: f64 = 0.1,
        affine: bool = true,
        track_running_stats: bool = true,
    ) -> T[batch, channels, ..rest] {
        let (weight, bias) = affine.then(|| (scale(x, &[channels]), shift(x, &[channels]))).unzip();
        if !track_running_stats {
            let as_one_sample = swapaxes(x, 0, 1)[None];
            return swapaxes(ops::instance_norm(as_one_sample, weight, bias, eps = eps)[0], 0, 1);
        }
        buffer running_mean: T[channels] = init::zeros();
        buffer running_var: T[channels] = init::ones();
        buffer num_batches_tracked: i64[] = init::zeros();
        cond(training(), || _ = assign(num_batches_tracked, num_batches_tracked + 1), || ());
        ops::batch_norm(x, running_mean, running_var, weight, bias, eps = eps, momentum = momentum)
    }

    fn scale(like: T[..], shape: &[usize]) -> Tensor {
        var weight: T[..shape] = init::ones();
        weight
    }

    fn shift(like: T[..], shape: &[usize]) -> Tensor {
        var bias: T[..shape] = init::zeros();
        bias
    }
}

/// The lengths of the axes from this one on.
fn from_axis(x: Tensor, axis: i64) -> Vec<usize> {
    let rank = x.rank() as i64;
    require!((-rank..rank).contains(&axis), "`axis` is {axis}, but `x` is {}", x.info());
    x.shape().split_off(axis.rem_euclid(rank.max(1)) as usize)
}
