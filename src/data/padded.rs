//! Sequences of different lengths.

use ndarray::{Array, Array1, ArrayBase, ArrayView, ArrayView1, Axis, Data, Dimension, Ix1, Slice};

use super::dataset::{Dataset, Sealed};
use crate::{Element, Error, Result};

/// One sequence: a `Vec` or a slice of numbers, an array whose first axis has its steps, or a reference to one of those.
pub trait Paddable: Sealed {
    /// The type of its elements.
    type Element: Element;
    /// Its axes.
    type Dim: Dimension;

    #[doc(hidden)]
    fn steps(&self) -> ArrayView<'_, Self::Element, Self::Dim>;
}

impl<T: Element> Paddable for [T] {
    type Element = T;
    type Dim = Ix1;

    fn steps(&self) -> ArrayView1<'_, T> {
        self.into()
    }
}

impl<T: Element> Paddable for Vec<T> {
    type Element = T;
    type Dim = Ix1;

    fn steps(&self) -> ArrayView1<'_, T> {
        self[..].into()
    }
}

impl<S: Data<Elem: Element>, D: Dimension> Paddable for ArrayBase<S, D> {
    type Element = S::Elem;
    type Dim = D;

    fn steps(&self) -> ArrayView<'_, S::Elem, D> {
        self.view()
    }
}

impl<S: Paddable + ?Sized> Paddable for &S {
    type Element = S::Element;
    type Dim = S::Dim;

    fn steps(&self) -> ArrayView<'_, S::Element, S::Dim> {
        S::steps(self)
    }
}

/// Sequences of different lengths. A batch of them is one array, `[batch, length, …]`, in which each is padded at its end
/// to the length of the batch's longest.
#[derive(Clone, Debug)]
pub struct Padded<S: Paddable> {
    sequences: Vec<S>,
    value: S::Element,
}

impl<S: Paddable> Padded<S> {
    /// Pads with `value`. For labels that is -100, which `cross_entropy` ignores.
    pub fn new(sequences: impl IntoIterator<Item = S>, value: S::Element) -> Self {
        Self { sequences: sequences.into_iter().collect(), value }
    }

    /// The length of each sequence. As another part of the data, it tells a model where the padding starts.
    pub fn lengths(&self) -> Array1<i64> {
        self.sequences.iter().map(|sequence| length(sequence) as i64).collect()
    }
}

fn length(sequence: &impl Paddable) -> usize {
    sequence.steps().shape().first().copied().unwrap_or(0)
}

impl<S: Paddable> Sealed for Padded<S> {}

impl<S: Paddable> Dataset for Padded<S> {
    type Batch = Array<S::Element, <S::Dim as Dimension>::Larger>;

    fn examples(&self) -> Result<usize> {
        for (index, sequence) in self.sequences.iter().enumerate() {
            let (first, this) = (self.sequences[0].steps(), sequence.steps());
            let (first, this) = (first.shape(), this.shape());
            if this.is_empty() {
                return Err(Error::new(format!("sequence {index} has no axis to pad")));
            } else if first[1..] != this[1..] {
                return Err(Error::new(format!(
                    "only the first axis is padded, but sequence 0 is {first:?} and sequence {index} is {this:?}"
                )));
            }
        }
        Ok(self.sequences.len())
    }

    fn batch(&self, examples: &[usize], multiple: usize) -> Self::Batch {
        let sequences = examples.iter().map(|&example| &self.sequences[example]);
        let mut shape = self.sequences[0].steps().insert_axis(Axis(0)).raw_dim();
        shape[0] = examples.len();
        shape[1] = sequences.clone().map(length).max().unwrap_or(0).next_multiple_of(multiple);
        let mut batch = Array::from_elem(shape, self.value);
        for (mut row, sequence) in batch.view_mut().into_dyn().outer_iter_mut().zip(sequences) {
            row.slice_axis_mut(Axis(0), Slice::from(..length(sequence))).assign(&sequence.steps());
        }
        batch
    }
}
