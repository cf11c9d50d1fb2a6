//! The fields through which a vertex sees tensors.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;

use popart_kernels::vertices::{Direction, Fields};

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

    fn shared<'a>(fields: &mut Fields<'a>) -> Self::Shared<'a>;

    fn unique<'a>(fields: &mut Fields<'a>) -> Self::Unique<'a>;
}

macro_rules! layouts {
    ($($layout:ty: $form:ident, |$fields:ident| $Shared:ty = $shared:expr, $Unique:ty = $unique:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Element> Layout for $layout {
            const FORM: Form = Form::$form;
            type Element = T;
            type Shared<'a> = $Shared;
            type Unique<'a> = $Unique;

            #[inline(always)]
            fn shared<'a>($fields: &mut Fields<'a>) -> $Shared {
                $shared
            }

            #[inline(always)]
            fn unique<'a>($fields: &mut Fields<'a>) -> $Unique {
                $unique
            }
        }
    )*};
}

layouts! {
    T: Scalar, |fields| &'a T = &fields.vector()[0], &'a mut T = &mut fields.vector_mut()[0];
    [T]: Vector, |fields| &'a [T] = fields.vector(), &'a mut [T] = fields.vector_mut();
    Ragged<T>: Ragged, |fields| &'a [&'a [T]] = fields.rows(), &'a mut [&'a mut [T]] = fields.rows_mut();
}

/// A field that is connected to a tensor.
pub trait Connected<'a> {
    /// Its description.
    const KIND: FieldKind;

    /// The next of a batch's fields.
    fn take(fields: &mut Fields<'a>) -> Self;
}

macro_rules! fields {
    ($($Field:ident: $Holder:ident, $hold:ident;)*) => {$(
        impl<'a, L: Layout + ?Sized> Connected<'a> for $Field<'a, L> {
            const KIND: FieldKind = FieldKind::Tensor(Direction::$Field, L::FORM, L::Element::DATA_TYPE);

            #[inline(always)]
            fn take(fields: &mut Fields<'a>) -> Self {
                Self(L::$hold(fields))
            }
        }

        impl<'a, L: Layout + ?Sized> Deref for $Field<'a, L> {
            type Target = <L::$Holder<'a> as Deref>::Target;

            #[inline]
            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl<'a, T: Element> IntoIterator for &'a $Field<'_, [T]> {
            type Item = &'a T;
            type IntoIter = slice::Iter<'a, T>;

            #[inline]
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
            #[inline]
            fn deref_mut(&mut self) -> &mut Self::Target {
                &mut self.0
            }
        }

        impl<'a, T: Element> IntoIterator for &'a mut $Field<'_, [T]> {
            type Item = &'a mut T;
            type IntoIter = slice::IterMut<'a, T>;

            #[inline]
            fn into_iter(self) -> Self::IntoIter {
                self.0.iter_mut()
            }
        }
    )*};
}

writable!(Output, InOut);
