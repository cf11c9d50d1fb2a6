//! Checking gradients against finite differences.

mod differences;
mod function;

use std::fmt;
use std::sync::Arc;

use crate::devices::Device;
use crate::ir::{self, Graph, Tensors};
use crate::session::{Arrays, Inputs, owned_inputs};
use crate::trace::{self, Model, Settings, Values};
use crate::types::{Result, TensorData, ensure};
use function::Function;

/// Compares the gradients that popart derives with finite differences.
///
/// It checks every float input and every weight against a random combination of the float outputs, in training mode. The
/// gradients are computed as training would. The differences are taken in `f64` whatever the model's types, unless it has
/// an op that can't run in that. Of a tensor with more than 32 elements, 32 are checked, and one direction through all.
/// Where there is a corner, as for `relu` at zero, any slope between those of its two sides passes.
#[must_use]
pub struct GradientCheck<'a> {
    subject: Subject<'a>,
    device: Device,
    weights: Arrays,
    tolerance: Option<f64>,
}

enum Subject<'a> {
    Model(Model),
    Closure(Box<dyn Fn(Vec<ir::Tensor>) -> Result<Vec<ir::Tensor>> + 'a>),
}

impl<'a> GradientCheck<'a> {
    /// A check of a model.
    pub fn new(model: impl Into<Model>) -> Self {
        Self::of(Subject::Model(model.into()))
    }

    /// A check of graph code that takes and gives a tensor, or a tuple, an array or a `Vec` of them.
    pub fn from_fn<I: Tensors, O: Tensors>(function: impl Fn(I) -> O + 'a) -> Self {
        Self::of(Subject::Closure(Box::new(move |inputs| {
            let (given, taken) = (inputs.len(), I::from_list(inputs.clone()).into_list().len());
            ensure!(given == taken, "the function takes {taken} inputs, but was given {given}");
            Ok(function(I::from_list(inputs)).into_list())
        })))
    }

    fn of(subject: Subject<'a>) -> Self {
        Self { subject, device: Device::cpu().with_threads(1), weights: Arrays::new(), tolerance: None }
    }

    /// Computes the gradients on this device, and not on the CPU.
    pub fn device(self, device: &Device) -> Self {
        Self { device: device.clone(), ..self }
    }

    /// Checks at these weights and buffers, and not at their initial values.
    pub fn weights(self, weights: &Arrays) -> Self {
        Self { weights: weights.clone(), ..self }
    }

    /// Sets the relative error that is allowed. By default it follows the narrowest float in the model: 1e-6 for `f64`,
    /// 1e-3 for `f32`, and 5e-2 for `f16` and `bf16`.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Checks at these inputs. The error names the first element whose gradient is wrong, and gives both values.
    pub fn run(&self, inputs: impl Inputs) -> Result<()> {
        ensure!(self.tolerance.is_none_or(|tolerance| tolerance >= 0.0), "a tolerance is a number from 0 up");
        let (graph, values) = self.trace(owned_inputs(&inputs)?)?;
        differences::compare(&Function::new(&graph, &values)?, &self.device, self.tolerance)
    }

    fn trace(&self, inputs: Vec<Option<TensorData>>) -> Result<(Graph, Arc<Values>)> {
        let names: Vec<Arc<str>> = match &self.subject {
            Subject::Model(model) => {
                model.positions(inputs.len())?.map(|at| model.inputs()[at].name.as_str().into()).collect()
            }
            Subject::Closure(_) => (0..inputs.len()).map(|index| format!("input {index}").into()).collect(),
        };
        let given: Vec<_> = names.into_iter().zip(inputs).filter_map(|(name, data)| Some((name, data?))).collect();
        let variables = self.weights.iter().map(|(name, data)| (name.as_str().into(), data.clone().into())).collect();
        let values = Arc::new(Values { inputs: given.iter().cloned().collect(), variables, ..Values::default() });
        let settings = Settings { training: Some(true), values: Some(values.clone()), ..Settings::default() };
        let graph = match &self.subject {
            Subject::Model(model) => {
                let info = |name: &str| values.inputs.get(name).map(|data| data.info().clone());
                model.trace(&Vec::from_iter(model.inputs().iter().map(|it| info(&it.name))), settings)
            }
            Subject::Closure(function) => trace::trace(settings, || {
                let outputs =
                    function(given.iter().map(|(name, data)| trace::input(name, data.info().clone())).collect());
                trace::or_fail(outputs).into_iter().flatten().for_each(|tensor| trace::output("", tensor));
            }),
        };
        Ok((graph?, values))
    }
}

impl fmt::Debug for GradientCheck<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GradientCheck")
            .field("device", &self.device)
            .field("tolerance", &self.tolerance)
            .finish_non_exhaustive()
    }
}
