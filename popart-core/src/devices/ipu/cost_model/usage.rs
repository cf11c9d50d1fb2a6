//! The bytes on each tile, as buffers come and go.
//!
//! Layers and the rounds of a pipeline bring a chip to the same state again and again. A state is known by a hash of the
//! layouts that are alive, and tiles are visited only when it is new.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;

use rustc_hash::FxHashMap;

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

/// A way for memory to lie on a chip's tiles.
struct Layout<'a> {
    held: &'a TileBytes,
    bytes: usize,
    hash: u128,
}

#[derive(Default)]
struct ChipUsage {
    /// The sum of the hashes of all that is alive.
    state: u128,
    /// For each layout, how many more are alive than its tiles show.
    pending: FxHashMap<usize, isize>,
    /// The bytes on its fullest tile, in each state that it has been in.
    fullest: FxHashMap<u128, usize>,
}

/// A layout's chip, shares, size, slices, and whether it is exchanged.
type Key = (usize, *const [(usize, usize)], usize, usize, bool);

pub struct MemoryUsage<'a> {
    /// What each tile needs throughout.
    fixed: Vec<TileMemory>,
    tiles: Vec<TileUsage>,
    chips: Vec<ChipUsage>,
    layouts: Vec<Layout<'a>>,
    numbers: FxHashMap<Key, usize>,
    /// The bytes on all tiles.
    pub total: usize,
}

impl<'a> MemoryUsage<'a> {
    pub fn new(fixed: Vec<TileMemory>, ipus: usize) -> Self {
        let bytes = || fixed.iter().map(TileMemory::total);
        let tiles = bytes().map(|bytes| TileUsage { bytes, exchanged: 0, peak: (bytes, 0, None) }).collect();
        let (total, chips) = (bytes().sum(), (0..ipus).map(|_| ChipUsage::default()).collect());
        Self { fixed, tiles, chips, layouts: Vec::new(), numbers: FxHashMap::default(), total }
    }

    /// Adds memory if `count` is 1, and removes it if that is -1.
    pub fn change(&mut self, held: &'a TileBytes, count: isize) {
        let key = (held.ipu, Rc::as_ptr(&held.shares), held.size, held.slices, held.is_exchanged);
        let number = *self.numbers.entry(key).or_insert_with(|| {
            let (number, mut bytes) = (self.layouts.len(), 0);
            held.for_each(|_, share| bytes += share);
            let [low, high] = [0, 1].map(|half| BuildHasherDefault::<DefaultHasher>::new().hash_one((number, half)));
            self.layouts.push(Layout { held, bytes, hash: u128::from(high) << 64 | u128::from(low) });
            number
        });
        let (Layout { bytes, hash, .. }, chip) = (&self.layouts[number], &mut self.chips[held.ipu]);
        self.total = self.total.wrapping_add_signed(*bytes as isize * count);
        chip.state = chip.state.wrapping_add(hash.wrapping_mul(count as u128));
        *chip.pending.entry(number).or_default() += count;
    }

    /// Notes the peaks of a step, all of whose memory has been added. Gives the bytes on the tile that has most.
    pub fn reach(&mut self, step: usize) -> usize {
        let (mut most, tiles_per_ipu) = (0, self.tiles.len() / self.chips.len());
        for (ipu, ChipUsage { state, pending, fullest }) in self.chips.iter_mut().enumerate() {
            most = most.max(*fullest.entry(*state).or_insert_with(|| {
                for (number, count) in pending.drain().filter(|&(_, count)| count != 0) {
                    let held = self.layouts[number].held;
                    held.for_each(|tile, bytes| {
                        let (tile, change) = (&mut self.tiles[tile], bytes as isize * count);
                        tile.bytes = tile.bytes.wrapping_add_signed(change);
                        tile.exchanged = tile.exchanged.wrapping_add_signed(if held.is_exchanged { change } else { 0 });
                    });
                }
                self.tiles[ipu * tiles_per_ipu..][..tiles_per_ipu].iter_mut().fold(0, |most, tile| {
                    if tile.bytes > tile.peak.0 {
                        tile.peak = (tile.bytes, tile.exchanged, Some(step));
                    }
                    tile.bytes.max(most)
                })
            }));
        }
        most
    }

    /// Each tile at its peak, with the step at which that is.
    pub fn peaks(&self) -> impl Iterator<Item = (TileMemory, Option<usize>)> {
        self.fixed.iter().zip(&self.tiles).map(|(fixed, &TileUsage { peak: (bytes, exchange_buffers, step), .. })| {
            (TileMemory { temporaries: bytes - exchange_buffers - fixed.total(), exchange_buffers, ..*fixed }, step)
        })
    }
}
