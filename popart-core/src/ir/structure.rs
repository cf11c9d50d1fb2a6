//! The types that refer to each other: a graph has nodes, a node may run subgraphs or an op, and an op may lower a graph.

use std::any::Any;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Attributes, GraphId, Guard, Metadata, Port, Tensor, TensorId, Variable};
use crate::primitives::Primitive;
use crate::program::{Program, Value};
use crate::shape::Shape;
use crate::types::{Origin, Result, TensorData, TensorInfo};

/// Tensors, and the ops that compute them in the order written. `Display` gives its printed form.
#[derive(Clone, Default)]
pub struct Graph {
    pub(super) id: GraphId,
    /// Each tensor's type and shape, and the node that defines it, unless it is an input.
    pub(super) tensors: Vec<(TensorInfo, Option<u32>)>,
    /// A tensor can have several names, or none.
    pub(crate) names: FxHashMap<Arc<str>, TensorId>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    /// What must hold for this trace to be right.
    pub(crate) guards: Vec<Guard>,
    /// The tensors that are computed before it runs, to check its guards: each as the trace numbered it, and as it is here.
    pub(crate) staged: Vec<(TensorId, TensorId)>,
    /// If it is all of a file of standard ops, the numbers that the file has computed from shapes.
    pub(crate) shape_arithmetic: Option<Vec<f64>>,
    /// Those of the files whose models it has called.
    pub(crate) metadata: Vec<Arc<Metadata>>,
    pub(crate) has_side_effect: bool,
    /// How deep the subgraphs under this one nest.
    pub(crate) depth: usize,
    /// How many of its last inputs stand for tensors around it, and so are likely to be the same in every call.
    pub(crate) captures: usize,
    pub(super) refuses_gradients: bool,
}

/// One operation of a graph.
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
    /// How it is to run, once that is decided.
    pub way: Option<Way>,
}

impl OpCall {
    /// A call with these of its inputs.
    pub fn new<T>(schema: &'static Schema, attributes: Attributes, inputs: &[Option<T>]) -> Self {
        Self {
            schema,
            attributes: Arc::new(attributes),
            present: inputs.iter().map(Option::is_some).collect(),
            way: None,
        }
    }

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

    /// How many of its node's inputs come before those of the subgraphs. Only a branch has one: its condition.
    pub fn own_inputs(&self) -> usize {
        usize::from(matches!(self, Self::If(_)))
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

/// A trait through which an op can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Graph code.
    Expand,
    /// Rust on the host's arrays.
    Compute,
    /// Tile code.
    Grow,
}

impl Way {
    /// The order of preference on the host. Unlike tile code, an expansion is fused there.
    pub const ON_HOST: &[Self] = &[Self::Compute, Self::Expand, Self::Grow];
    /// The order on a device of tiles, where `Compute` is a trip to the host.
    pub const ON_TILES: &[Self] = &[Self::Grow, Self::Expand, Self::Compute];
}

/// An erased shape rule. Absent inputs are `None`.
pub type InferHook = fn(&Attributes, &[Option<TensorInfo>]) -> Result<Vec<TensorInfo>>;
/// The same, on shapes that may be partly unknown.
pub type CheckHook = fn(&Attributes, &[Option<Shape>]) -> Result<Vec<Shape>>;
/// An erased [`Expand`](crate::trace::Expand).
pub type ExpandHook = fn(&Attributes, Vec<Option<Tensor>>) -> Result<Vec<Tensor>>;
/// An erased [`Grad`](crate::trace::Grad), which takes the inputs, the outputs and their gradients.
pub type GradHook = fn(&Attributes, Vec<Option<Tensor>>, Vec<Tensor>, Vec<Tensor>) -> Result<Vec<Option<Tensor>>>;
/// Writes an op that isn't expanded into a program, and gives its outputs.
pub type LowerHook = fn(&Attributes, Site<'_>) -> Result<Vec<Value>>;

/// What lowering does for a [`LowerHook`].
pub trait Lowerer {
    /// The program so far.
    fn program(&mut self) -> &mut Program;

    /// The ways to run an op, from the one that the device prefers.
    fn ways(&self) -> &'static [Way];

    /// How many threads will run it.
    fn threads(&self) -> usize;

    /// What the device keeps beside the program, if anything.
    fn side_tables(&mut self) -> Option<&mut dyn Any>;

    /// Writes an expanded graph that has no variables into the open block, and gives its outputs.
    fn inline(&mut self, graph: &Graph, inputs: &[Value]) -> Result<Vec<Value>>;
}

/// Where a [`LowerHook`] writes.
pub struct Site<'a> {
    /// The lowering that is under way.
    pub lowerer: &'a mut dyn Lowerer,
    /// The op's origin.
    pub origin: &'a Origin,
    /// Its inputs, which it must not write.
    pub inputs: &'a [Option<Value>],
    /// The types and shapes of its outputs.
    pub outputs: &'a [TensorInfo],
}

/// All that the core knows of a kind of op.
#[derive(Debug)]
pub struct Schema {
    /// Its domain in files.
    pub domain: &'static str,
    /// Its name in files.
    pub name: &'static str,
    /// The opset of its domain that it dates from.
    pub version: u32,
    /// Its function's name, which messages use.
    pub function: &'static str,
    /// How many inputs it takes. Only those after the least number can be absent.
    pub inputs: RangeInclusive<usize>,
    /// Whether it must run, in order, even if nothing reads its outputs.
    pub side_effect: bool,
    /// Whether it is recorded as its expansion, as an op that assigns or draws random numbers must be.
    pub inline: bool,
    /// Whether it is declared to pass no gradient back.
    pub no_grad: bool,
    /// Each output and axis whose length is only a bound, in order. Its last output has their true lengths.
    pub bounded: &'static [(usize, isize)],
    /// The file and line that declare it.
    pub declared_at: (&'static str, u32),
    /// Checks attributes, and fills in their defaults.
    pub complete: fn(&Attributes) -> Result<Attributes>,
    /// What `cargo check` knows of its shape rule.
    pub check: CheckHook,
    /// Its shape rule. Without one, the shapes are those of its expansion.
    pub infer: Option<InferHook>,
    /// Its expansion.
    pub expand: Option<ExpandHook>,
    /// Its gradient. Without one, its expansion is differentiated.
    pub grad: Option<GradHook>,
    /// Its `Compute`.
    pub compute: Option<LowerHook>,
    /// Its `Grow`.
    pub grow: Option<LowerHook>,
    /// How a built-in op writes its own tasks, if it has no [`Way`].
    pub lower: Option<LowerHook>,
}

impl Schema {
    /// Whether it can run in this way.
    pub fn has(&self, way: Way) -> bool {
        match way {
            Way::Expand => self.expand.is_some(),
            Way::Compute => self.compute.is_some(),
            Way::Grow => self.grow.is_some(),
        }
    }

    /// Whether it has an expansion, and no device would rather run anything else.
    pub fn only_expands(&self) -> bool {
        self.has(Way::Expand) && !self.has(Way::Compute) && !self.has(Way::Grow)
    }
}
