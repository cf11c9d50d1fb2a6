//! Following the bytes on each tile through a program.

use std::cmp::Reverse;
use std::ops::Range;

use super::ledger::Ledger;
use super::listing::{Entry, Listing};
use super::phases::{Costing, Holding};
use crate::profile::{Allocation, Memory, TileMemory};
use crate::program::{Buffer, BufferId, Point, Storage};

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
pub fn follow(costing: &mut Costing<'_>, listing: &Listing) -> (Memory, Vec<(usize, usize)>) {
    let (residents, entries) = (residents(costing, listing), &listing.entries);
    let mut fixed = costing.fixed_memory();
    let (mut births, mut deaths) = (vec![Vec::new(); entries.len()], vec![Vec::new(); entries.len()]);
    for Resident { holding, lives, .. } in &residents {
        let Some(lives) = lives else {
            holding.for_each(|tile, bytes| fixed[tile].variables += bytes);
            continue;
        };
        for life in lives {
            births[life.start].push(holding);
            deaths[life.end - 1].push(holding);
        }
    }

    let mut ledger = Ledger::new(fixed);
    let (always_live_bytes, mut levels) = (ledger.total, Vec::new());
    for (step, Entry { phase, .. }) in entries.iter().enumerate() {
        births[step].iter().copied().chain(&phase.holdings).for_each(|holding| ledger.add(holding, step));
        levels.push((ledger.total, ledger.fullest()));
        deaths[step].iter().copied().chain(&phase.holdings).for_each(|holding| ledger.remove(holding));
    }

    let (tiles, peak_steps): (Vec<_>, Vec<_>) = ledger.peaks().unzip();
    let fullest_tile = (0..tiles.len()).min_by_key(|&tile| Reverse(tiles[tile].total())).expect("there is a tile");
    let describe = |Resident { id, holding, .. }: &Resident| {
        let buffer = &costing.program[*id];
        allocation(label(buffer), buffer.origin.source.to_string(), [holding], fullest_tile)
    };
    let peak_step = peak_steps[fullest_tile];
    let is_at_peak = |life: &Range<usize>| peak_step.is_some_and(|step| life.contains(&step));
    let alive = residents.iter().filter(|it| it.lives.as_ref().is_none_or(|lives| lives.iter().any(is_at_peak)));
    let mut alive_at_peak: Vec<_> = alive.map(describe).collect();
    alive_at_peak.extend(peak_step.into_iter().flat_map(|step| own_memory(costing, &entries[step], fullest_tile)));
    alive_at_peak.retain(|allocation| allocation.tile_bytes > 0);
    let variables = residents.iter().filter(|resident| resident.lives.is_none()).map(describe);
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

fn residents(costing: &mut Costing<'_>, listing: &Listing) -> Vec<Resident> {
    let (Listing { entries, uses, .. }, plan) = (listing, costing.plan);
    let once_written = |life: Range<usize>| {
        life.clone().find(|&step| !entries[step].phase.precedes_results).unwrap_or(life.start)..life.end
    };
    let mut residents = Vec::new();
    for (id, buffer) in costing.program.buffers().filter(|&(id, _)| plan.owner(id) == id) {
        let mut lives: Option<Vec<_>> = match buffer.storage {
            Storage::Input(_) => Some(Vec::from_iter(uses.get(&id).map(|points| listing.during(0..points.end)))),
            Storage::Temporary | Storage::Output(_) => {
                Some(plan.spans(id).map(|span| once_written(listing.during(span.start..span.end + 1))).collect())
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

/// What a profile calls a buffer.
fn label(Buffer { name, storage, origin, info }: &Buffer) -> String {
    let name = match (name, storage) {
        (Some(name), _) | (_, Storage::Variable { name, .. }) => name.to_string(),
        (_, Storage::Input(index)) => format!("input {index}"),
        (_, Storage::Output(index)) => format!("output {index}"),
        (_, Storage::Constant(_)) => "constant".into(),
        _ if origin.op.is_empty() => "temporary".into(),
        _ => format!("result of {}{}", origin.op, if origin.marks.backward { " (backward)" } else { "" }),
    };
    format!("{name}: {info}")
}

/// What a phase needs for itself: its temporaries, and its exchange buffers.
fn own_memory(costing: &Costing<'_>, Entry { point, phase }: &Entry, fullest_tile: usize) -> [Allocation; 2] {
    let source = match costing.plan.points[*point] {
        Point::Run(task) => costing.program[task].origin.source.to_string(),
        _ => "the host".into(),
    };
    [("partial results", false), ("exchange buffers", true)].map(|(what, is_exchanged)| {
        let holdings = phase.holdings.iter().filter(|holding| holding.is_exchanged == is_exchanged);
        allocation(format!("{what} of {}", phase.name), source.clone(), holdings, fullest_tile)
    })
}

/// Sums `parts` over all tiles, and on tile `at`.
fn allocation<'a>(name: String, source: String, parts: impl IntoIterator<Item = &'a Holding>, at: usize) -> Allocation {
    let mut allocation = Allocation { name, source, bytes: 0, tile_bytes: 0 };
    for part in parts {
        part.for_each(|tile, bytes| {
            allocation.bytes += bytes;
            allocation.tile_bytes += if tile == at { bytes } else { 0 };
        });
    }
    allocation
}
