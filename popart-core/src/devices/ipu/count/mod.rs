//! Counts the cycles and bytes of a planned program, without running it.
//!
//! `phases`, `supersteps` and `transfers` say what each task takes. `timing` puts those phases in time, and `memory` follows the bytes
//! on each tile through them.

mod clock;
mod exchange;
mod ledger;
mod listing;
mod memory;
mod phases;
mod stages;
mod supersteps;
mod timing;
mod transfers;

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::profile::{Machine, Profile, ReportOptions, Step, TileAverage, VERSION};
use crate::program::Point;
use crate::runtime::Decisions;
use listing::{Entry, Listing};
pub(super) use phases::Costing;
use phases::{Lane, Phase};
use timing::Timing;

/// The profile of a program that runs `batches` times over. Its `decisions` are known once it has run.
pub(super) fn count(mut costing: Costing<'_>, batches: usize, decisions: Option<&Decisions>) -> Profile {
    let listing = Listing::new(&mut costing);
    let (memory, levels) = memory::follow(&mut costing, &listing);
    let timing = Timing::new(&costing, &listing, batches, decisions);

    let (Costing { machine, plan, mut codelets, .. }, Listing { entries, mut ops, .. }) = (costing, listing);
    let (mut tile_average, mut steps) = (TileAverage::default(), Vec::new());
    let mut runs_of_phases = FxHashMap::<_, f64>::default();
    for (index, Entry { phase, .. }) in entries.iter().enumerate() {
        let (op, (start, runs), (live_bytes, max_tile_bytes)) = (phase.op, timing.steps[index], levels[index]);
        let (cycles, tiles) = (phase.cycles.scaled(runs), memory.tiles.len() as f64);
        ops[op].cycles = ops[op].cycles.plus(cycles);
        let shared_runs = runs_of_phases.entry(Rc::as_ptr(phase)).or_insert(0.0);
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
            on_io_tiles: matches!(phase.lane, Lane::IoAhead | Lane::IoBehind),
            start,
            cycles: phase.cycles,
            runs: runs.round() as u64,
            tiles: phase.tiles,
            balance: balance(phase, machine),
            live_bytes,
            max_tile_bytes,
        });
    }
    let depends_on_data = plan.points.iter().any(|point| matches!(point, Point::While(_) | Point::If(_)));
    Profile {
        version: VERSION,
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
        sections: ReportOptions::default(),
    }
}

/// To three places. A transfer counts by the tiles that take part.
fn balance(phase: &Phase, machine: Machine) -> f64 {
    let busy = match phase.cycles.compute.saturating_add(phase.cycles.exchange) {
        0 => phase.tiles as f64,
        slowest => (phase.tile_compute + phase.tile_exchange) / slowest as f64,
    };
    (1e3 * (busy / (machine.tiles_per_ipu - machine.io_tiles) as f64).min(1.0)).round() / 1e3
}
