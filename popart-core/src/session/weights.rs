//! Reading and writing a session's variables and remote buffers.

use std::sync::Arc;

use super::fit::{Supply, is_saved};
use super::quantized::{restore_floats, weights_of};
use super::random::Stream;
use super::store::Store;
use super::{Arrays, Session};
use crate::ir::{Graph, Parts, RANDOM_KEY, Variable, first_random_key};
use crate::trace::{Dimension, Model, Settings, TensorSpec, Values};
use crate::training::names;
use crate::types::{DataType, RemoteBuffer, Result, Stored, TensorData, TensorInfo, bail, ensure, lock, near_miss};

/// What to do if the variables can't be found without a run.
pub(super) const ADVICE: &str = "run once, or give an InputShapeInfo";
/// Lengths for open dimensions. Where both of a pair give the same variables, those don't depend on the inputs.
const PROBES: [[usize; 2]; 3] = [[1, 2], [32, 64], [224, 256]];

impl Session {
    /// Every weight and buffer, by name. Unless it keeps them packed, the session shares the arrays until either changes them.
    ///
    /// A quantised weight comes as the floats that it stands for. One that is [`per_group`](crate::ir::Init::per_group) has a
    /// first axis for the groups, and under MPI all ranks must then call this.
    pub fn read_weights(&mut self) -> Result<Arrays> {
        self.stored_weights().and_then(|weights| self.in_floats(weights))
    }

    /// The same as this replica holds them.
    pub(super) fn own_weights(&mut self) -> Result<Arrays> {
        let own = self.borrowing(|this| {
            this.require_variables()?;
            this.read_slots(is_saved, |number| this.store.get(number))
        });
        self.in_floats(own?)
    }

    fn in_floats(&self, mut weights: Arrays) -> Result<Arrays> {
        let variables = lock(&self.shared.catalogue).variables.clone();
        weights_of(&variables).values().try_for_each(|weight| restore_floats(&mut weights, weight))?;
        Ok(weights)
    }

    /// The same as files hold them, with the codes and scales of those that are quantised.
    pub(super) fn stored_weights(&mut self) -> Result<Arrays> {
        self.borrowing(|this| this.require_variables().and_then(|()| this.read_variables(is_saved)))
    }

    /// Makes sure that the model's variables exist, or says why they can't yet.
    pub(super) fn require_variables(&mut self) -> Result<()> {
        self.borrowing(|this| if this.discover_variables()? { Ok(()) } else { this.probe_variables().map(drop) })
    }

    /// Replaces the weights and buffers of these names, and leaves the others. The next run uses them.
    ///
    /// If any name or shape is wrong, one error lists them all and nothing is written. Where the shapes depend on the
    /// inputs, the first run makes that check.
    pub fn write_weights(&mut self, weights: &Arrays) -> Result<()> {
        self.install(weights.clone(), Supply::partial())
    }

    /// Writes all of `weights` or none. If their shapes can't be known yet, they wait for the first trace.
    pub(super) fn install(&mut self, weights: Arrays, supply: Supply) -> Result<()> {
        if self.discover_declarations()? {
            let variables = lock(&self.shared.catalogue).variables.clone();
            let weights = supply.fit(weights, &variables)?;
            return match self.sharing {
                Some(_) => self.write_shared(|table| table.write(&weights, &variables)),
                None => weights.into_iter().try_for_each(|(name, data)| self.set_variable(&name, data)),
            };
        }
        ensure!(supply.faults.is_empty(), "{}", supply.refusal(&supply.faults));
        self.write_shared(|table| table.write_early(&weights, supply.file.clone()))?;
        let Store { early, unchecked, .. } = &mut self.store;
        early.retain(|name| name.starts_with(names::RESERVED) || supply.may_lack(name));
        early.extend(weights);
        // What is written over a file's weights doesn't excuse the file.
        *unchecked = unchecked.take().filter(|_| supply.file.is_none()).or(Some(supply));
        Ok(())
    }

    /// Replaces only the variables in [`updatable_named_buffers`](crate::compile::SessionOptions::updatable_named_buffers) by their
    /// arrays in `weights`. Nothing is compiled again.
    pub fn buffers_from_host(&mut self, weights: &Arrays) -> Result<()> {
        let names = &self.options().updatable_named_buffers;
        ensure!(!names.is_empty(), "buffers_from_host has nothing to upload: updatable_named_buffers is empty");
        self.write_weights(&names.iter().map(|name| Ok((name, weights.get(name)?))).collect::<Result<_>>()?)
    }

    pub(super) fn reset_variables(&mut self, wanted: impl Fn(&Variable) -> bool) -> Result<()> {
        for number in 0..self.store.slots.len() {
            if wanted(&self.store.slots[number].variable) {
                self.store.reset(number)?;
            }
        }
        Ok(())
    }

