//! Sessions that run a model and don't train it.

use std::ops::{Deref, DerefMut};

use super::replicated::all_or_none;
use super::{Arrays, Inputs, Outputs, Session, SessionBuilder, StepIo, run};
use crate::compile::{Entry, Variant};
use crate::devices::Device;
use crate::trace::Model;
use crate::training::TrainingOptions;
use crate::types::{Result, ensure};

/// Runs a model in evaluation mode. See [`Session`] for weights and the rest.
#[derive(Debug)]
pub struct InferenceSession(Session);

impl InferenceSession {
    /// A session with the default options.
    pub fn new(model: impl Into<Model>, device: &Device) -> Result<Self> {
        Self::builder(model, device).build()
    }

    /// Starts a session that has options, a data flow or input shapes.
    pub fn builder(model: impl Into<Model>, device: &Device) -> SessionBuilder<Self> {
        SessionBuilder::new(model.into(), device, |setup| {
            let is_default = setup.options.training == TrainingOptions::default();
            ensure!(is_default, "the options under `training` are only available when training");
            let extend = all_or_none(setup.options.replicas.count());
            let entry = Entry { purpose: "infer".into(), training: false, extend };
            Session::new(setup, vec![entry], Box::new(|_| false)).map(Self)
        })
    }

    /// Runs the model once, on an array or a tuple of them, and gives an array or a tuple of them.
    pub fn call<O: Outputs>(&mut self, inputs: impl Inputs) -> Result<O> {
        self.0.borrowing(|session| session.call(Variant::plain(0), &inputs))
    }

    /// Runs the batches of one step on arrays that are given by name, and gives the anchors by name. Without anchors, it
    /// gives the model's outputs.
    pub fn run(&mut self, io: StepIo<'_>) -> Result<Arrays> {
        self.0.borrowing(|mut session| {
            run::step(&mut session, io, &[], |session, inputs, io| session.run_batch(session.anchored(0), inputs, io))
        })
    }

    /// A session for another thread. It shares the weights and the compiled programs, and has `state` of its own.
    /// Weights that are written later, to either, don't reach the other, unless this session was built to
    /// [`share_weights`](SessionBuilder::share_weights).
    ///
    /// It has its own random numbers too, which follow from this session's seed and from how many forks came before.
    pub fn fork(&self) -> Result<Self> {
        let mut fork = self.fork_with_state()?;
        fork.reset_state().map(|()| fork)
    }

    /// As [`fork`](Self::fork), but its `state` starts as this session's is now. The two share that until either changes it.
    pub fn fork_with_state(&self) -> Result<Self> {
        self.0.forked().map(Self)
    }
}

impl Deref for InferenceSession {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.0
    }
}

impl DerefMut for InferenceSession {
    fn deref_mut(&mut self) -> &mut Session {
        &mut self.0
    }
}
