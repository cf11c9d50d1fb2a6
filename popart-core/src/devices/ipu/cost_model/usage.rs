//! The bytes on each tile, as buffers come and go.

use super::phases::TileBytes;
use crate::profile::TileMemory;

#[derive(Clone, Copy)]
struct TileUsage {
    /// All that it holds now.
    bytes: usize,
    /// The exchange buffers among that.
    exchanged: usize,
    /// `bytes` and `exchanged` at its peak, and the step at which that was.
    peak: (usize, usize, Option<usize>),
}

pub struct MemoryUsage {
    /// What each tile needs throughout.
    fixed: Vec<TileMemory>,
    tiles: Vec<TileUsage>,
    /// The bytes on all tiles.
    pub total: usize,
    /// The tiles from this one on have had nothing added, so `fullest` can skip them.
    reach: usize,
    fullest_fixed: usize,
}

impl MemoryUsage {
    pub fn new(fixed: Vec<TileMemory>) -> Self {
        let bytes = || fixed.iter().map(TileMemory::total);
        let tiles = bytes().map(|bytes| TileUsage { bytes, exchanged: 0, peak: (bytes, 0, None) }).collect();
        let (total, fullest_fixed) = (bytes().sum(), bytes().max().unwrap_or(0));
        Self { fixed, tiles, total, reach: 0, fullest_fixed }
    }

    /// Adds what `step` is the first to need.
    pub fn add(&mut self, held: &TileBytes, step: usize) {
        held.for_each(|tile, bytes| {
            let tile = &mut self.tiles[tile];
            tile.bytes += bytes;
            tile.exchanged += if held.is_exchanged { bytes } else { 0 };
            if tile.bytes > tile.peak.0 {
                tile.peak = (tile.bytes, tile.exchanged, Some(step));
            }
            self.total += bytes;
        });
        self.reach = self.reach.max(held.shares.last().map_or(0, |&(tile, _)| held.first_tile + tile + 1));
    }

    pub fn remove(&mut self, held: &TileBytes) {
        held.for_each(|tile, bytes| {
            let tile = &mut self.tiles[tile];
            tile.bytes -= bytes;
            tile.exchanged -= if held.is_exchanged { bytes } else { 0 };
            self.total -= bytes;
        });
    }

    /// The bytes on the tile that has most now.
    pub fn fullest(&self) -> usize {
        self.tiles[..self.reach].iter().fold(self.fullest_fixed, |fullest, tile| fullest.max(tile.bytes))
    }

    /// Each tile at its peak, with the step at which that is.
    pub fn peaks(&self) -> impl Iterator<Item = (TileMemory, Option<usize>)> {
        self.fixed.iter().zip(&self.tiles).map(|(fixed, &TileUsage { peak: (bytes, exchange_buffers, step), .. })| {
            (TileMemory { temporaries: bytes - exchange_buffers - fixed.total(), exchange_buffers, ..*fixed }, step)
        })
    }
}
