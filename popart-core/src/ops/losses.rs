//! Further losses. Each has `reduction`: `"mean"`, `"sum"`, or `"none"` for every term.

use super::criteria::{loss_shape, reduced_loss};
use super::prelude::*;

/// Declares losses with a term for each element of `x` and `target`, which have one shape.
macro_rules! pointwise_losses {
    ($($(#[$doc:meta])* $Op:ident $({ $($field:tt)* })? = |$op:pat_param, $x:ident, $target:ident| $terms:expr;)*) => {$(
        $(#[$doc])*
        #[custom_op(signature = <T: Float>(x: T[..s], target: T[..s]) -> _, rule = loss_shape(x, self.reduction))]
        pub struct $Op {
            $($($field)*)?
            /// `"mean"`, `"sum"`, or `"none"` for each term.
            #[default("mean")]
            reduction: String,
        }

        impl Expand for $Op {
            fn expand(&self, ($x, $target): (Tensor, Tensor)) -> Tensor {
                let ($op, $target) = (self, widened($target));
                in_full_precision($x, |$x| reduced_loss($terms, &self.reduction))
            }
        }
    )*};
}

pointwise_losses! {
    /// The mean absolute error.
    L1Loss = |_, x, target| abs(x - target);

    /// Half the squared error where that is small, and growing as the absolute error beyond.
    HuberLoss {
        /// The error at which the one turns into the other.
        #[default(1.0)]
        delta: f64,
    } = |op, x, target| huber(x - target, op.delta);

    /// The cross-entropy of probabilities `x` against those of `target`. Each logarithm is at least -100.
    BinaryCrossEntropy = |_, x, target| -(target * floored(log(x)) + (1 - target) * floored(log1p(-x)));

    /// The [`binary_cross_entropy()`] of `sigmoid(x)`, which stays accurate for any logits.
    BinaryCrossEntropyWithLogits {
        /// What the positive targets' share is multiplied by.
        #[default(1.0)]
        pos_weight: f64,
    } = |op, x, target| target * op.pos_weight * softplus(-x) + (1 - target) * softplus(x);
}

fn huber(error: Tensor, delta: f64) -> Tensor {
    if delta.is_nan() || delta <= 0.0 {
        return fail(Error::new(format!("`delta` is {delta}, but must be positive")));
    }
    let near = clip(error, -delta, delta);
    near * (error - near * 0.5)
}

fn floored(logarithm: Tensor) -> Tensor {
    maximum(logarithm, -100)
}

/// Finite at probabilities of 0 and 1, as PyTorch's is.
impl Grad for BinaryCrossEntropy {
    fn grad(&self, (x, target): (Tensor, Tensor), _: Tensor, dy: Tensor) -> (Tensor, Tensor) {
        let share = widened(dy) / if self.reduction == "mean" { x.info().elements() } else { 1 };
        let for_x = in_full_precision(x, |x| share * (x - widened(target)) / maximum(x * (1 - x), 1e-12));
        (for_x, in_full_precision(x, |x| share * (floored(log1p(-x)) - floored(log(x)))))
    }
}
