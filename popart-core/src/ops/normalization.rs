//! Ops that rescale along an axis.

use super::prelude::*;
use crate::primitives::Real;

/// `exp(x)` divided by its sum along an axis.
#[custom_op(signature = <T: Float>(x: T[..]) -> _, rule = along_axis)]
pub struct Softmax {
    /// The axis that sums to 1.
    #[default(-1)]
    axis: i64,
}

impl Expand for Softmax {
    fn expand(&self, x: Tensor) -> Tensor {
        primitive(Primitive::Softmax { axis: resolve_axis(x, self.axis), log: false }, &[x])
    }
}

/// The logarithm of [`softmax()`], which doesn't underflow.
#[custom_op(signature = <T: Float>(x: T[..]) -> _, rule = along_axis)]
pub struct LogSoftmax {
    /// The axis whose exponentials sum to 1.
    #[default(-1)]
    axis: i64,
}

impl Expand for LogSoftmax {
    fn expand(&self, x: Tensor) -> Tensor {
        primitive(Primitive::Softmax { axis: resolve_axis(x, self.axis), log: true }, &[x])
    }
}

/// `x` with a mean of 0 and a variance of 1 along its last axes, times `weight`, plus `bias`.
#[custom_op(
    signature = <T: Float>(x: T[..], weight: Option<_>, bias: Option<_>) -> _,
    rule = layer_norm_shape(x, weight, bias, self.axis),
)]
pub struct LayerNorm {
    /// The first of the axes that are normalised together.
    #[default(-1)]
    axis: i64,
    /// What is added to the variance.
    #[default(1e-5)]
    eps: f64,
}

const fn layer_norm_shape(x: Shape, weight: Option<Shape>, bias: Option<Shape>, axis: Value) -> Ruling {
    if let Some(weight) = weight {
        check!(shape::same_type(x, weight));
        check!(expect_broadcast_to("weight", weight, x));
    }
    if let Some(bias) = bias {
        check!(shape::same_type(x, bias));
        check!(expect_broadcast_to("bias", bias, x));
    }
    along_axis(x, axis)
}

impl Expand for LayerNorm {
    fn expand(&self, (x, weight, bias): Self::Inputs) -> Tensor {
        let scaled = normalized(x, weight, self.axis, self.eps, true);
        bias.map_or(scaled, |bias| scaled + bias)
    }
}

/// `x` with a mean square of 1 along its last axes, times `weight`.
#[custom_op(signature = <T: Float>(x: T[..], weight: Option<_>) -> _, rule = rms_norm_shape(x, weight, self.axis))]
pub struct RmsNorm {
    /// The first of the axes that are normalised together.
    #[default(-1)]
    axis: i64,
    /// What is added to the mean square. `None` is the machine epsilon of `f32`, or for `f64` its own.
    eps: Option<f64>,
}

const fn rms_norm_shape(x: Shape, weight: Option<Shape>, axis: Value) -> Ruling {
    layer_norm_shape(x, weight, None, axis)
}

impl Expand for RmsNorm {
    fn expand(&self, (x, weight): Self::Inputs) -> Tensor {
        let epsilon = if x.data_type() == DataType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        normalized(x, weight, self.axis, self.eps.unwrap_or(epsilon), false)
    }
}

fn normalized(x: Tensor, weight: Option<Tensor>, axis: i64, epsilon: f64, centre: bool) -> Tensor {
    let (axis, shape) = (resolve_axis(x, axis), x.dims());
    let lines = reshape_axes(x, axis, shape.len() - axis, &[shape[axis..].iter().product()]);
    let standard = reshaped(primitive(Primitive::Normalize { epsilon: Real::new(epsilon), centre }, &[lines]), &shape);
    weight.map_or(standard, |weight| standard * weight)
}
