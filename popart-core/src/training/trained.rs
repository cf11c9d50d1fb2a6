//! A weight that is being trained, and where its value and its gradient are.

use std::sync::Arc;

use crate::ir::{Tensor, Variable, VariableKind};
use crate::ops::basis::{converted, filled};
use crate::ops::{gradients_of, remote_load, remote_store};
use crate::trace::{self, or_fail};
use crate::types::{DataType, Marks, Origin, RemoteBuffer, Source};

/// The op under which errors and profiles list the optimiser's work.
pub(crate) const UPDATE: &str = "update";

pub(super) struct Trained {
    pub variable: Arc<Variable>,
    place: Place,
}

enum Place {
    Device {
        weight: Tensor,
        gradient: Tensor,
    },
    /// Each is loaded where it is needed, so that the device holds one at a time.
    Remote {
        weights: RemoteBuffer,
        gradients: RemoteBuffer,
        entry: usize,
    },
}

impl Trained {
    pub fn on_device(variable: Arc<Variable>, weight: Tensor, gradient: Tensor) -> Self {
        Self { variable, place: Place::Device { weight, gradient } }
    }

    /// A weight that lives in a remote buffer, whose gradient starts from zero.
    pub fn remote(variable: Arc<Variable>) -> Option<Self> {
        let (weights, entry) = variable.init.home.clone()?;
        let gradients = or_fail(gradients_of(&weights))?;
        record_for(&variable, || remote_store(&gradients, entry, filled(gradients.info(), 0.0)));
        Some(Self { variable, place: Place::Remote { weights, gradients, entry } })
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.place, Place::Remote { .. })
    }

    /// The gradient, which is never a half. It is widened here, so that no `f32` copy waits for the update.
    pub fn gradient(&self) -> Tensor {
        let data_type = self.variable.info.data_type();
        self.record(|| converted(self.stored_gradient(), if data_type.is_half() { DataType::F32 } else { data_type }))
    }

    /// The gradient in the type in which it was made or summed.
    pub fn stored_gradient(&self) -> Tensor {
        match &self.place {
            Place::Device { gradient, .. } => *gradient,
            Place::Remote { gradients, entry, .. } => self.transfer(|| remote_load(gradients, *entry)),
        }
    }

    pub fn set_gradient(&mut self, next: Tensor) {
        match &self.place {
            Place::Device { weight, .. } => self.place = Place::Device { weight: *weight, gradient: next },
            Place::Remote { gradients, entry, .. } => {
                self.transfer(|| remote_store(gradients, *entry, converted(next, gradients.info().data_type())))
            }
        }
    }

    /// Replaces the weight by a function of it.
    pub fn update(&self, next: impl FnOnce(Tensor) -> Tensor) {
        match &self.place {
            Place::Device { weight, .. } => _ = trace::assign(*weight, next(trace::current(*weight))),
            Place::Remote { weights, entry, .. } => {
                let next = next(self.transfer(|| remote_load(weights, *entry)));
                self.transfer(|| remote_store(weights, *entry, next));
            }
        }
    }

    /// Records ops that errors and profiles attribute to the weight's declaration.
    pub fn record<T>(&self, body: impl FnOnce() -> T) -> T {
        record_for(&self.variable, body)
    }

    /// A transfer of a known entry can't fail, and so lets other weights be updated in place.
    fn transfer<T>(&self, body: impl FnOnce() -> T) -> T {
        self.record(|| in_range(body))
    }
}

/// Records a part of a variable's update, on its chip.
pub(super) fn record_for<T>(variable: &Variable, body: impl FnOnce() -> T) -> T {
    let marks = Marks { ipu: variable.origin.marks.ipu, ..Marks::default() };
    trace::with_origin(Origin { op: UPDATE, marks, ..variable.origin.clone() }, body)
}

/// Records what the updates of all weights share, which no line of the model has asked for.
pub(super) fn record_for_all<T>(body: impl FnOnce() -> T) -> T {
    trace::with_origin(Origin::new(UPDATE, Source::Text("the optimiser".into())), body)
}

/// Each float `buffer` that the step has assigned, such as a running statistic, with its value from before the step.
pub(super) fn assigned_buffers() -> Vec<(Arc<Variable>, Tensor)> {
    let is_changed = |(variable, before): &(Arc<Variable>, Tensor)| {
        let is_float_buffer = variable.kind == VariableKind::Buffer && variable.info.data_type().is_float();
        is_float_buffer && trace::current(*before).key() != before.key()
    };
    trace::variables().into_iter().filter(is_changed).collect()
}

/// Records ops that can't fail, because earlier ones have checked their indices. They let weights be updated in place.
pub(super) fn in_range<T>(body: impl FnOnce() -> T) -> T {
    trace::marked(Marks { in_range: true, ..Marks::default() }, body)
}
