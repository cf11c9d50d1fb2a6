//! Sessions that train a model.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::metrics::{Metrics, Rate};
use super::replicated::Division;
use super::sharing::borrowing;
use super::{Arrays, Inputs, OutputArray, Session, SessionBuilder, StepIo, run};
use crate::compile::{Entry, Setup, Variant};
use crate::devices::Device;
use crate::ir::{Graph, Variable};
use crate::trace::Model;
use crate::training::{Configured, GRADIENT_PREFIX, Optimizer, Phase, Trainer, names};
use crate::types::{Element, Result, TensorData, catch_panic, ensure, with_element};

// A session's entries.
const UPDATE: usize = 0;
const ACCUMULATE: usize = 1;
const EVALUATE: usize = 2;

/// Trains a model whose first output is its loss. Any others are metrics. See [`Session`] for weights and the rest.
#[derive(Debug)]
pub struct TrainingSession {
    pub(super) session: Session,
    pub(super) trainer: Arc<Trainer>,
    /// How many batches' gradients wait for the next update.
    pub(super) accumulated: usize,
    /// How many batches it has trained on, those included.
    pub(super) batches: u64,
    metrics: Metrics,
}

impl TrainingSession {
    /// A session with the default options.
    pub fn new(model: impl Into<Model>, optimizer: impl Optimizer, device: &Device) -> Result<Self> {
        Self::builder(model, optimizer, device).build()
    }

    /// Starts a session that has options, a data flow or input shapes.
    pub fn builder(model: impl Into<Model>, optimizer: impl Optimizer, device: &Device) -> SessionBuilder<Self> {
        let optimizer = optimizer.configured();
        SessionBuilder::new(model.into(), device, move |setup| Self::build(setup, optimizer))
    }

    fn build(setup: Setup, optimizer: Configured) -> Result<Self> {
        let options = &setup.options;
        let trainer =
            Trainer::new(optimizer, options.training.clone(), options.replicas.count(), options.enable_pipelining);
        let trainer = Arc::new(trainer?);
        let entry = |(purpose, phase): (&str, Option<Phase>)| {
            let trainer = trainer.clone();
            let extend = move |model: &Graph, anchors: &[&str]| match phase {
                Some(phase) => trainer.step(model, phase, anchors),
                None => trainer.evaluation(model),
            };
            Entry { purpose: purpose.into(), training: phase.is_some(), extend: Some(Box::new(extend)) }
        };
        let update = format!("update with {}", trainer.optimizer.rule.name());
        let entries = [(&*update, Some(Phase::Update)), ("accumulate", Some(Phase::Accumulate)), ("evaluate", None)];
        let chooser = trainer.clone();
        let trains = Box::new(move |weight: &Variable| chooser.optimizer.trains(weight));
        let session = Session::new(setup, entries.map(entry).into(), trains)?;
        let rates = trainer.optimizer.learning_rates();
        let rates = rates.map(|it| Rate { variable: it.variable(), first: it.value, latest: None }).collect();
        Ok(Self { session, trainer, accumulated: 0, batches: 0, metrics: Metrics { rates, ..Metrics::default() } })
    }

    /// Trains on one batch, an array or a tuple of them, and gives its loss from before the update.
    ///
    /// With an `accumulation_factor` of N, every N-th call updates the weights. After an error they are all as they
    /// were, or all updated, and the error says which. Without loss scaling, a loss that isn't finite is an error, and
    /// changes nothing.
    pub fn step(&mut self, inputs: impl Inputs) -> Result<f32> {
        ensure!(
            !self.options().enable_pipelining,
            "a pipeline takes its micro-batches together, so train it with `run`"
        );
        self.saying_how_far(|this| this.train(|this, entry| this.measure(entry, &inputs)))
    }

    /// The loss of one batch in evaluation mode. It changes no weight, buffer or state.
    pub fn evaluate(&mut self, inputs: impl Inputs) -> Result<f32> {
        borrowing(self, |this| this.evaluate_borrowed(&inputs))
    }

