//! What the supersteps of a compute set take.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::exchange::Volume;
use super::phases::{CostModel, Phase, TileBytes, sync};
use crate::profile::Cycles;
use crate::program::Task;
use crate::tiles::machine::grid::volume;
use crate::tiles::machine::work::{BufferRef, GridVertices, Superstep, VertexList, Vertices};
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
        let (mut phase, slowest) = match &superstep.vertices {
            Vertices::Grid(vertices) => (self.grid_vertices(ipu, vertices), vertices.cycles),
            Vertices::Listed(list) => {
                (self.listed_vertices(ipu, list), list.cycles.iter().map(|&(_, cycles)| cycles).max().unwrap_or(0))
            }
        };
        let iterations = superstep.iterations() as u64;
        phase.cycles = Cycles { compute: slowest.saturating_mul(iterations), ..sync(iterations) }.summed();
        phase
    }

    fn grid_vertices(&mut self, ipu: usize, vertices: &GridVertices) -> Phase {
        let GridVertices { codelet, grid, cycles, iterations, state_bytes } = vertices;
        let blocks = self.grids.entry(grid.clone()).or_insert_with(|| {
            let (mut tiles, mut sum, mut largest) = (Vec::new(), 0.0, 1);
            grid.for_each(|tile, block| {
                tiles.push((tile, 1));
                (sum, largest) = (sum + volume(block) as f64, largest.max(volume(block)));
            });
            (tiles.into(), sum / largest as f64)
        });
        let (tiles, full_blocks) = blocks.clone();
        self.code_bytes += tiles.len() * state_bytes;
        Phase {
            tiles: tiles.len(),
            tile_compute: full_blocks * *cycles as f64 * *iterations as f64,
            codelets: vec![self.load(ipu, codelet, tiles.len(), &tiles, *state_bytes)],
            ..self.phase(&*codelet.name, ipu)
        }
    }

    fn listed_vertices(&mut self, ipu: usize, list: &VertexList) -> Phase {
        let names: Vec<_> = list.codelets.iter().map(|(codelet, _)| &*codelet.name).collect();
        let mut phase = Phase { tiles: list.cycles.len(), ..self.phase(names.join(", "), ipu) };
        phase.tile_compute = list.cycles.iter().map(|&(_, cycles)| cycles as f64).sum();
        for (codelet, tiles) in &list.codelets {
            self.code_bytes += tiles.iter().map(|it| it.state_bytes).sum::<usize>();
            let state = tiles.iter().map(|it| (it.tile, it.state_bytes)).collect();
            phase.codelets.push(self.load(ipu, codelet, tiles.iter().map(|it| it.count).sum(), &state, 1));
        }
        phase
    }

    /// Adds the exchange of a superstep's inputs or outputs to its phase. Returns a phase for each that lies on another
    /// chip.
    fn exchange(&mut self, state: &mut Progress<'a>, step: &Superstep, writes: bool, phase: &mut Phase) -> Vec<Phase> {
        let (ipu, first_tile) = (phase.ipu, phase.ipu * self.machine.tiles_per_ipu);
        let (mut exchange, mut links, mut seen) = (Vec::new(), Vec::new(), FxHashSet::default());
        for access in if writes { &step.outputs } else { &step.inputs } {
            // A buffer that is two operands is exchanged once.
            let is_new = |&(mapping, _): &(&Mapping, _)| seen.insert((std::ptr::from_ref(mapping), &access.regions));
            let Some((mapping, size)) = self.operand(state, access.buffer).filter(is_new) else { continue };
            let shares = if mapping.chip == ipu {
                let traffic = self.traffic(&access.regions, mapping);
                let volume = Volume { size, slices: access.slices, times: access.exchanges, is_written: writes };
                exchange.push_mut((traffic, volume)).0.imported.clone()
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
        if self.charge(&exchange, phase, step.iterations()) > 0 && writes {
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
