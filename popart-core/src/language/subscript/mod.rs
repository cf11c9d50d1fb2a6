//! `x[…]`, to read and to assign.
//!
//! Each subscript acts on an axis of its own, and a mask on as many as it has. A negative index or bound counts from the
//! end, and one out of range is an error, as in Rust.

mod forms;
mod parts;
mod rule;

pub(super) use forms::{Bound, IntoSubscript};
pub use forms::{Stride, Subscript};
pub use parts::{subscript, update};
pub use rule::Index;
pub(super) use rule::{fit_update, sliced};
