//! The training step: the model, its gradients and the update, as one graph.

use std::sync::Arc;

use super::offload::offload;
use super::precision::with_half_products;
use super::replicated::Replicated;
use super::scaling::Scale;
use super::sparse::Rows;
use super::update::{Controls, Gradient, state_of};
use super::{Configured, GRADIENT_PREFIX, GradientReduction, TrainingOptions, names};
use crate::ir::{self, Expansion, Graph, Kind, Port, Settings, Tensor, Variable, VariableKind};
use crate::ops::basis::{broadcasted, converted, filled, widened};
use crate::ops::{isfinite, minimum, sqrt, square, sum};
use crate::passes::{backpropagate, differentiate};
use crate::types::{DataType, Marks, Origin, Result, bail, ensure};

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
}

/// A weight that is trained, and its gradient, which is never a half.
struct Trained {
    variable: Arc<Variable>,
    weight: Tensor,
    gradient: Tensor,
}

impl Trained {
    /// Records what the weight's declaration is to take the credit for, on its chip.
    fn record<T>(&self, body: impl FnOnce() -> T) -> T {
        let origin = &self.variable.origin;
        let marks = Marks { ipu: origin.marks.ipu, ..Marks::default() };
        ir::with_origin(Origin { op: "update", marks, ..origin.clone() }, body)
    }
}

impl Trainer {
    pub fn new(optimizer: Configured, options: TrainingOptions, replicas: usize) -> Result<Self> {
        optimizer.check()?;
        options.check()?;
        Ok(Self { optimizer, options, replicas })
    }

    /// The model's graph without its assignments.
    pub fn evaluation(&self, model: &Graph) -> Result<Graph> {
        let mut graph = self.prepared(model, false)?;
        let assigns: Vec<_> = graph.nodes.iter().map(|node| matches!(node.kind, Kind::Assign(_))).collect();
        graph.retain(|position| !assigns[position]);
        Ok(graph)
    }

    /// A step. It gives the model's outputs and then its own metrics, and names the gradients among `anchors`.
    pub fn step(&self, model: &Graph, phase: Phase, anchors: &[&str]) -> Result<Graph> {
        self.check_weights(model)?;
        let mut forward = self.prepared(model, true)?;
        let first_anchor = forward.outputs.len();
        for &anchor in anchors {
            let Some(name) = anchor.strip_prefix(GRADIENT_PREFIX) else { continue };
            let tensor = forward.find(name).map_err(|error| error.context(format_args!("anchor '{anchor}'")))?;
            let info = forward.info(tensor);
            ensure!(info.data_type().is_float(), "anchor '{anchor}': only floats have gradients, not {info}");
            forward.outputs.push(Port { name: anchor.into(), tensor });
        }
        let step =
            ir::trace(Settings { training: Some(true), expansion: Expansion::WithoutGradient, ..Settings::default() }, || {
                let declare = |port: &Port| ir::input(&port.name, forward.info(port.tensor).clone());
                let inputs: Vec<_> = forward.inputs.iter().map(declare).collect();
                let outputs = ir::replay(&forward, &inputs, &mut |_, _| None);
                let outputs: Vec<_> = forward.outputs.iter().map(|port| &*port.name).zip(outputs).collect();
                let (outputs, anchored) = outputs.split_at(first_anchor);
                outputs.iter().for_each(|&(name, tensor)| ir::output(name, tensor));

                let scale = self.options.scaling().and_then(Scale::declare);
                let mut trained = self.gradients(outputs[0].1, scale.as_ref().map(|scale| scale.value), anchored);
                if self.options.accumulation_factor > 1 {
                    trained.iter_mut().for_each(|it| it.gradient = it.record(|| accumulate(it, phase)));
                }
                if self.replicas > 1 {
                    self.join_replicas(&mut trained, phase);
                }
                if phase == Phase::Update {
                    self.update(trained, scale.as_ref());
                }
            })?;
        offload(step, &self.options, self.replicas)
    }

