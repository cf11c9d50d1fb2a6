//! A tensor language embedded in Rust. It trains and runs models on the CPU, or on a simulated IPU that estimates
//! cycles and tile memory, and it reads and writes ONNX.
//!
//! Shapes are checked under `cargo check`, but stay out of Rust's types: to Rust, every tensor is a [`Tensor`].
//!
//! ```
//! use popart::prelude::*;
//!
//! graph! {
//!     fn line(x: f32[points, 1]) -> f32[points, 1] {
//!         var slope: f32[1, 1] = init::zeros();
//!         x @ slope
//!     }
//!
//!     fn loss(x: f32[points, 1], y: f32[points, 1]) -> f32[] {
//!         mse_loss(line(x), y)
//!     }
//! }
//!
//! let mut training = TrainingSession::new(loss::model(), Sgd::new(0.1), &Device::cpu())?;
//! for _ in 0..50 {
//!     training.step((array![[1_f32], [2.]], array![[3_f32], [6.]]))?;
//! }
//!
//! let mut session = InferenceSession::new(line::model(), &Device::ipu_model())?;
//! session.write_weights(&training.read_weights()?)?;
//! let y: f32 = session.call(array![[10_f32]])?;
//! assert!((y - 30.0).abs() < 1e-3);
//! println!("{}", session.profile()?);
//! # Ok::<(), popart::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Write a model | [`graph!`], [`nn`], [`ops`] and [`init`]; or [`Builder`], at run time |
//! | Run or train it | [`InferenceSession`], [`TrainingSession`], [`Session`] and [`SessionOptions`] |
//! | Feed it batches, add adapters, or use its weights in several sessions | [`data`], [`lora`] and [`SharedWeights`] |
//! | Load or export ONNX | [`onnx`] |
//! | Add an op | [`custom_op`], with [`Expand`], [`Compute`] or [`Grow`], and [`Grad`]; [`OpCheck`] tests it |
//! | Program tiles | [`vertex`] and [`tiles`] |
//! | See whether it fits an IPU | [`IpuModel`] and [`Profile`] |
//!
//! The guides are in the package's `docs` folder.
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `cli` | yes | The `popart` command, and the module that builds it with your own ops |
//! | `mpi` | no | Replicas across machines. It needs an MPI library and libclang |

// What `graph!` writes names this crate.
extern crate self as popart;

#[cfg(feature = "cli")]
pub mod cli;
pub mod data;
pub mod lora;
#[cfg(feature = "mpi")]
pub mod mpi;
pub mod nn;
pub mod onnx;
pub mod prelude;
pub mod tiles;

#[doc(hidden)]
pub use popart_core::__private;
pub use popart_core::compile::{
    AnchorReturnType, DataFlow, ExperimentalSettings, InputShapeInfo, ProgressLogger, SessionOptions, SyntheticDataMode,
};
pub use popart_core::declaration::Argument;
pub use popart_core::devices::{Device, IpuModel};
pub use popart_core::gradient_check::GradientCheck;
pub use popart_core::host::{Compute, Operand, OperandMut, Operands, Outcome, Scratch, Threads};
pub use popart_core::ir::{
    Attribute, AttributeValue, Attributes, Graph, GraphId, Init, Ir, Quantization, Tensor, Tensors, VariableKind,
};
pub use popart_core::language::{evaluate, grad, memory_proportion, on_ipu, partials, recompute, remote, shared};
pub use popart_core::op_check::OpCheck;
pub use popart_core::passes::{Pattern, Patterns, Recomputation, Transform, register};
pub use popart_core::profile::{self, Profile};
pub use popart_core::replicas::Replicas;
pub use popart_core::session::{
    Arrays, Canceller, InferenceSession, InputArray, Inputs, OutputArray, Outputs, Replica, Sequence, Session,
    SessionBuilder, SharedWeights, StepIo, TrainingSession, WeightFile, set_log_level,
};
pub use popart_core::tiles::machine::Chip;
pub use popart_core::tiles::{Float, Grow, Views};
pub use popart_core::trace::{
    Builder, Dimension, Expand, Grad, Infer, Model, Op, OperatorIdentifier, Subgraph, TensorSpec, assign, cond,
    constant, current, fail, named, register_op, repeat, training, variable, while_loop,
};
pub use popart_core::training::{
    Adadelta, Adagrad, Adam, AdamW, Adamax, Configured, GradientReduction, Hyperparameter, Lamb, LossScaling,
    Optimizer, RmsProp, Schedule, Sgd, TrainingOptions, Update, UpdateRule,
};
pub use popart_core::types::{DataType, Element, Error, ErrorKind, RemoteBuffer, Result, TensorData, TensorInfo};
pub use popart_core::with_type;
pub use popart_core::{init, ops, shape};
pub use popart_macros::{custom_op, graph, vertex};
pub use {half, ndarray};

/// The examples in the manual run as tests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {$(
            #[doc = include_str!(concat!("../", $path))]
            mod $name {}
        )*};
    }

    pages! {
        readme: "README.md",
        contributing: "CONTRIBUTING.md",
        adapters: "docs/adapters.md",
        architecture: "docs/architecture.md",
        command: "docs/command.md",
        custom_ops: "docs/custom-ops.md",
        data: "docs/data.md",
        distributed: "docs/distributed.md",
        fine_tuning: "docs/fine-tuning.md",
        from_pytorch: "docs/from-pytorch.md",
        language: "docs/language.md",
        layers: "docs/layers.md",
        limits: "docs/limits.md",
        ipu_fitting: "docs/ipu-fitting.md",
        ipu_model: "docs/ipu-model.md",
        onnx: "docs/onnx.md",
        ops: "docs/ops.md",
        options: "docs/options.md",
        pipelining: "docs/pipelining.md",
        profiling: "docs/profiling.md",
        quantization: "docs/quantization.md",
        sessions: "docs/sessions.md",
        training: "docs/training.md",
        vertices: "docs/vertices.md",
    }
}
