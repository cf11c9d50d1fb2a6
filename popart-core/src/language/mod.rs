//! What the code that `graph!` writes calls, at run time and under `cargo check`.

mod dispatch;
mod function;
pub mod shape_check;
mod subscript;
mod thresholds;

pub use dispatch::{ByRef, ByValue, Compared, Storable, Subscriptable, host_condition};
pub use function::*;
pub use subscript::{Stride, Subscript, subscript, update};
pub use thresholds::compares_with;
pub(crate) use thresholds::{Outcomes, Thresholds};
