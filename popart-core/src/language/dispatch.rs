//! Forms that mean one thing for tensors and another for host values, told apart by type.
//!
//! This is autoderef specialisation: each wrapper has inherent methods for tensors, and falls back to another with
//! methods of the same names for everything else.

use std::cell::OnceCell;
use std::ops::{self, Add, Range};

use super::subscript::{Bound, IntoSubscript, Subscript, subscript, update};
use super::thresholds::{Integers, note};
use crate::declaration::falls_back;
use crate::ir::Tensor;
use crate::trace;
use crate::types::DataType;

falls_back! {
    ['a, L: ?Sized, R: ?Sized] Compared<'a, L, R> => ComparedToTensor<'a, L, R>, |it| &it.0;
    ['a, L: ?Sized, R: ?Sized] ComparedToTensor<'a, L, R> => ComparedIntegers<'a, L, R>, |it| &it.0;
    ['a, L: ?Sized, R: ?Sized] ComparedIntegers<'a, L, R> => ComparedOnHost<'a, L, R>, |it| &it.0;
    [T] ByRef<'_, T> => Host, |_| &Host;
    [T] ByValue<T> => Unchanged<T>, |it| &it.0;
}

/// The operands of a comparison.
pub struct Compared<'a, L: ?Sized, R: ?Sized>(ComparedToTensor<'a, L, R>);

pub struct ComparedToTensor<'a, L: ?Sized, R: ?Sized>(ComparedIntegers<'a, L, R>);

pub struct ComparedIntegers<'a, L: ?Sized, R: ?Sized>(ComparedOnHost<'a, L, R>);

pub struct ComparedOnHost<'a, L: ?Sized, R: ?Sized> {
    left: &'a L,
    right: &'a R,
}

impl<'a, L: ?Sized, R: ?Sized> Compared<'a, L, R> {
    /// Borrows them, as Rust's comparisons do.
    pub fn of(left: &'a L, right: &'a R) -> Self {
        Self(ComparedToTensor(ComparedIntegers(ComparedOnHost { left, right })))
    }
}

macro_rules! comparisons {
    (@ $Other:ident, $wrapper:ty: $($name:ident $operator:tt)*) => {
        impl<$Other: Into<Tensor> + Copy> $wrapper {$(
            #[doc = concat!("`left ", stringify!($operator), " right`, where one is a tensor.")]
            #[track_caller]
            pub fn $name(&self) -> Tensor {
                crate::ops::$name(*self.left, *self.right)
            }
        )*}
    };
    ($($name:ident $operator:tt $trait:ident;)*) => {
        comparisons!(@ R, Compared<'_, Tensor, R>: $($name $operator)*);
        comparisons!(@ R, Compared<'_, &Tensor, R>: $($name $operator)*);
        comparisons!(@ L, ComparedToTensor<'_, L, Tensor>: $($name $operator)*);
        comparisons!(@ L, ComparedToTensor<'_, L, &Tensor>: $($name $operator)*);

        impl<T: Integers + PartialOrd + ?Sized> ComparedIntegers<'_, T, T> {$(
            #[track_caller]
            pub fn $name(&self) -> bool {
                note(&[self.left, self.right], self.left.partial_cmp(self.right));
                self.0.$name()
            }
        )*}

        impl<L: ?Sized, R: ?Sized> ComparedOnHost<'_, L, R> {$(
            pub fn $name(&self) -> bool
            where
                L: $trait<R>,
            {
                *self.left $operator *self.right
            }
        )*}
    };
}

comparisons! {
    equal == PartialEq;
    not_equal != PartialEq;
    less < PartialOrd;
    less_equal <= PartialOrd;
    greater > PartialOrd;
    greater_equal >= PartialOrd;
}

/// What the wrappers of a host value dereference to.
#[derive(Clone, Copy)]
pub struct Host;

impl Host {
    pub fn lift<T>(&self, scalar: T) -> T {
        scalar
    }

    pub fn name(&self, _: &str) {}

    pub fn note(&self) {}

    pub fn kind(&self) -> Self {
        Self
    }

    pub fn host<T>(self, value: T) -> T {
        value
    }

