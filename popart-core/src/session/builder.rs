//! Building a session that needs more than a model and a device.

use std::fmt;
use std::ops::DerefMut;

use super::{Session, SharedWeights};
use crate::compile::{DataFlow, InputShapeInfo, SessionOptions, Setup};
use crate::devices::Device;
use crate::trace::Model;
use crate::types::Result;

/// Gathers the settings of a session of type `S`. Nothing is checked until [`build`](Self::build).
#[must_use]
pub struct SessionBuilder<S> {
    setup: Setup,
    weights: Option<SharedWeights>,
    finish: Box<dyn FnOnce(Setup) -> Result<S> + Send>,
}

impl<S: DerefMut<Target = Session>> SessionBuilder<S> {
    pub(super) fn new(model: Model, device: &Device, finish: impl FnOnce(Setup) -> Result<S> + Send + 'static) -> Self {
        let (options, data_flow, input_shapes) = Default::default();
        let setup = Setup { model, device: device.clone(), options, data_flow, input_shapes };
        Self { setup, weights: None, finish: Box::new(finish) }
    }

    /// Sets the options.
    pub fn options(mut self, options: SessionOptions) -> Self {
        self.setup.options = options;
        self
    }

    /// Sets how many batches a `run` takes, and what it returns.
    pub fn data_flow(mut self, data_flow: DataFlow) -> Self {
        self.setup.data_flow = data_flow;
        self
    }

    /// Gives the shapes that the model leaves open, so that it can be compiled before it has any data.
    pub fn input_shape_info(mut self, input_shapes: InputShapeInfo) -> Self {
        self.setup.input_shapes = input_shapes;
        self
    }

    /// Keeps the session's weights and buffers among these, where other sessions use and change them too.
    pub fn share_weights(mut self, weights: &SharedWeights) -> Self {
        self.weights = Some(weights.clone());
        self
    }

    /// Checks the settings, and makes the session.
    pub fn build(self) -> Result<S> {
        let mut session = (self.finish)(self.setup)?;
        self.weights.map_or(Ok(()), |weights| session.join(weights)).map(|()| session)
    }
}

impl<S> fmt::Debug for SessionBuilder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionBuilder").field("model", &self.setup.model).finish_non_exhaustive()
    }
}
