//! Building a graph at run time.

use std::marker::PhantomData;

use super::recorder::{self, Settings};
use super::{Model, OperatorIdentifier, apply, find_op, or_fail};
use crate::ir::{Attributes, FrameId, Init, Ir, Tensor, VariableKind};
use crate::types::{Result, TensorData, TensorInfo};

/// Builds a graph of fixed shapes at run time.
///
/// While it lives, every op and graph function that is called on its tensors is recorded as it is told, neither expanded
/// nor folded. The first error is kept, and [`finish`](Self::finish) returns it. An op with no inputs goes to the builder
/// that was used last on this thread.
#[derive(Debug)]
pub struct Builder {
    main: FrameId,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Builder {
    /// Starts an empty graph.
    pub fn new() -> Self {
        Self { main: recorder::open(Settings::default()), stays_on_its_thread: PhantomData }
    }

    /// Adds an input.
    #[track_caller]
    pub fn input(&mut self, name: &str, info: TensorInfo) -> Tensor {
        recorder::activate(self.main);
        super::input(name, info)
    }

    /// Adds a tensor that always has this value.
    #[track_caller]
    pub fn constant(&mut self, data: impl Into<TensorData>) -> Tensor {
        recorder::activate(self.main);
        super::constant(data)
    }

    /// Adds a weight that starts with this value.
    #[track_caller]
    pub fn weight(&mut self, name: &str, data: impl Into<TensorData>) -> Tensor {
        let data = data.into();
        self.variable(VariableKind::Weight, name, data.info().clone(), data)
    }

    /// Adds a weight, a buffer or a state.
    #[track_caller]
    pub fn variable(&mut self, kind: VariableKind, name: &str, info: TensorInfo, init: impl Into<Init>) -> Tensor {
        recorder::activate(self.main);
        super::variable(kind, name, info, init)
    }

    /// Adds the registered op with the highest version that isn't above the identifier's, and gives its outputs.
    ///
    /// An input that is left out is `None`. Unlike an op's function this returns its error at once, since the number of
    /// outputs isn't known otherwise.
    #[track_caller]
    pub fn custom_op(
        &mut self,
        id: &OperatorIdentifier,
        inputs: impl IntoIterator<Item: Into<Option<Tensor>>>,
        attributes: Attributes,
    ) -> Result<Vec<Tensor>> {
        recorder::activate(self.main);
        let found = find_op(id).and_then(|schema| {
            (schema.complete)(&attributes)
                .map(|attributes| (schema, attributes))
                .map_err(|error| error.context(schema.function))
        });
        let mut outputs = Vec::new();
        if let Some((schema, attributes)) = or_fail(found) {
            outputs = apply(schema, attributes, inputs.into_iter().map(Into::into).collect());
        }
        self.check().map(|()| outputs)
    }

    /// Makes a tensor the next output, under this name.
    #[track_caller]
    pub fn output(&mut self, name: &str, tensor: Tensor) {
        recorder::activate(self.main);
        super::output(name, tensor);
    }

    /// A copy of what has been recorded so far, or the first error.
    pub fn ir(&self) -> Result<Ir> {
        self.check()?;
        recorder::with(|recorder| recorder.frames[0].graph.clone().into())
    }

    /// The model, or the first error.
    pub fn finish(self) -> Result<Model> {
        let mut recorder = recorder::close(self.main).expect("a builder's recorder stays open");
        recorder.error.map_or_else(|| Ok(Model::of(recorder.frames.swap_remove(0).graph)), Err)
    }

    fn check(&self) -> Result<()> {
        recorder::activate(self.main);
        recorder::with(|recorder| recorder.error.clone())?.map_or(Ok(()), Err)
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        recorder::close(self.main);
    }
}