    pub fn finish<T>(self, value: T, _: DataType) -> T {
        value
    }
}

/// The operand of an operator or of `as`, which may be a tensor.
pub struct ByRef<'a, T>(pub &'a T);

impl ByRef<'_, Tensor> {
    /// Makes a tensor of the scalar on the other side of an operator.
    pub fn lift(&self, scalar: impl Into<Tensor>) -> Tensor {
        scalar.into()
    }

    /// Gives the tensor the name of its `as "…"`.
    pub fn name(&self, name: &str) {
        trace::offer_name(*self.0, name);
    }

    /// What carries out `as f32`.
    pub fn kind(&self) -> TensorCast {
        TensorCast(*self.0)
    }
}

impl<T: Integers> ByRef<'_, T> {
    /// Reports what a condition names, as a threshold.
    #[track_caller]
    pub fn note(&self) {
        note(&[self.0], None);
    }
}

/// Rust's own `as` is written between `host` and `finish`. For a tensor it casts a dummy, whose result is ignored.
#[derive(Clone, Copy)]
pub struct TensorCast(Tensor);

impl TensorCast {
    pub fn host(self, _: Tensor) -> u8 {
        0
    }

    #[track_caller]
    pub fn finish<T>(self, _: T, data_type: DataType) -> Tensor {
        crate::ops::cast(self.0, data_type)
    }
}

pub struct Unchanged<T>(T);

impl<T: Copy> Unchanged<T> {
    pub fn get(&self) -> T {
        self.0
    }

    pub fn window<N>(&self, length: N) -> Range<T>
    where
        T: Add<N, Output = T>,
    {
        self.0..self.0 + length
    }
}

/// An item of an array, or the start of a range, whose type decides what is made of it.
pub struct ByValue<T>(Unchanged<T>);

impl<T> ByValue<T> {
    /// Takes it.
    pub fn of(value: T) -> Self {
        Self(Unchanged(value))
    }
}

impl ByValue<usize> {
    /// A length as an `i64`, for an array that also has a negative number.
    #[track_caller]
    pub fn get(&self) -> i64 {
        Bound::get(self.0.0)
    }
}

impl ByValue<Tensor> {
    /// The subscript `start..start + length`.
    #[track_caller]
    pub fn window(&self, length: impl Bound) -> Subscript {
        Subscript::window(self.0.0, length)
    }
}

/// What `base[index]` indexes: a host value itself, and for a tensor a `Subscripted`.
pub trait Subscriptable {
    #[doc(hidden)]
    fn __subscriptable(&self) -> &Self {
        self
    }
}

impl<T: ?Sized> Subscriptable for T {}

/// `base[index] = value` and `base[index] += value` on the host.
#[allow(missing_docs)]
pub trait Storable<I>: ops::IndexMut<I> {
    #[track_caller]
    fn __store(&mut self, index: I, value: Self::Output)
    where
        Self::Output: Sized,
    {
        self[index] = value;
    }

    #[track_caller]
    fn __change(&mut self, index: I, change: impl FnOnce(&mut Self::Output)) {
        change(&mut self[index]);
    }
}

impl<T: ops::IndexMut<I> + ?Sized, I> Storable<I> for T {}

/// A temporary that keeps the part of a tensor for as long as `Index` lends it.
pub struct Subscripted {
    whole: Tensor,
    part: OnceCell<Tensor>,
}

impl Tensor {
    #[doc(hidden)]
    pub fn __subscriptable(&self) -> Subscripted {
        Subscripted { whole: *self, part: OnceCell::new() }
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn __store(&mut self, index: impl IntoSubscript, value: impl Into<Self>) {
        *self = update(*self, &[index.into_subscript()], value);
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn __change(&mut self, index: impl IntoSubscript, change: impl FnOnce(&mut Self)) {
        let at = [index.into_subscript()];
        let mut part = subscript(*self, &at);
        change(&mut part);
        *self = update(*self, &at, part);
    }
}

impl<I: IntoSubscript> ops::Index<I> for Subscripted {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, index: I) -> &Tensor {
        let part = subscript(self.whole, &[index.into_subscript()]);
        self.part.get_or_init(|| part)
    }
}