    /// A variable's value, unless it has only its initial one so far.
    pub(super) fn variable(&self, name: &str) -> Option<TensorData> {
        self.number(name)
            .map_or_else(|| self.store.early.find(name).cloned(), |at| self.store.slots[at].data.get().ok())
    }

    /// Writes a variable, which a later trace may declare. `data` must have its type and shape.
    pub(super) fn set_variable(&mut self, name: &str, data: TensorData) -> Result<()> {
        match self.number(name) {
            Some(number) => self.store.set(number, data)?,
            None => _ = self.store.early.insert(name, data),
        }
        Ok(())
    }

    /// The type and shape that a variable has for the host, unless it has only its initial value so far.
    pub(super) fn variable_info(&self, name: &str) -> Option<&TensorInfo> {
        let declared = self.number(name).map(|number| self.store.slots[number].variable.whole());
        declared.or_else(|| self.store.early.find(name).map(TensorData::info))
    }

    pub(super) fn number(&self, name: &str) -> Option<usize> {
        lock(&self.shared.catalogue).numbers.get(name).copied().filter(|&number| number < self.store.slots.len())
    }

    /// A model's own graph in evaluation mode, and the weights and buffers as they are now.
    ///
    /// The graph has its quantised weights as floats. Their codes and scales come last.
    pub(crate) fn evaluation_graph(
        &mut self,
        model: &Model,
        inputs: &[TensorInfo],
    ) -> Result<(Graph, Values, Vec<Parts>)> {
        self.borrowing(|this| this.trace_for_evaluation(model, inputs))
    }

    fn trace_for_evaluation(&mut self, model: &Model, inputs: &[TensorInfo]) -> Result<(Graph, Values, Vec<Parts>)> {
        self.discover_variables()?;
        let settings =
            |values| Settings { training: Some(false), values: Some(Arc::new(values)), ..Settings::default() };
        let inputs = model.spread(inputs)?;
        let mut graph = model.trace(&inputs, self.shared.compiler.quantizing(&inputs, settings(self.values())))?;
        let variables = graph.declarations();
        self.accept_variables(&variables)?;
        let mut values = self.values();
        variables.iter().filter(|it| !is_saved(it)).for_each(|it| _ = values.variables.remove(&it.name));

        let (parts, mut quantized) =
            (Vec::from_iter(variables.iter().filter(|it| it.init.part_of.is_some())), Vec::new());
        for [codes, scales] in parts.as_chunks().0 {
            let Some(weight) = codes.init.part_of.as_deref().cloned() else { continue };
            let (weight, parts): Parts =
                quantized.push_mut((weight, [values.variable(codes)?, values.variable(scales)?])).clone();
            values
                .variables
                .insert(weight.name.clone(), Stored::computed(weight.info.clone(), move || weight.dequantize(&parts)));
        }
        if !quantized.is_empty() {
            graph = model.trace(&inputs, settings(values.clone()))?;
        }
        Ok((graph, values, quantized))
    }

    pub(super) fn read_variables(&mut self, wanted: impl Fn(&Variable) -> bool) -> Result<Arrays> {
        self.settle_writes(&wanted)?;
        self.read_slots(wanted, |number| self.whole_value(number))
    }

    fn read_slots(
        &self,
        wanted: impl Fn(&Variable) -> bool,
        read: impl Fn(usize) -> Result<TensorData>,
    ) -> Result<Arrays> {
        let slots = self.store.slots.iter().enumerate().filter(|(_, slot)| wanted(&slot.variable));
        slots.map(|(number, slot)| Ok((&*slot.variable.name, read(number)?))).collect()
    }

    /// Makes sure that the model's variables exist, if their shapes can be known yet, and says whether they do.
    pub(super) fn discover_variables(&mut self) -> Result<bool> {
        self.borrowing(|this| if this.discover_declarations()? { this.fill_store().map(|()| true) } else { Ok(false) })
    }

    /// The same for their declarations alone, which spares making initial values that are about to be replaced.
    pub(super) fn discover_declarations(&mut self) -> Result<bool> {
        let variables = lock(&self.shared.catalogue).declared();
        self.borrowing(|this| match variables {
            Some(variables) => this.check_early_weights(&variables).map(|()| true),
            None => this.probe_variables().map_or(Ok(false), |found| this.accept_variables(&found).map(|()| true)),
        })
    }

    /// The variables that the model has whatever its inputs, or why a run must come first.
    fn probe_variables(&self) -> Result<Vec<Arc<Variable>>> {
        if self.setup().declared_inputs().is_ok() {
            return self.probe().map(|[variables, _]| variables);
        }
        // State may follow the batch, and is declared by the first run.
        let [one, other] = self.probe()?.map(|all| Vec::from_iter(all.into_iter().filter(|it| is_saved(it))));
        let agree = one.iter().map(|it| it.as_declared()).eq(other.iter().map(|it| it.as_declared()));
        ensure!(agree, "the weights' shapes depend on the inputs: {ADVICE}");
        Ok(one)
    }

