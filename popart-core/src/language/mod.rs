//! What the code that `graph!` writes calls, at run time and under `cargo check`.

mod dispatch;
mod function;
mod literals;
pub mod shape_check;
mod subscript;

pub use dispatch::{ByRef, ByValue, Compared, Storable, Subscriptable, host_condition};
pub use function::*;
pub use literals::compares_with;
pub(crate) use literals::noting_literals;
pub use subscript::{Stride, Subscript, subscript, update};
