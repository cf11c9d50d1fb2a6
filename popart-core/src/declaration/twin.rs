//! Twins: the types that stand beside ops and graph functions, so that `graph!` can ask about them by name.

use std::ops::Range;

use super::call::{Call, Outputs, Verdict};
use crate::ir::{Attribute, Attributes, ExpandHook, InferHook, LowerHook, OpCall, Schema, Tensor};
use crate::shape::{Accept, Shape, Value};
use crate::trace::{self, Op};
use crate::types::{DataType, Error, Result, TensorInfo};

/// An enum whose one variant is `__Twin`, and which has a `const fn __rule`.
pub trait Twin: Sized {
    /// The types of its function's parameters, as `(A, (B, ()))`. A graph function's are only counted.
    type Parameters;
    /// Itself if it is a user's, and [`Opaque`] if it is popart's own.
    type IfUsers;
    /// Whether it is that of a graph function, or of a user's op.
    const IS_USERS: bool = true;
    /// The hash that [identifies](Identifies) it, if it is an op's.
    const OP: Option<u64> = None;
    /// How many arguments its op takes, when none has a name.
    const ARGUMENTS: Range<usize> = 0..0;
    /// Whether its function gives a `Vec` of tensors.
    const GIVES_LIST: bool = false;
}

/// Stands in for the twin of a function that has none.
pub enum Opaque {
    #[doc(hidden)]
    __Twin,
}

impl Opaque {
    /// Accepts anything, and says nothing.
    pub const fn __rule(self, _: &Call<'_>) -> Verdict {
        Accept(Outputs::UNKNOWN)
    }
}

impl Twin for Opaque {
    type Parameters = ();
    type IfUsers = Self;
    const IS_USERS: bool = false;
}

/// A [`Name`](super::Name) that stands for the twin `T`. A constant can find a twin where a type can't name it, and this leads
/// from the constant back to the type.
#[diagnostic::on_unimplemented(
    message = "a tensor has no such method, since there is no op of this name",
    label = "the ops are in `popart::ops`",
    note = "a graph function or a helper is no method: call it as `name(x)`"
)]
pub trait Identifies<T> {
    /// The twin.
    const TWIN: T;
}

/// The twin of an op.
pub trait OpTwin: Twin {
    /// The op.
    type Op: Op;
    /// What its declaration says.
    const DECLARED: Declared;

    /// Its schema's `infer`.
    const INFER: Option<InferHook> = match Self::DECLARED.is_complete || Self::DECLARED.infer.is_some() {
        true => Some(|attributes, inputs| Self::DECLARED.infer(Self::Op::schema(), attributes, inputs)),
        false => None,
    };

    /// Its schema's `expand`. An expansion that is the only shape rule checks the signature first.
    const EXPAND: Option<ExpandHook> = match Self::INFER.is_none() && Self::DECLARED.expand.is_some() {
        true => Some(|attributes, inputs| Self::DECLARED.expand(attributes, inputs)),
        false => Self::DECLARED.expand,
    };
}

/// What `#[custom_op]` was told.
pub struct Declared {
    /// The names of the function's parameters: the inputs, and the attributes with no default.
    pub parameters: &'static [&'static str],
    /// How many of those are inputs.
    pub inputs: usize,
    /// Whether the last input is a `Vec`.
    pub ends_in_list: bool,
    /// The signature and the `rule`.
    pub rule: fn(&Call<'_>) -> Verdict,
    /// Whether those say what the outputs are.
    pub is_complete: bool,
    /// The op's own `Infer`.
    pub infer: Option<InferHook>,
    /// The op's own `Expand`.
    pub expand: Option<ExpandHook>,
}

impl Declared {
    fn infer(
        &self,
        schema: &'static Schema,
        attributes: &Attributes,
        inputs: &[Option<TensorInfo>],
    ) -> Result<Vec<TensorInfo>> {
        let outputs = self.check(attributes, inputs.iter().map(|input| input.as_ref().map(Shape::from)))?;
        match (self.infer, outputs.to_infos()) {
            (Some(own), _) => own(attributes, inputs),
            (None, Some(infos)) => Ok(infos),
            (None, None) => {
                let call = OpCall::new(schema, attributes.clone(), inputs);
                let graph = trace::expansion(&call, &Vec::from_iter(inputs.iter().flatten().cloned()))?;
                Ok(graph.port_infos(&graph.outputs))
            }
        }
    }

    fn expand(&self, attributes: &Attributes, inputs: Vec<Option<Tensor>>) -> Result<Vec<Tensor>> {
        self.check(attributes, inputs.iter().map(|input| input.map(Shape::from)))?;
        self.expand.expect("the op expands")(attributes, inputs)
    }

    /// A schema's `check`.
    pub fn partial(&self, attributes: &Attributes, inputs: &[Option<Shape>]) -> Result<Vec<Shape>> {
        Ok(self.check(attributes, inputs.iter().copied())?.shapes().collect())
    }

    /// Runs the rule that `cargo check` ran, now that everything is known.
    fn check(&self, attributes: &Attributes, inputs: impl Iterator<Item = Option<Shape>>) -> Result<Outputs> {
        let mut positional: Vec<_> = inputs.map(|input| input.map_or(Value::None, Value::Tensor)).collect();
        let single = self.inputs - usize::from(self.ends_in_list);
        let list = positional.split_off(single.min(positional.len()));
        positional.resize(single, Value::None);
        positional.extend(self.ends_in_list.then_some(Value::List(&list)));

        let items = attributes.iter().map(|(_, attribute)| match attribute {
            Attribute::List(items) => items.iter().map(|item| value(item, &[])).collect(),
            _ => Vec::new(),
        });
        let items: Vec<Vec<_>> = items.collect();
        let named: Vec<_> = attributes.iter().zip(&items).map(|((name, it), items)| (name, value(it, items))).collect();
        (self.rule)(&Call { positional: &positional, named: &named }).into_result().map_err(Error::new)
    }
}

/// An attribute as a rule sees it, given its `items` if it is a list.
fn value<'a>(attribute: &'a Attribute, items: &'a [Value<'a>]) -> Value<'a> {
    match attribute {
        Attribute::Int(number) => Value::Int(*number),
        Attribute::Float(_) => Value::Number,
        Attribute::String(text) => {
            DataType::ALL.iter().find(|it| it.name() == text).map_or(Value::Text(text), |it| Value::Type(*it))
        }
        Attribute::Tensor(data) => Value::Tensor(data.info().into()),
        Attribute::List(list) if list.len() == items.len() => Value::List(items),
        Attribute::List(_) | Attribute::Opaque(_) => Value::Unknown,
    }
}

/// A host scalar has no element type yet.
impl From<Tensor> for Shape {
    #[track_caller]
    fn from(tensor: Tensor) -> Self {
        if tensor.scalar().is_some() { Self::scalar(None) } else { Self::from(&tensor.info()) }
    }
}

/// Fails to compile if an op has this hook.
#[track_caller]
pub const fn forbid(hook: Option<LowerHook>, message: &str) {
    assert!(hook.is_none(), "{}", message);
}
