//! What the supersteps of a compute set take.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::phases::{Costing, Exchange, Holding, Phase, sync};
use crate::profile::Cycles;
use crate::program::Task;
use crate::tiles::machine::work::{Slot, Superstep};
use crate::tiles::machine::{Mapping, Work};

/// For each temporary, the supersteps from the first that touches it to the last.
fn lives(work: &Work) -> Vec<Range<usize>> {
    let mut lives = vec![0..0; work.temporaries.len()];
    for (index, superstep) in work.supersteps.iter().enumerate() {
        for access in superstep.inputs.iter().chain(&superstep.outputs) {
            if let Slot::Temporary(temporary) = access.slot {
                let life: &mut Range<usize> = &mut lives[temporary];
                *life = if life.end == 0 { index } else { life.start }..index + 1;
            }
        }
    }
    lives
}

/// Whether the set's results must have their memory by this superstep. In a loop, a later one has written them.
fn needs_results(superstep: &Superstep) -> bool {
    superstep.passes() > 1 || superstep.outputs.iter().any(|output| matches!(output.slot, Slot::Write(_)))
}

/// The supersteps of a task, while they are being costed.
struct Progress<'a> {
    task: &'a Task,
    work: &'a Work,
    /// The exchange buffers that outlast a pass, and so the supersteps after theirs.
    kept: Vec<Holding>,
}

impl<'a> Costing<'a> {
    pub fn work(&mut self, task: &'a Task, work: &'a Work) -> Vec<Phase> {
        let (lives, first_result) = (lives(work), work.supersteps.iter().position(needs_results).unwrap_or(0));
        let (mut state, mut phases) = (Progress { task, work, kept: Vec::new() }, Vec::new());
        for (index, step) in work.supersteps.iter().enumerate() {
            let mut phase = self.compute(work.chip, step);
            (phase.holdings, phase.precedes_results) = (state.kept.clone(), index < first_result);
            let live = work.temporaries.iter().zip(&lives).filter(|(_, life)| life.contains(&index));
            for ((data_type, mapping), _) in live {
                phase.holdings.push(self.holding(mapping.chip, &mapping.regions, data_type.size()));
            }
            let [before, after] = [false, true].map(|writes| self.exchange(&mut state, step, writes, &mut phase));
            phases.extend(before.into_iter().chain([phase]).chain(after));
        }
        phases
    }

    fn compute(&mut self, ipu: usize, superstep: &Superstep) -> Phase {
        let (vertices, passes) = (superstep.vertices.listed(), superstep.passes() as u64);
        let names: Vec<_> = vertices.codelets.iter().map(|(codelet, _)| &*codelet.name).collect();
        let mut phase = Phase { tiles: vertices.cycles.len(), ..self.phase(names.join(", "), ipu) };
        let slowest = vertices.cycles.iter().map(|&(_, cycles)| cycles).max().unwrap_or(0);
        phase.tile_compute = vertices.cycles.iter().map(|&(_, cycles)| cycles as f64 * passes as f64).sum();
        phase.cycles = Cycles { compute: slowest.saturating_mul(passes), ..sync(passes) }.summed();
        phase.codelets = vertices.codelets.iter().map(|(codelet, tiles)| self.load(ipu, codelet, tiles)).collect();
        phase
    }

    /// Adds the exchange of a superstep's inputs or outputs to its phase. Returns a phase for each that lies on another chip.
    fn exchange(&mut self, state: &mut Progress<'a>, step: &Superstep, writes: bool, phase: &mut Phase) -> Vec<Phase> {
        let (ipu, first_tile) = (phase.ipu, phase.ipu * self.machine.tiles_per_ipu);
        let (mut exchange, mut links, mut seen) = (Exchange::default(), Vec::new(), FxHashSet::default());
        for access in if writes { &step.outputs } else { &step.inputs } {
            // A buffer that is two operands is exchanged once.
            let is_new = |&(mapping, _): &(&Mapping, _)| seen.insert((std::ptr::from_ref(mapping), &access.regions));
            let Some((mapping, size)) = self.operand(state, access.slot).filter(is_new) else { continue };
            let shares = if mapping.chip == ipu {
                let (traffic, borrowed) = self.traffic(&access.regions, mapping);
                exchange.add(&traffic, (size * access.exchanges) as f64 / access.slices as f64, writes);
                borrowed
            } else {
                let there = self.holding(mapping.chip, &mapping.regions, size);
                let here = self.holding(ipu, &access.regions, size);
                links.push(self.link(&there, &here));
                here.shares
            };
            let holding = Holding { ipu, first_tile, shares, size, slices: access.slices, is_exchanged: true };
            state.kept.extend((access.exchanges < step.passes()).then(|| holding.clone()));
            phase.holdings.push(holding);
        }
        // Outputs can leave only when every tile has computed.
        if exchange.charge(phase, step.passes()) > 0 && writes {
            phase.cycles = phase.cycles.plus(sync(step.passes() as u64));
        }
        links
    }

    /// The mapping of one of a task's buffers, and the size of its elements.
    fn operand(&self, Progress { task, work, .. }: &Progress<'a>, slot: Slot) -> Option<(&'a Mapping, usize)> {
        let id = match slot {
            Slot::Read(index) => task.reads[index],
            Slot::Write(index) => task.writes[index],
            Slot::Temporary(index) => return Some((&work.temporaries[index].1, work.temporaries[index].0.size())),
        };
        Some((self.tables.mappings.get(&id)?, self.program[id].info.data_type().size()))
    }
}
