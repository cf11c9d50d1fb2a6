//! The intermediate representation: graphs of ops and primitives, as data.
//!
//! A [`Graph`] is a list of nodes in the order written, in SSA form. Recording one is the work of `trace`.

mod attributes;
mod distribution;
mod graph;
mod parts;
mod ports;
mod print;
mod quantization;
mod slice;
mod slots;
mod structure;
mod tensor;
mod variable;

pub use attributes::{Attribute, AttributeReader, AttributeValue, Attributes};
pub(crate) use distribution::{Distribution, Grouping};
pub use graph::Ir;
pub use parts::{GraphId, Guard, Metadata, Port};
pub use quantization::Quantization;
pub(crate) use quantization::{Parts, QuantizedWeight};
pub(crate) use slice::BackwardSlice;
pub use slots::{Slot, Slots, Tensors};
pub use structure::{
    CheckHook, Control, ExpandHook, GradHook, Graph, InferHook, Kind, LowerHook, Lowerer, Node, OpCall, Schema, Site,
    Way,
};
pub(crate) use tensor::FrameId;
pub use tensor::Handle;
pub use tensor::{Scalar, Tensor, TensorId};
pub use variable::{Init, RANDOM_KEY, Variable, VariableKind, first_random_key};
