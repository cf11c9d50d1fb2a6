//! A program for one set of input shapes, linked to the session's variables.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::derived::Derived;
use super::store::Catalogue;
use crate::compile::Compiled;
use crate::ir::{TensorId, Variable};
use crate::program::{Action, BufferId, Request, Storage, Task};
use crate::types::{TensorData, Unpack};

/// A program, and what to lend it for each of its blocks.
#[derive(Clone)]
pub(super) struct Linked {
    pub compiled: Arc<Compiled>,
    /// The programs that run first, if shapes depend on values.
    pub stages: Vec<Stage>,
    /// What it asks of the host.
    pub requests: Vec<Request>,
    /// Each block with its input's position.
    pub inputs: Vec<(usize, usize)>,
    /// Each output's block.
    pub outputs: Vec<usize>,
    /// By rising number.
    pub variables: Vec<VariableUse>,
    pub states: Vec<(usize, Arc<Variable>)>,
    constants: Vec<(usize, BufferId)>,
    pub derived: Vec<DerivedUse>,
    /// How many variables the catalogue had when it was linked.
    pub declared: usize,
}

/// A program that ends in a guard, and a value of that.
#[derive(Clone)]
pub(super) struct Stage {
    pub program: Arc<Linked>,
    pub value: TensorData,
}

impl Stage {
    /// Whether a program, which may be for other shapes, computes the same from the same inputs.
    pub fn computes_as(&self, other: &Compiled) -> bool {
        self.program.positions == other.positions && self.program.executable.program == other.executable.program
    }
}

impl PartialEq for Stage {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.program, &other.program) && self.value == other.value
    }
}

/// The tensors of a trace that stages have given, each with the number of its stage.
pub(super) type StageResults = FxHashMap<TensorId, (usize, TensorData)>;

#[derive(Clone)]
pub(super) struct VariableUse {
    pub number: usize,
    pub block: usize,
    pub is_written: bool,
}

#[derive(Clone)]
pub(super) struct DerivedUse {
    pub derived: Arc<Derived>,
    pub block: usize,
    /// The variable that the program needs only in this form, and the way back to it.
    pub replaces: Option<(usize, Unpack)>,
}

impl Linked {
    /// `linked` has the program's derived buffers.
    pub fn new(compiled: Arc<Compiled>, catalogue: &Catalogue, linked: &FxHashMap<BufferId, Arc<Derived>>) -> Self {
        let Compiled { executable, positions, .. } = &*compiled;
        let program = &executable.program;
        let writes = || program.tasks.iter().flat_map(|task| &task.writes);
        let mut is_written = vec![false; program.buffers.len()];
        writes().for_each(|&id| is_written[executable.plan.owner(id).0] = true);
        let operands = program.tasks.iter().flat_map(|task| &task.reads).chain(writes());
        let used_as_they_are: FxHashSet<_> = operands
            .filter_map(|&id| match &program[executable.plan.owner(id)].storage {
                Storage::Variable { name, .. } => Some(catalogue.numbers[name]),
                _ => None,
            })
            .collect();
        let (mut inputs, mut outputs) = (Vec::new(), BTreeMap::new());
        let (mut variables, mut constants, mut derived) = (Vec::new(), Vec::new(), Vec::new());
        for (block, id) in executable.externals() {
            match &program[id].storage {
                Storage::Input(index) => inputs.push((block, positions[*index])),
                Storage::Output(index) => _ = outputs.insert(*index, block),
                Storage::Variable { name, .. } => {
                    variables.push(VariableUse {
                        number: catalogue.numbers[name],
                        block,
                        is_written: is_written[id.0],
                    });
                }
                Storage::Constant(_) => constants.push((block, id)),
                Storage::Derived(_) => {
                    let replaces = linked[&id].stands_for().filter(|(number, _)| !used_as_they_are.contains(number));
                    derived.push(DerivedUse { derived: linked[&id].clone(), block, replaces });
                }
                Storage::Temporary => {}
            }
        }
        let replaced: FxHashSet<_> = derived.iter().flat_map(|it| &it.replaces).map(|(number, _)| number).collect();
        variables.retain(|variable| !replaced.contains(&variable.number));
        variables.sort_unstable_by_key(|variable| variable.number);
        let states = catalogue.states_of(program);
        let request = |task: &Task| {
            if let Action::Host(request) = &task.action { Some(request.clone()) } else { None }
        };
        let (requests, declared) = (program.tasks.iter().filter_map(request).collect(), catalogue.variables.len());
        let outputs = outputs.into_values().collect();
        Self {
            compiled,
            stages: Vec::new(),
            requests,
            inputs,
            outputs,
            variables,
            states,
            constants,
            derived,
            declared,
        }
    }

    /// Each constant with its block.
    pub fn constants(&self) -> impl Iterator<Item = (usize, &TensorData)> {
        self.constants.iter().filter_map(|&(block, id)| match &self.executable.program[id].storage {
            Storage::Constant(data) => Some((block, data)),
            _ => None,
        })
    }

    /// The blocks of memory that it and its stages keep alive, each as its address and about its size.
    pub fn allocations(&self) -> FxHashMap<usize, usize> {
        /// What a task or a buffer takes with its kernel, its operands and its place in the plan.
        const BYTES_PER_ITEM: usize = 1024;
        let mut allocations = FxHashMap::default();
        for linked in self.stages.iter().map(|stage| &*stage.program).chain([self]) {
            let program = &linked.executable.program;
            let items = (1 + program.tasks.len() + program.buffers.len()) * BYTES_PER_ITEM;
            let profiler = linked.profiler.as_ref().map_or(0, |profiler| profiler.bytes());
            allocations.insert(std::ptr::from_ref(linked).addr(), items + profiler);
            let arrays = linked.constants().map(|(_, data)| data).chain(linked.stages.iter().map(|it| &it.value));
            allocations.extend(arrays.map(|data| (data.bytes().as_ptr().addr(), data.bytes().len())));
            allocations
                .extend(linked.derived.iter().map(|used| (Arc::as_ptr(&used.derived).addr(), used.derived.bytes())));
        }
        allocations
    }
}

impl Deref for Linked {
    type Target = Compiled;

    fn deref(&self) -> &Compiled {
        &self.compiled
    }
}
