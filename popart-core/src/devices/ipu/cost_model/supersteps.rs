//! What the supersteps of a compute set take.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::phases::{CostModel, Exchange, Phase, TileBytes, sync};
use crate::profile::Cycles;
use crate::program::Task;
use crate::tiles::machine::work::{BufferRef, Superstep};
use crate::tiles::machine::{Mapping, Work};

/// For each temporary, the supersteps from the first that touches it to the last.
fn live_ranges(work: &Work) -> Vec<Range<usize>> {
    let mut live_ranges = vec![0..0; work.temporaries.len()];
    for (index, superstep) in work.supersteps.iter().enumerate() {
        for access in superstep.inputs.iter().chain(&superstep.outputs) {
            if let BufferRef::Temporary(temporary) = access.buffer {
                let range: &mut Range<usize> = &mut live_ranges[temporary];
                *range = if range.end == 0 { index } else { range.start }..index + 1;
            }
        }
    }
    live_ranges
}

/// Whether the task's results must have their memory by this superstep. In a serial split they must, since an earlier
/// iteration has already written some.
fn needs_results(superstep: &Superstep) -> bool {
    superstep.iterations() > 1 || superstep.outputs.iter().any(|output| matches!(output.buffer, BufferRef::Write(_)))
}

/// The supersteps of a task, while they are being costed.
struct Progress<'a> {
    task: &'a Task,
    work: &'a Work,
    /// The exchange buffers that outlast an iteration, and so the supersteps after theirs.
    kept: Vec<TileBytes>,
}

impl<'a> CostModel<'a> {
    pub fn work(&mut self, task: &'a Task, work: &'a Work) -> Vec<Phase> {
        let (live_ranges, first_result) =
            (live_ranges(work), work.supersteps.iter().position(needs_results).unwrap_or(0));
        let (mut state, mut phases) = (Progress { task, work, kept: Vec::new() }, Vec::new());
        for (index, step) in work.supersteps.iter().enumerate() {
            let mut phase = self.compute(work.chip, step);
            (phase.scratch, phase.precedes_results) = (state.kept.clone(), index < first_result);
            let live = work.temporaries.iter().zip(&live_ranges).filter(|(_, range)| range.contains(&index));
            for ((data_type, mapping), _) in live {
                phase.scratch.push(self.tile_bytes(mapping.chip, &mapping.regions, data_type.size()));
            }
            let [before, after] = [false, true].map(|writes| self.exchange(&mut state, step, writes, &mut phase));
            phases.extend(before.into_iter().chain([phase]).chain(after));
        }
        phases
    }

    fn compute(&mut self, ipu: usize, superstep: &Superstep) -> Phase {
        let (vertices, iterations) = (superstep.vertices.listed(), superstep.iterations() as u64);
        let names: Vec<_> = vertices.codelets.iter().map(|(codelet, _)| &*codelet.name).collect();
        let mut phase = Phase { tiles: vertices.cycles.len(), ..self.phase(names.join(", "), ipu) };
        let slowest = vertices.cycles.iter().map(|&(_, cycles)| cycles).max().unwrap_or(0);
        phase.tile_compute = vertices.cycles.iter().map(|&(_, cycles)| cycles as f64 * iterations as f64).sum();
        phase.cycles = Cycles { compute: slowest.saturating_mul(iterations), ..sync(iterations) }.summed();
        phase.codelets = vertices.codelets.iter().map(|(codelet, tiles)| self.load(ipu, codelet, tiles)).collect();
        phase
    }

    /// Adds the exchange of a superstep's inputs or outputs to its phase. Returns a phase for each that lies on another
    /// chip.
    fn exchange(&mut self, state: &mut Progress<'a>, step: &Superstep, writes: bool, phase: &mut Phase) -> Vec<Phase> {
        let (ipu, first_tile) = (phase.ipu, phase.ipu * self.machine.tiles_per_ipu);
        let (mut exchange, mut links, mut seen) = (Exchange::default(), Vec::new(), FxHashSet::default());
        for access in if writes { &step.outputs } else { &step.inputs } {
            // A buffer that is two operands is exchanged once.
            let is_new = |&(mapping, _): &(&Mapping, _)| seen.insert((std::ptr::from_ref(mapping), &access.regions));
            let Some((mapping, size)) = self.operand(state, access.buffer).filter(is_new) else { continue };
            let shares = if mapping.chip == ipu {
                let (traffic, imported) = self.traffic(&access.regions, mapping);
                exchange.add(&traffic, size, access.exchanges as f64 / access.slices as f64, writes);
                imported
            } else {
                let there = self.tile_bytes(mapping.chip, &mapping.regions, size);
                let here = self.tile_bytes(ipu, &access.regions, size);
                links.push(self.link(&there, &here));
                here.shares
            };
            let held = TileBytes { ipu, first_tile, shares, size, slices: access.slices, is_exchanged: true };
            if access.is_buffered {
                state.kept.extend((access.exchanges < step.iterations()).then(|| held.clone()));
                phase.scratch.push(held);
            }
        }
        // Outputs can leave only when every tile has computed.
        if exchange.charge(phase, step.iterations()) > 0 && writes {
            phase.cycles = phase.cycles.plus(sync(step.iterations() as u64));
        }
        links
    }

    /// The mapping of one of a task's buffers, and the size of its elements.
    fn operand(&self, Progress { task, work, .. }: &Progress<'a>, buffer: BufferRef) -> Option<(&'a Mapping, usize)> {
        let id = match buffer {
            BufferRef::Read(index) => task.reads[index],
            BufferRef::Write(index) => task.writes[index],
            BufferRef::Temporary(index) => return Some((&work.temporaries[index].1, work.temporaries[index].0.size())),
        };
        Some((self.tables.mappings.get(&id)?, self.program[id].info.data_type().size()))
    }
}
