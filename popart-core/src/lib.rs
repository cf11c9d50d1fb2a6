//! The compiler and runtime behind popart. Use the `popart` crate: only what that exports is kept stable.
//!
//! Each module is a stage, and uses only those before it: [`types`], [`shape`], [`program`], [`primitives`], [`ir`].

pub mod ir;
pub mod primitives;
pub mod program;
pub mod shape;
pub mod types;
