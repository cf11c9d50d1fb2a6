//! A tensor language embedded in Rust.

#[cfg(feature = "cli")]
pub mod cli;
#[cfg(feature = "mpi")]
pub mod mpi;
pub mod onnx;
pub mod prelude;
pub mod tiles;

#[doc(hidden)]
pub use popart_core::__private;
pub use popart_core::devices::Device;
pub use popart_core::devices::ipu::{Chip, IpuModel, Profile, profile};
pub use popart_core::gradient_check::GradientCheck;
pub use popart_core::ir::{
    Attribute, AttributeValue, Attributes, Builder, Dimension, Expand, Grad, Graph, GraphId, Infer, Init, Ir, Model,
    Op, OperatorIdentifier, Parameter, Subgraph, Tensor, Tensors, VariableKind, assign, cond, constant, current, fail,
    named, register_op, repeat, training, variable, while_loop,
};
pub use popart_core::language::{Argument, grad, on_ipu, recompute};
pub use popart_core::passes::{Pattern, Patterns, Recomputation, Transform, register};
pub use popart_core::replicas::Replicas;
pub use popart_core::session::{
    AnchorReturnType, Arrays, Canceller, DataFlow, ExperimentalSettings, InferenceSession, InputArray, InputShapeInfo,
    Inputs, OutputArray, Outputs, ProgressLogger, Replica, Session, SessionBuilder, SessionOptions, StepIo,
    SyntheticDataMode, TrainingSession, WeightFile, set_log_level,
};
pub use popart_core::tiles::{Compute, Float, Grow, Operand, OperandMut};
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
        custom_ops: "docs/custom-ops.md",
        distributed: "docs/distributed.md",
        language: "docs/language.md",
        ipu_fitting: "docs/ipu-fitting.md",
        ipu_model: "docs/ipu-model.md",
        ops: "docs/ops.md",
        options: "docs/options.md",
        pipelining: "docs/pipelining.md",
        sessions: "docs/sessions.md",
        training: "docs/training.md",
        vertices: "docs/vertices.md",
    }
}
