//! Layers and losses.

use crate::language::grad;
use crate::onnx::data_types::from_code;
use crate::onnx::operators::normalization::{batch_normalized, grouped, standardized};
use crate::onnx::operators::prelude::*;
use crate::onnx::operators::table::Statistic;
use crate::onnx::operators::windows::{AutoPad, Geometry, biased, convolved};
use crate::ops::moments::moments;
use crate::primitives::PadAxis;

operators! {
    GroupNormalization 1 (x, scale, bias) [num_groups: usize, epsilon: f64 = 1e-5] => {
        let groups = grouped(x, num_groups)?;
        let y = reshaped(standardized(groups, 2, epsilon, true, Code(DataType::F32)), &x.dims());
        let (mean, variance) = moments(widened(groups), &[2]);
        let [mean, inverse] = [mean, rsqrt(variance + epsilon)].map(|it| converted(flatten(it), x.data_type()));
        (y * along(scale, x, 1)? + along(bias, x, 1)?, mean, inverse)
    };
    BatchNormalization 1 (node: Node, x, scale, bias, mean: Statistic, var: Statistic)
    [epsilon: f64 = 1e-5, momentum: f64 = 0.9] => {
        let is_training = (1..5).any(|output| node.wants(output));
        let mut outputs = batch_normalized(x, [scale, bias, mean.0, var.0], epsilon, is_training.then_some(momentum), true)?;
        if let [_, _, running, _, batch] = &mut outputs[..] {
            // The running variance is unbiased.
            let samples = x.info().elements() as f64 / batch.info().elements() as f64;
            *running += *batch * ((1.0 - momentum) / (samples - 1.0));
        }
        outputs
    };
    ShapedDropout 1 (x) [shape: Vec<usize>, ratio: f64 = 0.5] => {
        x * broadcast_to(dropout(filled(&x.info().with_shape(shape), 1.0), ratio), x.shape())
    };
    LSTM 1 (x, weights, bias: Option<Tensor>, state: Option<Tensor>, steps: Option<Tensor>) [output_full_sequence: bool = true] => {
        let ([_, _, inputs], [gates, rows, hidden]) = (lengths("x", x)?, lengths("weights", weights)?);
        ensure!([gates, rows] == [4, inputs + hidden], "weights of {} don't fit {}", weights.info(), x.info());
        // The forget gate comes first here, and second in `Lstm`.
        let order = integers(&[1, 0, 2, 3])?;
        let weights = reshape_axes(swapped(take_axis(weights, order, 0, false), 1, 2), 0, 2, &[4 * hidden]);
        let bias = bias.map(|bias| flatten(take_axis(reshaped(bias, &[4, hidden]), order, 0, false)));
        let [h, c] = [0, 1].map(|at| state.map(|it| squeezed(sliced(reshaped(it, &[2, x.dim(1), hidden]), 0, at, 1), &[0])));
        let (all, h, c) = Lstm::new().apply((x, sliced(weights, 1, 0, inputs), sliced(weights, 1, inputs, hidden), bias, h, c, steps));
        (if output_full_sequence { all } else { h }, c)
    };
    MultiConv 1 (inputs: Vec<Option<Tensor>>)
    [numConvs: usize, strides: List, pads: List, dilations: List, inDilations: List, outPads: List] => {
        ensure!(inputs.len().div_ceil(3) == numConvs, "{numConvs} convolutions need three inputs each");
        let mut lists = [strides, dilations, inDilations, pads, outPads].map(|list| list.filter(|list| !list.is_empty()));
        let outputs = inputs.chunks(3).map(|three| next_convolution(three, &mut lists)).collect::<Result<Vec<_>>>()?;
        ensure!(lists.iter().flatten().all(Vec::is_empty), "its attributes have more numbers than its convolutions need");
        outputs
    };
    SplineBasis 1 (points, sizes, is_open) [degree: usize] => spline_basis(points, sizes, is_open, degree)?;
    SplineWeighting 1 (x, weights, basis, indices) => {
        let ([edges, inputs], [_, corners]) = (lengths("x", x)?, lengths("basis", basis)?);
        let terms = matmul(reshaped(x, &[edges, 1, 1, inputs]), take_axis(weights, indices, 0, false));
        let terms = reshaped(terms, &[edges, corners, weights.dim(-1)]);
        squeezed(matmul(reshaped(basis, &[edges, 1, corners]), terms), &[1])
    };

    IdentityLoss 1 (x) [reduction: Total = Total::Mean] => reduced_loss(x, reduction.name());
    L1 1 (x) [lambda: f64, reduction: Total = Total::Mean] => in_full_precision(x, |x| reduced_loss(abs(x) * lambda, reduction.name()));
    Nll 1 (x, labels) [reduction: Total = Total::Mean, ignoreIndex: Option<i64>, inputIsLogProbability: bool = false] => {
        let last = at_least_rank(x, 1)?.len() - 1;
        ensure!(*labels.dims() == x.dims()[..last], "labels of {} don't fit {}", labels.info(), x.info());
        let labels = converted(labels, DataType::I64);
        let is_kept = ignoreIndex.map_or_else(|| equal(labels, labels), |ignored| not_equal(labels, ignored));
        let chosen = squeezed(gather_elements(x, reshape_axes(select(is_kept, labels, 0), last, 0, &[1]), last, false), &[last]);
        let least = if x.data_type() == DataType::F16 { 6.104e-5 } else { 1e-7 };
        in_full_precision(chosen, |chosen| {
            let terms = select(is_kept, -if inputIsLogProbability { chosen } else { log(maximum(chosen, least)) }, 0);
            let kept = maximum(sum(converted(is_kept, terms.data_type())), 1);
            if reduction == Total::Mean { sum(terms) / kept } else { reduced_loss(terms, reduction.name()) }
        })
    };
    Ctc 1 (node: Node, logs, targets, steps, target_lengths)
    [reduction: Total = Total::Mean, blank: usize = 0, zeroInfinity: bool = false, outDataType: i64 = 0] => {
        let data_type = if outDataType == 0 { logs.data_type() } else { from_code(outDataType)? };
        let (wide, name) = (widened(logs), reduction.name());
        let loss = CtcLoss::new().blank(blank).zero_infinity(zeroInfinity).reduction(name).apply((wide, targets, steps, target_lengths));
        (converted(loss, data_type), node.wants(1).then(|| converted(grad(sum(loss), wide), data_type)))
    };
}

