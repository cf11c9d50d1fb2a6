//! Ops from bytes to bytes. Each takes the steps that onnxruntime's kernel does, so that it rounds the same way.

use crate::onnx::operators::casts::rounding;
use crate::onnx::operators::normalization::by_rows;
use crate::onnx::operators::prelude::*;
use crate::onnx::operators::quantization::{bytes, quantized, requantized, with_parameters};
use crate::onnx::operators::reductions::spatial_axes;
use crate::onnx::operators::windows::{AutoPad, Geometry};
use crate::ops::quantization::{centred, dequantized, mul_add, rounded};

operators! {
    QuantizeLinear 1 (x, scale: Setting, zero: Option<Setting>) [axis: i64 = 1] => {
        let (zero, to) = (zero.map(|it| it.0), zero.map_or(DataType::U8, |it| it.0.data_type()));
        with_parameters(x, scale.0, zero, (axis, 0), |x, scale, zero| quantized(widened(x) / widened(scale), zero, to, true))?
    };
    DequantizeLinear 1 (x: Quantized, scale: Quantized, zero: Option<Quantized>) [axis: i64 = 1] => {
        let y = with_parameters(x.0, scale.0, zero.map(|it| it.0), (axis, 0), |x, scale, zero| Ok(dequantized(x, scale, zero)))?;
        converted(y, scale.0.data_type())
    };

    QLinearAdd 1 (a, a_scale: Setting, a_zero: Zero, b, b_scale: Setting, b_zero: Zero, scale: Setting, zero: Zero) => {
        let mut terms = [(a, Grid::of(a, a_scale, a_zero)?), (b, Grid::of(b, b_scale, b_zero)?)];
        // The kernel starts with the operand that is constant along a row, if one is.
        if is_constant_along_rows(a, b) {
            terms.reverse();
        }
        added(terms, Grid::of(a, scale, zero)?)
    };
    QLinearMul 1 (a, a_scale: Setting, a_zero: Zero, b, b_scale: Setting, b_zero: Zero, scale: Setting, zero: Zero) => {
        let (left, right, to) = (Grid::of(a, a_scale, a_zero)?, Grid::of(b, b_scale, b_zero)?, Grid::of(a, scale, zero)?);
        let product = centred(a, Some(left.zero), DataType::F32) * centred(b, Some(right.zero), DataType::F32);
        to.nearest_with_zero(product * (left.scale * right.scale / to.scale))
    };
    QLinearSigmoid 1 (x, x_scale: Setting, x_zero: Zero, scale: Setting, zero: Zero) => {
        Grid::of(x, scale, zero)?.codes(sigmoid(Grid::of(x, x_scale, x_zero)?.floats(x)))
    };
    QLinearLeakyRelu 1 (x, x_scale: Setting, x_zero: Zero, scale: Setting, zero: Zero) [alpha: f64 = 0.01] => {
        Grid::of(x, scale, zero)?.codes(prelu(Grid::of(x, x_scale, x_zero)?.floats(x), alpha))
    };
    QLinearSoftmax 1 (x, x_scale: Setting, x_zero: Zero, scale: Setting, zero: Zero) [axis: Option<i64>, opset: i64] => {
        let (logits, to) = (Grid::of(x, x_scale, x_zero)?.floats(x), Grid::of(x, scale, zero)?);
        let shares = match opset {
            ..13 => by_rows(logits, axis.unwrap_or(-1), softmax),
            _ => Softmax::new().axis(axis.unwrap_or(-1)).apply(logits),
        };
        // The kernel cuts the number of steps in 1 down to a whole one.
        rounded(shares * floor(1 / to.scale), Some(to.zero), x.data_type())
    };
    QLinearConcat 1 (scale: Setting, zero, triples: Vec<Tensor>) [axis: i64] => {
        let (triples @ [[first, ..], ..], []) = triples.as_chunks::<3>() else {
            bail!("each input needs a scale and a zero point");
        };
        let to = Grid::of(*first, scale, Some(zero))?;
        let part = |&[x, scale, zero]: &[Tensor; 3]| {
            Grid::of(x, Setting(scale), Some(zero)).map(|from| if from.is(to) { x } else { to.codes(from.floats(x)) })
        };
        concatenate(&triples.iter().map(part).collect::<Result<Vec<_>>>()?, resolve_axis(*first, axis))
    };
    QLinearGlobalAveragePool 1 (x, x_scale: Setting, x_zero: Zero, scale: Setting, zero: Zero) [channels_last: bool = false] => {
        let (from, to) = (Grid::of(x, x_scale, x_zero)?, Grid::of(x, scale, zero)?);
        with_channels_first(x, channels_last, |x| global_means(x, from, to))?
    };
    QLinearAveragePool 1 (x, x_scale: Setting, x_zero: Zero, scale: Setting, zero: Zero) [
        auto_pad: AutoPad = AutoPad::NotSet, kernel_shape: List, pads: List, strides: List,
        ceil_mode: bool = false, count_include_pad: bool = false, channels_last: bool = false,
    ] => {
        let (from, to) = (Grid::of(x, x_scale, x_zero)?, Grid::of(x, scale, zero)?);
        with_channels_first(x, channels_last, |x| {
            let window = Geometry { auto_pad, dilations: None, kernel_shape, pads, strides }.over(x)?;
            if window.iter().zip(&x.dims()[2..]).all(|(it, &length)| (it.size, it.before, it.after) == (length, 0, 0)) {
                return global_means(x, from, to);
            }
            // What `ceil_mode` adds counts as padding here, though not in `AveragePool`.
            let window = placed_over(x, &window, ceil_mode && auto_pad == AutoPad::NotSet);
            // Means often lie midway between two codes, where the order of the sum decides.
            let means = rounding(|| window_means(from.floats(x), &window, false, count_include_pad));
            Ok(to.nearest_with_zero(means / to.scale))
        })?
    };
}

