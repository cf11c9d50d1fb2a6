//! The training step: the model, its gradients and the update, as one graph.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::controls::{Controls, Gradient};
use super::norm::joint_norm;
use super::offload::offload;
use super::precision::with_half_products;
use super::replicated::{Replicated, of_all_groups};
use super::scaling::Scale;
use super::sparse::Rows;
use super::trained::{Trained, assigned_buffers, record_for, record_for_all};
use super::update::{if_applied, state_of};
use super::{Configured, GRADIENT_PREFIX, GradientReduction, TrainingOptions, forward, kept, names, remote};
use crate::ir::{Graph, Kind, Port, Tensor, Variable, VariableKind};
use crate::ops::basis::{asserted, broadcasted, converted, filled, scalar, widened};
use crate::ops::{isfinite, minimum};
use crate::passes::{backpropagate, differentiate};
use crate::trace::{self, Expansion, Settings};
use crate::types::{DataType, Error, Result, bail, ensure};

/// What a step does with its gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Adds them to those since the last update.
    Accumulate,
    /// Updates the weights by them, and by those that were accumulated.
    Update,
}

/// Makes steps of a model's graphs.
#[derive(Debug)]
pub(crate) struct Trainer {
    pub optimizer: Configured,
    pub options: TrainingOptions,
    replicas: usize,
    is_pipelined: bool,
}

impl Trainer {
    pub fn new(optimizer: Configured, options: TrainingOptions, replicas: usize, is_pipelined: bool) -> Result<Self> {
        optimizer.check()?;
        options.check()?;
        ensure!(!is_pipelined || optimizer.kept.is_empty(), "a pipeline has no `step`, so it can't keep_gradients");
        Ok(Self { optimizer, options, replicas, is_pipelined })
    }

    /// The model's graph without its assignments.
    pub fn evaluation(&self, model: &Graph) -> Result<Graph> {
        let mut graph = self.prepared(model, false)?;
        let assigns: Vec<_> = graph.nodes.iter().map(|node| matches!(node.kind, Kind::Assign(_))).collect();
        graph.retain(|position| !assigns[position]);
        Ok(graph)
    }

    /// A step. It gives the model's outputs and then its own metrics, and names the gradients among `anchors`. Without
    /// anchors, the gradients that the optimiser keeps are outputs too.
    pub fn step(&self, model: &Graph, phase: Phase, anchors: &[&str]) -> Result<Graph> {
        let mut weights = self.weights(model)?;
        let mut forward = self.prepared(model, true)?;
        let has_remote = remote::connect(&mut forward, &mut weights)?;
        // A pipeline's stages would use the remote buffer of gradients out of order.
        if let Some(weight) = weights.iter().find(|it| self.is_pipelined && it.init.home.is_some()) {
            bail!("a pipeline can't train the remote weight '{}': `freeze` it, or accumulate without one", weight.name);
        }
        let first_anchor = forward.outputs.len();
        let (keeps, kept) = (anchors.is_empty(), kept::tensors(&self.optimizer, model, &weights, self.replicas)?);
        let anchored = anchors.iter().filter_map(|anchor| anchor.strip_prefix(GRADIENT_PREFIX));
        for name in anchored.chain(kept.into_iter().filter(|_| keeps)) {
            let port = format!("{GRADIENT_PREFIX}{name}");
            let asker = if keeps { format!("keep_gradients: '{name}'") } else { format!("anchor '{port}'") };
            let tensor = forward.find(name).map_err(|error| error.context(&asker))?;
            let info = forward.info(tensor);
            ensure!(info.data_type().is_float(), "{asker}: only floats have gradients, not {info}");
            forward.outputs.push(Port { name: port.into(), tensor });
        }
        let settings = Settings { training: Some(true), expansion: Expansion::WithoutGradient, ..Settings::default() };
        let step = trace::trace(settings, || {
            let declare = |port: &Port| trace::input(&port.name, forward.info(port.tensor).clone());
            let mut inputs: Vec<_> = forward.inputs[..model.inputs.len()].iter().map(declare).collect();
            let remote = has_remote.then(|| *inputs.push_mut(scalar(DataType::F32, 0.0)));
            let outputs = forward::replay(&forward, &inputs, self.options.scaling().is_some());
            let outputs: Vec<_> = forward.outputs.iter().map(|port| &*port.name).zip(outputs).collect();
            let (outputs, anchored) = outputs.split_at(first_anchor);
            outputs.iter().for_each(|&(name, tensor)| trace::output(name, tensor));

            let scale = record_for_all(|| self.options.scaling().and_then(Scale::declare));
            let (mut trained, others) =
                gradients(outputs[0].1, scale.as_ref().map(|it| it.value), &weights, remote, anchored);
            for (&(name, _), gradient) in anchored.iter().zip(others) {
                if keeps { trace::output(name, gradient) } else { trace::offer_name(gradient, name) }
            }
            if trained.is_empty() && (keeps || anchored.is_empty()) {
                trace::fail(nothing_to_train(model, &weights));
            }
            record_for_all(|| {
                self.combine(&mut trained, phase);
                if phase == Phase::Update {
                    self.update(trained, scale.as_ref(), keeps);
                }
            });
        })?;
        offload(step, &self.options, self.replicas, &weights)
    }

