//! Collects the arguments of a graph function that has parameters with defaults.
//!
//! They fill a list of slots, `(Slot<A>, (Slot<B>, ()))`. A position in it is a type, `Next<Next<First>>`, so that each
//! argument is checked, and a closure's parameters are inferred, as in a plain call.

use std::marker::PhantomData;

use crate::declaration::{Argument, Has};
use crate::trace;
use crate::types::Error;

/// The place of one argument. One that `CONVERTS` takes what an op would take for a `V`.
pub struct Slot<V, const CONVERTS: bool>(pub Option<V>);

impl<V, const CONVERTS: bool> Slot<V, CONVERTS> {
    /// The argument for a parameter that has no default.
    #[track_caller]
    pub fn required(self, function: &str, name: &str) -> V {
        let Some(value) = self.0 else {
            let error = Error::new(format!("`{name}` has no default, and is missing")).context(function);
            trace::fail(error.clone());
            // Beside a `Builder` a failure returns, and there is no value to go on with.
            panic!("{error}")
        };
        value
    }

    #[track_caller]
    fn fill(&mut self, value: V, name: &str) {
        if self.0.replace(value).is_some() {
            trace::fail(Error::new(format!("`{name}` is given twice")));
        }
    }
}

/// The position of the first slot.
pub struct First;

/// The position after `I`.
pub struct Next<I>(PhantomData<I>);

/// A list that has a slot at position `I`.
pub trait At<I> {
    /// Its type.
    type Slot;

    /// `X`. After a wrong name this type is unknown, and so nothing that follows from it is reported.
    type Found<X>;

    /// Its argument.
    fn found<X>(value: X) -> Self::Found<X>;

    /// The slot.
    fn at(&mut self) -> &mut Self::Slot;
}

impl<Head, Tail> At<First> for (Head, Tail) {
    type Slot = Head;
    type Found<X> = X;

    fn found<X>(value: X) -> X {
        value
    }

    fn at(&mut self) -> &mut Head {
        &mut self.0
    }
}

impl<Head, Tail: At<I>, I> At<Next<I>> for (Head, Tail) {
    type Slot = Tail::Slot;
    type Found<X> = X;

    fn found<X>(value: X) -> X {
        value
    }

    fn at(&mut self) -> &mut Tail::Slot {
        self.1.at()
    }
}

/// A call of the function of twin `T`, whose next positional argument goes to position `I` of the slots `S`.
pub struct Pending<T, S, I>(S, Invariant<(T, S, I)>);

/// rustc infers a closure's parameters from the bounds of its very type, and not from those of a subtype.
type Invariant<T> = PhantomData<fn(T) -> T>;

/// A [`Pending`] call, about to be given the `Slot` at position `J`.
pub struct Filling<Call, J, Slot> {
    call: Call,
    name: &'static str,
    slot: Invariant<(J, Slot)>,
}

impl<T, S, I> Pending<T, S, I> {
    /// A call with these slots.
    pub fn new(slots: S) -> Self {
        Self(slots, PhantomData)
    }

    /// Picks the next parameter.
    pub fn next(self) -> Filling<Pending<T, S, Next<I>>, I, S::Slot>
    where
        S: At<I>,
    {
        // Positional arguments come first, so this one can't be there already.
        Filling { call: Pending::new(self.0), name: "", slot: PhantomData }
    }

    /// Picks a parameter by its name.
    pub fn named<N, J>(self, _: N) -> S::Found<Filling<Self, J, S::Slot>>
    where
        T: Has<N, J>,
        S: At<J>,
    {
        S::found(Filling { call: self, name: T::NAME, slot: PhantomData })
    }

    /// All the arguments.
    pub fn done(self) -> S {
        self.0
    }
}

impl<T, S: At<J, Slot = Slot<V, false>>, I, J, V> Filling<Pending<T, S, I>, J, Slot<V, false>> {
    /// Gives it a value.
    #[track_caller]
    pub fn set(mut self, value: V) -> Pending<T, S, I> {
        self.call.0.at().fill(value, self.name);
        self.call
    }
}

impl<T, S: At<J, Slot = Slot<V, true>>, I, J, V> Filling<Pending<T, S, I>, J, Slot<V, true>> {
    /// Gives it a value.
    #[track_caller]
    pub fn set(mut self, value: impl Argument<V>) -> Pending<T, S, I> {
        self.call.0.at().fill(value.convert(), self.name);
        self.call
    }
}
