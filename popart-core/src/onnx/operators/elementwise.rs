//! Functions of each element.

use super::casts::{decoded, rounding};
use super::prelude::*;

operators! {
    Identity 1 (x) => x;
    Abs 1 (x) => abs(x);
    Neg 1 (x) => -x;
    Sign 9 (x) => sign(x);
    Floor 1 (x) => floor(x);
    Ceil 1 (x) => ceil(x);
    Round 11 (x) => round(x);
    Reciprocal 1 (x) => reciprocal(x);
    Sqrt 1 (x) => sqrt(x);
    Exp 1 (x) => exp(x);
    Expm1 29 (x) => expm1(x);
    Log 1 (x) => log(x);
    Log1p 29 (x) => log1p(x);
    Sin 7 (x) => sin(x);
    Cos 7 (x) => cos(x);
    Tan 7 (x) => tan(x);
    Asin 7 (x) => asin(x);
    Acos 7 (x) => acos(x);
    Atan 7 (x) => atan(x);
    Sinh 9 (x) => sinh(x);
    Cosh 9 (x) => cosh(x);
    Tanh 1 (x) => tanh(x);
    Asinh 9 (x) => asinh(x);
    Acosh 9 (x) => acosh(x);
    Atanh 9 (x) => atanh(x);
    Erf 9 (x) => if x.data_type().is_float() { erf(x) } else { in_floats(x, erf) };
    Not 1 (x) => logical_not(x);
    BitwiseNot 18 (x) => !x;
    IsNaN 9 (x) => isnan(decoded(x));
    IsInf 10 (x) [detect_negative: bool = true, detect_positive: bool = true] => {
        let x = decoded(x);
        // Models ask this to find what has overflowed its own type.
        rounding(|| match (detect_negative, detect_positive) {
            (true, true) => isinf(x),
            (true, false) => equal(x, f64::NEG_INFINITY),
            (false, is_wanted) => equal(x, f64::INFINITY) & is_wanted,
        })
    };

    Add 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => a + lined_up(a, b, broadcast, axis)?;
    Sub 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => a - lined_up(a, b, broadcast, axis)?;
    Mul 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => a * lined_up(a, b, broadcast, axis)?;
    Div 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => a / lined_up(a, b, broadcast, axis)?;
    Pow 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => power(a, lined_up(a, b, broadcast, axis)?);
    And 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => a & lined_up(a, b, broadcast, axis)?;
    Or 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => a | lined_up(a, b, broadcast, axis)?;
    Xor 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => a ^ lined_up(a, b, broadcast, axis)?;
    Equal 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => equal(a, lined_up(a, b, broadcast, axis)?);
    Less 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => less(a, lined_up(a, b, broadcast, axis)?);
    Greater 1 (a, b) [broadcast: bool = false, axis: Option<i64>] => greater(a, lined_up(a, b, broadcast, axis)?);
    Add 7 (a, b) => a + b;
    Sub 7 (a, b) => a - b;
    Mul 7 (a, b) => a * b;
    Div 7 (a, b) => a / b;
    Pow 7 (a, b) => mixed_power(a, b);
    And 7 (a, b) => a & b;
    Or 7 (a, b) => a | b;
    Xor 7 (a, b) => a ^ b;
    Equal 7 (a, b) => equal(a, b);
    Less 7 (a, b) => less(a, b);
    Greater 7 (a, b) => greater(a, b);
    LessOrEqual 12 (a, b) => less_equal(a, b);
    GreaterOrEqual 12 (a, b) => greater_equal(a, b);
    Mod 10 (a, b) [fmod: bool = false] => if fmod { crate::ops::fmod(a, b) } else { a % b };
    BitwiseAnd 18 (a, b) => a & b;
    BitwiseOr 18 (a, b) => a | b;
    BitwiseXor 18 (a, b) => a ^ b;
    BitShift 11 (a, b) [direction: Side] => if direction == Side::Left { a << b } else { a >> b };
    Where 9 (condition, a, b) => select(condition, a, b);

    Sum 1 (first, others: Vec<Tensor>) => others.into_iter().fold(first, add);
    Max 1 (first, others: Vec<Tensor>) => others.into_iter().fold(first, maximum);
    Min 1 (first, others: Vec<Tensor>) => others.into_iter().fold(first, minimum);
    Mean 1 (first, others: Vec<Tensor>) => {
        in_full_precision(first, |first| others.iter().copied().map(widened).fold(first, add) / (others.len() + 1))
    };
    Clip 1 (x) [min: Option<f64>, max: Option<f64>] => clip(x, min.map(Tensor::from), max.map(Tensor::from));
    Clip 6 (x) [min: f32 = f32::MIN, max: f32 = f32::MAX] => clip(x, min, max);
    Clip 11 (x, min: Option<Setting>, max: Option<Setting>) => clip(x, min.map(|it| it.0), max.map(|it| it.0));

    Relu 1 (x) => relu(x);
    LeakyRelu 1 (x) [alpha: f64 = 0.01] => LeakyRelu::new().negative_slope(alpha).apply(x);
    PRelu 1 (x, slope) => prelu(x, if slope.rank() == 1 && x.rank() > 1 { along(slope, x, 1)? } else { slope });
    PRelu 7 (x, slope) => prelu(x, slope);
    ThresholdedRelu 10 (x) [alpha: f64 = 1.0] => select(greater(x, alpha), x, 0);
    Elu 1 (x) [alpha: f64 = 1.0] => Elu::new().alpha(alpha).apply(x);
    Celu 12 (x) [alpha: f64 = 1.0] => Celu::new().alpha(alpha).apply(x);
    Selu 1 (x) [alpha: f64 = 1.6732, gamma: f64 = 1.0507] => Elu::new().alpha(alpha).apply(x) * gamma;
    Selu 6 (x) [alpha: f32 = 1.673_263_2, gamma: f32 = 1.050_701] => Elu::new().alpha(alpha).apply(x) * gamma;
    Sigmoid 1 (x) => sigmoid(x);
    HardSigmoid 1 (x) [alpha: f64 = 0.2, beta: f64 = 0.5] => clip(x * alpha + beta, 0, 1);
    HardSwish 14 (x) => hardswish(x);
    Softplus 1 (x) => softplus(x);
    Softsign 1 (x) => softsign(x);
    Mish 18 (x) => mish(x);
    Swish 24 (x) [alpha: f64 = 1.0] => in_full_precision(x, |x| swish(x, alpha));
    Gelu 20 (x) [approximate: String = "none".into()] => Gelu::new().approximate(approximate).apply(x);
    SwiGLU 28 (gate, value) [alpha: f64 = 1.0] => gated(gate, value, |x| swish(x, alpha))?;
    GeGLU 29 (gate, value) [approximate: String = "none".into()] => {
        gated(gate, value, |x| Gelu::new().approximate(approximate).apply(x))?
    };
    Shrink 9 (x) [bias: f64 = 0.0, lambd: f64 = 0.5] => {
        in_floats(x, |x| select(less(x, -lambd), x + bias, select(greater(x, lambd), x - bias, 0)))
    };
}

