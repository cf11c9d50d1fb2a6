//! Ops that rank elements. NaN counts as the largest, and equals keep their order.

use super::prelude::*;
use super::reductions::extremum_shape;

macro_rules! extremes {
    ($($(#[$doc:meta])* $Op:ident: $largest:literal;)*) => {$(
        $(#[$doc])*
        #[custom_op(signature = (x) -> _, rule = arg_reduce_shape, no_grad)]
        pub struct $Op {
            /// The axis to search. `None` counts through all the elements in row-major order.
            axis: Option<i64>,
            /// Whether what is searched stays, with length 1.
            #[default(false)]
            keepdims: bool,
        }

        impl Expand for $Op {
            fn expand(&self, x: Tensor) -> Tensor {
                locate(x, self.axis, self.keepdims, $largest)
            }
        }
    )*};
}

extremes! {
    /// The `i64` position of the first largest element, or of the first NaN.
    Argmax: true;
    /// The `i64` position of the first smallest element, or of the first NaN.
    Argmin: false;
}

const fn arg_reduce_shape(x: Shape, axis: Value, keepdims: Value) -> Ruling {
    Accept(check!(extremum_shape(x, axis, keepdims)).with_type(Some(DataType::I64)))
}

fn locate(x: Tensor, named: Option<i64>, keepdims: bool, largest: bool) -> Tensor {
    let (lines, axis) = along_or_flat(x, named);
    let found = primitive(Primitive::ArgReduce { largest, axis, last: false }, &[lines]);
    let kept = if named.is_some() { 1 } else { x.rank() };
    reshape_axes(found, axis, 1, &vec![1; if keepdims { kept } else { 0 }])
}

/// The elements in order along an axis.
#[custom_op(signature = (x) -> _, rule = sort_shape(x, self.axis))]
pub struct Sort {
    /// The axis to sort.
    #[default(-1)]
    axis: i64,
    /// Whether the largest comes first.
    #[default(false)]
    descending: bool,
}

const fn sort_shape(x: Shape, axis: Value) -> Ruling {
    along_axis(check!(expect_ordered("x", x)), axis)
}

impl Expand for Sort {
    fn expand(&self, x: Tensor) -> Tensor {
        let Self { axis, descending } = *self;
        gather_elements(x, Argsort { axis, descending }.apply(x), resolve_axis(x, axis), false)
    }
}

/// The `i64` positions that would [`sort()`] an axis.
#[custom_op(signature = (x) -> _, rule = argsort_shape(x, self.axis), no_grad)]
pub struct Argsort {
    /// The axis to sort.
    #[default(-1)]
    axis: i64,
    /// Whether the largest comes first.
    #[default(false)]
    descending: bool,
}

const fn argsort_shape(x: Shape, axis: Value) -> Ruling {
    Accept(check!(sort_shape(x, axis)).with_type(Some(DataType::I64)))
}

impl Expand for Argsort {
    fn expand(&self, x: Tensor) -> Tensor {
        primitive(Primitive::Sort { axis: resolve_axis(x, self.axis), descending: self.descending, count: None }, &[x])
    }
}

/// The `k` largest elements along an axis, largest first, and their `i64` positions.
#[custom_op(signature = (x) -> (_, _), rule = topk_shape(x, self.k, self.axis))]
pub struct Topk {
    /// How many.
    k: usize,
    /// The axis to search.
    #[default(-1)]
    axis: i64,
    /// `false` gives the smallest, smallest first.
    #[default(true)]
    largest: bool,
}

const fn topk_shape(x: Shape, k: Value, axis: Value) -> Ruling<[Shape; 2]> {
    check!(expect_at_least("k", k, 0));
    let axis = check!(shape::axis(check!(expect_ordered("x", x)), axis));
    if let (Dim::Known(k), Dim::Known(length)) = (k.dim(), length_of(x, axis))
        && k > length
    {
        refuse!("`k` is ", k, ", but the axis of ", x, " has only ", length, " elements");
    }
    let values = resized(x, axis, k.dim());
    Accept([values, values.with_type(Some(DataType::I64))])
}

impl Expand for Topk {
    fn expand(&self, x: Tensor) -> (Tensor, Tensor) {
        let axis = resolve_axis(x, self.axis);
        let best = match (self.k, self.largest) {
            // NaN sorts last, but `argmin` would find it.
            (1, largest) if largest || !x.data_type().is_float() => Primitive::ArgReduce { largest, axis, last: false },
            (count, descending) => Primitive::Sort { axis, descending, count: Some(count) },
        };
        let best = primitive(best, &[x]);
        (gather_elements(x, best, axis, false), best)
    }
}
