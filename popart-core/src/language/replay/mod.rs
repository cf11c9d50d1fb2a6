//! What the constant that replays a graph function on shapes calls.

mod call;
mod callee;
mod host;
mod steps;

pub use call::{Call, Outputs, Verdict, expect_inputs, has_item};
pub use callee::{Callee, Opaque, Pair, answer, is_declared};
pub use host::{Constant, arithmetic, cast, either, item, may_be, method, negate, reader};
pub use steps::{annotate, assign, index, negative, not, operator, step, update};

pub use super::subscript::Index;