    fn replicated(&self) -> Option<Replicated> {
        (self.replicas > 1).then_some(Replicated { count: self.replicas, bucket_bytes: self.options.bucket_bytes })
    }

    /// Sums gradients over batches and, in an update, over the replicas. If one replica has failed, all fail here.
    fn combine(&self, trained: &mut [Trained], phase: Phase) {
        let replicas = self.replicated();
        // Accumulating and storing to remote memory can't be undone, so every replica must get this far first. And sums within
        // groups wouldn't tell one group that another has failed.
        let stays_in_groups = trained.iter().all(|it| it.variable.per_group().is_some());
        if phase == Phase::Accumulate || trained.iter().any(Trained::is_remote) || stays_in_groups {
            replicas.into_iter().for_each(Replicated::barrier);
        }
        for it in trained.iter_mut().filter(|_| self.options.accumulation_factor > 1) {
            it.set_gradient(it.record(|| accumulate(it, &self.options, phase)));
        }
        if let (Some(replicas), Phase::Update) = (replicas, phase) {
            replicas.average_buffers();
            // A sparse update gathers the replicas' rows instead.
            let dense = trained.iter_mut().filter(|it| !self.optimizer.is_sparse(&it.variable.name));
            let (remote, mut resident): (Vec<_>, Vec<_>) = dense.partition(|it| it.is_remote());
            replicas.sum_gradients(&mut resident);
            remote.into_iter().for_each(|it| replicas.sum_gradients(&mut [it]));
        }
    }

    /// The model's graph in the precision that is asked for, with its metrics under the names of their tensors.
    fn prepared(&self, model: &Graph, training: bool) -> Result<Graph> {
        let Some(loss) = model.outputs.first().map(|port| model.info(port.tensor)) else {
            bail!("the model has no output to be the loss");
        };
        let is_loss = loss.data_type().is_float() && loss.elements() == 1;
        ensure!(is_loss, "the model's first output is the loss, and must be a scalar float, but is {loss}");
        let mut graph = model.clone();
        for (name, tensor) in &model.names {
            let is_unnamed = |port: &&mut Port| port.tensor == *tensor && port.name.starts_with("output_");
            graph.outputs[1..].iter_mut().filter(is_unnamed).for_each(|port| port.name = name.clone());
        }
        let graph = differentiate(graph, training)?;
        match self.options.mixed_precision {
            Some(half) => with_half_products(&graph, half, training),
            None => Ok(graph),
        }
    }

