//! Tests of the public API, in one binary.

mod common;
mod ir;
mod sessions;