type Zero = Option<Tensor>;

/// The scale and the zero point of a whole tensor.
#[derive(Clone, Copy)]
struct Grid {
    scale: Tensor,
    zero: Tensor,
}

impl Grid {
    /// For bytes of the same type as `x`.
    fn of(x: Tensor, scale: Setting, zero: Zero) -> Result<Self> {
        let data_type = bytes(x)?.data_type();
        let zero = shaped("zero_point", zero.unwrap_or_else(|| scalar(data_type, 0.0)), &[])?;
        ensure!(zero.data_type() == data_type, "a zero point is {}, but the codes are {data_type}", zero.data_type());
        Ok(Self { scale: converted(shaped("scale", scale.0, &[])?, DataType::F32), zero })
    }

    /// Whether the two are known to be the same.
    fn is(self, other: Self) -> bool {
        let are_equal = |a: Tensor, b: Tensor| a.literal().is_some_and(|a| Some(a) == b.literal());
        are_equal(self.scale, other.scale) && are_equal(self.zero, other.zero)
    }

    fn floats(self, codes: Tensor) -> Tensor {
        dequantized(codes, self.scale, Some(self.zero))
    }

    fn codes(self, floats: Tensor) -> Tensor {
        rounded(floats / self.scale, Some(self.zero), self.zero.data_type())
    }

    /// The codes of floats that have been divided by the scale. The zero point is added before they are rounded.
    fn nearest_with_zero(self, scaled: Tensor) -> Tensor {
        rounded(scaled + converted(self.zero, DataType::F32), None, self.zero.data_type())
    }
}

/// Whether `a` is broadcast along the last axis that has more than one element in either, or there is no such axis.
fn is_constant_along_rows(a: Tensor, b: Tensor) -> bool {
    let from_end = |x: Tensor| x.dims().into_iter().rev().chain(std::iter::repeat(1));
    from_end(a).zip(from_end(b)).take(a.rank().max(b.rank())).find(|both| *both != (1, 1)).is_none_or(|it| it.0 == 1)
}

/// Two fused multiply-adds onto a constant, which has all the zero points in it.
fn added([(a, left), (b, right)]: [(Tensor, Grid); 2], to: Grid) -> Tensor {
    let (float, [a_ratio, b_ratio]) = (|x| converted(x, DataType::F32), [left, right].map(|it| it.scale / to.scale));
    let fixed = float(to.zero) - mul_add(a_ratio, float(left.zero), b_ratio * float(right.zero));
    rounded(mul_add(float(a), a_ratio, mul_add(float(b), b_ratio, fixed)), None, to.zero.data_type())
}

fn global_means(x: Tensor, from: Grid, to: Grid) -> Result<Tensor> {
    let axes = spatial_axes(x)?;
    let sums = summed(centred(x, Some(from.zero), DataType::I32), &axes);
    requantized(sums, [from.scale, scalar(DataType::F32, 1.0), to.scale * count(x, &axes)], to.zero)
}

/// A function of `[batch, channels, spatial…]`, applied to `x`, which may have its channels last.
fn with_channels_first(x: Tensor, are_last: bool, function: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let last = at_least_rank(x, 3)?.len() - 1;
    let order: Dims = if are_last { [0, last].into_iter().chain(1..last).collect() } else { (0..=last).collect() };
    Ok(permuted(function(permuted(x, &order))?, &invert_order(&order)))
}