    /// The weights that the optimiser is to train.
    fn weights(&self, model: &Graph) -> Result<Vec<Arc<Variable>>> {
        let all: Vec<_> = model.variables().map(|it| it.0).filter(|it| it.kind == VariableKind::Weight).collect();
        // A quantised weight is frozen already, but a pattern may say so too.
        let named = model.variables().filter(|(it, _)| it.kind == VariableKind::Weight || it.init.part_of.is_some());
        let mut names: Vec<_> = named.map(|(it, _)| &**it.as_declared().0).collect();
        names.dedup();
        self.optimizer.check_patterns(&names)?;
        Ok(self.optimizer.choose(&all))
    }

    fn update(&self, trained: Vec<Trained>, scale: Option<&Scale>, keeps_gradients: bool) {
        let batches = self.options.accumulation_factor * self.replicas;
        let is_mean = batches > 1 && self.options.gradient_reduction == GradientReduction::Mean;
        // Whatever multiplies the gradients is gathered into one scalar, so that each is read once more at most.
        let share = is_mean.then(|| Tensor::from(1.0 / batches as f64).typed(Some(DataType::F64)));
        let mut factor = product(share, scale.map(|scale| 1 / converted(scale.value, DataType::F64)));
        let rows: Vec<_> = trained.iter().map(|it| it.record(|| self.rows(it))).collect();
        let is_measured = scale.is_some() || self.optimizer.reports_norm();
        let norm = is_measured.then(|| joint_norm(&trained, &rows, self.replicated()) * factor.unwrap_or(1.into()));
        let is_finite = scale.zip(norm).map(|(scale, norm)| {
            trace::output(names::LOSS_SCALE_METRIC, scale.value);
            scale.adapt(isfinite(norm));
            isfinite(norm)
        });
        let controls = Controls::declare(&self.optimizer, is_finite);
        if let Some(norm) = norm.filter(|_| self.optimizer.reports_norm()) {
            trace::output(names::GRADIENT_NORM_METRIC, converted(norm, DataType::F32));
        }
        let is_kept = |(it, _): &(&Trained, _)| keeps_gradients && self.optimizer.keeps_gradient(&it.variable.name);
        for (it, rows) in trained.iter().zip(&rows).filter(is_kept) {
            it.record(|| {
                // Only the rows have what the other replicas have looked up.
                let own = it.gradient();
                let whole = rows.as_ref().map_or(own, |(rows, sums)| rows.write(filled(&own.info(), 0.0), *sums));
                let name = format!("{GRADIENT_PREFIX}{}", it.variable.name);
                let scaled = factor.map_or(whole, |factor| times(whole, factor));
                trace::output(&name, of_all_groups(&it.variable, scaled, self.replicas));
            });
        }
        if let Some((limit, norm)) = controls.clip_norm().zip(norm) {
            // With loss scaling, a norm that isn't finite skips the update. Without it, that fails the step.
            let must_be_finite = || asserted(norm, isfinite(norm), "the gradients' norm is NaN or infinite");
            let norm = if scale.is_some() { norm } else { must_be_finite() };
            factor = product(factor, Some(minimum(limit / (norm + 1e-6), 1)));
        }
        let scaled = |gradient| factor.map_or(gradient, |factor| times(gradient, factor));
        // The largest update needs most room, so it comes when the other gradients have gone.
        let mut by_size: Vec<_> = trained.iter().zip(&rows).collect();
        by_size.sort_by_key(|(it, _)| it.variable.info.bytes());
        for (it, rows) in by_size {
            it.record(|| {
                let rows = rows.as_ref().map(|(rows, sums)| (rows, scaled(*sums)));
                let gradient = Gradient { whole: scaled(it.gradient()), rows };
                it.update(|weight| {
                    let next = controls.updated(&it.variable.name, weight, gradient, self.options.master_weights);
                    controls.average(&it.variable.name, next);
                    next
                });
            });
        }
        // A step that is skipped whole leaves the running statistics alone too.
        if is_finite.is_some() && self.options.accumulation_factor == 1 {
            for (variable, before) in assigned_buffers() {
                record_for(&variable, || trace::assign(before, if_applied(is_finite, trace::current(before), before)));
            }
        }
    }

