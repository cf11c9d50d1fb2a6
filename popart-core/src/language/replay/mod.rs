//! What the constant that replays a graph function on shapes calls.

mod call;
mod host;

pub use call::{Call, Outputs, Verdict, expect_inputs, has_item};
pub use host::{Constant, arithmetic, negate, reader};
