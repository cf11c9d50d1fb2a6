//! What the code that the macros write calls, at run time and under `cargo check`.

mod argument;
pub mod replay;
mod twin;

pub use argument::Argument;
pub use twin::{Arguments, Declared, Key, OpTwin, Twin, arguments, first_hook};
