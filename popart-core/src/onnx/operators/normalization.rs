//! Ops that rescale along some axes, and the losses that are built on them.

use super::prelude::*;
use super::reductions::{lp_norm, spatial_axes};
use super::views::as_matrix;
use crate::onnx::operators::table::Statistic;
use crate::ops::moments::{moments, rescaled};
use crate::ops::running_norm::RunningNorm;
use crate::primitives::WindowAxis;

pub const FLOAT: Code = Code(DataType::F32);

operators! {
    // Until opset 13, these took all the axes from `axis` on together.
    Softmax 1 (x) [axis: i64 = 1] => by_rows(x, axis, softmax);
    LogSoftmax 1 (x) [axis: i64 = 1] => by_rows(x, axis, log_softmax);
    Hardmax 1 (x) [axis: i64 = 1] => by_rows(x, axis, |x| hardmax(x, -1));
    Softmax 13 (x) [axis: i64 = -1] => Softmax::new().axis(axis).apply(x);
    LogSoftmax 13 (x) [axis: i64 = -1] => LogSoftmax::new().axis(axis).apply(x);
    Hardmax 13 (x) [axis: i64 = -1] => hardmax(x, axis);

    BatchNormalization 1 (x, scale, bias, mean: Statistic, var: Statistic)
    [epsilon: f64 = 1e-5, momentum: f64 = 0.9, spatial: bool = true, is_test: bool = false] => {
        batch_normalized(x, [scale, bias, mean.0, var.0], epsilon, (!is_test).then_some(momentum), spatial)?
    };
    BatchNormalization 7 (node: Node, x, scale, bias, mean: Statistic, var: Statistic)
    [epsilon: f64 = 1e-5, momentum: f64 = 0.9, spatial: bool = true] => {
        let is_training = (1..5).any(|output| node.wants(output));
        batch_normalized(x, [scale, bias, mean.0, var.0], epsilon, is_training.then_some(momentum), spatial)?
    };
    BatchNormalization 14 (x, scale, bias, mean: Statistic, var: Statistic)
    [epsilon: f64 = 1e-5, momentum: f64 = 0.9, training_mode: bool = false] => {
        batch_normalized(x, [scale, bias, mean.0, var.0], epsilon, training_mode.then_some(momentum), true)?
    };
    InstanceNormalization 1 (x, scale, bias) [epsilon: f64 = 1e-5] => {
        at_least_rank(x, 2)?;
        standardized(x, 2, epsilon, true, FLOAT) * along(scale, x, 1)? + along(bias, x, 1)?
    };
    GroupNormalization 18 (x, scale, bias) [num_groups: usize, epsilon: f64 = 1e-5] => {
        let groups = grouped(x, num_groups)?;
        let y = standardized(groups, 2, epsilon, true, FLOAT) * along(scale, groups, 1)? + along(bias, groups, 1)?;
        reshaped(y, &x.dims())
    };
    GroupNormalization 21 (x, scale, bias) [num_groups: usize, epsilon: f64 = 1e-5, stash_type: Code = FLOAT] => {
        let y = reshaped(standardized(grouped(x, num_groups)?, 2, epsilon, true, stash_type), &x.dims());
        y * along(scale, x, 1)? + along(bias, x, 1)?
    };
    LayerNormalization 17 (node: Node, x, scale, bias: Option<Tensor>)
    [axis: i64 = -1, epsilon: f64 = 1e-5, stash_type: Code = FLOAT] => {
        let norm = Norm { axis: resolve_axis(x, axis), epsilon, stash: stash_type };
        norm.layer(x, scale, bias, node.output_count() > 1)
    };
    RMSNormalization 23 (x, scale) [axis: i64 = -1, epsilon: f64 = 1e-5, stash_type: Code = FLOAT] => {
        Norm { axis: resolve_axis(x, axis), epsilon, stash: stash_type }.rms(x, scale, false)
    };
    MeanVarianceNormalization 9 (x) [axes: Vec<i64> = vec![0, 2, 3], epsilon: f64 = 1e-9] => {
        let axes = resolve_axes(x, (!axes.is_empty()).then_some(&axes));
        in_full_precision(x, |x| {
            let (mean, variance) = moments(x, &axes);
            (x - mean) / (sqrt(variance) + epsilon)
        })
    };
    LpNormalization 1 (x) [axis: i64 = -1, p: u8 = 2] => {
        ensure!(matches!(p, 1 | 2), "`p` is {p}, but must be 1 or 2");
        let (axes, divide) = ([resolve_axis(x, axis)], |x: Tensor, by| x / select(equal(by, 0), 1, by));
        in_full_precision(x, |x| {
            // Squares neither overflow nor vanish once the largest element is 1.
            let largest = detach(reduced(abs(x), Reduction::Max, &axes));
            let x = divide(x, select(isfinite(largest), largest, 1));
            divide(x, lp_norm(x, &axes, p.into()))
        })
    };
    LRN 1 (x) [size: u32, alpha: f64 = 1e-4, beta: f64 = 0.75, bias: f64 = 1.0] => {
        ensure!(size > 0 && x.rank() > 1, "it needs channels and a size, but has {} and {size}", x.info());
        let single = WindowAxis { size: 1, stride: 1, dilation: 1, before: 0, after: 0 };
        let across = WindowAxis { size: size as usize, before: (size as isize - 1) / 2, after: size as isize / 2, ..single };
        let pool = Primitive::Pool { window: [across, single][..].into(), reduction: Reduction::Sum };
        in_full_precision(x, |x| {
            let sums = reshaped(primitive(pool, &[reshape_axes(collapse_around(x * x, 1), 1, 0, &[1])]), &x.dims());
            x / power(sums * (alpha / f64::from(size)) + bias, beta)
        })
    };

    NegativeLogLikelihoodLoss 12 (x, labels, weights: Option<Setting>)
    [ignore_index: Option<i64>, reduction: Total = Total::Mean] => {
        likelihood_loss(x, labels, weights.map(|it| it.0), ignore_index, reduction)?
    };
    SoftmaxCrossEntropyLoss 12 (x, labels, weights: Option<Setting>)
    [ignore_index: Option<i64>, reduction: Total = Total::Mean] => {
        let logs = LogSoftmax::new().axis(1).apply(x);
        (likelihood_loss(logs, labels, weights.map(|it| it.0), ignore_index, reduction)?, logs)
    };
}

