//! What copies take: between buffers, between chips, and to and from the host and remote memory.

use super::exchange::Volume;
use super::phases::{CostModel, Executor, Phase, TileBytes, off_chip};
use crate::devices::ipu::costs;
use crate::profile::Cycles;
use crate::program::{BufferId, Groups, Request, Task};
use crate::tiles::machine::Mapping;
use crate::tiles::machine::chip::{EXCHANGE_BYTES_PER_CYCLE, EXCHANGE_LATENCY_CYCLES, GLOBAL_SYNC_CYCLES, Link};

/// A movement of one buffer over the host's link.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub name: &'static str,
    pub is_inbound: bool,
    /// Whether the other end is a remote buffer.
    pub is_remote: bool,
    /// Whether the tiles can have nothing to do until it is over, so that IO tiles wouldn't help.
    pub blocks: bool,
}

impl Transfer {
    pub const INPUT: Self = Self { name: "From host", is_inbound: true, is_remote: false, blocks: false };
    pub const OUTPUT: Self = Self { name: "To host", is_inbound: false, ..Self::INPUT };
    const REMOTE_LOAD: Self = Self { name: "Remote load", is_remote: true, ..Self::INPUT };
    const REMOTE_STORE: Self = Self { name: "Remote store", is_remote: true, ..Self::OUTPUT };
}

/// The bytes on all tiles, and on the tile that has most.
fn extent(held: &TileBytes) -> (usize, usize) {
    let elements = || held.shares.iter().map(|&(_, elements)| elements);
    (elements().sum::<usize>() * held.size, elements().max().unwrap_or(0) * held.size)
}

