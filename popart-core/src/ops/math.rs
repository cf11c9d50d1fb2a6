//! Roots, exponentials, logarithms, and circular and hyperbolic functions.

use std::f64::consts::{LOG2_E, LOG10_E};

use super::prelude::*;

unary_ops! { Float:
    /// `1 / x`.
    Reciprocal = |x| 1 / x;
    /// The square root.
    Sqrt = |x| map(Function::Sqrt, [x]);
    /// `1 / sqrt(x)`.
    Rsqrt = |x| in_full_precision(x, |x| 1 / sqrt(x));
    /// e to the power of `x`.
    Exp = |x| map(Function::Exp, [x]);
    /// `exp(x) - 1`, which stays accurate near zero.
    Expm1 = |x| map(Function::Expm1, [x]);
    /// The natural logarithm.
    Log = |x| map(Function::Log, [x]);
    /// `log(1 + x)`, which stays accurate near zero.
    Log1p = |x| map(Function::Log1p, [x]);
    /// The logarithm to base 2.
    Log2 = |x| scaled_log(x, LOG2_E);
    /// The logarithm to base 10.
    Log10 = |x| scaled_log(x, LOG10_E);
    /// The sine of radians.
    Sin = |x| map(Function::Sin, [x]);
    /// The cosine of radians.
    Cos = |x| map(Function::Cos, [x]);
    /// The tangent of radians.
    Tan = |x| map(Function::Tan, [x]);
    /// The inverse sine.
    Asin = |x| map(Function::Asin, [x]);
    /// The inverse cosine.
    Acos = |x| map(Function::Acos, [x]);
    /// The inverse tangent.
    Atan = |x| map(Function::Atan, [x]);
    /// The hyperbolic sine.
    Sinh = |x| map(Function::Sinh, [x]);
    /// The hyperbolic cosine.
    Cosh = |x| map(Function::Cosh, [x]);
    /// The hyperbolic tangent.
    Tanh = |x| map(Function::Tanh, [x]);
    /// The inverse hyperbolic sine.
    Asinh = |x| map(Function::Asinh, [x]);
    /// The inverse hyperbolic cosine.
    Acosh = |x| map(Function::Acosh, [x]);
    /// The inverse hyperbolic tangent.
    Atanh = |x| map(Function::Atanh, [x]);
    /// The error function.
    Erf = |x| map(Function::Erf, [x]);
}

/// Through a wider type, so that the logarithm of a power of the base is whole.
fn scaled_log(x: Tensor, scale: f64) -> Tensor {
    let wider = if x.data_type().is_half() { DataType::F32 } else { DataType::F64 };
    converted(log(converted(x, wider)) * scale, x.data_type())
}
