//! Weights that several sessions share.
//!
//! They live in a table, and a session's slots hold them only while it works. So a step that has waited for the other
//! sessions' runs is their one holder, and updates them in place. Packed and folded forms follow by their versions.

mod borrow;
mod member;
mod table;
mod turns;

pub(super) use borrow::borrowing;
pub(super) use member::Member;
pub(super) use table::Table;
pub use turns::SharedWeights;
