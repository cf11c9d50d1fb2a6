//! The variables of a session, which outlive every program that uses them.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Arrays;
use super::fit::{Supply, is_saved};
use super::remote::Remote;
use super::sharing::Table;
use crate::ir::{Variable, VariableKind};
use crate::program::{Program, Storage};
use crate::types::{Error, Result, Stored, TensorData, TensorInfo, Unpack, ensure, lock};

/// The variables that traces have declared, numbered alike for a session and its forks.
#[derive(Default)]
pub(super) struct Catalogue {
    pub variables: Vec<Arc<Variable>>,
    pub numbers: FxHashMap<Arc<str>, usize>,
    /// Those that a program assigns, and those whose values have come from a checkpoint alone.
    pub changed: FxHashSet<Arc<str>>,
    /// Each `state` at each shape that a trace has given it. `variables` has the first.
    states: FxHashMap<(Arc<str>, TensorInfo), Arc<Variable>>,
    /// Whether a trace has been accepted, so that a name which isn't here is unknown.
    is_traced: bool,
}

impl Catalogue {
    /// The variables, if a trace has been accepted.
    pub fn declared(&self) -> Option<Vec<Arc<Variable>>> {
        self.is_traced.then(|| self.variables.clone())
    }

    /// Adds all of a trace's variables.
    pub fn declare(&mut self, variables: &[Arc<Variable>]) -> Result<()> {
        self.add(variables).map(|()| self.is_traced = true)
    }

    /// Adds some variables, unless one of them disagrees with an earlier trace.
    pub fn add(&mut self, variables: &[Arc<Variable>]) -> Result<()> {
        for variable in variables {
            let first = self.numbers.get(&variable.name).map(|&number| &self.variables[number]);
            let may_differ = |first: &Variable| [first.kind, variable.kind] == [VariableKind::State; 2];
            if let Some(first) =
                first.filter(|first| first.as_declared() != variable.as_declared() && !may_differ(first))
            {
                return Err(disagreement(first.as_declared().1, variable));
            }
        }
        let states = variables.iter().filter(|it| it.kind == VariableKind::State);
        self.states.extend(states.map(|it| ((it.name.clone(), it.info.clone()), it.clone())));
        for variable in variables {
            self.numbers.entry(variable.name.clone()).or_insert_with(|| {
                self.variables.push(variable.clone());
                self.variables.len() - 1
            });
        }
        Ok(())
    }

    /// Each `state` that a program uses, by its number and as that program's trace declared it.
    pub fn states_of(&self, program: &Program) -> Vec<(usize, Arc<Variable>)> {
        let states = program.buffers.iter().filter_map(|buffer| {
            let Storage::Variable { name, .. } = &buffer.storage else { return None };
            Some((self.numbers[name], self.states.get(&(name.clone(), buffer.info.clone()))?.clone()))
        });
        states.collect()
    }
}

/// The error for a variable that a trace declares differently from how the session `has` it.
fn disagreement(has: &TensorInfo, variable: &Variable) -> Error {
    let ((name, info), origin) = (variable.as_declared(), &variable.origin);
    Error::new(format!("'{name}' is {has} in this session, but these inputs make it {info}")).at(origin)
}

/// A variable and its value.
#[derive(Clone)]
pub(super) struct Slot {
    pub variable: Arc<Variable>,
    pub data: Stored,
    /// Whether a program has used it as it is, after which no packing takes its place.
    pub is_lent: bool,
    /// Whether it is a `state` that no run has used and the host hasn't written, which can still take any shape.
    pub is_initial: bool,
    /// The value that the host has written, until the other replicas have had it too.
    pub unshared: Option<TensorData>,
}

impl Slot {
    /// The value, for a program that uses it as it is.
    pub fn lend(&mut self) -> Result<&mut TensorData> {
        self.is_lent = true;
        self.data.plain()
    }

    /// Lets go of the value in favour of a packing of it, and has its initialiser do so too.
    pub fn replace_by(&mut self, packed: &TensorData, unpack: &Unpack) {
        if !self.is_lent && !matches!(self.data, Stored::Packed(..)) {
            let version = self.data.version();
            let packed = Stored::Packed(self.data.info().clone(), version, packed.clone(), unpack.clone());
            if let Some(mut first) = self.variable.init.data().filter(|first| first.version() == version) {
                *first = packed.clone();
            }
            self.data = packed;
        }
    }
}

/// The values of a catalogue's variables. Clones share each one until it is written.
#[derive(Clone, Default)]
pub(super) struct Store {
    pub slots: Vec<Slot>,
    /// What was written for variables that no trace has declared yet.
    pub early: Arrays,
    /// Where the weights in `early` came from, if they wait to be checked against a trace.
    pub unchecked: Option<Supply>,
    /// What initial values are made from.
    pub seed: u64,
    /// The initial weights that forks have made, which are shared until each fork has taken them.
    initial: Arc<Mutex<FxHashMap<Arc<str>, TensorData>>>,
    /// The shared weights, while the session borrows them. Between loans, their slots hold nothing.
    pub table: Option<Arc<Table>>,
    pub remote: Remote,
    /// Whose they are, if there are several replicas.
    pub replica: Option<usize>,
}

