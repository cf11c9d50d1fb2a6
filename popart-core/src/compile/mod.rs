//! From a model to a program for one set of input shapes: tracing, the passes in their order, and then the device.
//!
//! Nothing here has state but the choices of what is quantised and of how a model fits. Weights, the cache of programs and running them are the session's.

mod compiled;
mod compiler;
mod data_flow;
mod dot;
mod extension_points;
mod family;
mod fans;
mod fit;
mod options;
mod passes;
mod quantizer;
mod setup;
mod synthetic;

pub(crate) use compiled::Compiled;
pub(crate) use compiler::{Compiler, Step};
pub use data_flow::{AnchorReturnType, DataFlow, InputShapeInfo};
pub(crate) use family::{Family, Inputs, Line, Sample};
pub use options::{ExperimentalSettings, ProgressLogger, SessionOptions, SyntheticDataMode};
pub(crate) use quantizer::Trains;
pub(crate) use setup::{Entry, Extend, Setup, Variant};