    /// Sums the gradients of an update over the replicas. In any phase, none of them gets past this unless all do.
    fn join_replicas(&self, trained: &mut [Trained], phase: Phase) {
        let replicas = Replicated { count: self.replicas, bucket_bytes: self.options.bucket_bytes };
        match phase {
            Phase::Accumulate => replicas.meet(),
            Phase::Update => {
                replicas.average_buffers();
                // A sparse update gathers the replicas' rows instead.
                let dense = trained.iter_mut().filter(|it| !self.optimizer.is_sparse(&it.variable.name));
                replicas.sum(&mut dense.map(|it| (&it.variable, &mut it.gradient)).collect::<Vec<_>>());
            }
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

    fn check_weights(&self, model: &Graph) -> Result<()> {
        let weights = model.variables().filter(|(variable, _)| variable.kind == VariableKind::Weight);
        self.optimizer.check_patterns(&weights.map(|(variable, _)| &*variable.name).collect::<Vec<_>>())
    }

    fn trains(&self, variable: &Variable) -> bool {
        let is_weight = variable.kind == VariableKind::Weight && variable.info.data_type().is_float();
        is_weight && self.optimizer.trains(&variable.name)
    }

    /// Records the backward pass, and gives the weights that it reaches. Their gradients still have the loss scale.
    fn gradients(&self, loss: Tensor, scale: Option<Tensor>, anchored: &[(&str, Tensor)]) -> Vec<Trained> {
        let weights: Vec<_> = ir::variables().into_iter().filter(|(variable, _)| self.trains(variable)).collect();
        let sources: Vec<_> = weights.iter().map(|it| it.1).chain(anchored.iter().map(|it| it.1)).collect();
        let seed = broadcasted(converted(scale.unwrap_or(1.into()), loss.data_type()), &loss.dims());
        let gradients = backpropagate(&[(loss, seed)], &sources);
        for (&(name, tensor), gradient) in anchored.iter().zip(&gradients[weights.len()..]) {
            let gradient = gradient.unwrap_or_else(|| filled(&tensor.info(), 0.0));
            let unscaled = |scale| converted(times(widened(gradient), 1 / scale), gradient.data_type());
            ir::offer_name(scale.map_or(gradient, unscaled), name);
        }
        let reached = |((variable, weight), gradient): (_, Option<Tensor>)| {
            let mut trained = Trained { variable, weight, gradient: gradient? };
            trained.gradient = trained.record(|| widened(trained.gradient));
            Some(trained)
        };
        weights.into_iter().zip(gradients).filter_map(reached).collect()
    }

    fn update(&self, trained: Vec<Trained>, scale: Option<&Scale>) {
        let batches = self.options.accumulation_factor * self.replicas;
        let is_mean = batches > 1 && self.options.gradient_reduction == GradientReduction::Mean;
        // Whatever multiplies the gradients is gathered into one scalar, so that each is read once more at most.
        let share = is_mean.then(|| Tensor::from(1.0 / batches as f64).typed(Some(DataType::F64)));
        let mut factor = product(share, scale.map(|scale| 1 / converted(scale.value, DataType::F64)));
        let rows: Vec<_> = trained.iter().map(|it| it.record(|| self.rows(it))).collect();
        // Unless clipping or scaling reads it, this is pruned.
        let norm = joint_norm(&trained, &rows) * factor.unwrap_or(1.into());
        let is_finite = scale.map(|scale| {
            ir::output(names::LOSS_SCALE_METRIC, scale.value);
            scale.adapt(isfinite(norm));
            isfinite(norm)
        });
        let controls = Controls::declare(&self.optimizer, is_finite);
        if let Some(limit) = controls.clip_norm() {
            ir::output(names::GRADIENT_NORM_METRIC, converted(norm, DataType::F32));
            factor = product(factor, Some(minimum(limit / (norm + 1e-6), 1)));
        }
        let scaled = |gradient| factor.map_or(gradient, |factor| times(gradient, factor));
        for (it, rows) in trained.iter().zip(&rows) {
            it.record(|| {
                let rows = rows.as_ref().map(|(rows, sums)| (rows, scaled(*sums)));
                let gradient = Gradient { whole: scaled(it.gradient), rows };
                controls.apply(&it.variable.name, it.weight, gradient, self.options.master_weights);
            });
        }
    }

    /// The rows of a table that have a gradient, and that gradient, if it is worth keeping apart.
    fn rows(&self, trained: &Trained) -> Option<(Rows, Tensor)> {
        let is_wanted = self.optimizer.is_sparse(&trained.variable.name);
        Rows::of(trained.gradient, self.replicas)
            .filter(|(_, sums)| is_wanted || sums.dim(0) * 4 <= trained.gradient.dim(0))
    }
}

/// The sum of a weight's gradients since the last update, which starts again if this is an update.
fn accumulate(trained: &Trained, phase: Phase) -> Tensor {
    let earlier = state_of(&trained.variable.name, names::ACCUMULATED, trained.gradient.info());
    let total = earlier + trained.gradient;
    ir::assign(earlier, if phase == Phase::Update { 0.into() } else { total });
    total
}

/// The Euclidean norm of all the gradients together, as an `f64`.
fn joint_norm(trained: &[Trained], rows: &[Option<(Rows, Tensor)>]) -> Tensor {
    let squares = trained.iter().zip(rows).map(|(it, rows)| {
        let gradient = rows.as_ref().map_or(it.gradient, |(_, sums)| *sums);
        it.record(|| converted(sum(square(gradient)), DataType::F64))
    });
    sqrt(squares.fold(Tensor::from(0.0).typed(Some(DataType::F64)), |total, part| total + part))
}

fn times(x: Tensor, factor: Tensor) -> Tensor {
    x * converted(factor, x.data_type())
}

fn product(a: Option<Tensor>, b: Option<Tensor>) -> Option<Tensor> {
    a.into_iter().chain(b).reduce(|a, b| a * b)
}
