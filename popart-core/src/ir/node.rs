//! The steps of a graph.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Attributes, Graph, Schema, TensorId, Variable};
use crate::primitives::Primitive;
use crate::types::{Origin, TensorData};

/// A step of a graph.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it does.
    pub kind: Kind,
    /// The tensors that it reads. An op's absent inputs aren't listed.
    pub inputs: SmallVec<[TensorId; 4]>,
    /// The tensors that it defines.
    pub outputs: SmallVec<[TensorId; 4]>,
    /// What the user wrote to get it.
    pub origin: Origin,
}

/// What a node does.
#[derive(Clone, Debug)]
pub enum Kind {
    /// An op, built in or a user's.
    Op(OpCall),
    /// A primitive.
    Primitive(Primitive),
    /// Gives this value.
    Constant(TensorData),
    /// Gives a variable's value from before the run. Only a main graph has these.
    Variable(Arc<Variable>),
    /// Makes its input a variable's value after the run. Only a main graph has these, and the last one counts.
    Assign(Arc<Variable>),
    /// Gives a `bool` that is true in training mode.
    Mode,
    /// Gives the gradients of the sum of its first input with respect to each of the others.
    Gradient,
    /// Runs subgraphs.
    Control(Control),
}

/// An op with its attributes.
#[derive(Clone, Debug)]
pub struct OpCall {
    /// Which op.
    pub schema: &'static Schema,
    /// Its attributes, defaults included.
    pub attributes: Arc<Attributes>,
    /// Whether each input is given.
    pub present: SmallVec<[bool; 16]>,
}

impl OpCall {
    /// Puts what a node has for each of its inputs at the positions that the op knows them by.
    pub fn spread<T>(&self, inputs: impl IntoIterator<Item = T>) -> Vec<Option<T>> {
        let mut inputs = inputs.into_iter();
        self.present.iter().map(|&is_present| if is_present { inputs.next() } else { None }).collect()
    }
}

/// Control flow on the device. A subgraph reads nothing but its inputs.
#[derive(Clone, Debug)]
pub enum Control {
    /// Runs a subgraph once.
    Call(Arc<Graph>),
    /// Runs a subgraph this many times. Its outputs are the next round's first inputs, and the others stay as they are.
    Repeat(usize, Arc<Graph>),
    /// As `Repeat`, for as long as the first input, a `bool` of one element, is true.
    While(Arc<Graph>),
    /// Runs the first subgraph if the first input is true, and otherwise the second, on the other inputs.
    If([Arc<Graph>; 2]),
}

impl Control {
    /// The subgraphs.
    pub fn graphs(&self) -> &[Arc<Graph>] {
        match self {
            Self::Call(graph) | Self::Repeat(_, graph) | Self::While(graph) => std::slice::from_ref(graph),
            Self::If(branches) => branches,
        }
    }

    /// The same control flow over other subgraphs.
    pub fn map(&self, mut change: impl FnMut(&Arc<Graph>) -> Arc<Graph>) -> Self {
        match self {
            Self::Call(graph) => Self::Call(change(graph)),
            Self::Repeat(count, body) => Self::Repeat(*count, change(body)),
            Self::While(body) => Self::While(change(body)),
            Self::If(branches) => Self::If(branches.each_ref().map(change)),
        }
    }
}

impl Kind {
    /// Whether it must run, in order, even if nothing reads its outputs.
    pub fn has_side_effect(&self) -> bool {
        match self {
            Self::Op(call) => call.schema.side_effect,
            Self::Assign(_) => true,
            Self::Control(control) => control.graphs().iter().any(|graph| graph.has_side_effect),
            _ => false,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Op(call) => f.write_str(call.schema.function),
            Self::Primitive(Primitive::Map(function)) => write!(f, "{function:?}"),
            Self::Primitive(primitive) => write!(f, "{primitive:?}"),
            Self::Constant(data) => write!(f, "constant {data:?}"),
            Self::Variable(variable) => write!(f, "{} {:?}", variable.kind, variable.name),
            Self::Assign(variable) => write!(f, "assign {:?}", variable.name),
            Self::Mode => f.write_str("training"),
            Self::Gradient => f.write_str("grad"),
            Self::Control(Control::Call(graph)) => write!(f, "call {}", graph.id()),
            Self::Control(Control::Repeat(count, body)) => write!(f, "repeat {count} {}", body.id()),
            Self::Control(Control::While(body)) => write!(f, "while {}", body.id()),
            Self::Control(Control::If([then, otherwise])) => write!(f, "if {} else {}", then.id(), otherwise.id()),
        }
    }
}
