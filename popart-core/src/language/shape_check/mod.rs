//! The compile-time shape check: what the constant that `graph!` writes in each function calls.

mod host;
mod rules;

pub use host::{after_method, cast, either, is_op, is_op_call, is_users, may_be, method};
pub use rules::{annotate, assign, enforce, index, negative, not, operator, update};

pub use super::subscript::Index;
