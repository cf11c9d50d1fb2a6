//! The compiler and runtime behind popart.

pub mod shape;