    pub(super) fn evaluate_borrowed(&mut self, inputs: &impl Inputs) -> Result<f32> {
        self.measure(EVALUATE, inputs)
    }

    /// Trains on the batches of one step, which are given by name, and gives the anchors by name. Without anchors, it
    /// gives the loss and the metrics.
    ///
    /// If a batch after the first fails, the updates before it stay, and the gradients since then are dropped.
    pub fn run(&mut self, io: StepIo<'_>) -> Result<Arrays> {
        let (inner, is_anchored) = (self.options().micro_batches(), self.anchored(UPDATE).is_anchored);
        let is_of_update =
            |name: &str| names::METRICS.contains(&name) || (!is_anchored && name.starts_with(GRADIENT_PREFIX));
        self.saying_how_far(|this| {
            run::step(this, io, &inner, |this, inputs, io| {
                let mut batch = this.train(|this, entry| this.session.run_batch(this.anchored(entry), inputs, io))?;
                // Only updates have these, so they wouldn't fill an array with the batches' axes.
                batch.retain(|(name, _)| inner.iter().all(|&length| length == 1) || !is_of_update(name));
                Ok(batch)
            })
        })
    }

    /// Adds to an error what has become of the weights.
    fn saying_how_far<T>(&mut self, batches: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let before = self.watch.runs;
        batches(self).or_else(|error| {
            let done = self.watch.runs - before;
            let mut note = match done.saturating_sub(self.accumulated as u64) {
                0 => "the weights are unchanged".into(),
                1 => "the weights are all new: those after the first batch".into(),
                applied => format!("the weights are all new: those after the first {applied} batches"),
            };
            // If they stayed, every later run would update in its middle.
            if done > 0 && self.accumulated > 0 {
                let prefix = names::state(names::ACCUMULATED, "");
                self.session.reset_variables(|variable| variable.name.starts_with(&prefix))?;
                self.batches -= std::mem::take(&mut self.accumulated) as u64;
                note += "; the gradients since the last update are dropped";
            }
            Err(error.note(note))
        })
    }

    /// A metric of the last [`step`](Self::step) or [`evaluate`](Self::evaluate), as a number or an array.
    ///
    /// The model's further outputs go by the names that `named` gave them, or else by `output_1` and so on. An update
    /// adds `gradient_norm` if it clips or [keeps](Optimizer::keep_gradient_norm) that, and `loss_scale` if it scales.
    ///
    /// `learning_rate` is the last step's, with the schedule's factor, and `learning_rate[PATTERN]` is one that
    /// [`with`](Optimizer::with) made. A step that only accumulates has those of the update to come. All these are `f32`.
    pub fn metric<A: OutputArray>(&self, name: &str) -> Result<A> {
        self.metrics.metric(name)
    }

    /// A gradient of the last [`step`](Self::step), which the optimiser must [keep](Optimizer::keep_gradients).
    ///
    /// A weight's is what the update took, before clipping: combined over accumulated batches and replicas, and in `f32`
    /// for a half. An input's or a named tensor's is that of this batch's loss. Neither has the loss scale.
    pub fn gradient<A: OutputArray>(&self, name: &str) -> Result<A> {
        self.metrics.gradient(name, self.trainer.optimizer.keeps_gradient(name))
    }

    /// How many updates have been applied, including those before the checkpoint that it resumed from.
    pub fn step_count(&self) -> u64 {
        self.session.variable(names::STEP).as_ref().map_or(0.0, first) as u64
    }

    /// How many batches it has trained on, and so the number of the next. Checkpoints keep it.
    ///
    /// It counts batches that wait for an update, and those whose update was skipped. It doesn't count one that
    /// failed, until [`skip_batch`](Self::skip_batch) gives that up.
    pub fn batch_count(&self) -> u64 {
        self.batches
    }

    /// Counts a batch without training on it, so that a run which resumes doesn't come back to a bad one.
    pub fn skip_batch(&mut self) {
        self.batches += 1;
    }

