//! Tracing: running graph code to record a graph.
//!
//! Ops record nodes into the graph that is open on this thread, which a [`Builder`] or a [`trace`] opens. A pass may
//! [`replay()`] one graph into another.

mod apply;
mod builder;
mod call;
mod control;
mod evaluate;
mod excess_precision;
mod graphs;
pub mod hooks;
mod infer;
pub(crate) mod intercept;
mod model;
mod op;
mod recorder;
mod registry;
mod replay;
mod scopes;
mod spec;
mod tensor;
mod values;
mod variables;
mod verify;

pub use apply::{asserted, constant, gradient, is_training_step, primitive, record, training};
pub use builder::Builder;
pub use call::{apply, call};
pub use control::{Subgraph, cond, repeat, while_loop};
pub use evaluate::{Evaluator, Guess, check_needs_no_host, with_evaluator};
pub use excess_precision::unrounded;
pub use graphs::{
    add_metadata, input, layer_kernels, local, omits_names, open_graph, output, recorded_between, replicas,
    set_shape_arithmetic, side_effects, trace,
};
pub use infer::{expand, expansion};
pub use model::Model;
pub(crate) use model::lists;
pub use op::{Expand, Grad, Infer, Lower, Op};
pub use recorder::{Evaluation, Expansion, LayerKernels, MAX_DEPTH, Settings};
pub use registry::{OperatorIdentifier, Registration, UNLINKED, find_op, register_op, registered_ops};
pub use replay::{Replacer, rebuild, replay, replay_main};
pub use scopes::{
    attempt, called, contain, credited, credited_to, fail, marked, named, offer_name, or_fail, sharing, with_origin,
};
pub(crate) use spec::Rest;
pub use spec::{Dimension, FLAT_LIST, TensorSpec};
pub use values::Values;
pub(crate) use variables::global;
pub use variables::{assign, current, random_key, variable, variables};
pub use verify::verify;
