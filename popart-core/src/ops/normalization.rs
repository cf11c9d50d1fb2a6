//! Ops that rescale along an axis.

use super::prelude::*;

/// `exp(x)` divided by its sum along an axis.
#[custom_op(signature = <T: Float>(x: T[..]) -> _, rule = along_axis)]
pub struct Softmax {
    /// The axis that sums to 1.
    #[default(-1)]
    axis: i64,
}

impl Expand for Softmax {
    fn expand(&self, x: Tensor) -> Tensor {
        primitive(Primitive::Softmax { axis: position(self.axis, x.rank()), log: false }, &[x])
    }
}

const fn along_axis(x: Shape, axis: Value) -> Ruling {
    check!(shape::axis(x, axis));
    Accept(x)
}