impl Store {
    pub fn new(seed: u64, replica: Option<usize>) -> Self {
        Self { seed, replica, ..Self::default() }
    }

    /// Gives a value to each of `variables` that has none: the one that is shared or was written early, or else its initial one.
    pub fn fill(&mut self, variables: &[Arc<Variable>]) -> Result<()> {
        let variables = &variables[self.slots.len().min(variables.len())..];
        if let Some(table) = self.table.as_ref().filter(|_| !variables.is_empty()) {
            variables.iter().filter(|it| is_saved(it)).try_for_each(|it| table.check(it))?;
            self.early.extend(table.early_values(variables)?);
        }
        for variable in variables {
            let (name, info) = (&variable.name, variable.whole());
            let shared = self.table.as_ref().filter(|_| is_saved(variable)).and_then(|table| table.entries.get(name));
            let (data, is_lent) = match (shared, self.early.find(name)) {
                (Some(entry), _) => (entry.data.clone(), entry.is_lent),
                (None, Some(early)) => (early.clone().into(), false),
                (None, None) => (self.initial_value(variable)?, false),
            };
            ensure!(data.info() == info, "'{name}' must be {info}, but was loaded as {}", data.info());
            self.early.remove(name);
            let (variable, number) = (variable.clone(), self.slots.len());
            let is_initial = variable.kind == VariableKind::State;
            let is_set = self.replica.is_some() || variable.init.home.is_some();
            self.slots.push(Slot { variable, data: data.clone(), is_lent, is_initial, unshared: None });
            if is_set {
                self.set(number, data.get()?)?;
            }
        }
        self.initial = Arc::default();
        Ok(())
    }

    /// A variable's first value, in the very bytes that other forks have it in.
    fn initial_value(&self, variable: &Variable) -> Result<Stored> {
        if let Some(data) = variable.init.data().filter(|data| data.info() == variable.whole()) {
            return Ok(data.clone());
        }
        if !is_saved(variable) {
            return variable.initial_value(self.seed).map(Stored::from);
        }
        Ok(match lock(&self.initial).entry(variable.name.clone()) {
            Entry::Occupied(made) => made.get().clone().into(),
            Entry::Vacant(room) => room.insert(variable.initial_value(self.seed)?).clone().into(),
        })
    }

    pub fn get(&self, number: usize) -> Result<TensorData> {
        match &self.slots[number].variable.init.home {
            Some((buffer, entry)) => self.remote.read(buffer, *entry),
            None => self.slots[number].data.get(),
        }
    }

    /// `data` must have the variable's [`whole`](Variable::whole) type and shape, unless that is a `state`.
    pub fn set(&mut self, number: usize, data: TensorData) -> Result<()> {
        let slot = &mut self.slots[number];
        slot.unshared = self.replica.map(|_| data.clone());
        let data = slot.variable.part_for(self.replica.unwrap_or(0), data)?;
        if let Some((buffer, entry)) = &slot.variable.init.home {
            self.remote.write(buffer, *entry, data.clone())?;
        }
        slot.data = data.into();
        Ok(())
    }

    /// Gives a variable its initial value again.
    pub fn reset(&mut self, number: usize) -> Result<()> {
        self.set(number, self.slots[number].variable.initial_value(self.seed)?)?;
        self.slots[number].is_initial = self.slots[number].variable.kind == VariableKind::State;
        Ok(())
    }

    /// Gives the [states of a program](Catalogue::states_of) the shapes that it needs, which they keep until they are reset.
    pub fn claim_states(&mut self, states: &[(usize, Arc<Variable>)]) -> Result<()> {
        let differs = |slot: &Slot, variable: &Variable| *slot.data.info() != variable.info;
        let mut slots = states.iter().map(|(number, variable)| (&self.slots[*number], variable));
        if let Some((slot, variable)) = slots.find(|(slot, variable)| !slot.is_initial && differs(slot, variable)) {
            return Err(disagreement(slot.data.info(), variable).note("`reset_state` lets a `state` take a new shape"));
        }
        for (number, variable) in states {
            let slot = &mut self.slots[*number];
            if differs(slot, variable) {
                slot.data = variable.initial_value(self.seed)?.into();
            }
            if slot.variable.info != variable.info {
                slot.variable = variable.clone();
            }
            slot.is_initial = false;
        }
        Ok(())
    }

    /// Takes over what the host has written to another replica's slot.
    pub fn adopt(&mut self, number: usize, written: &Slot, data: TensorData) -> Result<()> {
        self.slots.extend((number == self.slots.len()).then(|| written.clone()));
        self.set(number, data)?;
        let slot = &mut self.slots[number];
        (slot.variable, slot.is_initial, slot.unshared) = (written.variable.clone(), written.is_initial, None);
        Ok(())
    }
}
