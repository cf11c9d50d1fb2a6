//! Each tile's peak memory, from a sweep over the buffers' live ranges.

use std::cmp::Reverse;
use std::ops::Range;

use super::listing::{Listing, PhaseAt};
use super::phases::{CostModel, TileBytes};
use super::usage::MemoryUsage;
use crate::profile::{Allocation, Memory, TileMemory};
use crate::program::{Action, Buffer, BufferId, Point, Storage};
use crate::types::Origin;

/// The most allocations that a profile lists in one place.
const MAX_LISTED: usize = 1000;

/// A buffer on the tiles.
struct LiveBuffer {
    id: BufferId,
    held: TileBytes,
    /// Its live ranges, as indices of phases, or `None` if it is always live.
    live_ranges: Option<Vec<Range<usize>>>,
}

/// The program's memory, and for each phase the bytes on all tiles and on the fullest.
pub fn follow(model: &mut CostModel<'_>, listing: &Listing<'_>) -> (Memory, Vec<(usize, usize)>) {
    let (buffers, entries) = (buffers(model, listing), &listing.entries);
    let mut fixed = model.fixed_memory();
    let (mut starts, mut ends) = (vec![Vec::new(); entries.len()], vec![Vec::new(); entries.len()]);
    for LiveBuffer { held, live_ranges, .. } in &buffers {
        let Some(live_ranges) = live_ranges else {
            held.for_each(|tile, bytes| fixed[tile].variables += bytes);
            continue;
        };
        for range in live_ranges {
            starts[range.start].push(held);
            ends[range.end - 1].push(held);
        }
    }

    let mut usage = MemoryUsage::new(fixed, model.machine.ipus);
    let (always_live_bytes, mut levels) = (usage.total, Vec::new());
    for (step, PhaseAt { phase, .. }) in entries.iter().enumerate() {
        starts[step].iter().copied().chain(&phase.scratch).for_each(|held| usage.change(held, 1));
        levels.push((usage.total, usage.reach(step)));
        ends[step].iter().copied().chain(&phase.scratch).for_each(|held| usage.change(held, -1));
    }

    let (tiles, peak_steps): (Vec<_>, Vec<_>) = usage.peaks().unzip();
    let fullest_tile = (0..tiles.len()).min_by_key(|&tile| Reverse(tiles[tile].total())).expect("there is a tile");
    let peak_step = peak_steps[fullest_tile];
    let contents = contents(model, listing, peak_step.map_or(0, |step| entries[step].point));
    let describe = |LiveBuffer { id, held, .. }: &LiveBuffer| {
        let (buffer, origin) = contents[id.0];
        let name = label(&model.program[buffer], origin);
        let is_copy = buffer != *id && !matches!(model.program[buffer].storage, Storage::Temporary);
        allocation(
            if is_copy { format!("copy of {name}") } else { name },
            origin.source.to_string(),
            &[held],
            fullest_tile,
        )
    };
    let is_at_peak = |range: &Range<usize>| peak_step.is_some_and(|step| range.contains(&step));
    let is_live = |buffer: &&LiveBuffer| buffer.live_ranges.as_ref().is_none_or(|it| it.iter().any(is_at_peak));
    let mut alive_at_peak: Vec<_> = buffers.iter().filter(is_live).map(describe).collect();
    alive_at_peak.extend(peak_step.into_iter().flat_map(|step| own_memory(listing, &entries[step], fullest_tile)));
    alive_at_peak.retain(|allocation| allocation.tile_bytes > 0);
    let variables = buffers.iter().filter(|buffer| buffer.live_ranges.is_none()).map(describe);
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

fn buffers(model: &mut CostModel<'_>, listing: &Listing<'_>) -> Vec<LiveBuffer> {
    let (Listing { entries, uses, .. }, plan) = (listing, model.plan);
    // A result takes no memory until the superstep that first writes it.
    let once_written = |range: Range<usize>| {
        range.clone().find(|&step| !entries[step].phase.precedes_results).unwrap_or(range.start)..range.end
    };
    let mut buffers = Vec::new();
    for (id, buffer) in model.program.buffers().filter(|&(id, _)| plan.owner(id) == id) {
        let mut live_ranges: Option<Vec<_>> = match buffer.storage {
            Storage::Input(_) => Some(Vec::from_iter(uses.get(&id).map(|points| listing.during(0..points.end)))),
            Storage::Temporary | Storage::Output(_) => {
                Some(plan.spans(id).map(|span| once_written(listing.during(span.start..span.end + 1))).collect())
            }
            _ => None,
        };
        if let Some(ranges) = &mut live_ranges {
            // A task that runs in place ends one live range where the next begins, so those are merged.
            ranges.retain(|range| !range.is_empty());
            ranges.dedup_by(|next, last| (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some());
        }
        buffers.extend(model.buffer(id).map(|held| LiveBuffer { id, held, live_ranges }));
    }
    buffers
}

fn largest(mut allocations: Vec<Allocation>, bytes: fn(&Allocation) -> usize) -> Vec<Allocation> {
    allocations.sort_by_key(|allocation| Reverse(bytes(allocation)));
    allocations.truncate(MAX_LISTED);
    allocations
}

/// What each storage holds at a point: the buffer that had that value first, and the op that made it. A temporary has many
/// values in turn, and in a function they are those of several layers.
fn contents<'a>(model: &CostModel<'a>, listing: &Listing<'a>, point: usize) -> Vec<(BufferId, &'a Origin)> {
    let (program, plan) = (model.program, model.plan);
    let mut contents: Vec<_> = program.buffers().map(|(id, buffer)| (id, &buffer.origin)).collect();
    for (point, origin) in plan.points[..=point].iter().zip(&listing.origins) {
        let (&Point::Run(task), &Some(origin)) = (point, origin) else { continue };
        let task = &program[task];
        for &id in task.writes.iter().filter(|&&id| matches!(program[plan.owner(id)].storage, Storage::Temporary)) {
            let is_unnamed_copy = task.action == Action::Copy && program[id].name.is_none();
            contents[plan.owner(id).0] =
                if is_unnamed_copy { contents[plan.owner(task.reads[0]).0] } else { (id, origin) };
        }
    }
    contents
}

/// What a profile calls a buffer that holds the result of the op at `origin`.
fn label(Buffer { name, storage, info, .. }: &Buffer, origin: &Origin) -> String {
    let name = match (name, storage) {
        (Some(name), _) | (_, Storage::Variable { name, .. }) => name.to_string(),
        (_, Storage::Input(index)) => format!("input {index}"),
        (_, Storage::Output(index)) => format!("output {index}"),
        (_, Storage::Constant(_)) => "constant".into(),
        _ if origin.op.is_empty() => "temporary".into(),
        _ => format!(
            "result of {}{}{}",
            origin.op,
            if origin.marks.backward { " (backward)" } else { "" },
            in_layer(origin)
        ),
    };
    format!("{name}: {info}")
}

fn in_layer(origin: &Origin) -> String {
    origin.layer.as_ref().map(|layer| format!(" in {layer}")).unwrap_or_default()
}

/// What a phase needs for itself: its temporaries, and its exchange buffers.
fn own_memory(listing: &Listing<'_>, PhaseAt { point, phase, .. }: &PhaseAt, fullest_tile: usize) -> [Allocation; 2] {
    let origin = listing.origins[*point];
    let source = origin.map_or_else(|| "the host".into(), |origin| origin.source.to_string());
    let layer = origin.map(in_layer).unwrap_or_default();
    [("partial results", false), ("exchange buffers", true)].map(|(what, is_exchanged)| {
        let scratch: Vec<_> = phase.scratch.iter().filter(|held| held.is_exchanged == is_exchanged).collect();
        allocation(format!("{what} of {}{layer}", phase.name), source.clone(), &scratch, fullest_tile)
    })
}

/// Sums `parts` over all tiles, and on the fullest.
fn allocation(name: String, source: String, parts: &[&TileBytes], fullest_tile: usize) -> Allocation {
    let mut allocation = Allocation { name, source, bytes: 0, tile_bytes: 0 };
    for part in parts {
        part.for_each(|tile, bytes| {
            allocation.bytes += bytes;
            allocation.tile_bytes += if tile == fullest_tile { bytes } else { 0 };
        });
    }
    allocation
}
