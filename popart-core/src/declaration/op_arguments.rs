//! Collects an op's arguments where its function can't take them: some have names, or are left out.

use std::marker::PhantomData;

use super::Argument;
use super::keywords::Has;
use super::twin::OpTwin;
use crate::ir::{AttributeValue, Attributes, Slots, Tensor};
use crate::trace::{self, Op, or_fail};
use crate::types::Error;

/// What an op's twin answers to in a call with named arguments, as a graph function's does.
pub trait TakesNames: OpTwin {
    /// Starts the call.
    fn __arguments(self) -> Arguments<Self, Self::Parameters> {
        Arguments::new(Given::default())
    }

    /// Finishes it.
    #[track_caller]
    fn __call(self, given: Given) -> <Self::Op as Op>::Outputs {
        given.apply::<Self>()
    }
}

impl<T: OpTwin> TakesNames for T {}

/// A call of the op of `T`, which still has room for positional arguments of the types `Rest`.
pub struct Arguments<T, Rest> {
    given: Given,
    types: PhantomData<(T, Rest)>,
}

/// The same, about to be given its parameter of type `P`.
pub struct Setter<T, Rest, P> {
    arguments: Arguments<T, Rest>,
    name: &'static str,
    parameter: PhantomData<P>,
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

impl<T, Rest> Arguments<T, Rest> {
    fn new(given: Given) -> Self {
        Self { given, types: PhantomData }
    }

    /// Picks a parameter by its name.
    pub fn named<N, P>(self, _: N) -> Setter<T, Rest, P>
    where
        T: Has<N, P>,
    {
        Setter { arguments: self, name: T::NAME, parameter: PhantomData }
    }

    /// All the arguments.
    pub fn done(self) -> Given {
        self.given
    }
}

impl<T: OpTwin, First, Rest> Arguments<T, (First, Rest)> {
    /// Picks the next parameter.
    pub fn next(self) -> Setter<T, Rest, First> {
        let name = T::DECLARED.parameters[self.given.names.len()];
        Setter { arguments: Arguments::new(self.given), name, parameter: PhantomData }
    }
}

impl<T, Rest, P: Parameter> Setter<T, Rest, P> {
    /// Gives it a value.
    #[track_caller]
    pub fn set(mut self, value: impl Argument<P>) -> Arguments<T, Rest> {
        let given = &mut self.arguments.given;
        if given.names.contains(&self.name) {
            trace::fail(Error::new(format!("`{}` is given twice", self.name)));
        }
        given.names.push(self.name);
        value.convert().give(self.name, given);
        self.arguments
    }
}

impl Given {
    /// Records the op of `T`.
    #[track_caller]
    fn apply<T: OpTwin>(self) -> <T::Op as Op>::Outputs {
        let (schema, declared) = (T::Op::schema(), &T::DECLARED);
        let slots =
            |name: &&str| self.inputs.iter().find(|(own, _)| own == name).map_or(vec![None], |(_, it)| it.clone());
        let inputs = declared.parameters[..declared.inputs].iter().flat_map(slots).collect();
        Slots::from_list(
            match or_fail((schema.complete)(&self.attributes).map_err(|error| error.context(schema.function))) {
                Some(attributes) => trace::apply(schema, attributes, inputs),
                None => Vec::new(),
            },
        )
    }
}

/// A list of arguments, `(A, (B, ()))`, for the first of these parameters.
pub trait Fills<Parameters> {
    #[track_caller]
    fn fill<T: OpTwin>(self, arguments: Arguments<T, Parameters>) -> Given;
}

impl<Parameters> Fills<Parameters> for () {
    fn fill<T: OpTwin>(self, arguments: Arguments<T, Parameters>) -> Given {
        arguments.done()
    }
}

impl<A: Argument<P>, Later: Fills<Rest>, P: Parameter, Rest> Fills<(P, Rest)> for (A, Later) {
    fn fill<T: OpTwin>(self, arguments: Arguments<T, (P, Rest)>) -> Given {
        self.1.fill(arguments.next().set(self.0))
    }
}

/// The twin of an op that can be called with this list of arguments, and no named ones.
pub trait Positional<List> {
    /// What it gives.
    type Output;

    /// Calls it.
    #[track_caller]
    fn call(list: List) -> Self::Output;
}

impl<T: OpTwin, List: Fills<T::Parameters>> Positional<List> for T {
    type Output = <T::Op as Op>::Outputs;

    fn call(list: List) -> Self::Output {
        list.fill(Arguments::<T, _>::new(Given::default())).apply::<T>()
    }
}
