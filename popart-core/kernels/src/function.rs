//! The scalar functions that maps apply and that reductions fold with.

use crate::DataType;

/// A function of one, two or three elements.
///
/// Integer arithmetic wraps, and an integer divided by zero gives 0, as in NumPy. NaN passes through every function
/// that returns a float. `f16` and `bf16` are computed in `f32` and rounded after each function.
///
/// In `f32`, arithmetic and `Sqrt` are correctly rounded. `Exp` and `Pow` are within 1.5 ULPs, `Expm1`, `Log` and
/// `Log1p` within 2, and `Erf`, `Sigmoid` and `Tanh` within 3, except that a sigmoid below the smallest normal number may be
/// zero. The other functions are within 1 ULP. In `f64`, all are within 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)] // Those without a comment mean what they do in NumPy.
pub enum Function {
    Neg,
    Abs,
    Sign,
    /// Logical on `bool` and bitwise on integers, as are `And`, `Or` and `Xor`.
    Not,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    Sigmoid,
    /// `x * (1 + erf(x / √2)) / 2`, within `1.5e-7 * |x|` in `f32`. Only the CPU's fusion makes it.
    Gelu,
    /// Rust's `as`. Anything but zero is true, and the narrow floats round to even and overflow as ONNX's unsaturated
    /// casts do. The 4- and 2-bit integers take the low bits of an `i32`.
    Cast(DataType),
    /// The same bits as another type of the same size.
    Bitcast(DataType),
    Add,
    Sub,
    Mul,
    /// Integers round towards zero.
    Div,
    /// The remainder with the dividend's sign.
    Rem,
    Pow,
    Max,
    Min,
    Atan2,
    And,
    Or,
    Xor,
    /// Shifting by the type's width or more shifts every bit out, as does `ShiftRight`.
    ShiftLeft,
    ShiftRight,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    /// The second operand where the first is true, and otherwise the third.
    Select,
    /// `a * b + c` of `f32`s, rounded once. Only the CPU's fusion makes it.
    MulAdd,
}

impl Function {
    /// The result's type, or `None` if the function doesn't take these operands.
    pub fn result(self, operands: &[DataType]) -> Option<DataType> {
        use Function::*;
        let bits = |t: DataType| t.is_integer() || t == DataType::Bool;
        let ordered = |t: DataType| t.is_number() || t == DataType::Bool;
        match (self, operands) {
            (Cast(to), [_]) => Some(to),
            (Bitcast(to), &[t]) => (t.size() == to.size() && (to != DataType::Bool || t == to)).then_some(to),
            (Neg | Abs | Sign, &[t]) => t.is_number().then_some(t),
            (Not, &[t]) => bits(t).then_some(t),
            (
                Floor | Ceil | Round | Sqrt | Exp | Expm1 | Log | Log1p | Sin | Cos | Tan | Asin | Acos | Atan | Sinh
                | Cosh | Tanh | Asinh | Acosh | Atanh | Erf | Sigmoid | Gelu,
                &[t],
            ) => t.is_float().then_some(t),
            (_, &[t, u]) if t != u => None,
            (Add | Sub | Mul | Div | Rem | Pow, &[t, _]) => t.is_number().then_some(t),
            (Max | Min, &[t, _]) => ordered(t).then_some(t),
            (Atan2, &[t, _]) => t.is_float().then_some(t),
            (And | Or | Xor, &[t, _]) => bits(t).then_some(t),
            (ShiftLeft | ShiftRight, &[t, _]) => t.is_integer().then_some(t),
            (Equal | NotEqual | Less | LessEqual, &[t, _]) => ordered(t).then_some(DataType::Bool),
            (Select, &[DataType::Bool, t, u]) => (t == u).then_some(t),
            (MulAdd, [DataType::F32, DataType::F32, DataType::F32]) => Some(DataType::F32),
            _ => None,
        }
    }
}

/// How many elements combine into one. Of no elements, each gives its identity. `Max` and `Min` also take `bool`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum. `f16` and `bf16` are summed in `f32`.
    Sum,
    /// The product.
    Product,
    /// The largest, or NaN if there is one.
    Max,
    /// The smallest, or NaN if there is one.
    Min,
}

/// How each element of a line is combined with those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    /// What combines them.
    pub reduction: Reduction,
    /// Whether it starts from the end of the line.
    pub reverse: bool,
    /// Whether an element takes no part in its own result.
    pub exclusive: bool,
}

impl From<Reduction> for Scan {
    fn from(reduction: Reduction) -> Self {
        Self { reduction, reverse: false, exclusive: false }
    }
}
