//! Elementwise arithmetic.

use super::prelude::*;

/// The elementwise sum, with broadcasting: `a + b`.
#[custom_op(signature = <T: Number>(a: T[..], b) -> _, rule = shape::broadcast)]
pub struct Add;

impl Expand for Add {
    fn expand(&self, (a, b): (Tensor, Tensor)) -> Tensor {
        primitive(Primitive::Map(Function::Add), &[a, b])
    }
}
