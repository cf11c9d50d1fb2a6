//! The graph that programs run through, and the means of recording one.
//!
//! A [`Graph`] is a list of nodes in the order written. Ops record nodes into the graph that is open on this thread,
//! which a [`Builder`] or a [`trace`] opens. A pass [replays](replay) one graph into another.

mod apply;
mod attributes;
mod builder;
mod control;
mod evaluate;
mod excess_precision;
mod graph;
pub mod hooks;
mod model;
mod node;
mod op;
mod ports;
mod print;
mod recorder;
mod registry;
mod replay;
mod scopes;
mod slots;
mod tensor;
mod trace;
mod variables;
mod verify;

pub use apply::{apply, constant, gradient, primitive, record, training};
pub use attributes::{Attribute, AttributeReader, AttributeValue, Attributes};
pub use builder::Builder;
pub use control::{Subgraph, cond, repeat, while_loop};
pub use evaluate::{Guard, Values};
pub use excess_precision::{has_excess_precision, unrounded};
pub use graph::{Graph, GraphId, Ir, Metadata, Port, TensorId};
pub use model::{Dimension, Model, Parameter};
pub use node::{Control, Kind, Node, OpCall};
pub use op::{Expand, ExpandHook, Grad, GradHook, Infer, InferHook, Lower, LowerHook, Lowerer, Op, Schema, Site};
pub use recorder::{Expansion, MAX_DEPTH, Settings};
pub use registry::{OperatorIdentifier, Registration, find_op, register_op, registered_ops};
pub use replay::{Rewrite, rebuild, replay};
pub use scopes::{attempt, called, contain, fail, marked, named, offer_name, or_fail, with_origin};
pub use slots::{Slot, Slots, Tensors};
pub use tensor::{Scalar, Tensor};
pub use trace::{
    add_metadata, expansion, has_attention, input, local, open_graph, output, recorded_between, replicas, trace,
};
pub use variables::{
    Init, RANDOM_KEY, Variable, VariableKind, assign, current, first_random_key, random_key, variable, variables,
};
pub use verify::verify;
