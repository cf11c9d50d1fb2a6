//! What an op is: the traits that `#[custom_op]` and its users implement, and the schema that erases them.

use std::any::Any;
use std::ops::RangeInclusive;

use super::{AttributeReader, Attributes, Graph, Slots, Tensor, Tensors};
use crate::program::{ProgramBuilder, Value};
use crate::types::{Origin, Result, TensorInfo};

/// A type whose fields are an op's attributes. `#[custom_op]` implements it.
pub trait Op: Sized + 'static {
    /// The tensors that it takes.
    type Inputs: Tensors;
    /// The tensors that it gives.
    type Outputs: Tensors;

    #[doc(hidden)]
    fn schema() -> &'static Schema;

    #[doc(hidden)]
    fn attributes(&self) -> Attributes;

    #[doc(hidden)]
    fn from_attributes(reader: &mut AttributeReader<'_>) -> Result<Self>;

    /// Records the op in the graph that is being built.
    #[track_caller]
    fn apply(self, inputs: Self::Inputs) -> Self::Outputs {
        Slots::from_list(super::apply(Self::schema(), self.attributes(), inputs.into_slots()))
    }
}

/// A shape rule that is written by hand, for an op that no signature describes.
pub trait Infer: Op {
    /// The outputs' types and shapes, grouped as the outputs are, or why the inputs don't suit.
    fn infer(&self, inputs: <Self::Inputs as Tensors>::Infos) -> Result<<Self::Outputs as Tensors>::Infos>;
}

/// An op that is written in terms of other ops. It gets their gradients, fusion and devices.
pub trait Expand: Op {
    /// Graph code that computes the outputs.
    fn expand(&self, inputs: Self::Inputs) -> Self::Outputs;
}

/// An op's gradient, as graph code.
pub trait Grad: Op {
    /// The gradient of each input, given that of each output.
    ///
    /// A result may have any shape that broadcasts to or from its input's. For an input that gets no gradient, give a
    /// plain zero: `0.0.into()`. What isn't needed costs nothing.
    fn grad(&self, inputs: Self::Inputs, outputs: Self::Outputs, gradients: Self::Outputs) -> Self::Inputs;
}

/// A built-in op that writes its own tasks, as those that speak to the host do.
pub trait Lower: Op {
    /// Adds the tasks, and gives the outputs.
    fn lower(&self, site: Site<'_>) -> Result<Vec<Value>>;
}

/// An erased shape rule. Absent inputs are `None`.
pub type InferHook = fn(&Attributes, &[Option<TensorInfo>]) -> Result<Vec<TensorInfo>>;
/// An erased [`Expand`].
pub type ExpandHook = fn(&Attributes, Vec<Option<Tensor>>) -> Result<Vec<Tensor>>;
/// An erased [`Grad`], which takes the inputs, the outputs and their gradients.
pub type GradHook = fn(&Attributes, Vec<Option<Tensor>>, Vec<Tensor>, Vec<Tensor>) -> Result<Vec<Option<Tensor>>>;
/// Writes an op that doesn't expand into a program, and gives its outputs.
pub type LowerHook = fn(&Attributes, Site<'_>) -> Result<Vec<Value>>;

/// What lowering does for a [`LowerHook`].
pub trait Lowerer {
    /// The program so far.
    fn program(&mut self) -> &mut ProgramBuilder;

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
    /// The file and line that declare it.
    pub declared_at: (&'static str, u32),
    /// Checks attributes, and fills in their defaults.
    pub complete: fn(&Attributes) -> Result<Attributes>,
    /// Its shape rule. Without one, the shapes are those of its expansion.
    pub infer: Option<InferHook>,
    /// Its expansion.
    pub expand: Option<ExpandHook>,
    /// Its gradient. Without one, its expansion is differentiated.
    pub grad: Option<GradHook>,
    /// How it runs, if it doesn't expand.
    pub lower: Option<LowerHook>,
}
