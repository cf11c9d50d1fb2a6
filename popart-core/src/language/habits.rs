//! Habits from NumPy, PyTorch and Rust that mean nothing here. Each gets one error, which says what to write.

use crate::declaration::{Identifies, Name, refusing_twin};
use crate::types::DataType;

/// The condition of an `if` or a `while`.
#[diagnostic::on_unimplemented(
    message = "`if` and `while` run while the graph is built, and need a `bool`, not `{Self}`",
    note = "on the device, use `select` for elements, `cond` for a branch and `while_loop` for a loop"
)]
pub trait HostCondition: Into<bool> {}

impl HostCondition for bool {}

/// Whether the condition holds.
pub fn host_condition(condition: impl HostCondition) -> bool {
    condition.into()
}

/// The left operand of `&&` or `||`.
#[diagnostic::on_unimplemented(
    message = "`&&` and `||` take a `bool`, not `{Self}`: combine tensors with `&` and `|`, as in `(a < b) & (b < c)`"
)]
pub trait LogicalOperand<Checked> {
    fn checked(self) -> Checked;
}

impl LogicalOperand<Left> for bool {
    fn checked(self) -> Left {
        Left(self)
    }
}

/// A left operand that is right. After a wrong one this type is unknown, and so the other operand isn't reported as well.
pub struct Left(pub bool);

impl Left {
    pub fn right(&self, operand: bool) -> bool {
        operand
    }
}

/// Checks it.
pub fn left_operand<Checked>(operand: impl LogicalOperand<Checked>) -> Checked {
    operand.checked()
}

/// A host value after `as`.
#[diagnostic::on_unimplemented(
    message = "`as` takes an element type or a string literal, not `{Self}`: for a name in a variable, write `as \"{{name}}\"`"
)]
pub trait CastTarget {
    fn data_type(self) -> DataType;
}

impl CastTarget for DataType {
    fn data_type(self) -> DataType {
        self
    }
}

/// The element type of a cast.
pub fn cast_target(target: impl CastTarget) -> DataType {
    target.data_type()
}

/// Each method of NumPy and PyTorch that is spelt another way, with the error that says how.
macro_rules! methods {
    ($($($name:literal)|+ => $advice:literal,)*) => {$(
        const _: () = {
            refusing_twin!(Habit, $advice);
            $(
                #[diagnostic::do_not_recommend]
                impl Identifies<Habit> for Name<{ popart_macros::name_hash!($name) }> {
                    const TWIN: Habit = Habit::__Twin;
                }
            )+
        };
    )*};
}

