//! Ops as methods.
//!
//! The macro leaves `x.name(a)` as it is, and declares a trait with that method for the [`Handle`] that a tensor dereferences
//! to. So a host value never sees it, and a tensor's own methods and users' extension traits come first.

use crate::declaration::{Identifies, Twin, falls_back};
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

/// The op of a method that one function calls with several numbers of arguments, each of which has a trait of its own.
///
/// Rust has no overloading, so only one of those may apply to any call. Mostly the op takes just one of the numbers, as with
/// `x.max()` beside a host's `n.max(1)`, and that trait applies as any method's does. Otherwise each call picks its own.
pub enum Overloads {
    /// The op takes no other number than this one.
    Only(usize),
    /// It takes several.
    Several,
}

const NOTHING: u8 = 0;
const ANY_TENSOR: u8 = 1;
const OVERLOADED: u8 = 2;

impl Overloads {
    /// Given those numbers, which don't count the receiver, and the twins of the method's name.
    pub const fn new<Declared: Twin, BuiltIn: Twin>(mut counts: &[usize], _: &Declared, _: &BuiltIn) -> Self {
        let taken = if Declared::OP.is_some() { Declared::ARGUMENTS } else { BuiltIn::ARGUMENTS };
        let (mut only, mut found) = (counts[0], 0);
        while let [count, rest @ ..] = counts {
            if taken.start <= *count + 1 && *count + 1 < taken.end {
                (only, found) = (*count, found + 1);
            }
            counts = rest;
        }
        if found > 1 { Self::Several } else { Self::Only(only) }
    }

    /// What the function's trait for `count` arguments [applies to](Receives).
    pub const fn receiver(&self, count: usize) -> u8 {
        match *self {
            Self::Only(only) if only == count => ANY_TENSOR,
            Self::Only(_) => NOTHING,
            Self::Several => OVERLOADED,
        }
    }

    /// What the trait in a block around one call applies to.
    pub const fn receiver_in_block(&self) -> u8 {
        if let Self::Several = self { ANY_TENSOR } else { NOTHING }
    }
}

/// The type that a trait for `N` arguments is implemented for, as [`Overloads`] has chosen.
pub type Receives<const CHOICE: u8, const N: usize> = <Overloaded<N> as Choose<CHOICE>>::Receiver;

pub trait Choose<const CHOICE: u8> {
    type Receiver;
}

impl<const N: usize> Choose<NOTHING> for Overloaded<N> {
    type Receiver = Overloaded<{ usize::MAX }>;
}

impl<const N: usize> Choose<ANY_TENSOR> for Overloaded<N> {
    type Receiver = Handle;
}

impl<const N: usize> Choose<OVERLOADED> for Overloaded<N> {
    type Receiver = Self;
}

/// A tensor in a call of an overloaded method with `N` arguments.
pub struct Overloaded<const N: usize>(Tensor);

falls_back!([const N: usize] Overloaded<N> => Tensor, |it| &it.0;);

impl<const N: usize> Receiver for Overloaded<N> {
    fn tensor(&self) -> Tensor {
        self.0
    }
}

/// What leaves a host value as it is, where a tensor becomes `Overloaded`.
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
pub const fn method_op<Declared: Twin, BuiltIn: Twin>(name: u64, _: &Declared, _: &BuiltIn) -> u64 {
    match (Declared::OP, BuiltIn::OP) {
        (Some(op), _) | (None, Some(op)) => op,
        (None, None) => name,
    }
}

/// The twin that a name identifies.
pub fn identified<N: Identifies<T>, T>(_: N) -> T {
    N::TWIN
}
