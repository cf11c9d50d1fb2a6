//! Counts the cycles and bytes of a planned program, without running it.
//!
//! `phases`, `supersteps` and `transfers` say what each task takes. `timing` puts those phases in time, and `memory` follows the bytes
//! on each tile through them.

mod clock;
mod exchange;
mod ledger;
mod memory;
mod phases;
mod stages;
mod supersteps;
mod timing;
mod transfers;

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::profile::{Cycles, Machine, Op, Profile, ReportOptions, Step, TileAverage, VERSION};
use crate::program::{Action, BufferId, Point, Program, Storage, Task};
use crate::runtime::{Decisions, Executable, Plan};
use crate::tiles::machine::TileTables;
use crate::types::{Origin, Source};
use phases::{Costing, Entry, Lane, Phase};
use timing::Timing;
use transfers::Transfer;

/// The profile of a program that runs `batches` times over. Its `decisions` are known once it has run.
pub(super) fn count(
    Executable { program, plan, .. }: &Executable,
    tables: &TileTables,
    machine: Machine,
    batches: usize,
    decisions: Option<&Decisions>,
) -> Profile {
    let mut listing =
        Listing { costing: Costing::new(program, tables, machine), ops: Vec::new(), numbers: FxHashMap::default() };
    let uses = uses_of_inputs(program, &plan.points);
    let entries = listing.entries(plan, &uses);
    let Listing { mut costing, mut ops, .. } = listing;
    let (memory, levels) = memory::follow(&mut costing, plan, &uses, &entries);
    let timing = Timing::new(program, tables, &plan.points, &entries, machine.ipus, batches, decisions);

    let (mut codelets, mut tile_average, mut steps) = (costing.codelets, TileAverage::default(), Vec::new());
    let mut runs_of_phases = FxHashMap::<_, f64>::default();
    for ((Entry { op, phase, .. }, (start, runs)), (live_bytes, max_tile_bytes)) in
        entries.iter().zip(timing.steps).zip(levels)
    {
        let (cycles, tiles) = (phase.cycles.scaled(runs), memory.tiles.len() as f64);
        ops[*op].cycles = ops[*op].cycles.plus(cycles);
        let shared_runs = runs_of_phases.entry(Rc::as_ptr(phase)).or_insert(0.0);
        *shared_runs += runs;
        ops[*op].runs = ops[*op].runs.max(shared_runs.round() as u64);
        for &codelet in &phase.codelets {
            codelets[codelet].cycles = codelets[codelet].cycles.saturating_add(cycles.compute);
        }
        tile_average.compute += phase.tile_compute * runs / tiles;
        tile_average.exchange += phase.tile_exchange * runs / tiles;
        steps.push(Step {
            name: phase.name.clone(),
            op: *op,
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

/// Each input, with the points of the outermost statements that use it.
fn uses_of_inputs(program: &Program, points: &[Point]) -> FxHashMap<BufferId, Range<usize>> {
    let (mut uses, mut read, mut depth, mut statement) = (FxHashMap::default(), Vec::new(), 0, 0);
    for (at, point) in points.iter().enumerate() {
        statement = if depth <= 1 { at } else { statement };
        match *point {
            Point::Run(task) => read.extend(&program[task].reads),
            Point::While(condition) | Point::If(condition) => read.push(condition),
            _ => {}
        }
        match point {
            Point::Start | Point::Repeat(_) | Point::While(_) | Point::If(_) => depth += 1,
            Point::End(_) => depth -= 1,
            Point::Run(_) | Point::Else => {}
        }
        if depth <= 1 {
            for id in read.drain(..).filter(|&id| matches!(program[id].storage, Storage::Input(_))) {
                uses.entry(id).or_insert(statement..at).end = at + 1;
            }
        }
    }
    uses
}

/// Whether a task at this point copies an input that isn't needed again to where it lies already. The host must, since the
/// input is the caller's, but tiles would just go on using it.
fn only_renames(tables: &TileTables, task: &Task, point: usize, uses: &FxHashMap<BufferId, Range<usize>>) -> bool {
    matches!(task.action, Action::Copy)
        && uses.get(&task.reads[0]).is_some_and(|points| points.end == point + 1)
        && tables.mappings.get(&task.reads[0]) == tables.mappings.get(&task.writes[0])
}

/// Lists a program's phases in order, and the ops that they belong to.
struct Listing<'a> {
    costing: Costing<'a>,
    ops: Vec<Op>,
    numbers: FxHashMap<(&'static str, Source, bool), usize>,
}

impl Listing<'_> {
    fn entries(&mut self, plan: &Plan, uses: &FxHashMap<BufferId, Range<usize>>) -> Vec<Entry> {
        let (program, last) = (self.costing.program, plan.points.len() - 1);
        let (mut arrivals, mut outputs) = (vec![Vec::new(); last + 1], Vec::new());
        for (id, buffer) in program.buffers() {
            match (&buffer.storage, uses.get(&id)) {
                // IO tiles hand an input over when it is first needed.
                (_, Some(points)) => {
                    arrivals[if self.costing.machine.io_tiles > 0 { points.start } else { 0 }].push(id)
                }
                (Storage::Output(_), _) => outputs.push(id),
                _ => {}
            }
        }

        // A task in a function is costed once, as its code exists once.
        let (mut entries, mut costed) = (Vec::new(), vec![None; program.tasks.len()]);
        for (point, arrivals) in arrivals.iter().enumerate() {
            let mut list = |(op, phases): (usize, Vec<Rc<Phase>>)| {
                entries.extend(phases.into_iter().map(|phase| Entry { point, op, phase }));
            };
            if !arrivals.is_empty() {
                list(self.cost(&host("inputs"), |costing| costing.transfers(arrivals, Transfer::INPUT)));
            }
            match plan.points[point] {
                Point::Run(id)
                    if !plan.is_elided(&program[id])
                        && !only_renames(self.costing.tables, &program[id], point, uses) =>
                {
                    let cost = || self.cost(&program[id].origin, |costing| costing.task(id));
                    list(costed[id.0].get_or_insert_with(cost).clone());
                }
                Point::End(0) if !outputs.is_empty() => {
                    list(self.cost(&host("outputs"), |costing| costing.transfers(&outputs, Transfer::OUTPUT)));
                }
                _ => {}
            }
        }
        entries
    }

    /// Some phases of an op, and its index.
    fn cost(
        &mut self,
        origin: &Origin,
        phases: impl FnOnce(&mut Costing<'_>) -> Vec<Phase>,
    ) -> (usize, Vec<Rc<Phase>>) {
        let backward = origin.marks.backward;
        let op = *self.numbers.entry((origin.op, origin.source.clone(), backward)).or_insert_with(|| {
            let name = if origin.op.is_empty() { "copy" } else { origin.op }.into();
            self.ops.push(Op {
                name,
                source: origin.source.to_string(),
                backward,
                cycles: Cycles::default(),
                runs: 0,
                code_bytes: 0,
            });
            self.ops.len() - 1
        });
        let before = self.costing.code_bytes;
        let phases = phases(&mut self.costing).into_iter().map(Rc::new).collect();
        self.ops[op].code_bytes += self.costing.code_bytes - before;
        (op, phases)
    }
}

fn host(op: &'static str) -> Origin {
    Origin { source: Source::Text("the host".into()), ..Origin::here(op) }
}
