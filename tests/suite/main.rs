//! Tests of the public API, in one binary.

mod common;
mod control_flow;
mod data_flow;
mod errors;
mod ipu;
mod ir;
mod language;
mod limits;
mod logging;
mod models;
mod ops;
mod options;
mod remote;
mod replicas;
mod rewriting;
mod sessions;
mod tiles;
mod training;
