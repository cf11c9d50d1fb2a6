//! What copies take: between buffers, between chips, and to and from the host and remote memory.

use super::phases::{Costing, Exchange, Holding, Lane, Phase, off_chip};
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
}

/// The bytes on all tiles, and on the tile that has most.
fn extent(holding: &Holding) -> (usize, usize) {
    let elements = || holding.shares.iter().map(|&(_, elements)| elements);
    (elements().sum::<usize>() * holding.size, elements().max().unwrap_or(0) * holding.size)
}

impl Costing<'_> {
    pub fn copy(&mut self, from: BufferId, to: BufferId) -> Option<Phase> {
        let (source, destination) = (self.buffer(from)?, self.buffer(to)?);
        if source.ipu != destination.ipu {
            return Some(self.link(&source, &destination));
        }
        let (from, to) = (self.tables.mappings.get(&from)?, self.tables.mappings.get(&to)?);
        let mut phase = self.rearrange("Copy", from, to, destination.size);
        let (bytes, tile_bytes) = extent(&destination);
        if phase.tiles == 0 {
            phase.cycles = Cycles { compute: costs::copy(tile_bytes), ..phase.cycles }.summed();
            phase.tiles = destination.shares.len();
            phase.tile_compute = phase.cycles.compute as f64 * bytes as f64 / tile_bytes.max(1) as f64;
        }
        Some(phase)
    }

    /// An exchange straight from one mapping into another.
    fn rearrange(&mut self, name: &str, from: &Mapping, to: &Mapping, size: usize) -> Phase {
        let (mut phase, mut exchange) = (self.phase(name, to.chip), Exchange::default());
        exchange.add(&self.traffic(&to.regions, from).0, size as f64, false);
        phase.tiles = exchange.charge(&mut phase, 1);
        phase
    }

    /// Between two chips. Each element crosses once, however many tiles then take it.
    pub fn link(&mut self, from: &Holding, to: &Holding) -> Phase {
        let [sent, received] = [from, to].map(extent);
        let cycles = self.inter_ipu(from.ipu.abs_diff(to.ipu), sent.0.min(received.0), sent.1.max(received.1));
        let phase = self.phase(format!("Copy between IPUs {} and {}", from.ipu, to.ipu), to.ipu);
        Phase { lane: Lane::Chips, cycles, tiles: to.shares.len(), ..phase }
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
            Request::RemoteLoad(_) => {
                self.transfers(&task.writes, Transfer { name: "Remote load", is_remote: true, ..Transfer::INPUT })
            }
            Request::RemoteStore(_) => {
                self.transfers(&task.reads[1..], Transfer { name: "Remote store", is_remote: true, ..Transfer::OUTPUT })
            }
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
            if let Some(holding) = self.buffer(id).filter(|holding| !holding.shares.is_empty()) {
                let mut own = self.transfer(id, &holding, transfer, std::mem::take(&mut latency));
                if !transfer.is_inbound {
                    own.reverse();
                }
                phases.append(&mut own);
            }
        }
        phases
    }

    /// One buffer's phases, from the link inwards.
    fn transfer(&mut self, id: BufferId, holding: &Holding, transfer: Transfer, latency: u64) -> Vec<Phase> {
        let (bytes, tile_bytes) = extent(holding);
        let (chip, is_remote) = (self.machine.chip, transfer.is_remote);
        let over_link = |tile_bytes| off_chip(latency + Link::HOST.duration(chip, bytes, tile_bytes), is_remote);
        let mut outer = Phase { tiles: holding.shares.len(), ..self.phase(transfer.name, holding.ipu) };

        if let Some(landing) = (!transfer.blocks).then(|| self.reserve_on_io_tiles(holding.ipu, bytes)).flatten() {
            let mut hop = Phase { tiles: outer.tiles, ..self.phase("Exchange with IO tiles", holding.ipu) };
            let exchange = EXCHANGE_LATENCY_CYCLES + landing.max(tile_bytes).div_ceil(EXCHANGE_BYTES_PER_CYCLE) as u64;
            hop.cycles = Cycles { exchange, ..hop.cycles }.summed();
            hop.tile_exchange = (2 * bytes / EXCHANGE_BYTES_PER_CYCLE) as f64;
            (outer.lane, hop.lane) =
                if transfer.is_inbound { (Lane::IoAhead, Lane::AfterIo) } else { (Lane::IoBehind, Lane::Tiles) };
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
        let landing = Holding { is_exchanged: true, ..self.holding(mapping.chip, &in_order.regions, holding.size) };
        let inner = self.rearrange("Rearrange", &in_order, mapping, holding.size);
        outer.cycles = over_link(extent(&landing).1);
        [outer, inner].map(|phase| Phase { holdings: vec![landing.clone()], ..phase }).into()
    }

    /// Gives a transfer a buffer of its own on a chip's IO tiles, and returns each one's share. With no room there, the
    /// compute tiles must do the transfer themselves.
    fn reserve_on_io_tiles(&mut self, ipu: usize, bytes: usize) -> Option<usize> {
        let (count, end) = (self.machine.io_tiles, (ipu + 1) * self.machine.tiles_per_ipu);
        let tiles = &mut self.tiles[end - count..end];
        // The rest is left for the control program.
        let room = self.machine.tile_bytes * 3 / 4 - tiles.first()?.variables;
        let share = Some(bytes.div_ceil(count)).filter(|&share| share <= room)?;
        tiles.iter_mut().for_each(|tile| tile.variables += share);
        Some(share)
    }
}
