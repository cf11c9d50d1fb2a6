//! What the code that `graph!` writes calls, at run time and under `cargo check`.

mod callee;
pub mod defaults;
mod dispatch;
mod function;
mod habits;
mod methods;
pub mod shape_check;
mod subscript;
mod thresholds;
mod unpack;

pub use callee::{Callee, Counts, Flag, no_function, type_of};
pub use dispatch::{ByRef, ByValue, Compared, Storable, Subscriptable};
pub use function::*;
pub use habits::{cast_target, foreign, host_condition, left_operand};
pub use methods::{Overloadable, Overloads, Receiver, Receives, identified, method_op};
pub use subscript::{Stride, Subscript, subscript, update};
pub use thresholds::compares_with;
pub(crate) use thresholds::{Outcomes, Thresholds};
pub use unpack::{gives_list, unpack};
