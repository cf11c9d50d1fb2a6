//! An op that no code refers to, which the linker must keep all the same.

use tensors::{Expand, Tensor, custom_op};

#[custom_op(domain = "test.downstream", signature = (x: T[..s]) -> T[..s])]
struct Triple;

impl Expand for Triple {
    fn expand(&self, x: Tensor) -> Tensor {
        x * 3
    }
}
