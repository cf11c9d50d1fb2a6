//! Making the structs of a batch of vertices from their fields.

use std::any::Any;
use std::slice;
use std::sync::Arc;

use popart_kernels::vertices::Fields;

use super::fields::Connected;
use crate::types::Element;

/// The value of a field that isn't connected to a tensor.
pub type State = Arc<dyn Any + Send + Sync>;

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

/// Hands out the fields of a batch's vertices, in order.
pub struct Binder<'a> {
    fields: Fields<'a>,
    states: slice::Iter<'a, State>,
    /// How many of the vertices haven't finished.
    pub(in crate::tiles) remaining: usize,
}

impl<'a> Binder<'a> {
    pub(in crate::tiles) fn new(fields: Fields<'a>, states: &'a [State], vertices: usize) -> Self {
        Self { fields, states: states.iter(), remaining: vertices }
    }

    /// The next field, which is connected to a tensor.
    #[inline(always)]
    pub fn tensor<F: Connected<'a>>(&mut self) -> F {
        F::take(&mut self.fields)
    }

    /// The next field, which is state.
    #[inline(always)]
    pub fn state<S: Copy + 'static>(&mut self) -> S {
        *self.next_state()
    }

    /// The next field, which is state whose type is a parameter of the vertex.
    #[inline]
    pub fn number<T: Element>(&mut self) -> T {
        let Number { exact, nearest } = self.next_state();
        exact.downcast_ref().copied().unwrap_or_else(|| T::from_f64(*nearest))
    }

    #[inline(always)]
    fn next_state<S: 'static>(&mut self) -> &'a S {
        self.states.next().and_then(|state| state.downcast_ref()).expect("the setter took this type")
    }
}
