//! Tells, in a constant, whether a name means a built-in op or a user's own function of that name.

use std::marker::PhantomData;

use crate::declaration::{Call, Outputs, Twin, Verdict, falls_back};
use crate::shape::Accept;

falls_back! {
    [F, Parameters] Callee<F, Parameters> => Loose<F>, |it| &it.0;
    [A, B] Pair<A, B> => Different, |_| &Different;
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
    const IS_BUILT_IN: bool = true;
}

/// Whether a twin is that of a graph function, or of a user's op.
pub const fn is_declared<T: Twin>(_: &T) -> bool {
    !T::IS_BUILT_IN
}

/// A function that may be generic. `pinned` infers its type parameters as if it took `Parameters`, if it can.
pub struct Callee<F, Parameters>(Loose<F>, PhantomData<Parameters>);

pub struct Loose<F>(PhantomData<F>);

impl<F, Parameters> Callee<F, Parameters> {
    /// The function, with the parameters of a twin's op.
    pub fn of(_: &impl Twin<Parameters = Parameters>, _: F) -> Self {
        Self(Loose(PhantomData), PhantomData)
    }
}

impl<F: Takes<Parameters>, Parameters> Callee<F, Parameters> {
    /// Its type.
    pub fn pinned(&self) -> PhantomData<F> {
        PhantomData
    }
}

impl<F> Loose<F> {
    /// Its type.
    pub fn pinned(&self) -> PhantomData<F> {
        PhantomData
    }
}

/// A function that can be called with `(A, (B, ()))`.
pub trait Takes<Parameters> {}

macro_rules! takes {
    (@list) => { () };
    (@list $first:ident $($rest:ident)*) => { ($first, takes!(@list $($rest)*)) };
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<Function, Output, $first, $($rest),*> Takes<takes!(@list $first $($rest)*)> for Function
        where
            Function: Fn($first, $($rest),*) -> Output,
        {
        }
        takes!($($rest)*);
    };
}

takes!(A B C D E F G H I J K L M N O P);

/// Two types.
pub struct Pair<A, B>(PhantomData<(A, B)>);

/// What a [`Pair`] of different types dereferences to.
pub struct Different;

pub struct Answer<const YES: bool>;

impl<A, B> Pair<A, B> {
    /// Learns the types.
    pub fn of(_: PhantomData<A>, _: PhantomData<B>) -> Self {
        Self(PhantomData)
    }
}

impl<A> Pair<A, A> {
    /// Yes.
    pub fn is_same(&self) -> Answer<true> {
        Answer
    }
}

impl Different {
    pub fn is_same(&self) -> Answer<false> {
        Answer
    }
}

/// What a closure would answer, which its type tells.
pub const fn answer<const YES: bool>(_: &impl FnOnce() -> Answer<YES>) -> bool {
    YES
}