    /// The rows of a table that have a gradient, and that gradient, if it is worth keeping apart.
    fn rows(&self, trained: &Trained) -> Option<(Rows, Tensor)> {
        let is_wanted = self.optimizer.is_sparse(&trained.variable.name);
        let gradient = (!trained.is_remote()).then(|| trained.gradient())?;
        // Unless it is asked for, the sparse form pays only when a batch looks up a small part of the table.
        Rows::of(gradient, trained.variable.groups(self.replicas))
            .filter(|(_, sums)| is_wanted || sums.dim(0) * 4 <= gradient.dim(0))
    }
}

/// Records the backward pass, and gives those of `weights` that it reaches. Their gradients still have the loss scale.
/// Those of the `anchored` tensors, which it gives too, don't.
fn gradients(
    loss: Tensor,
    scale: Option<Tensor>,
    weights: &[Arc<Variable>],
    remote: Option<Tensor>,
    anchored: &[(&str, Tensor)],
) -> (Vec<Trained>, Vec<Tensor>) {
    let names: FxHashSet<_> = weights.iter().map(|it| &it.name).collect();
    let weights = trace::variables().into_iter().filter(|(variable, _)| names.contains(&variable.name));
    let (resident, others): (Vec<_>, Vec<_>) = weights.partition(|(variable, _)| variable.init.home.is_none());
    let others: Vec<_> = others.into_iter().filter_map(|(variable, _)| Trained::remote(variable)).collect();
    let sources: Vec<_> = resident.iter().map(|it| it.1).chain(anchored.iter().map(|it| it.1)).chain(remote).collect();
    let seed = record_for_all(|| converted(scale.unwrap_or(1.into()), loss.data_type()));
    let seed = if scale.is_some() { seed } else { forward::checked_seed(loss, seed) };
    let gradients = backpropagate(&[(loss, record_for_all(|| broadcasted(seed, &loss.dims())))], &sources);
    let unscaled = |(&(_, tensor), gradient): (&(&str, Tensor), &Option<Tensor>)| {
        let gradient = gradient.unwrap_or_else(|| filled(&tensor.info(), 0.0));
        scale.map_or(gradient, |scale| converted(times(widened(gradient), 1 / scale), gradient.data_type()))
    };
    let anchored = record_for_all(|| anchored.iter().zip(&gradients[resident.len()..]).map(unscaled).collect());
    let reached = |((variable, weight), gradient): ((Arc<Variable>, _), Option<Tensor>)| {
        Some(Trained::on_device(variable, weight, gradient?))
    };
    (resident.into_iter().zip(gradients).filter_map(reached).chain(others).collect(), anchored)
}

fn nothing_to_train(model: &Graph, trained: &[Arc<Variable>]) -> Error {
    let cause =
        match model.variables().find(|(it, _)| it.kind == VariableKind::Weight && it.info.data_type().is_float()) {
            None => "the model has no weights of floats".into(),
            Some((first, _)) if trained.is_empty() => {
                format!("every weight, such as '{}', is frozen or is set by the model itself", first.name)
            }
            Some(_) => "the loss has no gradient for any weight that isn't frozen".into(),
        };
    Error::new(format!("there is nothing to train: {cause}"))
}

/// The sum of a weight's gradients since the last update, which starts again if this is an update.
fn accumulate(trained: &Trained, options: &TrainingOptions, phase: Phase) -> Tensor {
    let gradient = converted(trained.stored_gradient(), options.sum_type(trained.variable.info.data_type()));
    let earlier = state_of(&trained.variable.name, names::ACCUMULATED, gradient.info());
    let total = earlier + gradient;
    trace::assign(earlier, if phase == Phase::Update { 0.into() } else { total });
    total
}

fn times(x: Tensor, factor: Tensor) -> Tensor {
    x * converted(factor, x.data_type())
}

fn product(a: Option<Tensor>, b: Option<Tensor>) -> Option<Tensor> {
    a.into_iter().chain(b).reduce(|a, b| a * b)
}
