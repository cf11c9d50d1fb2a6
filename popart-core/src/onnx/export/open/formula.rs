//! Numbers as functions of a model's open dimensions.

use std::ops::{Add, Mul, Sub};
use std::sync::Arc;

use crate::ir::TensorId;
use crate::primitives::{Function, Real};

/// A number that a file computes as it runs. It is an integer unless it has a real part.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Formula {
    Integer(i64),
    Real(Real),
    /// The length of the model's dimension of this number.
    Dimension(usize),
    /// The length of an axis of an earlier tensor in the same graph.
    Axis(TensorId, usize),
    /// `Div` and `Rem` take integers, and truncate.
    Apply(Function, Arc<[Formula]>),
}

impl Formula {
    pub fn number(value: f64) -> Self {
        if (value as i64) as f64 == value { Self::Integer(value as i64) } else { Self::Real(Real::new(value)) }
    }

    pub fn apply<const N: usize>(function: Function, operands: [Self; N]) -> Self {
        Self::Apply(function, operands.into())
    }

    pub fn quotient(self, divisor: i64) -> Self {
        if divisor == 1 { self } else { Self::apply(Function::Div, [self, divisor.into()]) }
    }

    /// Its value, if that is the same integer at every size.
    pub fn fixed(&self) -> Option<i64> {
        if let Self::Integer(value) = self { Some(*value) } else { None }
    }

    pub fn is_real(&self) -> bool {
        match self {
            Self::Real(_) | Self::Apply(Function::Pow | Function::Log, _) => true,
            Self::Apply(_, operands) => operands.iter().any(Self::is_real),
            _ => false,
        }
    }

    /// Its value where the dimensions have these sizes, and `length` gives those of tensors' axes.
    pub fn at(&self, sizes: &[usize], length: &dyn Fn(TensorId, usize) -> usize) -> f64 {
        let (function, operands) = match self {
            Self::Integer(value) => return *value as f64,
            Self::Real(value) => return value.get(),
            Self::Dimension(dimension) => return sizes[*dimension] as f64,
            Self::Axis(tensor, axis) => return length(*tensor, *axis) as f64,
            Self::Apply(function, operands) => (function, operands),
        };
        let operand = |at: usize| operands[at].at(sizes, length);
        match function {
            Function::Add => operand(0) + operand(1),
            Function::Sub => operand(0) - operand(1),
            Function::Mul => operand(0) * operand(1),
            Function::Div => (operand(0) / operand(1)).trunc(),
            Function::Rem => operand(0) % operand(1),
            Function::Max => operand(0).max(operand(1)),
            Function::Pow => operand(0).powf(operand(1)),
            Function::Log => operand(0).ln(),
            Function::Abs => operand(0).abs(),
            other => unreachable!("no formula has {other:?}"),
        }
    }
}

impl From<i64> for Formula {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}

impl<T: Into<Self>> Add<T> for Formula {
    type Output = Self;

    fn add(self, other: T) -> Self {
        match (self, other.into()) {
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(a + b),
            (Self::Integer(0), only) | (only, Self::Integer(0)) => only,
            (a, b) => Self::apply(Function::Add, [a, b]),
        }
    }
}

impl<T: Into<Self>> Sub<T> for Formula {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        match other.into() {
            Self::Integer(value) => self + -value,
            other => Self::apply(Function::Sub, [self, other]),
        }
    }
}

impl<T: Into<Self>> Mul<T> for Formula {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        match (self, other.into()) {
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(a * b),
            (Self::Integer(0), _) | (_, Self::Integer(0)) => Self::Integer(0),
            (Self::Integer(1), only) | (only, Self::Integer(1)) => only,
            (a, b) => Self::apply(Function::Mul, [a, b]),
        }
    }
}
