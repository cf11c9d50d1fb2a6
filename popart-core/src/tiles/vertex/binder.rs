//! Making a vertex's struct from the bytes of its fields.

use std::any::Any;
use std::slice;
use std::sync::Arc;

use smallvec::SmallVec;

use super::fields::Connected;
use crate::tiles::view::Region;
use crate::types::{Bits, Element};

/// What one field of a vertex in a compute set is given.
#[derive(Default)]
pub struct Binding {
    /// The elements, unless it is state.
    pub(in crate::tiles) regions: SmallVec<[Region; 1]>,
    /// Their size together.
    pub(in crate::tiles) bytes: usize,
    /// Where each row starts and the last ends, if it is ragged.
    pub(in crate::tiles) rows: Box<[usize]>,
    pub(in crate::tiles) state: Option<Arc<dyn Any + Send + Sync>>,
}

impl Binding {
    /// The scratch that it takes among the vertex's fields, each of which is aligned for any element.
    pub(in crate::tiles) fn scratch_bytes(&self) -> usize {
        self.bytes.next_multiple_of(align_of::<u64>())
    }

    /// Takes its bytes from the front of those of the vertex's fields.
    pub(in crate::tiles) fn take<'a>(&self, bytes: &mut &'a mut [u8]) -> &'a mut [u8] {
        &mut bytes.split_off_mut(..self.scratch_bytes()).expect("there is scratch for each field")[..self.bytes]
    }
}

/// State for an element type that is chosen later, which takes the nearest value that it has.
pub(super) struct Number {
    exact: Box<dyn Any + Send + Sync>,
    nearest: f64,
}

impl Number {
    pub fn new(value: impl Element) -> Self {
        Self { exact: Box::new(value), nearest: value.to_f64() }
    }
}

/// Hands out a vertex's fields, in order.
pub struct Binder<'a> {
    bindings: slice::Iter<'a, Binding>,
    bytes: &'a mut [u8],
}

impl<'a> Binder<'a> {
    pub(in crate::tiles) fn new(bindings: &'a [Binding], bytes: &'a mut [u8]) -> Self {
        Self { bindings: bindings.iter(), bytes }
    }

    /// The next field, which is connected to a tensor.
    pub fn tensor<F: Connected<'a>>(&mut self) -> F {
        let binding = self.next();
        F::new(Bits::from_bytes_mut(binding.take(&mut self.bytes)), &binding.rows)
    }

    /// The next field, which is state.
    pub fn state<S: Copy + 'static>(&mut self) -> S {
        *self.next().state.as_ref().and_then(|state| state.downcast_ref()).expect("the setter took this type")
    }

    /// The next field, which is state whose type is a parameter of the vertex.
    pub fn number<T: Element>(&mut self) -> T {
        let Number { exact, nearest } = self.next().state.as_ref().and_then(|it| it.downcast_ref()).expect("it is set");
        exact.downcast_ref().copied().unwrap_or_else(|| T::from_f64(*nearest))
    }

    fn next(&mut self) -> &'a Binding {
        self.bindings.next().expect("each field is bound")
    }
}
