//! A session's model by layer.

use std::slice;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::linked::{Linked, Stage};
use super::{InferenceSession, Session, TrainingSession};
use crate::ir::{Graph, TensorId, Variable, VariableKind};
use crate::profile::ModelSummary;
use crate::trace::{Dimension, Evaluation, Evaluator, Settings, TensorSpec, with_evaluator};
use crate::types::{Result, TensorData, TensorInfo, bail, ensure};

const OTHER_VALUES: &str = "the model no longer asks for the values that its last run found";

impl InferenceSession {
    /// The model by layer: output shapes, weights and multiply-adds. Nothing is compiled or run.
    ///
    /// It is for the inputs of the last run. Before one, it is for the shapes that the model or its
    /// [`InputShapeInfo`](crate::compile::InputShapeInfo) gives, with 1 for each length that they leave open.
    ///
    /// The frozen weights are those that no optimiser trains unasked: quantised ones, those under adapters, and a file's
    /// masks and tables.
    pub fn summary(&mut self) -> Result<ModelSummary> {
        let (graph, training) = self.borrowing(|session| session.own_graph())?;
        let trains =
            |weight: &Variable| weight.info.data_type().is_float() && !weight.init.is_frozen && !weight.init.is_base;
        ModelSummary::new(self.model().name(), &graph, training, &trains)
    }
}

impl TrainingSession {
    /// As [`InferenceSession::summary`]. The frozen weights are those that its optimiser doesn't train.
    pub fn summary(&mut self) -> Result<ModelSummary> {
        let (graph, training) = self.borrowing(|session| session.own_graph())?;
        let weights = Vec::from_iter(graph.variables().map(|it| it.0).filter(|it| it.kind == VariableKind::Weight));
        let trained: FxHashSet<_> = self.trainer.optimizer.choose(&weights).iter().map(|it| it.name.clone()).collect();
        let trains = |weight: &Variable| trained.contains(&weight.name);
        ModelSummary::new(self.model().name(), &graph, training, &trains)
    }
}

impl Session {
    /// The model's graph as it is written, whatever the device, and the mode that it was traced in.
    fn own_graph(&self) -> Result<(Graph, bool)> {
        let (compiler, latest) = (&self.shared.compiler, self.recent.first());
        let training = compiler.entries[latest.map_or(0, |it| it.variant.entry)].training;
        let trace = |inputs: &[_], settings| {
            let settings = Settings { training: Some(training), values: Some(Arc::new(self.values())), ..settings };
            self.model().trace(inputs, compiler.quantizing(inputs, settings))
        };
        let graph = match latest {
            Some(linked) => {
                // Without names, a file's equal nodes are one and ask for one value. The run may have been traced either way.
                let again = |omits_names| {
                    let settings = Settings { omits_names, evaluation: Evaluation::Staged, ..Settings::default() };
                    with_values_of(linked, || trace(&linked.input_infos, settings))
                };
                again(false).or_else(|_| again(true))
            }
            None => {
                let inputs = self.model().inputs().iter().map(|spec| self.assumed_input(spec));
                let inputs = inputs.collect::<Result<Vec<_>>>()?;
                trace(&inputs, Settings::default()).map_err(|error| match self.setup().declared_inputs() {
                    Ok(_) => error,
                    Err(_) => error.note("with 1 for each open length; run the model first, or give an InputShapeInfo"),
                })
            }
        };
        Ok((graph?, training))
    }

    fn assumed_input(&self, spec: &TensorSpec) -> Result<Option<TensorInfo>> {
        let length = |dimension: &Dimension| if let Dimension::Fixed(length) = dimension { *length } else { 1 };
        match (self.setup().input_shapes.0.get(&spec.name), spec.data_type, &spec.shape) {
            (Some(info), ..) => Ok(Some(info.clone())),
            _ if spec.is_optional => Ok(None),
            (_, Some(data_type), Some(shape)) => {
                let lengths = spec.is_sequence.then_some(1).into_iter().chain(shape.iter().map(length));
                Ok(Some(TensorInfo::new(data_type, Vec::from_iter(lengths))))
            }
            _ => {
                bail!("input '{}' is {spec}, so run the model first, or give its shape in an InputShapeInfo", spec.name)
            }
        }
    }
}

/// Traces with the values that decided a program's shapes.
fn with_values_of(linked: &Linked, trace: impl FnOnce() -> Result<Graph>) -> Result<Graph> {
    let mut values = StageValues(linked.stages.iter());
    let graph = with_evaluator(&mut values, trace)?;
    ensure!(values.0.next().is_none(), "{OTHER_VALUES}");
    Ok(graph)
}

struct StageValues<'a>(slice::Iter<'a, Stage>);

impl Evaluator for StageValues<'_> {
    fn value(&mut self, graph: &Graph, tensor: TensorId) -> Result<TensorData> {
        match self.0.next() {
            Some(Stage { value, .. }) if value.info() == graph.info(tensor) => Ok(value.clone()),
            _ => bail!("{OTHER_VALUES}"),
        }
    }
}
