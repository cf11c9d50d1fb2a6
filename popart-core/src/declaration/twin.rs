//! Twins: the types that stand beside ops and graph functions, so that `graph!` can ask about them by name.

use std::marker::PhantomData;

use super::Argument;
use super::call::{Call, Outputs, Verdict};
use crate::ir::{
    Attribute, AttributeValue, Attributes, ExpandHook, InferHook, LowerHook, OpCall, Schema, Slots, Tensor,
};
use crate::shape::{Shape, Value};
use crate::trace::{self, Op, or_fail};
use crate::types::{DataType, Error, Result, TensorInfo};

/// An enum whose one variant is `__Twin`, and which has a `const fn __rule`.
pub trait Twin {
    /// The types of an op's parameters, as `(A, (B, ()))`.
    type Parameters;
    /// Whether it is the twin of one of popart's own ops.
    const IS_BUILT_IN: bool = false;
}

/// The twin of an op.
#[diagnostic::on_unimplemented(message = "`{Self}` is a graph function, and only ops take named arguments")]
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

/// The name of an argument of type `T`.
pub struct Key<T>(&'static str, PhantomData<fn(T)>);

impl<T> Key<T> {
    /// The key of this name.
    pub const fn new(name: &'static str) -> Self {
        Self(name, PhantomData)
    }
}

/// A call of the op of `T` with named arguments, which still has room for positional ones of the types `Rest`.
pub struct Arguments<T, Rest> {
    given: Given,
    types: PhantomData<(T, Rest)>,
}

/// The arguments so far.
#[derive(Default)]
pub struct Given {
    names: Vec<&'static str>,
    inputs: Vec<(&'static str, Vec<Option<Tensor>>)>,
    attributes: Attributes,
}

/// The type of an input or of an attribute.
pub trait Parameter {
    fn give(self, name: &'static str, given: &mut Given);
}

impl<T: AttributeValue> Parameter for T {
    fn give(self, name: &'static str, given: &mut Given) {
        given.attributes = std::mem::take(&mut given.attributes).with(name, &self);
    }
}

macro_rules! inputs {
    ($($type:ty),*) => {$(
        impl Parameter for $type {
            fn give(self, name: &'static str, given: &mut Given) {
                given.inputs.push((name, self.into_slots()));
            }
        }
    )*};
}

inputs!(Tensor, Option<Tensor>, Vec<Tensor>);

/// A list of types that isn't empty.
#[diagnostic::on_unimplemented(message = "the op takes no more arguments without names")]
pub trait More {
    type First: Parameter;
    type Rest;
}

impl<First: Parameter, Rest> More for (First, Rest) {
    type First = First;
    type Rest = Rest;
}

/// Starts a call with named arguments.
pub fn arguments<T: OpTwin>(_: T) -> Arguments<T, T::Parameters> {
    Arguments { given: Given::default(), types: PhantomData }
}

impl<T: OpTwin, Rest> Arguments<T, Rest> {
    /// Gives the next positional argument.
    #[track_caller]
    pub fn next(self, value: impl Argument<Rest::First>) -> Arguments<T, Rest::Rest>
    where
        Rest: More,
    {
        let key = Key::new(T::DECLARED.parameters[self.given.names.len()]);
        Arguments { given: self.named(key, value).given, types: PhantomData }
    }

    /// Gives a named argument.
    #[track_caller]
    pub fn named<P: Parameter>(mut self, key: Key<P>, value: impl Argument<P>) -> Self {
        self.given.note(key.0);
        value.convert().give(key.0, &mut self.given);
        self
    }

    /// Records the op.
    #[track_caller]
    pub fn apply(self) -> <T::Op as Op>::Outputs {
        Slots::from_list(self.given.apply(T::Op::schema(), &T::DECLARED))
    }
}

impl Given {
    #[track_caller]
    fn note(&mut self, name: &'static str) {
        if self.names.contains(&name) {
            trace::fail(Error::new(format!("`{name}` is given twice")));
        }
        self.names.push(name);
    }

    #[track_caller]
    fn apply(self, schema: &'static Schema, declared: &Declared) -> Vec<Tensor> {
        let slots =
            |name: &&str| self.inputs.iter().find(|(own, _)| own == name).map_or(vec![None], |(_, it)| it.clone());
        let inputs = declared.parameters[..declared.inputs].iter().flat_map(slots).collect();
        match or_fail((schema.complete)(&self.attributes).map_err(|error| error.context(schema.function))) {
            Some(attributes) => trace::apply(schema, attributes, inputs),
            None => Vec::new(),
        }
    }
}
