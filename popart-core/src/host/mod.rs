//! Users' Rust on arrays: ops that [`Compute`], and the operands that those and host functions are given.

mod compute;
mod operand;

pub use compute::Compute;
pub use operand::{Operand, OperandMut, lend, unsupported_type};
