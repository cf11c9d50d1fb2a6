//! The compile-time shape check: what the `const` block that `graph!` writes beside each function calls.

mod callee;
mod host;
mod rules;

pub use callee::{Callee, Opaque, Pair, answer, is_declared};
pub use host::{cast, either, may_be, method};
pub use rules::{annotate, assign, enforce, index, negative, not, operator, update};

pub use super::subscript::Index;
