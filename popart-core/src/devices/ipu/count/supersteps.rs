//! What the supersteps of a compute set take.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::phases::{Costing, Exchange, Holding, Phase, sync};
use crate::profile::Cycles;
use crate::program::{Program, Task};
use crate::tiles::machine::work::{Access, Slot, Superstep};
use crate::tiles::machine::{Mapping, TileTables, Work};

/// A compute set that is being costed.
struct Set<'a> {
    program: &'a Program,
    tables: &'a TileTables,
    task: &'a Task,
    work: &'a Work,
    /// The exchange buffers that outlast a pass, and so the supersteps after theirs.
    kept: Vec<Holding>,
}

impl<'a> Set<'a> {
    /// The mapping of what an access touches, and the size of its elements.
    fn operand(&self, access: &Access) -> Option<(&'a Mapping, usize)> {
        let id = match access.slot {
            Slot::Read(index) => self.task.reads[index],
            Slot::Write(index) => self.task.writes[index],
            Slot::Temporary(index) => {
                let (data_type, mapping) = &self.work.temporaries[index];
                return Some((mapping, data_type.size()));
            }
        };
        Some((self.tables.mappings.get(&id)?, self.program[id].info.data_type().size()))
    }
}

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
    superstep.passes > 1 || superstep.outputs.iter().any(|output| matches!(output.slot, Slot::Write(_)))
}

impl Costing<'_> {
    pub fn work(&mut self, task: &Task, work: &Work) -> Vec<Phase> {
        let (lives, first_result) = (lives(work), work.supersteps.iter().position(needs_results).unwrap_or(0));
        let (mut set, mut phases) =
            (Set { program: self.program, tables: self.tables, task, work, kept: Vec::new() }, Vec::new());
        for (index, superstep) in work.supersteps.iter().enumerate() {
            let mut phase = self.compute(work.chip, superstep);
            (phase.holdings, phase.precedes_results) = (set.kept.clone(), index < first_result);
            for ((data_type, mapping), _) in
                work.temporaries.iter().zip(&lives).filter(|(_, life)| life.contains(&index))
            {
                phase.holdings.push(self.holding(mapping.chip, &mapping.regions, data_type.size()));
            }
            let [before, after] =
                [false, true].map(|is_written| self.exchange(&mut set, superstep, is_written, &mut phase));
            phases.extend(before.into_iter().chain([phase]).chain(after));
        }
        phases
    }

    fn compute(&mut self, ipu: usize, superstep: &Superstep) -> Phase {
        let names: Vec<_> = superstep.vertices.iter().map(|vertices| &*vertices.codelet.name).collect();
        let (mut phase, passes, mut slowest) = (self.phase(names.join(", "), ipu), superstep.passes as u64, 0);
        superstep.cycles.for_each(|_, cycles| {
            slowest = slowest.max(cycles);
            phase.tile_compute += cycles as f64 * passes as f64;
            phase.tiles += 1;
        });
        phase.cycles = Cycles { compute: slowest.saturating_mul(passes), ..sync(passes) }.summed();
        phase.codelets = superstep.vertices.iter().map(|vertices| self.load(ipu, vertices)).collect();
        phase
    }

    /// Adds the exchange of a superstep's inputs or outputs to its phase. Returns a phase for each that lies on another chip.
    fn exchange(
        &mut self,
        set: &mut Set<'_>,
        superstep: &Superstep,
        is_written: bool,
        phase: &mut Phase,
    ) -> Vec<Phase> {
        let (ipu, mut exchange, mut links, mut seen) =
            (set.work.chip, Exchange::default(), Vec::new(), FxHashSet::default());
        for access in if is_written { &superstep.outputs } else { &superstep.inputs } {
            // A buffer that is two operands is exchanged once.
            let is_new = |&(mapping, _): &(&Mapping, _)| seen.insert((std::ptr::from_ref(mapping), &access.regions));
            let Some((mapping, size)) = set.operand(access).filter(is_new) else { continue };
            let shares = if mapping.chip == ipu {
                let (traffic, borrowed) = self.traffic(&access.regions, mapping);
                exchange.add(&traffic, (size * access.exchanges) as f64 / access.slices as f64, is_written);
                borrowed
            } else {
                let (there, here) =
                    (self.holding(mapping.chip, &mapping.regions, size), self.holding(ipu, &access.regions, size));
                links.push(self.link(&there, &here));
                here.shares
            };
            let holding = Holding { ipu, shares, size, slices: access.slices, is_exchanged: true };
            set.kept.extend((access.exchanges < superstep.passes).then(|| holding.clone()));
            phase.holdings.push(holding);
        }
        // Outputs can leave only when every tile has computed.
        if exchange.charge(phase, superstep.passes) > 0 && is_written {
            phase.cycles = phase.cycles.plus(sync(superstep.passes as u64));
        }
        links
    }
}
