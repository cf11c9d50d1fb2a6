//! Ops that combine or rank the elements along some axes.

use super::prelude::*;
use crate::primitives::Scan;

/// Declares reductions, each of whose axes were an attribute until some opset, and then an input.
macro_rules! with_reductions {
    ({ $($name:ident $since:literal: $rule:expr;)* } $($others:tt)*) => {
        operators! {
            $(
                $name 1 (x) [axes: Option<Vec<i64>>, keepdims: bool = true] => reduce(x, axes, keepdims, false, $rule);
                $name $since (x, axes: Option<Vec<i64>>) [keepdims: bool = true, noop_with_empty_axes: bool = false] => {
                    reduce(x, axes, keepdims, noop_with_empty_axes, $rule)
                };
            )*
            $($others)*
        }
    };
}

with_reductions! {
    {
        ReduceSum 13: summed;
        ReduceProd 18: |x, axes| reduced(x, Reduction::Product, axes);
        ReduceMax 18: |x, axes| reduced(x, Reduction::Max, axes);
        ReduceMin 18: |x, axes| reduced(x, Reduction::Min, axes);
        ReduceMean 18: mean_or_zero;
        ReduceL1 18: |x, axes| summed(abs(x), axes);
        ReduceL2 18: |x, axes| in_floats(x, |x| Norm::new().axis(axes).keepdims(true).apply(x));
        ReduceSumSquare 18: |x, axes| in_full_precision(x, |x| summed(x * x, axes));
        ReduceLogSum 18: |x, axes| in_floats(x, |x| log(summed(x, axes)));
        ReduceLogSumExp 18: |x, axes| in_floats(x, |x| Logsumexp::new().axis(axes).keepdims(true).apply(x));
    }
    GlobalAveragePool 1 (x) => averaged(x, &spatial_axes(x)?);
    GlobalMaxPool 1 (x) => reduced(x, Reduction::Max, &spatial_axes(x)?);
    GlobalLpPool 1 (x) [p: f64 = 2.0] => lp_norm(x, &spatial_axes(x)?, p);
    GlobalLpPool 2 (x) [p: u32 = 2] => lp_norm(x, &spatial_axes(x)?, p.into());

    ArgMax 1 (x) [axis: i64 = 0, keepdims: bool = true, select_last_index: bool = false] => {
        extreme(x, axis, keepdims, true, select_last_index)
    };
    ArgMin 1 (x) [axis: i64 = 0, keepdims: bool = true, select_last_index: bool = false] => {
        extreme(x, axis, keepdims, false, select_last_index)
    };
    TopK 1 (x) [k: usize, axis: i64 = -1] => Topk::new(k).axis(axis).apply(x);
    // Unless `sorted`, any order will do.
    TopK 10 (x, k: usize) [axis: i64 = -1, largest: bool = true, sorted: bool = true] => {
        Topk::new(k).axis(axis).largest(largest).apply(x)
    };

    CumSum 11 (x, axis: i64) [exclusive: bool = false, reverse: bool = false] => {
        scanned(x, Scan { reduction: Reduction::Sum, reverse, exclusive }, resolve_axis(x, axis))
    };
    CumProd 26 (x, axis: i64) [exclusive: bool = false, reverse: bool = false] => {
        scanned(x, Scan { reduction: Reduction::Product, reverse, exclusive }, resolve_axis(x, axis))
    };
    LogCumSumExp 29 (x) [axis: i64 = 0] => Logcumsumexp::new().axis(axis).apply(x);
}

/// `rule` keeps the axes. No axes mean all, unless `noop_with_empty_axes`.
fn reduce(
    x: Tensor,
    axes: Option<Vec<i64>>,
    keepdims: bool,
    noop_with_empty_axes: bool,
    rule: fn(Tensor, &[usize]) -> Tensor,
) -> Tensor {
    let listed = axes.unwrap_or_default();
    let mut axes = resolve_axes(x, (noop_with_empty_axes || !listed.is_empty()).then_some(&listed));
    axes.dedup();
    if keepdims { rule(x, &axes) } else { squeezed(rule(x, &axes), &axes) }
}

/// The mean of nothing is 0, as in onnxruntime. PyTorch relies on that for the empty bags of an `EmbeddingBag`.
fn mean_or_zero(x: Tensor, axes: &[usize]) -> Tensor {
    if count(x, axes) == 0 { summed(x, axes) } else { in_floats(x, |x| averaged(x, axes)) }
}

/// Those after the batch and the channels.
pub fn spatial_axes(x: Tensor) -> Result<Dims> {
    Ok((2..at_least_rank(x, 2)?.len()).collect())
}

pub fn lp_norm(x: Tensor, axes: &[usize], p: f64) -> Tensor {
    match p {
        1.0 => summed(abs(x), axes),
        2.0 => Norm::new().axis(axes).keepdims(true).apply(x),
        _ => in_full_precision(x, |x| power(summed(power(abs(x), p), axes), p.recip())),
    }
}

fn extreme(x: Tensor, axis: i64, keepdims: bool, largest: bool, last: bool) -> Tensor {
    let axis = resolve_axis(x, axis);
    let places = primitive(Primitive::ArgReduce { largest, axis, last }, &[x]);
    if keepdims { places } else { squeezed(places, &[axis]) }
}
