//! What replicas in separate processes must tell each other, as they share no host.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;

use crate::ir::{Variable, VariableKind};
use crate::program::{Action, Request};
use crate::replicas::Link;
use crate::session::{Lent, Linked, Session};
use crate::training::names;
use crate::types::{Result, TensorData};

/// About how many of an input's bytes are compared between ranks.
const SAMPLES: usize = 256;

impl Session {
    /// What must be the same on all ranks before they run a program, in the order that best explains a difference.
    pub(super) fn plan(&self, linked: &Linked, inputs: &[Option<Lent<'_>>]) -> String {
        let (options, entry) = (self.options(), &self.shared.compiler.entries[linked.variant.entry]);
        let (batches, factor) = (self.setup().data_flow.batches_per_step(), options.training.accumulation_factor);
        let mut lines = vec![
            format!("has local_inputs {}", options.local_inputs),
            format!("has {batches} batches per step and an accumulation_factor of {factor}"),
            format!("is about to {}", entry.purpose),
            self.list_variables(),
        ];
        if !options.local_inputs {
            for (spec, input) in self.model().inputs().iter().cycle().zip(inputs) {
                let (name, Some(input)) = (&spec.name, input) else { continue };
                let (info, sum) = (input.info(), checksum(input.bytes()));
                lines
                    .push(format!("has the whole batch's '{name}' (see local_inputs) as {info} with checksum {sum:x}"));
            }
            lines.push(format!("gives {:?}", linked.output_infos));
        }
        let program = &linked.executable.program;
        for task in &program.tasks {
            if let Action::Host(Request::Collective(collective, groups)) = &task.action {
                let (op, info) = (task.origin.op, &program[task.reads[0]].info);
                lines.push(format!("passes {info} in {op} ({collective:?}, {groups:?})"));
            }
        }
        lines.push(format!("has {:?}", options.training));
        lines.join("\n")
    }

    /// The lines of a plan for the variables.
    pub(in crate::session) fn list_variables(&self) -> String {
        let line = |number: usize| {
            let variable = &self.store.slots[number].variable;
            let groups = variable.per_group().map(|spread| format!(" in {:?}", spread.groups)).unwrap_or_default();
            format!("has {} '{}' of {}{groups}\n", variable.kind, variable.name, variable.info)
        };
        self.common_variables().into_iter().map(line).collect::<String>() + "has no more variables"
    }

    /// Gives every rank what any has written or initialised, from the lowest rank that has.
    pub(super) fn broadcast_writes(&mut self, link: Link<'_>) -> Result<()> {
        let numbers = self.common_variables();
        let own: Vec<_> = numbers.iter().map(|&number| u8::from(self.store.slots[number].unshared.is_some())).collect();
        let all = link.gather("writes", &own)?;
        for (position, &number) in numbers.iter().enumerate() {
            let Some(source) = all.chunks(own.len()).position(|written| written[position] != 0) else { continue };
            let slot = &mut self.store.slots[number];
            let mut data = slot.unshared.take().map_or_else(|| TensorData::zeros(slot.variable.whole().clone()), Ok)?;
            link.broadcast(&slot.variable.name, source, data.bytes_mut()?)?;
            self.store.set(number, data)?;
        }
        self.store.slots.iter_mut().for_each(|slot| slot.unshared = None);
        Ok(())
    }

    /// Gives all replicas what the host has written, if a variable that is `wanted` is about to be put together from their parts.
    pub(in crate::session) fn settle_writes(&mut self, wanted: impl Fn(&Variable) -> bool) -> Result<()> {
        let mut variables = self.store.slots.iter().map(|slot| &*slot.variable);
        let Some(first) = variables.find(|it| it.init.distribution.is_some() && wanted(it)) else { return Ok(()) };
        let replicas = self.options().replicas.clone();
        let Some(link) = replicas.processes() else { return self.share_writes() };
        link.agree(&format!("reads '{}', which all ranks must do together\n{}", first.name, self.list_variables()))?;
        self.broadcast_writes(link)
    }

    /// The value of a variable as the host sees it. If replicas hold parts of it, [`settle_writes`](Self::settle_writes) comes
    /// first, and all ranks must ask for it.
    pub(in crate::session) fn whole_value(&self, number: usize) -> Result<TensorData> {
        let slot = &self.store.slots[number];
        let Some(spread) = &slot.variable.init.distribution else { return self.store.get(number) };
        let mut bytes = Vec::from(self.store.get(number)?.bytes());
        for other in &self.others {
            bytes.extend_from_slice(other.store.get(number)?.bytes());
        }
        if let Some(link) = self.options().replicas.processes() {
            bytes = link.gather(&slot.variable.name, &bytes)?;
        }
        spread.join(&bytes)
    }

    /// The variables that all ranks have in common, in the order of their names.
    fn common_variables(&self) -> Vec<usize> {
        let variable = |number: usize| &self.store.slots[number].variable;
        let is_common = |it: &Variable| it.kind != VariableKind::State || it.name.starts_with(names::RESERVED);
        let mut numbers: Vec<_> = (0..self.store.slots.len()).filter(|&number| is_common(variable(number))).collect();
        numbers.sort_unstable_by_key(|&number| &variable(number).name);
        numbers
    }
}

fn checksum(bytes: &[u8]) -> u16 {
    let mut hasher = FxHasher::default();
    // An odd step meets every byte of an element in turn.
    bytes.iter().step_by((bytes.len() / SAMPLES) | 1).for_each(|byte| byte.hash(&mut hasher));
    hasher.finish() as u16
}
