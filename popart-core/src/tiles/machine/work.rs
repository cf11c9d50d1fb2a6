//! What each tile does in a compute set. The IPU model counts cycles and bytes from this.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use popart_kernels::DataType;

use super::grid::{Grid, volume};
use super::mapping::{Interval, Mapping, Regions};

/// A tile's workers take turns, so one worker's cycle lasts this many of the tile's.
pub const WORKERS: usize = 6;

/// What the tiles of one chip do to carry out a compute set.
#[derive(Clone, Debug, Default)]
pub struct Work {
    /// The chip's number.
    pub chip: usize,
    /// In order. A view, which moves nothing, has none.
    pub supersteps: Vec<Superstep>,
    /// What supersteps hand on, such as partial sums. Each lives from the first that touches it to the last.
    pub temporaries: Vec<(DataType, Mapping)>,
}

/// A sync, an exchange of inputs, vertices, and an exchange of the outputs that belong to other tiles.
#[derive(Clone, Debug)]
pub struct Superstep {
    /// How often it runs, which is more than once where an op is split in time.
    pub passes: usize,
    /// What runs.
    pub vertices: Vec<Vertices>,
    /// How long tiles take.
    pub cycles: TileCycles,
    /// What tiles read.
    pub inputs: Vec<Access>,
    /// What tiles write.
    pub outputs: Vec<Access>,
}

/// A kind of vertex.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Codelet {
    /// Its name, with its element types, such as `Scale<f32>`.
    pub name: Arc<str>,
    /// The size of its code, which a tile holds once.
    pub code_bytes: usize,
    /// Whether it has no cycle estimate, so that a default stands in.
    pub default_estimate: bool,
}

/// A superstep's vertices of one kind.
#[derive(Clone, Debug)]
pub struct Vertices {
    /// Their kind.
    pub codelet: Codelet,
    /// Where they are.
    pub placement: Placement,
}

/// The tiles that have vertices.
#[derive(Clone, Debug)]
pub enum Placement {
    /// One vertex for each block of a grid.
    Grid {
        /// The grid.
        grid: Arc<Grid>,
        /// Each vertex's state and descriptors.
        state_bytes: usize,
    },
    /// An entry for each tile that has any.
    Listed(Arc<[Residents]>),
}

/// One tile's vertices of one kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Residents {
    /// The tile.
    pub tile: usize,
    /// How many there are.
    pub count: usize,
    /// The state and descriptors of them all.
    pub state_bytes: usize,
}

impl Placement {
    /// Calls `visit` for each tile that has vertices.
    pub fn for_each(&self, mut visit: impl FnMut(Residents)) {
        match self {
            &Self::Grid { ref grid, state_bytes } => {
                grid.for_each(|tile, _| visit(Residents { tile, count: 1, state_bytes }));
            }
            Self::Listed(tiles) => tiles.iter().copied().for_each(visit),
        }
    }
}

/// How many cycles each tile computes for in one pass.
#[derive(Clone, Debug)]
pub enum TileCycles {
    /// The tile with a grid's largest block takes `slowest`, and the others take less in proportion.
    Grid {
        /// The grid.
        grid: Arc<Grid>,
        /// The slowest tile's cycles.
        slowest: u64,
    },
    /// Each busy tile, with its cycles.
    Listed(Arc<[(usize, u64)]>),
}

impl TileCycles {
    /// Calls `visit` with each busy tile and its cycles.
    pub fn for_each(&self, mut visit: impl FnMut(usize, u64)) {
        match self {
            Self::Grid { grid, slowest } => {
                let mut largest = 1;
                grid.for_each(|_, block| largest = largest.max(volume(block)));
                let cycles = |elements: usize| (*slowest as u128 * elements as u128 / largest as u128) as u64;
                grid.for_each(|tile, block| visit(tile, cycles(volume(block))));
            }
            Self::Listed(tiles) => tiles.iter().for_each(|&(tile, cycles)| visit(tile, cycles)),
        }
    }
}

/// Something that vertices touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Slot {
    /// The buffer at this index of the compute set's reads.
    Read(usize),
    /// The buffer at this index of the compute set's writes.
    Write(usize),
    /// One of the work's temporaries.
    Temporary(usize),
}

/// The elements of one buffer that each tile reads, or writes. Those that it doesn't hold are exchanged.
#[derive(Clone, Debug)]
pub struct Access {
    /// The buffer.
    pub slot: Slot,
    /// Each tile's elements, over all passes.
    pub regions: Regions,
    /// A tile has one of this many equal slices of its regions at a time.
    pub slices: usize,
    /// How often a slice is exchanged, over all passes. If that isn't in every pass, it is kept in between.
    pub exchanges: usize,
}

