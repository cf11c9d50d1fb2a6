//! The cost model: counts the cycles and bytes of a compiled program, without running it.
//!
//! `listing` turns each task into phases, which `supersteps` and `transfers` cost. `timing` puts the phases on a clock,
//! and `memory` follows the live bytes of each tile through them.

mod clock;
mod code_sizes;
mod exchange;
mod listing;
mod memory;
mod phases;
mod stages;
mod supersteps;
mod timing;
mod transfers;
mod usage;

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::profile::{ESTIMATED, Machine, Profile, ReportOptions, Step, TileAverage};
use crate::program::Point;
use crate::runtime::Decisions;
pub(super) use code_sizes::Estimates;
use listing::{Listing, PhaseAt};
pub(super) use phases::CostModel;
use phases::{Executor, Phase};
use timing::Timing;

/// The profile of a program that runs `batches` times over. Its `decisions` are known once it has run.
pub(super) fn count(mut model: CostModel<'_>, batches: usize, decisions: Option<&Decisions>) -> Profile {
    let listing = Listing::new(&mut model);
    let (memory, levels) = memory::follow(&mut model, &listing);
    let timing = Timing::new(&model, &listing, batches, decisions);

    let (CostModel { machine, plan, mut codelets, .. }, Listing { entries, mut ops, .. }) = (model, listing);
    let (mut tile_average, mut steps) = (TileAverage::default(), Vec::new());
    let mut runs_of_phases = FxHashMap::<_, f64>::default();
    for (index, &PhaseAt { op, ref phase, .. }) in entries.iter().enumerate() {
        let ((start, runs), (live_bytes, max_tile_bytes)) = (timing.steps[index], levels[index]);
        let (cycles, tiles) = (phase.cycles.scaled(runs), memory.tiles.len() as f64);
        ops[op].cycles = ops[op].cycles.plus(cycles);
        // One op may reach a phase through several calls, as in the rounds of a pipeline.
        let shared_runs = runs_of_phases.entry((op, Rc::as_ptr(phase))).or_insert(0.0);
        *shared_runs += runs;
        ops[op].runs = ops[op].runs.max(shared_runs.round() as u64);
        for &codelet in &phase.codelets {
            codelets[codelet].cycles = codelets[codelet].cycles.saturating_add(cycles.compute);
        }
        tile_average.compute += phase.tile_compute * runs / tiles;
        tile_average.exchange += phase.tile_exchange * runs / tiles;
        steps.push(Step {
            name: phase.name.clone(),
            op,
            ipu: phase.ipu,
            on_io_tiles: matches!(phase.executor, Executor::IoAhead | Executor::IoBehind),
            start,
            cycles: phase.cycles,
            nanoseconds: 0,
            runs: runs.round() as u64,
            tiles: phase.tiles,
            balance: balance(phase, machine),
            live_bytes,
            max_tile_bytes,
        });
    }
    let depends_on_data = plan.points.iter().any(|point| matches!(point, Point::While(_) | Point::If(_)));
    Profile {
        version: ESTIMATED,
        model: String::new(),
        inputs: Vec::new(),
        measured: None,
        machine,
        cycles: timing.cycles,
        tile_average: TileAverage { compute: tile_average.compute.round(), exchange: tile_average.exchange.round() },
        guesses_control_flow: depends_on_data && decisions.is_none(),
        memory,
        ops,
        codelets,
        steps,
        loops: timing.loops,
        stages: timing.stages.runs,
        choices: Vec::new(),
        remedies: Vec::new(),
        sections: ReportOptions::default(),
    }
}

/// A phase's tile balance, to three decimal places. A transfer's is the share of the tiles that take part.
fn balance(phase: &Phase, machine: Machine) -> f64 {
    let busy = match phase.cycles.compute.saturating_add(phase.cycles.exchange) {
        0 => phase.tiles as f64,
        slowest => (phase.tile_compute + phase.tile_exchange) / slowest as f64,
    };
    (1e3 * (busy / (machine.tiles_per_ipu - machine.io_tiles) as f64).min(1.0)).round() / 1e3
}
