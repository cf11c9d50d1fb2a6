//! What a direct loop does with each tap.

use crate::vector::{MAX_LANES, Vector};

/// How a window accumulates each tap.
pub trait Combine {
    const START: f32;
    /// What stands in for padding.
    const PADDING: &[f32; MAX_LANES] = &[Self::START; MAX_LANES];
    const HAS_WEIGHTS: bool;

    fn combine<V: Vector>(total: V, element: V, weight: V) -> V;
}

macro_rules! combinations {
    ($($name:ident: $start:expr, $has_weights:expr, |$total:ident, $element:ident, $weight:pat_param| $body:expr;)*) => {$(
        pub struct $name;

        impl Combine for $name {
            const START: f32 = $start;
            const HAS_WEIGHTS: bool = $has_weights;

            #[inline(always)]
            fn combine<V: Vector>($total: V, $element: V, $weight: V) -> V {
                $body
            }
        }
    )*};
}

combinations! {
    MulAdd: 0.0, true, |total, element, weight| element.mul_add(weight, total);
    SumPool: 0.0, false, |total, element, _| total + element;
    MaxPool: f32::NEG_INFINITY, false, |total, element, _| total.max(element);
}
