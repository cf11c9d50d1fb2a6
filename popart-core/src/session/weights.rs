//! Reading and writing a session's variables.

use std::sync::Arc;

use super::compile::declarations;
use super::{Arrays, Session, lock};
use crate::ir::{Dimension, Graph, Parameter, Settings, Values, Variable, VariableKind};
use crate::training::names;
use crate::types::{DataType, Result, TensorData, TensorInfo, bail, ensure, near_miss};

/// Lengths for open dimensions. Where both of a pair give the same variables, those don't depend on the inputs.
const PROBES: [[usize; 2]; 3] = [[1, 2], [32, 64], [224, 256]];

impl Session {
    /// Every weight and buffer, by name. The arrays are shared with the session until either changes them.
    pub fn read_weights(&mut self) -> Result<Arrays> {
        ensure!(
            self.discover_variables()?,
            "the weights' shapes depend on the inputs: run once, or give an InputShapeInfo"
        );
        self.read_variables(is_saved)
    }

    /// Replaces the weights and buffers of these names, and leaves the others. The next run uses them.
    ///
    /// If any name or shape is wrong, one error lists them all and nothing is written. Where the shapes depend on the
    /// inputs, the first run makes that check.
    pub fn write_weights(&mut self, weights: &Arrays) -> Result<()> {
        if self.store.slots.is_empty() && !lock(&self.shared.catalogue).is_settled {
            // Written first, they take the place of initial values that would only be thrown away.
            let earlier = self.store.early.clone();
            self.store.early.extend(weights);
            return self.discover_variables().map(drop).inspect_err(|_| self.store.early = earlier);
        }
        self.fill_store()?;
        let catalogue = lock(&self.shared.catalogue);
        check_weights(weights, &catalogue.variables)?;
        weights.iter().try_for_each(|(name, data)| self.store.set(catalogue.numbers[name.as_str()], data.clone()))
    }

    /// Replaces only the variables in [`updatable_named_buffers`](super::SessionOptions::updatable_named_buffers) by their
    /// arrays in `weights`. Nothing is compiled again.
    pub fn buffers_from_host(&mut self, weights: &Arrays) -> Result<()> {
        let names = &self.options().updatable_named_buffers;
        ensure!(!names.is_empty(), "buffers_from_host has nothing to upload: updatable_named_buffers is empty");
        self.write_weights(&names.iter().map(|name| Ok((name, weights.get(name)?))).collect::<Result<_>>()?)
    }

    /// Gives every `state` its initial value again.
    pub fn reset_state(&mut self) -> Result<()> {
        for number in 0..self.store.slots.len() {
            let variable = self.store.slots[number].variable.clone();
            if variable.kind == VariableKind::State {
                self.store.set(number, variable.initial_value(self.options().seed)?)?;
            }
        }
        Ok(())
    }

    /// A variable's value, unless it has only its initial one so far.
    pub(super) fn variable(&self, name: &str) -> Option<&TensorData> {
        self.number(name).map_or_else(|| self.store.early.find(name), |number| Some(&self.store.slots[number].data))
    }

    /// Writes a variable, which a later trace may declare. `data` must have its type and shape.
    pub(super) fn set_variable(&mut self, name: &str, data: TensorData) -> Result<()> {
        match self.number(name) {
            Some(number) => self.store.set(number, data)?,
            None => _ = self.store.early.insert(name, data),
        }
        Ok(())
    }

    fn number(&self, name: &str) -> Option<usize> {
        lock(&self.shared.catalogue).numbers.get(name).copied().filter(|&number| number < self.store.slots.len())
    }

    /// The model's own graph in evaluation mode, and the weights and buffers as they are now.
    pub(crate) fn evaluation_graph(&mut self, inputs: &[TensorInfo]) -> Result<(Graph, Values)> {
        self.discover_variables()?;
        let mut values = self.values(&[])?;
        let settings =
            Settings { training: Some(false), values: Some(Arc::new(values.clone())), ..Settings::default() };
        let graph = self.model().trace(&self.model().spread(inputs)?, settings)?;
        self.accept_variables(&declarations(&graph))?;
        graph.variables().filter(|(it, _)| !is_saved(it)).for_each(|(it, _)| _ = values.variables.remove(&it.name));
        Ok((graph, values))
    }

    pub(super) fn read_variables(&self, wanted: impl Fn(&Variable) -> bool) -> Result<Arrays> {
        let slots = self.store.slots.iter().enumerate().filter(|(_, slot)| wanted(&slot.variable));
        slots.map(|(number, slot)| Ok((&*slot.variable.name, self.store.get(number)?))).collect()
    }