choices!(Total: Sum = "Sum", Mean = "Mean", None = "None");

impl Total {
    /// What popart's own losses call it.
    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::None => "none",
        }
    }
}

/// One of a `MultiConv`'s convolutions, which takes its share from the front of each list.
fn next_convolution(inputs: &[Option<Tensor>], lists: &mut [List; 5]) -> Result<Tensor> {
    let &[Some(x), Some(w), ref bias @ ..] = inputs else { bail!("an input is missing") };
    let axes = at_least_rank(x, 3)?.len() - 2;
    let mut share = |at: usize, count: usize| match &mut lists[at] {
        Some(list) if list.len() < count => bail!("its attributes have too few numbers for {}", x.info()),
        list => Ok(list.as_mut().map(|list| list.drain(..count).collect::<Vec<_>>())),
    };
    let (strides, dilations, spacing) = (share(0, axes)?, share(1, axes)?, share(2, axes)?);
    let (pads, margins) = (share(3, 2 * axes)?, share(4, 2 * axes)?);
    let number =
        |list: &List, axis: usize, at| list.as_ref().filter(|_| axis >= 2).map_or(0, |it| it[at + axis - 2] as usize);
    let zero = scalar(x.data_type(), 0.0);
    let x =
        padded(x, zero, |axis| PadAxis { between: number(&spacing, axis, 0).saturating_sub(1), ..PadAxis::default() });
    let groups = x.dim(1) / at_least_rank(w, 3)?[1].max(1);
    let geometry = Geometry { auto_pad: AutoPad::NotSet, dilations, kernel_shape: None, pads, strides };
    let y = convolved(x, w, None, geometry, groups)?;
    let margin = |axis| PadAxis { before: number(&margins, axis, 0), after: number(&margins, axis, axes), between: 0 };
    biased(padded(y, zero, margin), bias.first().copied().flatten())
}

/// For each of `[edges, axes]` points, the weight and the index of each control point that reaches it.
fn spline_basis(points: Tensor, sizes: Tensor, is_open: Tensor, degree: usize) -> Result<(Tensor, Tensor)> {
    let [edges, axes] = lengths("pseudo", points)?;
    ensure!((1..=3).contains(&degree), "`degree` is {degree}, but must be 1, 2 or 3");
    let [sizes, is_open] = [sizes, is_open].map(|it| reshaped(converted(it, DataType::I32), &[axes]));
    let places = widened(points) * widened(converted(sizes - is_open * degree, points.data_type()));
    let corner = TensorInfo::new(places.data_type(), [edges, 1, 1]);
    let (mut weights, mut indices) = (filled(&corner, 1.0), filled(&corner.with_data_type(DataType::I32), 0.0));
    ensure!(axes <= 16, "{} has more than 16 axes to interpolate along", points.info());
    // The first axis varies fastest, in both.
    for axis in (0..axes).rev() {
        let (place, size) = (reshape_axes(sliced(places, 1, axis, 1), 1, 0, &[1]), sliced(sizes, 0, axis, 1));
        let knots = (converted(floor(place), DataType::I32) + iota(DataType::I32, degree + 1, 0)) % size;
        let merged = |x: Tensor| reshape_axes(x, 1, 2, &[x.dim(1) * x.dim(2), 1]);
        (weights, indices) =
            (merged(weights * uniform_spline(place - floor(place), degree)), merged(indices * size + knots));
    }
    Ok((converted(squeezed(weights, &[2]), points.data_type()), squeezed(indices, &[2])))
}

/// The pieces of a B-spline at `[edges, 1, 1]` fractions of an interval, along the last axis, by Cox and de Boor's rule.
fn uniform_spline(fraction: Tensor, degree: usize) -> Tensor {
    (1..=degree).fold(ones_like(fraction), |lower, degree| {
        let (zero, rise) = (zeros_like(fraction), fraction + degree - iota(fraction.data_type(), degree + 1, 0));
        (rise * concatenate(&[zero, lower], 2) + (degree + 1 - rise) * concatenate(&[lower, zero], 2)) / degree
    })
}
