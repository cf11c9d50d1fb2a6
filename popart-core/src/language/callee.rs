//! Tells by type what a call's name means: a built-in op, a user's op or graph function, or any other function.
//!
//! The macro writes `name(a, b)` as `Callee::of(name, …).identify(flag).taking_2()(a, b)`. That is nearly always `name`
//! itself. It is a closure where the name is an op's, and the op's function takes another number of arguments.

use std::marker::PhantomData;
use std::panic::Location;

use crate::declaration::{Absent, Allows, Count, OpTwin, Positional, Twin, falls_back};
use crate::trace;

falls_back! {
    [F, G, D, B, const N: usize] Callee<F, G, D, B, N> => InScope<F, G, D, B, N>, |it| &it.0;
    [F, G, D, B, const N: usize] InScope<F, G, D, B, N> => NotBuiltIn<F, G, D, B, N>, |it| &it.0;
    [F, T, const N: usize] Identified<F, T, N> => Adaptable<F, T, N>, |it| &it.0;
    [F, T, const N: usize] Adaptable<F, T, N> => Plain<F>, |it| &it.0;
}

/// The function `F` in a call with `N` arguments, beside the twin `D` that has its name where it is called, and the
/// built-in op of that name: the function `G`, with the twin `B`.
pub struct Callee<F, G, D, B, const N: usize>(InScope<F, G, D, B, N>);

pub struct InScope<F, G, D, B, const N: usize>(NotBuiltIn<F, G, D, B, N>);

pub struct NotBuiltIn<F, G, D, B, const N: usize>(F, PhantomData<(G, D, B)>);

impl<F, G, D, B, const N: usize> Callee<F, G, D, B, N> {
    /// Learns the types.
    pub fn of(function: F, _: Count<N, false>, _: D, _: (B, G)) -> Self {
        Self(InScope(NotBuiltIn(function, PhantomData)))
    }
}

impl<F: Copy, D, B, const N: usize> InScope<F, F, D, B, N> {
    /// It is the built-in op. The type of `flag` tells the shape check so.
    pub fn identify(&self, _flag: u8) -> Identified<F, B, N> {
        Identified(Adaptable(Plain(self.0.0), PhantomData))
    }
}

impl<F: Copy, G, D: Twin, B: Twin, const N: usize> NotBuiltIn<F, G, D, B, N> {
    /// It is something else. The built-in op's function isn't called, so only the bound can settle its type parameters.
    pub fn identify<Flag>(&self, _: Flag) -> Identified<F, D::IfUsers, N>
    where
        G: Takes<B::Parameters>,
    {
        Identified(Adaptable(Plain(self.0), PhantomData))
    }
}

impl<T, G: Takes<B::Parameters>, D, B: Twin, const N: usize> Callee<Absent<T>, G, D, B, N> {
    /// There is no such function in scope. Its twin says what to write instead, so this is never called.
    pub fn identify<Flag, Allowed>(&self, _: Flag) -> Allowed
    where
        T: Allows<Count<N, false>, Twin = Allowed>,
    {
        unreachable!("no call is allowed")
    }
}

/// Stands in for the function of a built-in op that doesn't exist.
pub fn no_function() {}

/// The function `F`, whose twin is `T`, in a call with `N` arguments.
pub struct Identified<F, T, const N: usize>(Adaptable<F, T, N>);

pub struct Adaptable<F, T, const N: usize>(Plain<F>, PhantomData<T>);

pub struct Plain<F>(F);

/// A twin that decides how many arguments a call of `F` can have.
pub trait Counts<F> {}

/// A plain function may hide an op's, but then it is unlikely to have the same parameters.
impl<T: OpTwin, F: Takes<T::Parameters>> Counts<F> for T {}

/// A function that can be called with `(A, (B, ()))`.
pub trait Takes<Parameters> {}

/// A list, `(A, (B, ()))`, of `N` types.
pub trait Length<const N: usize> {}

macro_rules! list {
    () => { () };
    ($first:ident $($rest:ident)*) => { ($first, list!($($rest)*)) };
}

/// Each number of arguments has a method of its own, since rustc tries every method of a name at each call.
macro_rules! arities {
    ($($count:literal $taking:ident: $($A:ident)*;)*) => {$(
        impl<Function: Fn($($A),*) -> Output, Output, $($A),*> Takes<list!($($A)*)> for Function {}

        impl<$($A),*> Length<$count> for list!($($A)*) {}

        impl<Function: Copy, T: Twin<Parameters: Length<$count>>> Identified<Function, T, $count> {
            /// The function, which takes so many arguments.
            pub fn $taking(&self) -> Function {
                self.0.0.0
            }
        }

        impl<Function: Copy> Plain<Function> {
            /// The function, whose arguments are for rustc to count.
            pub fn $taking(&self) -> Function {
                self.0
            }
        }

        impl<Function, T: Counts<Function>> Adaptable<Function, T, $count> {
            /// What calls it with the other inputs left out.
            #[track_caller]
            #[allow(non_snake_case)]
            pub fn $taking<'a, Allowed, $($A),*>(&self) -> Box<dyn FnOnce($($A),*) -> Allowed::Output + 'a>
            where
                T: Allows<Count<$count, false>, Twin = Allowed>,
                Allowed: Positional<list!($($A)*)>,
            {
                let location = Location::caller();
                Box::new(move |$($A),*| trace::credited_to(location, || Allowed::call(list!($($A)*))))
            }
        }
    )*};
}

arities! {
    0 taking_0: ;
    1 taking_1: A;
    2 taking_2: A B;
    3 taking_3: A B C;
    4 taking_4: A B C D;
    5 taking_5: A B C D E;
    6 taking_6: A B C D E F;
    7 taking_7: A B C D E F G;
    8 taking_8: A B C D E F G H;
    9 taking_9: A B C D E F G H I;
    10 taking_10: A B C D E F G H I J;
    11 taking_11: A B C D E F G H I J K;
    12 taking_12: A B C D E F G H I J K L;
}

/// The type of a flag that was passed to `identify`. It starts as an integer literal, so it is an `i32` unless that made it a
/// `u8`.
pub trait Flag {
    /// Whether the callee is the built-in op of its name.
    const IS_BUILT_IN: bool;
}

impl Flag for u8 {
    const IS_BUILT_IN: bool = true;
}

impl Flag for i32 {
    const IS_BUILT_IN: bool = false;
}

/// The type of a value.
pub const fn type_of<T>(_: &T) -> PhantomData<T> {
    PhantomData
}