choices!(Total: None = "none", Sum = "sum", Mean = "mean");

/// A function along the axes from `axis` on, taken together.
pub fn by_rows(x: Tensor, axis: i64, function: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    if resolve_axis(x, axis) == x.rank() - 1 { function(x) } else { reshaped(function(as_matrix(x, axis)), &x.dims()) }
}

fn hardmax(x: Tensor, axis: i64) -> Tensor {
    if x.dims()[resolve_axis(x, axis)] == 0 {
        return x;
    }
    let places = Argmax::new().axis(axis).keepdims(true).apply(x);
    let ones = filled(&places.info().with_data_type(x.data_type()), 1.0);
    scatter_elements(filled(&x.info(), 0.0), places, ones, resolve_axis(x, axis), None)
}

/// Normalises the axes from `axis` on together. The primitive works in `f32` or better, so only `f64` needs a cast.
pub fn standardized(x: Tensor, axis: usize, epsilon: f64, centre: bool, stash: Code) -> Tensor {
    let wide = if stash.0 == DataType::F64 { converted(x, stash.0) } else { x };
    converted(normalized(wide, axis, epsilon, centre), x.data_type())
}

/// A normalisation of the axes from `axis` on. Its statistics, where they are wanted, have the type `stash`.
#[derive(Clone, Copy)]
pub struct Norm {
    pub axis: usize,
    pub epsilon: f64,
    pub stash: Code,
}

impl Norm {
    /// Layer norm, and then the mean and the reciprocal of the deviation.
    pub fn layer(self, x: Tensor, scale: Tensor, bias: Option<Tensor>, wants_statistics: bool) -> Vec<Tensor> {
        let y = if self.stash.0 == DataType::F64 {
            plus(standardized(x, self.axis, self.epsilon, true, self.stash) * scale, bias)
        } else {
            LayerNorm::new().axis(self.axis).eps(self.epsilon).apply((x, Some(scale), bias))
        };
        let statistics = wants_statistics.then(|| moments(converted(x, self.stash.0), &self.axes(x)));
        statistics.map_or(vec![y], |(mean, variance)| vec![y, mean, rsqrt(variance + self.epsilon)])
    }

