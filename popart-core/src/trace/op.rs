//! What an op is: the traits that `#[custom_op]` and its users implement.

use super::apply;
use crate::ir::{AttributeReader, Attributes, Schema, Site, Slots, Tensors};
use crate::program::Value;
use crate::types::Result;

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
        Slots::from_list(apply(Self::schema(), self.attributes(), inputs.into_slots()))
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
