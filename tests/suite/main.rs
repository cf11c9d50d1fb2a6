//! Tests of the public API, in one binary.

mod common;
mod ipu;
mod ir;
mod language;
mod sessions;
