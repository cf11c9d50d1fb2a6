//! The compiler and runtime behind popart. Use the `popart` crate: only what that exports is kept stable.
//!
//! Each module is a stage, and uses only those before it in the table of the architecture page.

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;
pub mod compile;
pub mod declaration;
pub mod devices;
mod fusion;
pub mod gradient_check;
pub mod host;
pub mod init;
pub mod ir;
pub mod language;
pub mod lora;
pub mod lowering;
pub mod onnx;
pub mod op_check;
pub mod ops;
pub mod passes;
pub mod primitives;
pub mod profile;
pub mod program;
pub mod replicas;
pub mod runtime;
pub mod session;
pub mod shape;
pub mod tiles;
pub mod trace;
pub mod training;
pub mod types;
