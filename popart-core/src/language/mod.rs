//! What the code that the macros write calls, at run time and under `cargo check`.

mod argument;
mod dispatch;
mod function;
pub mod replay;
mod subscript;
mod twin;

pub use argument::Argument;
pub use dispatch::{Beside, Cast, Compared, Signed, Start, Storable, Subscriptable, host_condition};
pub use function::*;
pub use subscript::{Stride, Subscript, subscript, update};
pub use twin::{Arguments, Declared, Key, OpTwin, Twin, arguments, first_hook};