impl Access {
    /// An access to all of `regions`, which are exchanged once.
    pub fn new(slot: Slot, regions: impl Into<Regions>) -> Self {
        Self { slot, regions: regions.into(), slices: 1, exchanges: 1 }
    }

    /// The same regions, a slice at a time.
    pub fn in_slices(self, slices: usize) -> Self {
        Self { slices, exchanges: slices, ..self }
    }

    /// The same regions, with new values in each of `passes` passes.
    pub fn in_every_pass(self, passes: usize) -> Self {
        Self { exchanges: passes, ..self }
    }
}

/// The workers that run a vertex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workers {
    /// Whichever is free first.
    One,
    /// All six, together.
    All,
}

/// Gathers vertices that are placed one by one into the [`Work`] of a single superstep.
#[derive(Debug, Default)]
pub struct VertexList {
    /// Each kind of vertex with its residents, by tile.
    codelets: Vec<(Codelet, Vec<Residents>)>,
    /// Each worker's own cycles, by tile.
    workers: Vec<[u64; WORKERS]>,
    inputs: BTreeMap<Slot, Vec<Interval>>,
    outputs: BTreeMap<Slot, Vec<Interval>>,
}

impl VertexList {
    /// Adds a vertex that keeps each of its workers busy for `cycles` of their own.
    pub fn add(&mut self, tile: usize, codelet: &Codelet, workers: Workers, cycles: u64, state_bytes: usize) {
        let kind = self.codelets.iter().position(|(known, _)| known == codelet).unwrap_or_else(|| {
            self.codelets.push((codelet.clone(), Vec::new()));
            self.codelets.len() - 1
        });
        let residents = entry(&mut self.codelets[kind].1, tile);
        *residents = Residents { tile, count: residents.count + 1, state_bytes: residents.state_bytes + state_bytes };

        // The workers are kept in order, the least busy first.
        let busy = entry(&mut self.workers, tile);
        match workers {
            Workers::One => busy[0] = busy[0].saturating_add(cycles),
            Workers::All => *busy = [busy[WORKERS - 1].saturating_add(cycles); WORKERS],
        }
        busy.sort_unstable();
    }

    /// Notes that a vertex on `tile` reads these elements. A field that is read and written is noted both ways.
    pub fn read(&mut self, tile: usize, slot: Slot, elements: Range<usize>) {
        self.inputs.entry(slot).or_default().push(Interval { elements, tile });
    }

    /// Notes that a vertex on `tile` writes these elements.
    pub fn write(&mut self, tile: usize, slot: Slot, elements: Range<usize>) {
        self.outputs.entry(slot).or_default().push(Interval { elements, tile });
    }

    /// The work of all the vertices, on `chip`.
    pub fn finish(self, chip: usize) -> Work {
        let accesses = |slots: BTreeMap<Slot, Vec<Interval>>| {
            slots.into_iter().map(|(slot, intervals)| Access::new(slot, Regions::listed(intervals))).collect()
        };
        let vertices = self.codelets.into_iter().map(|(codelet, tiles)| {
            let placement = Placement::Listed(tiles.into_iter().filter(|residents| residents.count > 0).collect());
            Vertices { codelet, placement }
        });
        let cycles = self.workers.iter().map(|busy| busy[WORKERS - 1].saturating_mul(WORKERS as u64));
        let superstep = Superstep {
            passes: 1,
            vertices: vertices.collect(),
            cycles: TileCycles::Listed(cycles.enumerate().filter(|&(_, cycles)| cycles > 0).collect()),
            inputs: accesses(self.inputs),
            outputs: accesses(self.outputs),
        };
        Work { chip, supersteps: vec![superstep], temporaries: Vec::new() }
    }
}

fn entry<T: Clone + Default>(tiles: &mut Vec<T>, tile: usize) -> &mut T {
    if tiles.len() <= tile {
        tiles.resize(tile + 1, T::default());
    }
    &mut tiles[tile]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tile_takes_as_long_as_its_busiest_worker() {
        let codelet = Codelet { name: "Test".into(), code_bytes: 0, default_estimate: false };
        let mut list = VertexList::default();
        for (tile, count) in [(0, 1), (1, 6), (3, 7)] {
            (0..count).for_each(|_| list.add(tile, &codelet, Workers::One, 10, 8));
        }
        list.add(0, &codelet, Workers::All, 5, 8);
        let mut cycles = Vec::new();
        list.finish(0).supersteps[0].cycles.for_each(|tile, count| cycles.push((tile, count)));
        assert_eq!(cycles, [(0, 90), (1, 60), (3, 120)]);
    }
}
