//! Ops that rescale along an axis.

use super::prelude::*;
use crate::primitives::Epsilon;

/// `exp(x)` divided by its sum along an axis.
#[custom_op(signature = <T: Float>(x: T[..]) -> _, rule = along_axis)]
pub struct Softmax {
    /// The axis that sums to 1.
    #[default(-1)]
    axis: i64,
}

impl Expand for Softmax {
    fn expand(&self, x: Tensor) -> Tensor {
        primitive(Primitive::Softmax { axis: position(x, self.axis), log: false }, &[x])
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
        primitive(Primitive::Softmax { axis: position(x, self.axis), log: true }, &[x])
    }
}

/// `x` with a mean of 0 and a variance of 1 along its last axes, times `weight`, plus `bias`.
#[custom_op(
    signature = <T: Float>(x: T[..], weight: Option<_>, bias: Option<_>) -> _,
    rule = rescaled(x, weight, bias, self.axis),
)]
pub struct LayerNorm {
    /// The first of the axes that are normalised together.
    #[default(-1)]
    axis: i64,
    /// What is added to the variance.
    #[default(1e-5)]
    eps: f64,
}

const fn rescaled(x: Shape, weight: Option<Shape>, bias: Option<Shape>, axis: Value) -> Ruling {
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
        let (axis, shape) = (position(x, self.axis), x.dims());
        let lines = regrouped(x, axis, shape.len() - axis, &[shape[axis..].iter().product()]);
        let normalize = Primitive::Normalize { epsilon: Epsilon::new(self.eps), centre: true };
        let standard = reshaped(primitive(normalize, &[lines]), &shape);
        let scaled = weight.map_or(standard, |weight| standard * weight);
        bias.map_or(scaled, |bias| scaled + bias)
    }
}
