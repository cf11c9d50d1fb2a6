//! Activation functions, with PyTorch's names and defaults.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::prelude::*;

unary_ops! { Number:
    /// `maximum(x, 0)`. Its gradient at zero is 0.
    Relu = |x| maximum(x, 0);
}

impl Grad for Relu {
    fn grad(&self, _: Tensor, y: Tensor, dy: Tensor) -> Tensor {
        select(greater(y, 0), dy, 0)
    }
}

unary_ops! { Float:
    /// `1 / (1 + exp(-x))`.
    Sigmoid = |x| map(Function::Sigmoid, [x]);
    /// `log(sigmoid(x))`, which doesn't underflow.
    Logsigmoid = |x| -softplus(-x);
    /// `x * sigmoid(x)`, also called swish.
    Silu = |x| in_full_precision(x, |x| x * sigmoid(x));
    /// `log(1 + exp(x))`, which doesn't overflow.
    Softplus = |x| in_full_precision(x, |x| relu(x) + log1p(exp(-abs(x))));
    /// `x / (1 + abs(x))`.
    Softsign = |x| in_full_precision(x, |x| x / (abs(x) + 1));
    /// `x * tanh(softplus(x))`.
    Mish = |x| in_full_precision(x, |x| x * tanh(softplus(x)));
    /// `clip(x / 6 + 0.5, 0, 1)`.
    Hardsigmoid = |x| in_full_precision(x, |x| clip(x * (1.0 / 6.0) + 0.5, 0, 1));
    /// `x * hardsigmoid(x)`.
    Hardswish = |x| in_full_precision(x, |x| x * hardsigmoid(x));
    /// The [`elu()`] whose scale and `alpha` keep a mean of 0 and a variance of 1.
    Selu = |x| in_full_precision(x, |x| positive_or(x, |x| expm1(x) * 1.673_263_242_354_377_2) * 1.050_700_987_355_480_5);
}

impl Grad for Hardsigmoid {
    fn grad(&self, x: Tensor, _: Tensor, dy: Tensor) -> Tensor {
        // At the corners it is 0, as in PyTorch.
        select(less(abs(x), 3), dy * (1.0 / 6.0), 0)
    }
}

impl Grad for Softplus {
    fn grad(&self, x: Tensor, _: Tensor, dy: Tensor) -> Tensor {
        dy * sigmoid(x)
    }
}

/// `x` where it is positive, and a function of it elsewhere. The function never sees a positive number, on which it
/// might overflow and so turn the gradient into NaN.
fn positive_or(x: Tensor, function: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    let is_positive = greater(x, 0);
    select(is_positive, x, function(select(is_positive, 0, x)))
}

/// `x` where it is positive, and `x * negative_slope` elsewhere.
#[custom_op(signature = <T: Float>(x: T[..s]) -> T[..s])]
pub struct LeakyRelu {
    /// The slope below zero.
    #[default(0.01)]
    negative_slope: f64,
}

impl Expand for LeakyRelu {
    fn expand(&self, x: Tensor) -> Tensor {
        prelu(x, self.negative_slope)
    }
}

impl Grad for LeakyRelu {
    fn grad(&self, x: Tensor, _: Tensor, dy: Tensor) -> Tensor {
        select(greater(x, 0), dy, dy * self.negative_slope)
    }
}

binary_ops! { Number:
    /// `x` where it is positive, and `x * slope` elsewhere. The two broadcast.
    Prelu = |x, slope| select(greater(x, 0), x, x * slope);
}

/// `x` where it is positive, and `alpha * expm1(x)` elsewhere.
#[custom_op(signature = <T: Float>(x: T[..s]) -> T[..s])]
pub struct Elu {
    /// How far below zero it levels out.
    #[default(1.0)]
    alpha: f64,
}

impl Expand for Elu {
    fn expand(&self, x: Tensor) -> Tensor {
        in_full_precision(x, |x| positive_or(x, |x| expm1(x) * self.alpha))
    }
}

/// `x` where it is positive, and `alpha * expm1(x / alpha)` elsewhere.
#[custom_op(signature = <T: Float>(x: T[..s]) -> T[..s])]
pub struct Celu {
    /// How far below zero it levels out.
    #[default(1.0)]
    alpha: f64,
}

impl Expand for Celu {
    fn expand(&self, x: Tensor) -> Tensor {
        in_full_precision(x, |x| positive_or(x, |x| expm1(x / self.alpha) * self.alpha))
    }
}

/// `x` times the probability that a standard normal variable is below it.
#[custom_op(signature = <T: Float>(x: T[..]) -> _, rule = gelu_shape)]
pub struct Gelu {
    /// `"tanh"` for the approximation that GPT-2 uses.
    #[default("none")]
    approximate: String,
}

const fn gelu_shape(x: Shape, approximate: Value) -> Ruling {
    check!(expect_choice("approximate", approximate, r#""none" or "tanh""#));
    Accept(x)
}

impl Gelu {
    /// The approximate probability is `sigmoid(x * (LINEAR + CUBIC * x²))`, since `1 + tanh(u)` is `2 * sigmoid(2u)`.
    const LINEAR: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f64 = 0.044715 * Self::LINEAR;

    fn probability(&self, x: Tensor) -> Tensor {
        match &*self.approximate {
            "tanh" => sigmoid(x * (x * x * Self::CUBIC + Self::LINEAR)),
            _ => erf(x * FRAC_1_SQRT_2) * 0.5 + 0.5,
        }
    }
}

impl Expand for Gelu {
    fn expand(&self, x: Tensor) -> Tensor {
        in_full_precision(x, |x| x * self.probability(x))
    }
}

/// A function of `x` alone, so that no step of the expansion need be kept for it.
impl Grad for Gelu {
    fn grad(&self, x: Tensor, _: Tensor, dy: Tensor) -> Tensor {
        dy * in_full_precision(x, |x| {
            let probability = self.probability(x);
            let density = match &*self.approximate {
                "tanh" => probability * (1 - probability) * (x * x * (3.0 * Self::CUBIC) + Self::LINEAR),
                _ => exp(x * x * -0.5) * (Self::LINEAR / 4.0),
            };
            x * density + probability
        })
    }
}
