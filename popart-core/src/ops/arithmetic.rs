//! Elementwise arithmetic. Operands broadcast as in NumPy, and integers wrap.

use std::f64::consts::LN_2;

use super::prelude::*;

binary_ops! { Number:
    /// `a + b`.
    Add = |a, b| map(Function::Add, [a, b]);
    /// `a - b`.
    Subtract = |a, b| map(Function::Sub, [a, b]);
    /// `a * b`.
    Multiply = |a, b| map(Function::Mul, [a, b]);
    /// `a / b`. Integers stay integers: the quotient is rounded towards zero, and is 0 where `b` is.
    Divide = |a, b| map(Function::Div, [a, b]);
    /// The quotient, rounded down. For integers it is 0 where `b` is.
    FloorDivide(no_grad) = |a, b| floored_quotient(a, b);
    /// `a % b`: what [`floor_divide()`] leaves, which has the sign of `b`, as in NumPy.
    Remainder = |a, b| {
        let rest = fmod(a, b);
        select(opposes(rest, b), rest + b, rest)
    };
    /// The remainder that has the sign of `a`, as Rust's `%` gives for numbers.
    Fmod = |a, b| map(Function::Rem, [a, b]);
    /// `a` to the power of `b`.
    Power = |a, b| raised(a, b);
}

/// Whether a remainder isn't zero, and hasn't the sign of its divisor.
fn opposes(rest: Tensor, divisor: Tensor) -> Tensor {
    not_equal(rest, 0) & (less(rest, 0) ^ less(divisor, 0))
}

fn floored_quotient(a: Tensor, b: Tensor) -> Tensor {
    in_full_precision(a, |a| {
        let b = widened(b);
        let rest = fmod(a, b);
        // Without its remainder, a float's quotient is whole but for rounding.
        let whole = if a.data_type().is_float() { select(equal(b, 0), a / b, round((a - rest) / b)) } else { a / b };
        whole - converted(opposes(rest, b), a.data_type())
    })
}

/// The commonest constant exponents need no logarithm.
fn raised(base: Tensor, exponent: Tensor) -> Tensor {
    let literal = exponent.literal().filter(|data| data.info().rank() == 0).and_then(|data| data.to_f64s().ok());
    match literal.as_deref() {
        Some([2.0]) => base * base,
        Some([3.0]) => in_full_precision(base, |base| base * base * base),
        Some([0.5]) => sqrt(base),
        _ => map(Function::Pow, [base, exponent]),
    }
}

binary_ops! { Float:
    /// The angle of the point `(b, a)`, between -π and π.
    Atan2 = |a, b| map(Function::Atan2, [a, b]);
    /// `log(exp(a) + exp(b))`, which doesn't overflow.
    Logaddexp = |a, b| maximum(a, b) + select(equal(a, b), LN_2, log1p(exp(-abs(a - b))));
}

impl Grad for Logaddexp {
    fn grad(&self, (a, b): (Tensor, Tensor), _: Tensor, dy: Tensor) -> (Tensor, Tensor) {
        let lead = select(equal(a, b) & isinf(a), 0, a - b);
        (dy * map(Function::Sigmoid, [lead]), dy * map(Function::Sigmoid, [-lead]))
    }
}

binary_ops! { rule = ordered_pair:
    /// The larger of `a` and `b`, or NaN if either is. Equals share the gradient.
    Maximum = |a, b| map(Function::Max, [a, b]);
    /// The smaller of `a` and `b`, or NaN if either is. Equals share the gradient.
    Minimum = |a, b| map(Function::Min, [a, b]);
}

unary_ops! { Number:
    /// `-x`.
    Negative = |x| map(Function::Neg, [x]);
    /// The absolute value.
    Abs = |x| map(Function::Abs, [x]);
    /// -1, 0 or 1, and NaN for NaN.
    Sign(no_grad) = |x| map(Function::Sign, [x]);
    /// `x * x`.
    Square = |x| x * x;
    /// The nearest whole number that isn't larger.
    Floor(no_grad) = |x| rounded(x, |x| map(Function::Floor, [x]));
    /// The nearest whole number that isn't smaller.
    Ceil(no_grad) = |x| rounded(x, |x| map(Function::Ceil, [x]));
    /// The nearest whole number, and the even one of two that are as near.
    Round(no_grad) = |x| rounded(x, |x| map(Function::Round, [x]));
    /// The nearest whole number that is no further from zero.
    Trunc(no_grad) = |x| rounded(x, |x| in_full_precision(x, |x| select(less(x, 0), ceil(x), floor(x))));
}

fn rounded(x: Tensor, of_floats: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    if x.data_type().is_float() { of_floats(x) } else { x }
}

/// `x`, raised to `min` and then lowered to `max`. NaN stays NaN.
#[custom_op(signature = <T: Number>(x: T[..], min: Option<_>, max: Option<_>) -> _, rule = clip_shape)]
pub struct Clip;

const fn clip_shape(x: Shape, min: Option<Shape>, max: Option<Shape>) -> Ruling {
    let x = if let Some(min) = min { check!(shape::broadcast(x, min)) } else { x };
    if let Some(max) = max { shape::broadcast(x, max) } else { Accept(x) }
}

impl Expand for Clip {
    fn expand(&self, (x, min, max): Self::Inputs) -> Tensor {
        let raised = min.map_or(x, |min| maximum(x, min));
        max.map_or(raised, |max| minimum(raised, max))
    }
}

/// An `x` that lies on a bound keeps the whole gradient, as in PyTorch.
impl Grad for Clip {
    fn grad(&self, (x, min, max): Self::Inputs, y: Tensor, dy: Tensor) -> Self::Inputs {
        let is_kept = equal(x, y);
        let is_lowered = max.map_or(false.into(), |max| !is_kept & equal(y, max));
        let only = |holds: Tensor| select(holds, dy, 0);
        (only(is_kept), min.map(|_| only(!(is_kept | is_lowered))), max.map(|_| only(is_lowered)))
    }
}
