//! Users' Rust on arrays: ops that [`Compute`], and the operands and threads that those and host functions are given.

mod compute;
mod operand;
mod planned;
mod scratch;
mod threads;

pub use compute::{Compute, Operands};
pub use operand::{Operand, OperandMut, call_function, unsupported_type};
pub(crate) use planned::Planned;
pub use scratch::Scratch;
pub use threads::{Outcome, Threads};
