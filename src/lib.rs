//! A tensor language embedded in Rust.

#[doc(hidden)]
pub use popart_core::__private;
pub use popart_core::ir::{Expand, Grad, Infer, Op, Tensor};
pub use popart_core::language::Argument;
pub use popart_core::{ops, shape};
pub use popart_macros::custom_op;
