//! Comparisons, logic, bits, choices and casts.

use super::prelude::*;

binary_ops! { rule = comparison_shape:
    /// Whether `a == b`.
    Equal(no_grad) = |a, b| map(Function::Equal, [a, b]);
    /// Whether `a != b`, which holds where either is NaN.
    NotEqual(no_grad) = |a, b| map(Function::NotEqual, [a, b]);
    /// Whether `a < b`.
    Less(no_grad) = |a, b| map(Function::Less, [a, b]);
    /// Whether `a <= b`.
    LessEqual(no_grad) = |a, b| map(Function::LessEqual, [a, b]);
    /// Whether `a > b`.
    Greater(no_grad) = |a, b| map(Function::Less, [b, a]);
    /// Whether `a >= b`.
    GreaterEqual(no_grad) = |a, b| map(Function::LessEqual, [b, a]);
    /// Whether both are true. Any number but zero is.
    LogicalAnd(no_grad) = |a, b| truth(a) & truth(b);
    /// Whether either is true. Any number but zero is.
    LogicalOr(no_grad) = |a, b| truth(a) | truth(b);
    /// Whether exactly one is true. Any number but zero is.
    LogicalXor(no_grad) = |a, b| truth(a) ^ truth(b);
}

const fn comparison_shape(a: Shape, b: Shape) -> Ruling {
    Accept(check!(ordered_pair(a, b)).with_type(Some(DataType::Bool)))
}

unary_ops! { rule = predicate_shape:
    /// Whether `x` is false or zero.
    LogicalNot(no_grad) = |x| !truth(x);
    /// Whether `x` is NaN.
    Isnan(no_grad) = |x| not_equal(x, x);
    /// Whether `x` is infinite, of either sign.
    Isinf(no_grad) = |x| equal(magnitude(x), f64::INFINITY);
    /// Whether `x` is neither infinite nor NaN.
    Isfinite(no_grad) = |x| less(magnitude(x), f64::INFINITY);
}

const fn predicate_shape(x: Shape) -> Ruling {
    Accept(check!(expect_ordered("x", x)).with_type(Some(DataType::Bool)))
}

fn truth(x: Tensor) -> Tensor {
    converted(x, DataType::Bool)
}

/// The absolute value, as a float.
fn magnitude(x: Tensor) -> Tensor {
    map(Function::Abs, [if x.data_type().is_float() { x } else { converted(x, DataType::F32) }])
}

binary_ops! { rule = paired_bits:
    /// `a & b`, of bools or of integers' bits.
    BitwiseAnd(no_grad) = |a, b| map(Function::And, [a, b]);
    /// `a | b`, of bools or of integers' bits.
    BitwiseOr(no_grad) = |a, b| map(Function::Or, [a, b]);
    /// `a ^ b`, of bools or of integers' bits.
    BitwiseXor(no_grad) = |a, b| map(Function::Xor, [a, b]);
}

unary_ops! { rule = bits:
    /// `!x`, of bools or of integers' bits.
    BitwiseNot(no_grad) = |x| map(Function::Not, [x]);
}

const fn paired_bits(a: Shape, b: Shape) -> Ruling {
    shape::broadcast(check!(bits(a)), check!(bits(b)))
}

const fn bits(x: Shape) -> Ruling {
    match x.data_type() {
        Some(data_type) if !data_type.is_integer() && !matches!(data_type, DataType::Bool) => {
            refuse!("an operand is ", x, ", but must hold bools or integers")
        }
        _ => Accept(x),
    }
}

binary_ops! { Integer:
    /// `a << b`. Shifting by the type's width or more leaves zero.
    LeftShift(no_grad) = |a, b| map(Function::ShiftLeft, [a, b]);
    /// `a >> b`, which keeps the sign. Shifting by the type's width or more leaves nothing else.
    RightShift(no_grad) = |a, b| map(Function::ShiftRight, [a, b]);
}

/// `a` where the condition is true, and `b` elsewhere. All three broadcast. NumPy's `where`.
#[custom_op(signature = (condition: bool[..], a, b) -> _, rule = select_shape)]
pub struct Select;

const fn select_shape(condition: Shape, a: Shape, b: Shape) -> Ruling {
    shape::broadcast_dims(check!(shape::broadcast(a, b)), condition)
}

impl Expand for Select {
    fn expand(&self, (condition, a, b): Self::Inputs) -> Tensor {
        map(Function::Select, [condition, a, b])
    }
}

/// The elements as another type: `x as f16` in `graph!`.
///
/// As with Rust's `as`, a float is rounded towards zero and clamped to fit an integer, NaN becomes 0, and an integer keeps
/// its low bits. Anything but zero is true.
#[custom_op(signature = (x) -> _, rule = cast_shape)]
pub struct Cast {
    /// The new element type.
    dtype: DataType,
}

const fn cast_shape(x: Shape, dtype: Value) -> Ruling {
    Accept(x.with_type(dtype.data_type()))
}

impl Expand for Cast {
    fn expand(&self, x: Tensor) -> Tensor {
        converted(x, self.dtype)
    }
}

/// The same bits, read as another type of the same size.
#[custom_op(signature = (x) -> _, rule = bitcast_shape, no_grad)]
pub struct Bitcast {
    /// The new element type, which isn't `bool`.
    dtype: DataType,
}

const fn bitcast_shape(x: Shape, dtype: Value) -> Ruling {
    match (x.data_type(), dtype.data_type()) {
        (Some(from), Some(to)) if from.size() != to.size() => refuse!("element sizes differ: ", x, " and ", to),
        (_, Some(DataType::Bool)) => refuse!("not every byte of ", x, " need be a bool: cast it instead"),
        _ => cast_shape(x, dtype),
    }
}

impl Expand for Bitcast {
    fn expand(&self, x: Tensor) -> Tensor {
        map(Function::Bitcast(self.dtype), [x])
    }
}

/// `x` itself, through which no gradient passes.
#[custom_op(signature = (x: T[..s]) -> T[..s], no_grad)]
pub struct Detach;

impl Expand for Detach {
    fn expand(&self, x: Tensor) -> Tensor {
        x
    }
}