    /// RMS norm, and then the reciprocal of the root mean square.
    pub fn rms(self, x: Tensor, scale: Tensor, wants_statistic: bool) -> Vec<Tensor> {
        let y = converted(standardized(x, self.axis, self.epsilon, false, self.stash), scale.data_type()) * scale;
        let mean_square = wants_statistic.then(|| averaged(square(converted(x, self.stash.0)), &self.axes(x)));
        mean_square.map_or(vec![y], |mean_square| vec![y, rsqrt(mean_square + self.epsilon)])
    }

    fn axes(self, x: Tensor) -> Dims {
        (self.axis..x.rank()).collect()
    }
}

/// `[batch, groups, the rest]`.
pub fn grouped(x: Tensor, groups: usize) -> Result<Tensor> {
    let shape = at_least_rank(x, 2)?;
    ensure!(shape[1].checked_rem(groups) == Some(0), "the channels of {} don't make {groups} groups", x.info());
    Ok(reshaped(x, &[shape[0], groups, shape[1..].iter().product::<usize>() / groups]))
}

/// With a momentum it uses the batch's statistics, and also gives the next running ones, and the batch's.
pub fn batch_normalized(
    x: Tensor,
    parameters: [Tensor; 4],
    epsilon: f64,
    momentum: Option<f64>,
    is_spatial: bool,
) -> Result<Vec<Tensor>> {
    let is_per_channel = |it: &Tensor| x.rank() > 1 && it.info() == x.info().with_shape([x.dim(1)]);
    if momentum.is_none() && is_spatial && parameters.iter().all(is_per_channel) {
        let [scale, bias, mean, variance] = parameters;
        return Ok(vec![RunningNorm { eps: epsilon }.apply((x, mean, variance, Some(scale), Some(bias)))]);
    }
    let (data_type, wide) = (x.data_type(), widened(x));
    let x = if x.rank() == 1 { reshaped(wide, &[x.dim(0), 1]) } else { wide };
    let fit = |at: usize| match converted(parameters[at], x.data_type()) {
        parameter if is_spatial => along(parameter, x, 1),
        parameter => Ok(reshaped(parameter, &at_least_rank(x, 2)?[1..])),
    };
    let (scale, bias, running) = (fit(0)?, fit(1)?, [fit(2)?, fit(3)?]);
    let axes: Dims = [0].into_iter().chain(if is_spatial { spatial_axes(x)? } else { Dims::new() }).collect();
    let [mean, variance] = if momentum.is_some() { moments(x, &axes).into() } else { running };
    let y = if momentum.is_some() {
        rescaled(x, (mean, variance), Some(scale), epsilon) + bias
    } else {
        let factor = scale / sqrt(variance + epsilon);
        x * factor + (bias - mean * factor)
    };
    let mut outputs = vec![converted(reshaped(y, &wide.dims()), data_type)];
    if let Some(momentum) = momentum {
        let next =
            [(running[0], mean), (running[1], variance)].map(|(old, new)| old * momentum + new * (1.0 - momentum));
        let restore = |statistic| converted(reshaped(statistic, &parameters[2].dims()), parameters[2].data_type());
        outputs.extend(next.into_iter().chain([mean, variance]).map(restore));
    }
    Ok(outputs)
}

/// `logs` has its classes on axis 1.
pub fn likelihood_loss(
    logs: Tensor,
    labels: Tensor,
    weights: Option<Tensor>,
    ignored: Option<i64>,
    total: Total,
) -> Result<Tensor> {
    let shape = at_least_rank(logs, 2)?;
    let fits = *labels.dims() == [&shape[..1], &shape[2..]].concat() && labels.data_type().is_integer();
    ensure!(fits, "labels of {} don't fit {}", labels.info(), logs.info());
    let labels = converted(labels, DataType::I64);
    let counts = ignored.map_or_else(|| equal(labels, labels), |ignored| not_equal(labels, ignored));
    let labels = select(counts, labels, 0);
    let terms = -widened(squeezed(gather_elements(logs, reshape_axes(labels, 1, 0, &[1]), 1, false), &[1]));
    let weights = weights.map(|weights| reshaped(widened(weights), &shape[1..2]));
    let weights = select(counts, weights.map_or_else(|| ones_like(terms), |it| take_axis(it, labels, 0, false)), 0);
    let terms = select(counts, terms * weights, 0);
    let loss = if total == Total::Mean { sum(terms) / sum(weights) } else { reduced_loss(terms, total.word()) };
    Ok(converted(loss, logs.data_type()))
}