    /// The variables that the model has for two sets of inputs, which are made up as far as they aren't declared.
    pub(super) fn probe(&self) -> Result<[Vec<Arc<Variable>>; 2]> {
        let values = self.values();
        let trace = |inputs: &[Option<TensorInfo>]| self.shared.compiler.declarations(inputs, values.clone());
        if let Ok(inputs) = self.setup().declared_inputs() {
            return trace(&inputs).map(|variables| [variables.clone(), variables]);
        }
        let probe = |open: usize| {
            let length = |dimension: &Dimension| if let Dimension::Fixed(length) = dimension { *length } else { open };
            let guess = |it: &TensorSpec| {
                let shape: Vec<_> = it.shape.as_ref().map_or(vec![open; 2], |shape| shape.iter().map(length).collect());
                let given = self.setup().input_shapes.0.get(&it.name).cloned();
                let data_type = it.data_type.filter(|_| !it.is_optional);
                given.or(data_type.map(|data_type: DataType| TensorInfo::new(data_type, shape)))
            };
            trace(&self.model().inputs().iter().map(guess).collect::<Vec<_>>())
        };
        let pair = |[one, other]: [usize; 2]| Result::<_>::Ok([probe(one)?, probe(other)?]);
        let [first, others @ ..] = PROBES;
        pair(first).or_else(|error| {
            let failed = error.note(format_args!("on inputs that were made up to find the weights; {ADVICE}"));
            others.into_iter().find_map(|lengths| pair(lengths).ok()).ok_or(failed)
        })
    }

    /// Adds a trace's variables to the catalogue, having checked what was written before any trace.
    pub(super) fn accept_variables(&mut self, variables: &[Arc<Variable>]) -> Result<()> {
        self.check_early_weights(variables)?;
        if let Some(table) = &self.store.table {
            variables.iter().filter(|it| is_saved(it)).try_for_each(|it| table.check(it))?;
        }
        lock(&self.shared.catalogue).declare(variables)
    }

    fn check_early_weights(&mut self, variables: &[Arc<Variable>]) -> Result<()> {
        let Store { early, unchecked: Some(supply), .. } = &mut self.store else { return Ok(()) };
        let weights = early.iter().filter(|(name, _)| !name.starts_with(names::RESERVED)).collect();
        let fitted = supply.fit(weights, variables)?;
        early.retain(|name| name.starts_with(names::RESERVED));
        early.extend(fitted);
        self.store.unchecked = None;
        Ok(())
    }

    pub(super) fn fill_store(&mut self) -> Result<()> {
        let variables = lock(&self.shared.catalogue).variables.clone();
        self.check_early_weights(&variables)?;
        if let Some(table) = self.store.table.as_ref().filter(|_| !self.shared.compiler.entries[0].training) {
            table.check_names(&variables)?;
        }
        self.store.fill(&variables)
    }

    pub(super) fn check_updatable_buffers(&self) -> Result<()> {
        let catalogue = lock(&self.shared.catalogue);
        let names = || catalogue.variables.iter().filter(|it| is_saved(it)).map(|it| &**it.as_declared().0);
        match self.options().updatable_named_buffers.iter().find(|name| !names().any(|other| other == *name)) {
            Some(name) => {
                bail!("updatable_named_buffers: the model has no weight or buffer '{name}'{}", near_miss(name, names()))
            }
            None => Ok(()),
        }
    }

    /// Starts the random numbers again, as those of a new session that has this [`seed`](crate::compile::SessionOptions::seed).
    /// Forks that are made from now on follow from it too. Weights stay as they are, and nothing is compiled again.
    pub fn set_random_seed(&mut self, seed: u64) -> Result<()> {
        self.random = Stream::new(seed);
        self.set_variable(RANDOM_KEY, first_random_key(seed)?)
    }

    /// An entry of a remote buffer, which is that of the first replica in this process.
    pub fn read_remote(&mut self, buffer: &RemoteBuffer, entry: usize) -> Result<TensorData> {
        self.discover_variables()?;
        self.store.remote.read(buffer, buffer.entry(entry as i128)?)
    }

    /// Replaces an entry of a remote buffer, for every replica in this process.
    pub fn write_remote(&mut self, buffer: &RemoteBuffer, entry: usize, array: impl Into<TensorData>) -> Result<()> {
        let data = array.into();
        self.options().replicas.local().try_for_each(|number| self.replica(number)?.write_remote(buffer, entry, &data))
    }

    pub(super) fn write_own_remote(&mut self, buffer: &RemoteBuffer, entry: usize, data: TensorData) -> Result<()> {
        buffer.check(data.info())?;
        self.store.remote.write(buffer, buffer.entry(entry as i128)?, data)
    }
}
