//! The variables of a session, which outlive every program that uses them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;

use super::Arrays;
use super::remote::Remote;
use crate::ir::Variable;
use crate::types::{Error, Result, TensorData};

/// The variables that traces have declared, numbered alike for a session and its forks.
#[derive(Default)]
pub(super) struct Catalogue {
    pub variables: Vec<Arc<Variable>>,
    pub numbers: FxHashMap<Arc<str>, usize>,
    /// Whether a trace has been accepted, so that a name which isn't here is unknown.
    pub is_settled: bool,
}

impl Catalogue {
    /// Adds a trace's variables, unless one of them disagrees with an earlier trace.
    pub fn declare(&mut self, variables: &[Arc<Variable>]) -> Result<()> {
        for variable in variables {
            let Variable { name, info, origin, .. } = &**variable;
            if let Some(first) =
                self.numbers.get(name).map(|&number| &self.variables[number].info).filter(|first| *first != info)
            {
                return Err(Error::new(format!(
                    "'{name}' is {first} in this session, but these inputs make it {info}"
                ))
                .at(origin));
            }
        }
        for variable in variables {
            self.numbers.entry(variable.name.clone()).or_insert_with(|| {
                self.variables.push(variable.clone());
                self.variables.len() - 1
            });
        }
        self.is_settled = true;
        Ok(())
    }
}

/// A variable and its value.
#[derive(Clone)]
pub(super) struct Slot {
    pub variable: Arc<Variable>,
    pub data: TensorData,
    /// Changes with the value, to a number that no other value has had.
    pub version: u64,
}

pub(super) fn new_version() -> u64 {
    static VERSIONS: AtomicU64 = AtomicU64::new(0);
    VERSIONS.fetch_add(1, Ordering::Relaxed)
}

/// The values of a catalogue's variables. Clones share each one until it is written.
#[derive(Clone, Default)]
pub(super) struct Store {
    pub slots: Vec<Slot>,
    /// What was written for variables that no trace has declared yet.
    pub early: Arrays,
    pub remote: Remote,
}

impl Store {
    /// Gives a value to each of `variables` that has none: the one that was written early, or else its initial one.
    pub fn fill(&mut self, variables: &[Arc<Variable>], seed: u64) -> Result<()> {
        for variable in &variables[self.slots.len().min(variables.len())..] {
            let data = match self.early.remove(&variable.name).filter(|data| *data.info() == variable.info) {
                Some(data) => data,
                None => variable.initial_value(seed)?,
            };
            self.slots.push(Slot { variable: variable.clone(), data: data.clone(), version: 0 });
            self.set(self.slots.len() - 1, data)?;
        }
        Ok(())
    }

    pub fn get(&self, number: usize) -> Result<TensorData> {
        match &self.slots[number].variable.init.home {
            Some((buffer, entry)) => self.remote.read(buffer, *entry),
            None => Ok(self.slots[number].data.clone()),
        }
    }

    /// `data` must have the variable's type and shape.
    pub fn set(&mut self, number: usize, data: TensorData) -> Result<()> {
        let slot = &mut self.slots[number];
        if let Some((buffer, entry)) = &slot.variable.init.home {
            self.remote.write(buffer, *entry, data.clone())?;
        }
        (slot.data, slot.version) = (data, new_version());
        Ok(())
    }
}
