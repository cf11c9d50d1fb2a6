//! Ops as methods.
//!
//! The macro leaves `x.name(a)` as it is, and declares a trait with that method for the [`Handle`] that a tensor dereferences
//! to. So a host value never sees it, and a tensor's own methods and users' extension traits come first.

use crate::declaration::{Identifies, Twin, falls_back, hash};
use crate::ir::{Handle, Tensor};

/// What a method's trait is implemented for.
pub trait Receiver {
    /// The tensor whose method was called.
    fn tensor(&self) -> Tensor;
}

#[doc(hidden)]
impl std::ops::Deref for Tensor {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.0
    }
}

impl Receiver for Handle {
    fn tensor(&self) -> Tensor {
        Tensor(*self)
    }
}

/// A tensor in a call of a method with `N` arguments. Rust has no overloading, so a function that calls one name with two
/// numbers of arguments needs a type for each.
pub struct Overloaded<const N: usize>(Tensor);

falls_back!([const N: usize] Overloaded<N> => Tensor, |it| &it.0;);

impl<const N: usize> Receiver for Overloaded<N> {
    fn tensor(&self) -> Tensor {
        self.0
    }
}

/// What leaves a host value as it is, where a tensor becomes [`Overloaded`].
pub trait Overloadable: Sized {
    #[doc(hidden)]
    fn __overloaded<const N: usize>(self) -> Self {
        self
    }
}

impl<T> Overloadable for T {}

impl Tensor {
    #[doc(hidden)]
    pub fn __overloaded<const N: usize>(self) -> Overloaded<N> {
        Overloaded(self)
    }
}

/// The hash that identifies a method's op: a user's that is in scope, or else the built-in one, or else any of this name.
pub const fn method_op<Declared: Twin, BuiltIn: Twin>(name: &str, _: &Declared, _: &BuiltIn) -> u64 {
    match (Declared::OP, BuiltIn::OP) {
        (Some(op), _) | (None, Some(op)) => op,
        (None, None) => hash(name),
    }
}

/// The twin that a name identifies.
pub fn identified<N: Identifies<T>, T>(_: N) -> T {
    N::TWIN
}
