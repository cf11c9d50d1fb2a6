//! The fields through which a vertex sees tensors.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;

use crate::types::{DataType, Element};

/// A field that the vertex reads: a `T`, a `[T]` or a [`Ragged<T>`], which it dereferences to.
pub struct Input<'a, L: Layout + ?Sized>(L::Shared<'a>);

/// A field that the vertex must write all of, and whose earlier content is meaningless. Its forms are [`Input`]'s.
pub struct Output<'a, L: Layout + ?Sized>(L::Unique<'a>);

/// A field that the vertex reads and may write. Its forms are [`Input`]'s.
pub struct InOut<'a, L: Layout + ?Sized>(L::Unique<'a>);

/// A vector of vectors whose lengths may differ. A field of this form dereferences to a slice of slices.
pub struct Ragged<T>(PhantomData<T>);

/// What a field holds.
#[derive(Clone, Copy)]
pub enum FieldKind {
    /// Elements of a tensor.
    Tensor(Direction, Form, DataType),
    /// A value of this many bytes, which is set when the graph is built.
    State(usize),
}

/// What a vertex does with a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Reads it.
    Input,
    /// Writes it.
    Output,
    /// Both.
    InOut,
}

impl Direction {
    /// Whether the vertex sees what the tensor held.
    pub fn reads(self) -> bool {
        self != Self::Output
    }

    /// Whether the tensor gets what the vertex leaves.
    pub fn writes(self) -> bool {
        self != Self::Input
    }
}

/// A `Layout`, at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// One element.
    Scalar,
    /// Any number.
    Vector,
    /// Rows of any lengths.
    Ragged,
}

/// What a field holds.
#[diagnostic::on_unimplemented(
    message = "a vertex's field can't hold `{Self}`",
    note = "it holds `T`, `[T]` or `Ragged<T>`, where `T` is an element type such as `f32`"
)]
pub trait Layout: 'static {
    const FORM: Form;
    type Element: Element;
    type Shared<'a>: Deref;
    type Unique<'a>: DerefMut;

    /// `rows` has the start of each row, and the end of the last.
    fn shared<'a>(elements: &'a [Self::Element], rows: &[usize]) -> Self::Shared<'a>;

    fn unique<'a>(elements: &'a mut [Self::Element], rows: &[usize]) -> Self::Unique<'a>;
}

#[diagnostic::do_not_recommend]
impl<T: Element> Layout for T {
    const FORM: Form = Form::Scalar;
    type Element = T;
    type Shared<'a> = &'a T;
    type Unique<'a> = &'a mut T;

    fn shared<'a>(elements: &'a [T], _: &[usize]) -> &'a T {
        &elements[0]
    }

    fn unique<'a>(elements: &'a mut [T], _: &[usize]) -> &'a mut T {
        &mut elements[0]
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element> Layout for [T] {
    const FORM: Form = Form::Vector;
    type Element = T;
    type Shared<'a> = &'a [T];
    type Unique<'a> = &'a mut [T];

    fn shared<'a>(elements: &'a [T], _: &[usize]) -> &'a [T] {
        elements
    }

    fn unique<'a>(elements: &'a mut [T], _: &[usize]) -> &'a mut [T] {
        elements
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element> Layout for Ragged<T> {
    const FORM: Form = Form::Ragged;
    type Element = T;
    type Shared<'a> = Vec<&'a [T]>;
    type Unique<'a> = Vec<&'a mut [T]>;

    fn shared<'a>(elements: &'a [T], rows: &[usize]) -> Vec<&'a [T]> {
        rows.array_windows().map(|&[start, end]| &elements[start..end]).collect()
    }

    fn unique<'a>(mut elements: &'a mut [T], rows: &[usize]) -> Vec<&'a mut [T]> {
        let next = |&[start, end]: &[usize; 2]| elements.split_off_mut(..end - start).expect("the rows cover it");
        rows.array_windows().map(next).collect()
    }
}

/// A field that is connected to a tensor.
pub trait Connected<'a> {
    /// Its description.
    const KIND: FieldKind;
    /// The type of its elements.
    type Element: Element;

    /// The field that holds these elements, split into these rows if it is ragged.
    fn new(elements: &'a mut [Self::Element], rows: &[usize]) -> Self;
}

macro_rules! fields {
    ($($Field:ident: $Holder:ident, $hold:ident;)*) => {$(
        impl<'a, L: Layout + ?Sized> Connected<'a> for $Field<'a, L> {
            const KIND: FieldKind = FieldKind::Tensor(Direction::$Field, L::FORM, L::Element::DATA_TYPE);
            type Element = L::Element;

            fn new(elements: &'a mut [L::Element], rows: &[usize]) -> Self {
                Self(L::$hold(elements, rows))
            }
        }

        impl<'a, L: Layout + ?Sized> Deref for $Field<'a, L> {
            type Target = <L::$Holder<'a> as Deref>::Target;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl<'a, T: Element> IntoIterator for &'a $Field<'_, [T]> {
            type Item = &'a T;
            type IntoIter = slice::Iter<'a, T>;

            fn into_iter(self) -> Self::IntoIter {
                self.0.iter()
            }
        }
    )*};
}

fields! {
    Input: Shared, shared;
    Output: Unique, unique;
    InOut: Unique, unique;
}

macro_rules! writable {
    ($($Field:ident),*) => {$(
        impl<L: Layout + ?Sized> DerefMut for $Field<'_, L> {
            fn deref_mut(&mut self) -> &mut Self::Target {
                &mut self.0
            }
        }

        impl<'a, T: Element> IntoIterator for &'a mut $Field<'_, [T]> {
            type Item = &'a mut T;
            type IntoIter = slice::IterMut<'a, T>;

            fn into_iter(self) -> Self::IntoIter {
                self.0.iter_mut()
            }
        }
    )*};
}

writable!(Output, InOut);