methods! {
    "unsqueeze" => "a new axis is `x.expand_dims(axis)`, or `None` in a subscript: `x[None]`",
    "view" | "view_as" | "reshape_as" => "another shape is `x.reshape([8, -1])`, or `x.reshape(y.shape())`",
    "expand" | "expand_as" => "broadcasting is `x.broadcast_to([8, 3])`, or `x.broadcast_to(y.shape())`",
    "permute" | "movedim" | "moveaxis" => "another order of axes is `x.transpose(axes = [0, 2, 1])`",
    "t" => "the transpose is `x.transpose()`, and that of the last two axes is `x.swapaxes(-1, -2)`",
    "size" | "len" => "the length of an axis is `x.dim(axis)`, and all of them are `x.shape()`",
    "numel" => "the number of elements is `x.info().elements()`",
    "ndim" => "the number of axes is `x.rank()`",
    "dtype" => "the element type is `x.data_type()`",
    "to" | "astype" | "type_as" | "float" | "double" | "half" | "long" | "int" | "bool" =>
        "a cast is `x as f32`, or `x.cast(y.data_type())`; the device is the session's",
    "cuda" | "cpu" => "a tensor has no device: the session does",
    "item" | "numpy" | "tolist" | "to_vec" =>
        "a tensor has no values while its graph is built: return it, or see it with `ops::print_tensor`",
    "contiguous" | "copy" => "tensors never change and the compiler lays them out, so use `x` as it is",
    "backward" => "a `TrainingSession` takes the loss's gradients, and in graph code `grad(y, x)` does",
    "requires_grad_" => "a `var` is trained, and `x.detach()` stops a gradient",
    "pow" | "powi" | "powf" => "a power is `x.power(2)`, or `x.square()`",
    "clamp" | "clamp_min" | "clamp_max" => "clamping is `x.clip(min, max)`, or `x.clip(min = 0.0)`",
    "masked_fill" => "filling under a mask is `select(mask, value, x)`, or `y[mask] = value`",
    "chunk" | "unbind" => "equal parts are `let [a, b] = x.split(2, axis = 1)`",
    "narrow" | "index_select" => "part of a tensor is a subscript: `x[.., 2..5]` or `x[.., indices]`",
    "repeat" => "copies side by side are `x.tile([2, 1])`, and those of each element `x.repeat_interleave(2)`",
    "mm" | "bmm" | "dot" => "the matrix product is `a @ b`",
    "mul" | "sub" | "div" | "neg" => "arithmetic is written with operators: `a * b`, `a - b`, `a / b`, `-a`",
    "eq" | "ne" | "lt" | "le" | "gt" | "ge" => "comparisons are written with operators, such as `a < b`",
    "std" => "the standard deviation is `x.std_dev(axis = 0)`, and PyTorch's has `ddof = 1`",
    "amax" | "amin" => "the largest and the least along an axis are `x.max(axis = 0)` and `x.min(axis = 0)`",
    "ln" => "the natural logarithm is `x.log()`",
    "ravel" => "all the elements in one axis are `x.flatten()`",
}

/// Functions of NumPy and PyTorch that are spelt another way, each in a module such as a built-in op has.
pub mod foreign {
    macro_rules! functions {
        ($($($module:ident::$name:ident)|+ => $advice:literal,)*) => {$($(
            #[doc(hidden)]
            pub mod $module {
                crate::declaration::refusing_twin!($name, $advice);
                crate::declaration::absent_function!($name, $name);
            }
        )+)*};
    }

    functions! {
        __cat::cat | __concatenate::concatenate | __hstack::hstack | __vstack::vstack =>
            "joining is `concat([a, b], axis = 1)`",
        __unsqueeze::unsqueeze => "a new axis is `expand_dims(x, axis)`, or `None` in a subscript: `x[None]`",
        __permute::permute | __moveaxis::moveaxis => "another order of axes is `transpose(x, axes = [0, 2, 1])`",
        __where::r#where | __masked_fill::masked_fill => "picking by a mask is `select(mask, a, b)`",
        __clamp::clamp => "clamping is `clip(x, min, max)`, or `clip(x, min = 0.0)`",
        __pow::pow => "a power is `power(x, 2)`, or `square(x)`",
        __mm::mm | __bmm::bmm | __dot::dot => "the matrix product is `a @ b`",
        __chunk::chunk => "equal parts are `let [a, b] = split(x, 2, axis = 1)`",
        __amax::amax | __amin::amin => "the largest and the least along an axis are `max(x, axis = 0)` and `min(x, axis = 0)`",
        __randn::randn | __rand::rand => "random numbers are `ops::random_normal([2, 3])` and `ops::random_uniform([2, 3])`",
        __tensor::tensor | __asarray::asarray => "a tensor with fixed values is `constant(array![1.0_f32, 2.0])`",
        __interpolate::interpolate => "resampling is `ops::resize(x, [height, width], mode = \"linear\")`",
        __scaled_dot_product_attention::scaled_dot_product_attention => "that is `attention(q, k, v, causal = true)`",
        __linear::linear => "the layer is `nn::linear(x, width) as \"name\"`, and with weights of your own it is `x @ w + b`",
        __nll_loss::nll_loss => "`cross_entropy(scores, labels)` takes scores or log-probabilities",
    }
}