impl CostModel<'_> {
    /// A buffer that no tile holds is in streaming memory.
    pub fn copy(&mut self, from: BufferId, to: BufferId) -> Vec<Phase> {
        match [from, to].map(|id| self.tables.mappings.contains_key(&id)) {
            [false, _] => self.transfers(&[to], Transfer::REMOTE_LOAD),
            [_, false] => self.transfers(&[from], Transfer::REMOTE_STORE),
            _ => self.copy_between_tiles(from, to).into_iter().collect(),
        }
    }

    fn copy_between_tiles(&mut self, from: BufferId, to: BufferId) -> Option<Phase> {
        let (source, destination) = (self.buffer(from)?, self.buffer(to)?);
        if source.ipu != destination.ipu {
            return Some(self.link(&source, &destination));
        }
        let (from, to) = (self.tables.mappings.get(&from)?, self.tables.mappings.get(&to)?);
        let mut phase = self.rearrange("Copy", from, to, destination.size);
        let (bytes, tile_bytes) = extent(&destination);
        // Nothing is exchanged, so each tile copies its own share.
        if phase.tiles == 0 {
            phase.cycles = Cycles { compute: costs::copy(tile_bytes), ..phase.cycles }.summed();
            phase.tiles = destination.shares.len();
            phase.tile_compute = phase.cycles.compute as f64 * bytes as f64 / tile_bytes.max(1) as f64;
        }
        Some(phase)
    }

    /// An exchange straight from one mapping into another.
    fn rearrange(&mut self, name: &str, from: &Mapping, to: &Mapping, size: usize) -> Phase {
        let (mut phase, volume) = (self.phase(name, to.chip), Volume { size, slices: 1, times: 1, is_written: false });
        let traffic = self.traffic(&to.regions, from);
        phase.tiles = self.charge(&[(traffic, volume)], &mut phase, 1);
        phase
    }

    /// Between two chips. Each element crosses once, however many tiles then take it.
    pub fn link(&mut self, from: &TileBytes, to: &TileBytes) -> Phase {
        let [sent, received] = [from, to].map(extent);
        let cycles = self.inter_ipu(from.ipu.abs_diff(to.ipu), sent.0.min(received.0), sent.1.max(received.1));
        let phase = self.phase(format!("Copy between IPUs {} and {}", from.ipu, to.ipu), to.ipu);
        Phase { executor: Executor::Chips, cycles, tiles: to.shares.len(), ..phase }
    }

    /// A global sync, and then `bytes` over `hops` links, of which one tile handles at most `tile_bytes`.
    fn inter_ipu(&self, hops: usize, bytes: usize, tile_bytes: usize) -> Cycles {
        let (link, chip) = (Link::to_chip(hops), self.machine.chip);
        let inter_ipu = link.latency(chip) + link.duration(chip, bytes, tile_bytes);
        Cycles { sync: GLOBAL_SYNC_CYCLES, inter_ipu, ..Cycles::default() }.summed()
    }

    pub fn request(&mut self, task: &Task, request: &Request) -> Vec<Phase> {
        match request {
            Request::Function(_) => self.host_call(task, "Host function"),
            Request::Print(..) => self.host_call(task, "Print"),
            Request::Load(..) => self.transfers(&task.writes, Transfer::INPUT),
            Request::Store(..) => self.transfers(&task.reads, Transfer::OUTPUT),
            Request::ReplicaIndex => Vec::new(),
            Request::Collective(_, groups) => self.collective(task.writes[0], *groups).into_iter().collect(),
            // The offset travels in the request.
            Request::RemoteLoad(_) => self.transfers(&task.writes, Transfer::REMOTE_LOAD),
            Request::RemoteStore(_) => self.transfers(&task.reads[1..], Transfer::REMOTE_STORE),
        }
    }

    /// All of a result but this replica's own part comes over the links, while as much leaves.
    fn collective(&mut self, result: BufferId, Groups { size, stride }: Groups) -> Option<Phase> {
        let to = self.buffer(result)?;
        let (bytes, tile_bytes) = extent(&to);
        let cycles = self.inter_ipu((size - 1) * stride * self.machine.ipus, bytes - bytes / size, tile_bytes);
        Some(Phase { cycles, tiles: to.shares.len(), ..self.phase("Exchange between replicas", to.ipu) })
    }

    /// The operands go to the host, and the results come back. The host's own time isn't known.
    pub fn host_call(&mut self, task: &Task, name: &'static str) -> Vec<Phase> {
        let mut phases = self.transfers(&task.reads, Transfer { name, blocks: true, ..Transfer::OUTPUT });
        phases.extend(self.transfers(&task.writes, Transfer { name, blocks: true, ..Transfer::INPUT }));
        phases
    }

    /// Buffers that move one after another, so that only the first waits for the link.
    pub fn transfers(&mut self, buffers: &[BufferId], transfer: Transfer) -> Vec<Phase> {
        let mut latency = Link::HOST.latency(self.machine.chip);
        let mut phases = Vec::new();
        for &id in buffers {
            if let Some(held) = self.buffer(id).filter(|held| !held.shares.is_empty()) {
                let mut own = self.transfer(id, &held, transfer, std::mem::take(&mut latency));
                if !transfer.is_inbound {
                    own.reverse();
                }
                phases.append(&mut own);
            }
        }
        phases
    }

    /// One buffer's phases, from the link inwards.
    fn transfer(&mut self, id: BufferId, held: &TileBytes, transfer: Transfer, latency: u64) -> Vec<Phase> {
        let (bytes, tile_bytes) = extent(held);
        let (chip, is_remote) = (self.machine.chip, transfer.is_remote);
        let latency = latency + (held.slices as u64 - 1) * Link::HOST.latency(chip);
        let over_link = |tile_bytes| off_chip(latency + Link::HOST.duration(chip, bytes, tile_bytes), is_remote);
        let mut outer = Phase { tiles: held.shares.len(), ..self.phase(transfer.name, held.ipu) };

        if let Some(landing) = (!transfer.blocks).then(|| self.reserve_on_io_tiles(held.ipu, bytes)).flatten() {
            let mut hop = Phase { tiles: outer.tiles, ..self.phase("Exchange with IO tiles", held.ipu) };
            let exchange = EXCHANGE_LATENCY_CYCLES + landing.max(tile_bytes).div_ceil(EXCHANGE_BYTES_PER_CYCLE) as u64;
            hop.cycles = Cycles { exchange, ..hop.cycles }.summed();
            hop.tile_exchange = (2 * bytes / EXCHANGE_BYTES_PER_CYCLE) as f64;
            outer.executor = if transfer.is_inbound { Executor::IoAhead } else { Executor::IoBehind };
            hop.executor = if transfer.is_inbound { Executor::AfterIo } else { Executor::Tiles };
            return vec![Phase { cycles: over_link(landing), tiles: self.machine.io_tiles, ..outer }, hop];
        }

        // The host gathers a regular layout itself. Other data lands in order, and the tiles then put it in its place.
        let buffer = &self.program[id];
        let is_scattered =
            |mapping: &&Mapping| mapping.grid().is_none() && mapping.regions.intervals().len() > outer.tiles;
        let Some(mapping) = self.tables.mappings.get(&id).filter(is_scattered) else {
            return vec![Phase { cycles: over_link(tile_bytes), ..outer }];
        };
        let in_order =
            Mapping::linear(mapping.chip, buffer.info.data_type(), buffer.info.elements(), self.tables.tiles);
        let landing = TileBytes { is_exchanged: true, ..self.tile_bytes(mapping.chip, &in_order.regions, held.size) };
        let inner = self.rearrange("Rearrange", &in_order, mapping, held.size);
        outer.cycles = over_link(extent(&landing).1);
        [outer, inner].map(|phase| Phase { scratch: vec![landing.clone()], ..phase }).into()
    }

    /// Gives a transfer a buffer of its own on a chip's IO tiles, and returns each one's share. If it doesn't fit, the
    /// compute tiles must do the transfer themselves.
    fn reserve_on_io_tiles(&mut self, ipu: usize, bytes: usize) -> Option<usize> {
        let (count, end) = (self.machine.io_tiles, (ipu + 1) * self.machine.tiles_per_ipu);
        let tiles = &mut self.tiles[end - count..end];
        // The rest is left for the control program.
        let free_bytes = self.machine.tile_bytes * 3 / 4 - tiles.first()?.variables;
        let share = Some(bytes.div_ceil(count)).filter(|&share| share <= free_bytes)?;
        tiles.iter_mut().for_each(|tile| tile.variables += share);
        Some(share)
    }
}
