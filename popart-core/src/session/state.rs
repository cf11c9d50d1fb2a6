//! Reading, writing and resetting a session's `state`.

use std::sync::Arc;

use super::{Arrays, Session};
use crate::ir::{Variable, VariableKind};
use crate::training::names;
use crate::types::{Result, TensorData, ensure, lock, near_miss};

impl Session {
    /// Every `state`, by name. The session shares the arrays until either changes them.
    ///
    /// One whose shape may depend on the inputs is there only once a run or [`write_state`](Self::write_state) has given it one.
    /// Of several replicas, it reads the first.
    pub fn read_state(&mut self) -> Result<Arrays> {
        self.discover_variables()?;
        self.read_variables(is_models_state)
    }

    /// Replaces each `state` of these names, for every replica in this process, and leaves the others. The next run goes on from them.
    ///
    /// If any name, type or shape is wrong, one error lists them all and nothing is written. A `state` that is new or has been
    /// [reset](Self::reset_state) takes any lengths, which the next run checks against its inputs.
    pub fn write_state(&mut self, state: &Arrays) -> Result<()> {
        self.borrowing(|this| this.replace_state(state))
    }

    fn replace_state(&mut self, state: &Arrays) -> Result<()> {
        let known = self.find_states(state)?;
        let faults: Vec<_> = state.iter().filter_map(|(name, data)| self.state_fault(name, data, &known)).collect();
        ensure!(faults.is_empty(), "this state doesn't suit the model:\n  {}", faults.join("\n  "));

        let copies = state.iter().map(|(name, data)| Ok((name, data.to_sparse()?))).collect::<Result<Vec<_>>>()?;
        let mut catalogue = lock(&self.shared.catalogue);
        catalogue.add(&Vec::from_iter(known.into_iter().filter(|it| state.contains(&it.name))))?;
        self.store.fill(&catalogue.variables)?;
        for (name, data) in copies {
            let number = catalogue.numbers[name.as_str()];
            self.store.set(number, data)?;
            self.store.slots[number].is_initial = false;
        }
        Ok(())
    }

    /// Gives every `state` its initial value again. The next run may give it another shape, as for a new batch size.
    pub fn reset_state(&mut self) -> Result<()> {
        self.reset_variables(|variable| variable.kind == VariableKind::State)
    }

    /// The model's states. Unless traces so far have declared all of those `wanted`, a new one looks for more.
    fn find_states(&mut self, wanted: &Arrays) -> Result<Vec<Arc<Variable>>> {
        self.discover_variables()?;
        let mut known = lock(&self.shared.catalogue).variables.clone();
        known.retain(|it| is_models_state(it));
        if !wanted.names().all(|name| known.iter().any(|it| *it.name == *name)) {
            match self.probe() {
                Ok([found, _]) => known.extend(found.into_iter().filter(|it| is_models_state(it))),
                Err(error) if known.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(known)
    }

    /// What keeps an array from being the value of the `state` of this name.
    fn state_fault(&self, name: &str, data: &TensorData, known: &[Arc<Variable>]) -> Option<String> {
        let Some(variable) = known.iter().find(|it| *it.name == *name) else {
            return Some(format!("'{name}' is unexpected{}", near_miss(name, known.iter().map(|it| &*it.name))));
        };
        let slot = self.number(name).map(|number| &self.store.slots[number]);
        let (info, given) = (slot.map_or(&variable.info, |slot| slot.data.info()), data.info());
        if (info.data_type(), info.rank()) != (given.data_type(), given.rank()) {
            return Some(format!("'{name}' must be {} of rank {}, but is {given}", info.data_type(), info.rank()));
        }
        let is_fixed = slot.is_some_and(|slot| !slot.is_initial);
        (is_fixed && info != given).then(|| format!("'{name}' must be {info} until `reset_state`, but is {given}"))
    }
}

/// Whether it is a `state` that the model declares, and not one of the session's own.
fn is_models_state(variable: &Variable) -> bool {
    variable.kind == VariableKind::State && !variable.name.starts_with(names::RESERVED)
}