choices!(Side: Left = "LEFT", Right = "RIGHT");

/// Until opset 7, `b` broadcast only on request, with its first axis at `axis` of `a`.
fn lined_up(a: Tensor, b: Tensor, broadcast: bool, axis: Option<i64>) -> Result<Tensor> {
    ensure!(broadcast || a.dims() == b.dims(), "{} and {} differ, and `broadcast` is 0", a.info(), b.info());
    let Some(axis) = axis.filter(|_| broadcast && b.info().elements() != 1) else { return Ok(b) };
    let Some(trailing) = a.rank().checked_sub(resolve_axis(a, axis) + b.rank()) else {
        bail!("{} doesn't fit {} from axis {axis} on", b.info(), a.info());
    };
    Ok(reshape_axes(b, b.rank(), 0, &vec![1; trailing]))
}

/// The exponent may have another type than the base. It isn't rounded to that, which could make an odd one even.
fn mixed_power(base: Tensor, exponent: Tensor) -> Tensor {
    let (own, other) = (base.data_type(), exponent.data_type());
    let is_small = |number: &i64| number.unsigned_abs() <= 1 << f32::MANTISSA_DIGITS;
    let fits_f32 = || match exponent.literal().and_then(|data| data.to_i64s().ok()) {
        Some(numbers) => numbers.iter().all(is_small),
        None => other == DataType::F32 || other.size() <= 2,
    };
    let common = match own {
        _ if own == other => own,
        _ if own.is_integer() && other.is_integer() => [own, other][usize::from(other.size() > own.size())],
        DataType::F16 | DataType::BF16 | DataType::F32 if fits_f32() => DataType::F32,
        _ => DataType::F64,
    };
    converted(power(converted(base, common), converted(exponent, common)), own)
}

pub fn swish(x: Tensor, alpha: f64) -> Tensor {
    if alpha == 1.0 { silu(x) } else { x * sigmoid(x * alpha) }
}

fn gated(gate: Tensor, value: Tensor, activation: impl FnOnce(Tensor) -> Tensor) -> Result<Tensor> {
    ensure!(gate.info() == value.info(), "the gate is {}, but the value is {}", gate.info(), value.info());
    Ok(in_full_precision(gate, |gate| activation(gate) * widened(value)))
}
