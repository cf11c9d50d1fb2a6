//! Normalisation of `[batch, channels, spatial…]`, with a weight and a bias for each channel.

use super::moments::{moments, rescaled};
use super::prelude::*;
use super::running_norm::{RunningNorm, across};
use crate::trace::{assign, cond, current, training};

/// Refuses an input `name` that hasn't one element for each channel of `x`.
const fn per_channel(name: &str, input: Option<Shape>, x: Shape) -> Ruling {
    if matches!(x.rank(), Some(0 | 1)) {
        refuse!("`x` is ", x, ", but must have axes for the batch and the channels");
    }
    let wanted = Shape::scalar(x.data_type()).push(x.dim(1));
    match input {
        Some(input) if !matches!(shape::conform("", input, wanted), Accept(_)) => {
            refuse!("`", name, "` is ", input, ", but the channels of ", x, " need ", wanted)
        }
        _ => Accept(x),
    }
}

/// Each channel with a mean of 0 and a variance of 1, times `weight`, plus `bias`.
///
/// In training mode it uses the batch's statistics, and moves `mean` and `variance`, which are `buffer`s, towards them.
/// Otherwise it uses those.
#[custom_op(
    signature = <T: Float>(x: T[..], mean, variance, weight: Option<_>, bias: Option<_>) -> _,
    rule = batch_norm_shape(x, mean, variance, weight, bias),
    inline,
)]
pub struct BatchNorm {
    /// The batch's share in the next `mean` and `variance`.
    #[default(0.1)]
    momentum: f64,
    /// What is added to the variance.
    #[default(1e-5)]
    eps: f64,
}

const fn batch_norm_shape(
    x: Shape,
    mean: Shape,
    variance: Shape,
    weight: Option<Shape>,
    bias: Option<Shape>,
) -> Ruling {
    check!(per_channel("mean", Some(mean), x));
    check!(per_channel("variance", Some(variance), x));
    affine_shape(x, weight, bias)
}

impl Expand for BatchNorm {
    fn expand(&self, (x, mean, variance, weight, bias): Self::Inputs) -> Tensor {
        let (wide, momentum) = (widened(x), self.momentum);
        require!((0.0..=1.0).contains(&momentum), "`momentum` is {momentum}, but must be from 0 to 1");
        let track = |running: Tensor, batch: Tensor| {
            let (running, batch) = (current(running), detach(reshaped(batch, &running.dims())));
            assign(running, in_full_precision(running, |running| running * (1.0 - momentum) + batch * momentum));
        };
        let by_batch = || {
            let axes: Dims = (0..x.rank()).filter(|&axis| axis != 1).collect();
            let samples = count(x, &axes) as f64;
            require!(samples >= 2.0, "training needs two values or more in each channel of {}", x.info());
            let (centre, spread) = moments(wide, &axes);
            track(mean, centre);
            track(variance, spread * (samples / (samples - 1.0)));
            let y = rescaled(wide, (centre, spread), weight.map(|it| across(it, x)), self.eps);
            converted(bias.map_or(y, |bias| y + across(bias, x)), x.data_type())
        };
        let by_running = || RunningNorm { eps: self.eps }.apply((x, current(mean), current(variance), weight, bias));
        cond(training(), by_batch, by_running)
    }
}

/// Each group of channels in each sample with a mean of 0 and a variance of 1, times `weight`, plus `bias`.
#[custom_op(
    signature = <T: Float>(x: T[..], weight: Option<_>, bias: Option<_>) -> _,
    rule = group_norm_shape(x, weight, bias, self.groups),
)]
pub struct GroupNorm {
    /// How many groups of neighbouring channels there are.
    groups: usize,
    /// What is added to the variance.
    #[default(1e-5)]
    eps: f64,
}

const fn group_norm_shape(x: Shape, weight: Option<Shape>, bias: Option<Shape>, groups: Value) -> Ruling {
    check!(expect_at_least("groups", groups, 1));
    check!(affine_shape(x, weight, bias));
    if let (Dim::Known(channels), Dim::Known(groups)) = (x.dim(1), groups.dim())
        && !channels.is_multiple_of(groups)
    {
        refuse!("the ", channels, " channels of ", x, " don't make ", groups, " equal groups");
    }
    Accept(x)
}

impl Expand for GroupNorm {
    fn expand(&self, (x, weight, bias): Self::Inputs) -> Tensor {
        let shape = x.dims();
        let lines = [shape[0], self.groups, shape[1..].iter().product::<usize>() / self.groups];
        in_full_precision(x, |x| {
            let standard = reshaped(normalized(reshaped(x, &lines), 2, self.eps, true), &shape);
            let scaled = weight.map_or(standard, |weight| standard * across(weight, x));
            bias.map_or(scaled, |bias| scaled + across(bias, x))
        })
    }
}

/// Each channel of each sample with a mean of 0 and a variance of 1, times `weight`, plus `bias`.
#[custom_op(signature = <T: Float>(x: T[..], weight: Option<_>, bias: Option<_>) -> _, rule = affine_shape(x, weight, bias))]
pub struct InstanceNorm {
    /// What is added to the variance.
    #[default(1e-5)]
    eps: f64,
}

const fn affine_shape(x: Shape, weight: Option<Shape>, bias: Option<Shape>) -> Ruling {
    check!(per_channel("weight", weight, x));
    per_channel("bias", bias, x)
}

impl Expand for InstanceNorm {
    fn expand(&self, inputs: Self::Inputs) -> Tensor {
        GroupNorm::new(inputs.0.dim(1).max(1)).eps(self.eps).apply(inputs)
    }
}
