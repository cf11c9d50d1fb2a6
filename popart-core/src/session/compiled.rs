//! A program for one set of input shapes, linked to the session's variables.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::derived::{Derivations, Derived};
use super::guards::Heads;
use super::store::Catalogue;
use super::{Variant, compile::Stages};
use crate::devices::ipu::Profile;
use crate::ir::{Graph, TensorId};
use crate::program::{Action, Executable, Request, Storage};
use crate::types::{TensorData, TensorInfo, Unpack};

/// A program, and what to lend it for each of its blocks.
pub(super) struct Compiled {
    pub variant: Variant,
    /// One for each of the model's parameters.
    pub input_infos: Vec<Option<TensorInfo>>,
    pub output_names: Vec<Arc<str>>,
    pub output_infos: Vec<TensorInfo>,
    /// The outputs from this one on are anchors.
    first_anchor: usize,
    /// The model's graph, if its trace relied on values.
    pub guarded: Option<Graph>,
    /// If that has been cut, the programs that run first, and the tensors that this one takes after its parameters.
    pub heads: Heads,
    pub carried: Vec<TensorId>,
    pub executable: Executable,
    /// Of one batch, on the IPU model.
    pub profile: Option<Profile>,
    /// What it asks of the host.
    pub requests: Vec<Request>,
    /// Each block with its parameter's position.
    pub inputs: Vec<(usize, usize)>,
    /// Each output's block.
    pub outputs: Vec<usize>,
    /// By rising number.
    pub variables: Vec<VariableUse>,
    pub constants: Vec<(usize, TensorData)>,
    pub derived: Vec<DerivedUse>,
    /// How many variables the catalogue had when it was linked.
    pub declared: usize,
}

pub(super) struct VariableUse {
    pub number: usize,
    pub block: usize,
    pub is_written: bool,
}

pub(super) struct DerivedUse {
    pub derived: Arc<Derived>,
    pub block: usize,
    /// The variable that the program needs only in this form, and the way back to it.
    pub replaces: Option<(usize, Unpack)>,
}

impl Compiled {
    pub fn link(stages: Stages, catalogue: &Catalogue, derivations: &mut Derivations) -> Self {
        let Stages {
            variant,
            input_infos,
            positions,
            carried,
            output_names,
            output_infos,
            first_anchor,
            guarded,
            executable,
            profile,
            ..
        } = stages;
        let program = &executable.program;
        let linked = derivations.link(program, catalogue);
        let written: FxHashSet<_> =
            program.tasks.iter().flat_map(|task| &task.writes).map(|&id| executable.plan.owner(id)).collect();
        let operands = program.tasks.iter().flat_map(|task| task.reads.iter().chain(&task.writes));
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
                        is_written: written.contains(&id),
                    });
                }
                Storage::Constant(data) => constants.push((block, data.clone())),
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
        let request = |task: &crate::program::Task| {
            if let Action::Host(request) = &task.action { Some(request.clone()) } else { None }
        };
        let (requests, declared) = (program.tasks.iter().filter_map(request).collect(), catalogue.variables.len());
        Self {
            variant,
            input_infos,
            output_names,
            output_infos,
            first_anchor,
            guarded,
            heads: Heads::new(),
            carried,
            executable,
            profile,
            requests,
            inputs,
            outputs: outputs.into_values().collect(),
            variables,
            constants,
            derived,
            declared,
        }
    }

    /// The outputs that `run` returns.
    pub fn returned(&self) -> Range<usize> {
        (if self.variant.is_anchored { self.first_anchor } else { 0 })..self.output_infos.len()
    }

    /// About how much memory it keeps alive.
    pub fn bytes(&self) -> usize {
        const BYTES_PER_ITEM: usize = 1024;
        let program = &self.executable.program;
        let items = 1
            + program.tasks.len()
            + program.buffers.len()
            + self.guarded.as_ref().map_or(0, |graph| graph.nodes.len());
        let guards = self.guarded.iter().flat_map(|graph| &graph.guards).map(|guard| &guard.expected);
        items * BYTES_PER_ITEM
            + self.heads.values().map(|head| head.program.bytes()).sum::<usize>()
            + self
                .profile
                .as_ref()
                .map_or(0, |profile| size_of_val(&profile.memory.tiles[..]) + size_of_val(&profile.steps[..]))
            + self.constants.iter().map(|(_, data)| data).chain(guards).map(|data| data.bytes().len()).sum::<usize>()
    }
}
