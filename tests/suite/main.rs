//! The tests, in one binary.

mod architecture;
mod caches;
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
mod programs;
mod quantized;
mod remote;
mod replicas;
mod rewriting;
mod sessions;
mod stages;
mod tiles;
mod training;