    /// The value of a hyper-parameter such as `learning_rate`, without the schedule's factor, which the
    /// [`metric`](Self::metric) of that name has.
    pub fn hyperparameter(&self, name: &str) -> Result<f64> {
        let setting = self.trainer.optimizer.find(name, None)?;
        Ok(self.session.variable(&setting.variable()).as_ref().map_or(setting.value, first))
    }

    /// Changes a hyper-parameter, except for weights that have their own. Nothing is compiled again.
    pub fn set_hyperparameter(&mut self, name: &str, value: impl Into<f64>) -> Result<()> {
        self.set(name, None, value.into())
    }

    /// Changes what [`Optimizer::with`] set for this pattern. Nothing is compiled again.
    pub fn set_hyperparameter_for(&mut self, pattern: &str, name: &str, value: impl Into<f64>) -> Result<()> {
        self.set(name, Some(pattern), value.into())
    }

    fn set(&mut self, name: &str, pattern: Option<&str>, value: f64) -> Result<()> {
        let optimizer = &self.trainer.optimizer;
        optimizer.check_value(name, value)?;
        self.session.set_variable(&optimizer.find(name, pattern)?.variable(), TensorData::from_slice([], &[value])?)
    }

    /// Has `batch` run the entry whose turn it is.
    fn train<T>(&mut self, batch: impl FnOnce(&mut Self, usize) -> Result<T>) -> Result<T> {
        let (earlier, depth) = (self.accumulated, self.shared.compiler.pipeline_depth);
        ensure!(
            depth == 1 || earlier == 0,
            "a pipeline can't go on from {earlier} accumulated batches, only from an update"
        );
        let updates = earlier + depth >= self.trainer.options.accumulation_factor;
        let mut factor = 1.0;
        if let Some(schedule) = &self.trainer.optimizer.schedule {
            let step = self.step_count();
            factor = catch_panic(|| Ok(schedule.factor(step))).map_err(|error| error.context("the schedule"))?;
            ensure!(factor >= 0.0 && factor.is_finite(), "the schedule gives {factor} after {step} updates");
            if updates {
                self.session.set_variable(names::SCHEDULE, TensorData::from_slice([], &[factor])?)?;
            }
        }
        let before = self.watch.runs;
        let result = borrowing(self, |this| batch(this, if updates { UPDATE } else { ACCUMULATE }));
        if self.watch.runs > before {
            self.accumulated = if updates { 0 } else { self.accumulated + 1 };
            self.batches += depth as u64;
            for rate in &mut self.metrics.rates {
                rate.latest =
                    Some((self.session.variable(&rate.variable).as_ref().map_or(rate.first, first) * factor) as f32);
            }
        }
        result
    }

    /// Runs an entry, keeps its outputs and gives the loss.
    fn measure(&mut self, entry: usize, inputs: &impl Inputs) -> Result<f32> {
        let Self { session, metrics, .. } = self;
        metrics.names.clear();
        let inputs = session.arrange(inputs.lend_all())?;
        let variant = Variant::plain(entry);
        session.watch.begin_step();
        let linked = if session.is_replicated() {
            let (linked, results) = session.run_replicas(variant, &inputs, Division::Rows, None)?;
            metrics.combine(&linked, &results, session.options().training.gradient_reduction)?;
            linked
        } else {
            let linked = session.specialise(variant, &inputs)?;
            session.execute(&linked, &inputs, &mut metrics.room_for(&linked)?, None)?;
            linked
        };
        metrics.names.extend_from_slice(&linked.output_names);
        Ok(first(&metrics.values[0]) as f32)
    }
}

/// The number in a tensor of one element.
pub(super) fn first(data: &TensorData) -> f64 {
    let number = with_element!(data.data_type(), T => {
        data.as_slice::<T>().ok().and_then(<[T]>::first).map(|&x| Element::to_f64(x))
    }, _ => None);
    number.unwrap_or(f64::NAN)
}

impl Deref for TrainingSession {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl DerefMut for TrainingSession {
    fn deref_mut(&mut self) -> &mut Session {
        &mut self.session
    }
}
