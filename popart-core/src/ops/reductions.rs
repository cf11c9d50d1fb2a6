//! Ops that combine the elements along some axes.

use super::prelude::*;

/// Declares ops that take `axis` and `keepdims`. Each expansion is given the axes, and keeps them.
macro_rules! reductions {
    ($(
        $(#[$doc:meta])* $Op:ident $({ $($field:tt)* })? ($($options:tt)*) = |$op:pat_param, $x:ident, $axes:ident| $body:expr;
    )*) => {$(
        $(#[$doc])*
        #[custom_op($($options)*)]
        pub struct $Op {
            /// An axis or a list of them. `None` is all.
            axis: Option<Vec<i64>>,
            /// Whether those axes stay, with length 1.
            #[default(false)]
            keepdims: bool,
            $($($field)*)?
        }

        impl Expand for $Op {
            fn expand(&self, $x: Tensor) -> Tensor {
                let ($op, $axes) = (self, &*resolve_axes($x, self.axis.as_deref()));
                if self.keepdims { $body } else { squeezed($body, $axes) }
            }
        }
    )*};
}

reductions! {
    /// The sum along some axes. Integers keep their type and wrap, and `f16` and `bf16` are added up in `f32`.
    Sum(signature = <T: Number>(x: T[..]) -> _, rule = reduce_shape) = |_, x, axes| summed(x, axes);

    /// The product along some axes.
    Prod(signature = <T: Number>(x: T[..]) -> _, rule = reduce_shape) = |_, x, axes| reduced(x, Reduction::Product, axes);

    /// The mean along some axes.
    Mean(signature = <T: Float>(x: T[..]) -> _, rule = reduce_shape) = |_, x, axes| averaged(x, axes);

    /// The largest element along some axes, or NaN if there is one. Equals share the gradient.
    Max(signature = (x) -> _, rule = extremum_shape, advice = "the larger of two is `maximum(x, 0.0)`") = |_, x, axes| reduced(x, Reduction::Max, axes);

    /// The smallest element along some axes, or NaN if there is one. Equals share the gradient.
    Min(signature = (x) -> _, rule = extremum_shape, advice = "the smaller of two is `minimum(x, 0.0)`") = |_, x, axes| reduced(x, Reduction::Min, axes);

    /// Whether any element along some axes is true, or not zero.
    Any(signature = (x) -> _, rule = any_all_shape, no_grad) =
        |_, x, axes| reduced(converted(x, DataType::Bool), Reduction::Max, axes);

    /// Whether every element along some axes is true, or not zero.
    All(signature = (x) -> _, rule = any_all_shape, no_grad) =
        |_, x, axes| reduced(converted(x, DataType::Bool), Reduction::Min, axes);

    /// The variance along some axes.
    Var {
        /// What the count is lessened by: 1 gives the unbiased estimate.
        #[default(0)]
        ddof: usize,
    } (signature = <T: Float>(x: T[..]) -> _, rule = reduce_shape(x, self.axis, self.keepdims)) =
        |op, x, axes| in_full_precision(x, |x| variance(x, axes, op.ddof));

    /// The standard deviation along some axes. It is NumPy's `std`, a name that Rust has taken.
    StdDev {
        /// What the count is lessened by.
        #[default(0)]
        ddof: usize,
    } (signature = <T: Float>(x: T[..]) -> _, rule = reduce_shape(x, self.axis, self.keepdims)) =
        |op, x, axes| in_full_precision(x, |x| root(variance(x, axes, op.ddof)));

    /// `log(sum(exp(x)))` along some axes, which doesn't overflow.
    Logsumexp(signature = <T: Float>(x: T[..]) -> _, rule = reduce_shape) = |_, x, axes| in_full_precision(x, |x| {
        let largest = detach(reduced(x, Reduction::Max, axes));
        let shift = select(isfinite(largest), largest, 0);
        log(summed(exp(x - shift), axes)) + shift
    });

    /// The Euclidean length along some axes. Its gradient at zero is 0.
    Norm(signature = <T: Float>(x: T[..]) -> _, rule = reduce_shape) =
        |_, x, axes| in_full_precision(x, |x| root(summed(square(x), axes)));
}

fn variance(x: Tensor, axes: &[usize], ddof: usize) -> Tensor {
    summed(square(x - averaged(x, axes)), axes) / count(x, axes).saturating_sub(ddof)
}

/// The square root of a sum of squares, with a gradient of 0 where that would be NaN.
fn root(squares: Tensor) -> Tensor {
    sqrt(select(equal(squares, 0), 0, squares))
}

pub(super) const fn reduce_shape(x: Shape, axis: Value, keepdims: Value) -> Ruling {
    let (axes, keepdims) = match (check!(shape::axes(x, axis)), keepdims.bool()) {
        (Some(axes), Some(keepdims)) => (axes, keepdims),
        (None, Some(false)) if axis.is_none() => return Accept(Shape::scalar(x.data_type())),
        (None, Some(true)) => return Accept(x.without_lengths()),
        _ => return Accept(x.without_dims()),
    };
    let (mut result, mut axis) = (Shape::scalar(x.data_type()), 0);
    while axis < x.count() {
        if !axes.contains(axis) {
            result = result.push(x.dim(axis));
        } else if keepdims {
            result = result.push(Dim::Known(1));
        }
        axis += 1;
    }
    Accept(result)
}

/// As [`reduce_shape`], for ops that choose an element, and so need there to be one.
pub(super) const fn extremum_shape(x: Shape, axis: Value, keepdims: Value) -> Ruling {
    let (axes, mut index) = (check!(shape::axes(x, axis)), 0);
    while index < x.count() {
        if matches!(axes, Some(axes) if axes.contains(index)) && x.dim(index).is(0) {
            refuse!("axis ", index, " of ", x, " has no elements to choose from");
        }
        index += 1;
    }
    reduce_shape(check!(expect_ordered("x", x)), axis, keepdims)
}

const fn any_all_shape(x: Shape, axis: Value, keepdims: Value) -> Ruling {
    Accept(check!(reduce_shape(x, axis, keepdims)).with_type(Some(DataType::Bool)))
}

/// Declares ops that combine each element with those before it.
macro_rules! scans {
    ($($(#[$doc:meta])* $Op:ident: $class:ident = |$x:ident, $axis:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[custom_op(signature = <T: $class>(x: T[..]) -> _, rule = scan_shape)]
        pub struct $Op {
            /// The axis to run along. `None` runs through all the elements, and gives a vector.
            axis: Option<i64>,
        }

        impl Expand for $Op {
            fn expand(&self, x: Tensor) -> Tensor {
                let ($x, $axis) = along_or_flat(x, self.axis);
                $body
            }
        }
    )*};
}

scans! {
    /// The running sum.
    Cumsum: Number = |x, axis| scanned(x, Reduction::Sum, axis);
    /// The running product.
    Cumprod: Number = |x, axis| scanned(x, Reduction::Product, axis);
    /// The running maximum.
    Cummax: Number = |x, axis| scanned(x, Reduction::Max, axis);
    /// The running minimum.
    Cummin: Number = |x, axis| scanned(x, Reduction::Min, axis);
    /// The running `logsumexp`.
    Logcumsumexp: Float = |x, axis| in_full_precision(x, |x| loops::associative_scan(x, axis, logaddexp));
}

const fn scan_shape(x: Shape, axis: Value) -> Ruling {
    Accept(check!(axis_or_flat(x, axis)).0)
}
