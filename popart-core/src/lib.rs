//! The compiler and runtime behind popart. Use the `popart` crate: only what that exports is kept stable.
//!
//! Each module is a stage, and uses only those before it: [`types`], [`shape`], [`program`], [`primitives`], [`ir`],
//! [`tiles`], [`declaration`], [`ops`], [`init`], [`language`], [`passes`], [`training`], [`lowering`], [`devices`],
//! [`replicas`], [`session`], [`gradient_check`], [`onnx`].

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;
pub mod declaration;
pub mod devices;
pub mod gradient_check;
pub mod init;
pub mod ir;
pub mod language;
pub mod lowering;
pub mod onnx;
pub mod ops;
pub mod passes;
pub mod primitives;
pub mod program;
pub mod replicas;
pub mod session;
pub mod shape;
pub mod tiles;
pub mod training;
pub mod types;