    /// Makes sure that the model's variables exist, if their shapes can be known yet, and says whether they do.
    pub(super) fn discover_variables(&mut self) -> Result<bool> {
        if !lock(&self.shared.catalogue).is_settled {
            let Some(variables) = self.probe_variables()? else { return Ok(false) };
            self.accept_variables(&variables)?;
        }
        self.fill_store().map(|()| true)
    }

    fn probe_variables(&self) -> Result<Option<Vec<Arc<Variable>>>> {
        let values = self.values(&[])?;
        let trace = |inputs: &[Option<TensorInfo>]| {
            self.shared.trace(0, inputs, values.clone()).map(|graph| declarations(&graph))
        };
        if let Ok(inputs) = self.declared_inputs() {
            return Ok(trace(&inputs).ok());
        }
        let probe = |open: usize| {
            let length = |dimension: &Dimension| if let Dimension::Fixed(length) = dimension { *length } else { open };
            let guess = |it: &Parameter| {
                let shape: Vec<_> = it.shape.as_ref().map_or(vec![open; 2], |shape| shape.iter().map(length).collect());
                let given = self.shared.setup.input_shapes.0.get(&it.name).cloned();
                given.or(it
                    .data_type
                    .filter(|_| !it.is_optional)
                    .map(|data_type: DataType| TensorInfo::new(data_type, shape)))
            };
            trace(&self.model().parameters().iter().map(guess).collect::<Vec<_>>()).ok()
        };
        let Some((one, other)) = PROBES.into_iter().find_map(|[one, other]| probe(one).zip(probe(other))) else {
            return Ok(None);
        };
        // State may follow the batch, and is declared by the first run.
        let saved = |variables: Vec<Arc<Variable>>| variables.into_iter().filter(|it| is_saved(it)).collect::<Vec<_>>();
        let (one, other) = (saved(one), saved(other));
        let agree = one.iter().map(|it| (&it.name, &it.info)).eq(other.iter().map(|it| (&it.name, &it.info)));
        Ok(agree.then_some(one))
    }

    /// Adds a trace's variables to the catalogue, having checked what was written before any trace.
    pub(super) fn accept_variables(&mut self, variables: &[Arc<Variable>]) -> Result<()> {
        let mut catalogue = lock(&self.shared.catalogue);
        if !catalogue.is_settled {
            let weights = self.store.early.iter().filter(|(name, _)| !name.starts_with(names::RESERVED));
            check_weights(&weights.collect(), variables)?;
        }
        catalogue.declare(variables)
    }

    pub(super) fn fill_store(&mut self) -> Result<()> {
        let variables = lock(&self.shared.catalogue).variables.clone();
        self.store.fill(&variables, self.shared.setup.options.seed)
    }

    pub(super) fn check_updatable_buffers(&self) -> Result<()> {
        let catalogue = lock(&self.shared.catalogue);
        let names = || catalogue.variables.iter().filter(|variable| is_saved(variable)).map(|variable| &*variable.name);
        match self.options().updatable_named_buffers.iter().find(|name| !names().any(|other| other == *name)) {
            Some(name) => {
                bail!("updatable_named_buffers: the model has no weight or buffer '{name}'{}", near_miss(name, names()))
            }
            None => Ok(()),
        }
    }
}

fn is_saved(variable: &Variable) -> bool {
    matches!(variable.kind, VariableKind::Weight | VariableKind::Buffer)
}

/// Lists every one of `weights` that isn't among `variables` with its type and shape.
fn check_weights(weights: &Arrays, variables: &[Arc<Variable>]) -> Result<()> {
    let known: rustc_hash::FxHashMap<_, _> =
        variables.iter().filter(|it| is_saved(it)).map(|it| (&*it.name, &it.info)).collect();
    let fault = |(name, data): (&String, &TensorData)| match known.get(name.as_str()) {
        None => Some(format!("'{name}' is unexpected{}", near_miss(name, known.keys()))),
        Some(&info) if info != data.info() => Some(format!("'{name}' must be {info}, but is {}", data.info())),
        Some(_) => None,
    };
    let faults: Vec<_> = weights.iter().filter_map(fault).collect();
    ensure!(faults.is_empty(), "these weights don't suit the model:\n  {}", faults.join("\n  "));
    Ok(())
}
