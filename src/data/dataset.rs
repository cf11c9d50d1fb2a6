//! What batches are drawn from.

use ndarray::{Array, Array1, ArrayBase, Axis, Data, RemoveAxis};

use crate::{Element, Error, Result};

pub trait Sealed {}

/// Examples: an array whose first axis lists them, a `Vec` or a slice of numbers, a
/// [`Padded`](super::Padded) list, a reference to one of those, or a tuple of them that have as many examples each.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't be cut into batches",
    note = "give arrays, `Vec`s of numbers, or a tuple of them",
    note = "for a list of sequences or of arrays, write `Padded::new(list, padding_value)`"
)]
pub trait Dataset: Sealed {
    /// Some of the examples: an owned array, or a tuple of them.
    type Batch;

    /// How many examples there are, if they can make batches.
    #[doc(hidden)]
    fn examples(&self) -> Result<usize>;

    /// These examples, with any sequences padded to a length that `multiple` divides.
    #[doc(hidden)]
    fn batch(&self, examples: &[usize], multiple: usize) -> Self::Batch;
}

impl<S: Data, D> Sealed for ArrayBase<S, D> {}
impl<T> Sealed for [T] {}
impl<T> Sealed for Vec<T> {}
impl<D: ?Sized> Sealed for &D {}

impl<S: Data<Elem: Element>, D: RemoveAxis> Dataset for ArrayBase<S, D> {
    type Batch = Array<S::Elem, D>;

    fn examples(&self) -> Result<usize> {
        self.shape().first().copied().ok_or_else(|| Error::new("an array with no axes has no examples to batch"))
    }

    fn batch(&self, examples: &[usize], _: usize) -> Self::Batch {
        self.select(Axis(0), examples)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element> Dataset for [T] {
    type Batch = Array1<T>;

    fn examples(&self) -> Result<usize> {
        Ok(self.len())
    }

    fn batch(&self, examples: &[usize], _: usize) -> Array1<T> {
        examples.iter().map(|&example| self[example]).collect()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element> Dataset for Vec<T> {
    type Batch = Array1<T>;

    fn examples(&self) -> Result<usize> {
        self[..].examples()
    }

    fn batch(&self, examples: &[usize], multiple: usize) -> Array1<T> {
        self[..].batch(examples, multiple)
    }
}

impl<D: Dataset + ?Sized> Dataset for &D {
    type Batch = D::Batch;

    fn examples(&self) -> Result<usize> {
        D::examples(self)
    }

    fn batch(&self, examples: &[usize], multiple: usize) -> D::Batch {
        D::batch(self, examples, multiple)
    }
}

macro_rules! tuples {
    () => {};
    ($First:ident $($Rest:ident)*) => {
        tuples!(@ $First $($Rest)*);
        tuples!($($Rest)*);
    };
    (@ $($Part:ident)*) => {
        impl<$($Part),*> Sealed for ($($Part,)*) {}

        #[allow(non_snake_case)]
        impl<$($Part: Dataset),*> Dataset for ($($Part,)*) {
            type Batch = ($($Part::Batch,)*);

            fn examples(&self) -> Result<usize> {
                let ($($Part,)*) = self;
                common(&[$($Part.examples()?),*])
            }

            fn batch(&self, examples: &[usize], multiple: usize) -> Self::Batch {
                let ($($Part,)*) = self;
                ($($Part.batch(examples, multiple),)*)
            }
        }
    };
}

tuples!(A B C D E F G H I J K L);

fn common(counts: &[usize]) -> Result<usize> {
    match counts.iter().all(|&count| count == counts[0]) {
        true => Ok(counts[0]),
        false => Err(Error::new(format!("the parts of the data must have as many examples each, but have {counts:?}"))),
    }
}
