//! Following the bytes on each tile through a program.

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::ledger::Ledger;
use super::phases::{Costing, Entry, Holding};
use crate::profile::{Allocation, Memory, TileMemory};
use crate::program::{BufferId, Point, Program, Storage};
use crate::runtime::Plan;

/// The most allocations that a profile lists in one place.
const MOST_LISTED: usize = 1000;

/// A buffer on the tiles.
struct Resident {
    id: BufferId,
    holding: Holding,
    /// The entries during which it is alive, or nothing if it is always.
    lives: Option<Vec<Range<usize>>>,
}

/// The program's memory, and for each entry the bytes on all tiles and on the fullest.
pub fn follow(
    costing: &mut Costing<'_>,
    plan: &Plan,
    uses: &FxHashMap<BufferId, Range<usize>>,
    entries: &[Entry],
) -> (Memory, Vec<(usize, usize)>) {
    let (residents, tiles_per_ipu) = (residents(costing, plan, uses, entries), costing.machine.tiles_per_ipu);
    let mut fixed = costing.fixed_memory();
    let (mut births, mut deaths) = (vec![Vec::new(); entries.len()], vec![Vec::new(); entries.len()]);
    for Resident { holding, lives, .. } in &residents {
        let Some(lives) = lives else {
            holding.for_each(|tile, bytes| fixed[holding.ipu * tiles_per_ipu + tile].variables += bytes);
            continue;
        };
        for life in lives {
            births[life.start].push(holding);
            deaths[life.end - 1].push(holding);
        }
    }

    let mut ledger = Ledger::new(fixed, tiles_per_ipu);
    let (always_live_bytes, mut levels) = (ledger.total, Vec::new());
    for (step, Entry { phase, .. }) in entries.iter().enumerate() {
        births[step].iter().copied().chain(&phase.holdings).for_each(|holding| ledger.add(holding, step));
        levels.push((ledger.total, ledger.fullest()));
        deaths[step].iter().copied().chain(&phase.holdings).for_each(|holding| ledger.remove(holding));
    }

    let (tiles, peak_steps): (Vec<_>, Vec<_>) = ledger.peaks().unzip();
    let fullest_tile = (0..tiles.len()).min_by_key(|&tile| Reverse(tiles[tile].total())).expect("there is a tile");
    let (peak_step, inventory) =
        (peak_steps[fullest_tile], Inventory { program: costing.program, tiles_per_ipu, fullest_tile });
    let alive = |resident: &&Resident| {
        resident
            .lives
            .as_ref()
            .is_none_or(|lives| peak_step.is_some_and(|step| lives.iter().any(|life| life.contains(&step))))
    };
    let mut alive_at_peak: Vec<_> = residents.iter().filter(alive).map(|resident| inventory.buffer(resident)).collect();
    alive_at_peak.extend(peak_step.into_iter().flat_map(|step| inventory.holdings(&entries[step], plan)));
    alive_at_peak.retain(|allocation| allocation.tile_bytes > 0);
    let variables =
        residents.iter().filter(|resident| resident.lives.is_none()).map(|resident| inventory.buffer(resident));
    let memory = Memory {
        total_bytes: tiles.iter().map(TileMemory::total).sum(),
        max_tile_bytes: tiles[fullest_tile].total(),
        always_live_bytes,
        fullest_tile,
        peak_step,
        alive_at_peak: largest(alive_at_peak, |allocation| allocation.tile_bytes),
        variables: largest(variables.collect(), |allocation| allocation.bytes),
        tiles,
    };
    (memory, levels)
}

fn residents(
    costing: &mut Costing<'_>,
    plan: &Plan,
    uses: &FxHashMap<BufferId, Range<usize>>,
    entries: &[Entry],
) -> Vec<Resident> {
    let during = |points: Range<usize>| {
        let [start, end] = [points.start, points.end].map(|point| entries.partition_point(|entry| entry.point < point));
        start..end
    };
    let once_written = |life: Range<usize>| {
        life.clone().find(|&step| !entries[step].phase.precedes_results).unwrap_or(life.start)..life.end
    };
    let mut residents = Vec::new();
    for (id, buffer) in costing.program.buffers().filter(|&(id, _)| plan.owner(id) == id) {
        let mut lives: Option<Vec<_>> = match buffer.storage {
            Storage::Input(_) => Some(uses.get(&id).map(|points| during(0..points.end)).into_iter().collect()),
            Storage::Temporary | Storage::Output(_) => {
                Some(plan.spans(id).map(|span| once_written(during(span.start..span.end + 1))).collect())
            }
            _ => None,
        };
        if let Some(lives) = &mut lives {
            // A task that runs in place ends one life and begins the next.
            lives.retain(|life| !life.is_empty());
            lives.dedup_by(|next, last| (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some());
        }
        residents.extend(costing.buffer(id).map(|holding| Resident { id, holding, lives }));
    }
    residents
}

fn largest(mut allocations: Vec<Allocation>, bytes: fn(&Allocation) -> usize) -> Vec<Allocation> {
    allocations.sort_by_key(|allocation| Reverse(bytes(allocation)));
    allocations.truncate(MOST_LISTED);
    allocations
}

/// Describes what takes memory.
struct Inventory<'a> {
    program: &'a Program,
    tiles_per_ipu: usize,
    fullest_tile: usize,
}

impl Inventory<'_> {
    fn buffer(&self, Resident { id, holding, .. }: &Resident) -> Allocation {
        let buffer = &self.program[*id];
        let name = match (&buffer.name, &buffer.storage) {
            (Some(name), _) | (_, Storage::Variable { name, .. }) => name.to_string(),
            (_, Storage::Input(index)) => format!("input {index}"),
            (_, Storage::Output(index)) => format!("output {index}"),
            (_, Storage::Constant(_)) => "constant".into(),
            _ if buffer.origin.op.is_empty() => "temporary".into(),
            _ => format!(
                "result of {}{}",
                buffer.origin.op,
                if buffer.origin.marks.backward { " (backward)" } else { "" }
            ),
        };
        self.allocation(format!("{name}: {}", buffer.info), buffer.origin.source.to_string(), [holding])
    }

    /// What a phase needs for itself: its temporaries, and its exchange buffers.
    fn holdings(&self, Entry { point, phase, .. }: &Entry, plan: &Plan) -> [Allocation; 2] {
        let source = match plan.points[*point] {
            Point::Run(task) => self.program[task].origin.source.to_string(),
            _ => "the host".into(),
        };
        [("partial results", false), ("exchange buffers", true)].map(|(what, is_exchanged)| {
            let holdings = phase.holdings.iter().filter(|holding| holding.is_exchanged == is_exchanged);
            self.allocation(format!("{what} of {}", phase.name), source.clone(), holdings)
        })
    }

    fn allocation<'a>(
        &self,
        name: String,
        source: String,
        holdings: impl IntoIterator<Item = &'a Holding>,
    ) -> Allocation {
        let mut allocation = Allocation { name, source, bytes: 0, tile_bytes: 0 };
        for holding in holdings {
            holding.for_each(|tile, bytes| {
                allocation.bytes += bytes;
                allocation.tile_bytes +=
                    if holding.ipu * self.tiles_per_ipu + tile == self.fullest_tile { bytes } else { 0 };
            });
        }
        allocation
    }
}
