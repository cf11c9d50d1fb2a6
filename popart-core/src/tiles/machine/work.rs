//! What each tile does in a compute set. The IPU model counts cycles and bytes from this.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use popart_kernels::DataType;

use super::grid::Grid;
use super::mapping::{Interval, Mapping, Regions, for_tile};

/// A tile's workers take turns, so one worker's cycle lasts this many of the tile's.
pub const WORKERS: usize = 6;

/// What the tiles of one chip do to carry out a compute set.
#[derive(Clone, Debug, Default)]
pub(crate) struct Work {
    /// The chip's number.
    pub chip: usize,
    /// In order. A view, which moves nothing, has none.
    pub supersteps: Vec<Superstep>,
    /// What supersteps hand on, such as partial sums. Each lives from the first that touches it to the last.
    pub temporaries: Vec<(DataType, Mapping)>,
}

/// A sync, an exchange of inputs, vertices, and an exchange of the outputs that belong to other tiles.
#[derive(Clone, Debug)]
pub(crate) struct Superstep {
    /// What runs.
    pub vertices: Vertices,
    /// What tiles read.
    pub inputs: Vec<Access>,
    /// What tiles write.
    pub outputs: Vec<Access>,
}

impl Superstep {
    /// How often it runs, which is more than once where an op is split serially.
    pub fn iterations(&self) -> usize {
        if let Vertices::Grid(vertices) = &self.vertices { vertices.iterations } else { 1 }
    }
}

/// A kind of vertex.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Codelet {
    /// Its name, with its element types, such as `Scale<f32>`.
    pub name: Arc<str>,
    /// The size of its code, which a tile holds once.
    pub code_bytes: usize,
    /// Whether it has no cycle estimate, so that a default stands in.
    pub default_estimate: bool,
}

/// A superstep's vertices. A built-in op's are kept as a rule, since a list for every op of a large model would take
/// too much memory.
#[derive(Clone, Debug)]
pub(crate) enum Vertices {
    Grid(Box<GridVertices>),
    Listed(VertexList),
}

/// One vertex for each block of a grid.
#[derive(Clone, Debug)]
pub(crate) struct GridVertices {
    pub codelet: Codelet,
    pub grid: Grid,
    /// The cycles of the largest block in one iteration. Smaller blocks take less in proportion.
    pub cycles: u64,
    pub iterations: usize,
    /// Each vertex's state and descriptors.
    pub state_bytes: usize,
}

/// Vertices, tile by tile.
#[derive(Clone, Debug)]
pub(crate) struct VertexList {
    /// Each codelet, with the tiles that have vertices of it.
    pub codelets: Vec<(Codelet, Vec<TileVertices>)>,
    /// Each busy tile, with its cycles in one iteration.
    pub cycles: Vec<(usize, u64)>,
}

/// One tile's vertices of one codelet.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TileVertices {
    pub tile: usize,
    pub count: usize,
    /// The state and descriptors of them all.
    pub state_bytes: usize,
}

/// One of the buffers that a task's vertices access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum BufferRef {
    /// The buffer at this index of the compute set's reads.
    Read(usize),
    /// The buffer at this index of the compute set's writes.
    Write(usize),
    /// One of the work's temporaries.
    Temporary(usize),
}

/// The elements of one buffer that each tile reads, or writes. Those that it doesn't hold are exchanged.
#[derive(Clone, Debug)]
pub(crate) struct Access {
    /// The buffer.
    pub buffer: BufferRef,
    /// Each tile's elements, over all iterations.
    pub regions: Regions,
    /// A tile has one of this many equal slices of its regions at a time.
    pub slices: usize,
    /// How often a slice is exchanged, over all iterations. If that isn't in every iteration, it is kept in between.
    pub exchanges: usize,
    /// Whether what is imported needs a buffer of its own.
    pub is_buffered: bool,
}

impl Access {
    /// An access to all of `regions`, which are exchanged once.
    pub fn new(buffer: BufferRef, regions: impl Into<Regions>) -> Self {
        Self { buffer, regions: regions.into(), slices: 1, exchanges: 1, is_buffered: true }
    }

    /// The same regions, a slice at a time.
    pub fn in_slices(self, slices: usize) -> Self {
        Self { slices, exchanges: slices, ..self }
    }

    /// The same regions, which are received straight into the superstep's output.
    pub fn unbuffered(self) -> Self {
        Self { is_buffered: false, ..self }
    }

    /// The same regions, with new values in each of `iterations` iterations.
    pub fn in_every_iteration(self, iterations: usize) -> Self {
        Self { exchanges: iterations, ..self }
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
pub(crate) struct WorkBuilder {
    /// Each kind of vertex with its residents, by tile.
    codelets: Vec<(Codelet, Vec<TileVertices>)>,
    /// Each worker's own cycles, by tile.
    workers: Vec<[u64; WORKERS]>,
    inputs: BTreeMap<BufferRef, Vec<Interval>>,
    outputs: BTreeMap<BufferRef, Vec<Interval>>,
}

impl WorkBuilder {
    /// Adds a vertex that keeps each of its workers busy for `cycles` of their own.
    pub fn add(&mut self, tile: usize, codelet: &Codelet, workers: Workers, cycles: u64, state_bytes: usize) {
        let kind = self.codelets.iter().position(|(known, _)| known == codelet).unwrap_or_else(|| {
            self.codelets.push((codelet.clone(), Vec::new()));
            self.codelets.len() - 1
        });
        let vertices = for_tile(&mut self.codelets[kind].1, tile);
        *vertices = TileVertices { tile, count: vertices.count + 1, state_bytes: vertices.state_bytes + state_bytes };

        // Greedy list scheduling: a vertex goes to the worker that is free first, so they are kept sorted.
        let busy = for_tile(&mut self.workers, tile);
        match workers {
            Workers::One => busy[0] = busy[0].saturating_add(cycles),
            Workers::All => *busy = [busy[WORKERS - 1].saturating_add(cycles); WORKERS],
        }
        busy.sort_unstable();
    }

    /// Notes that a vertex on `tile` reads these elements. A field that is read and written is noted both ways.
    pub fn read(&mut self, tile: usize, buffer: BufferRef, elements: Range<usize>) {
        self.inputs.entry(buffer).or_default().push(Interval { elements, tile });
    }

    /// Notes that a vertex on `tile` writes these elements.
    pub fn write(&mut self, tile: usize, buffer: BufferRef, elements: Range<usize>) {
        self.outputs.entry(buffer).or_default().push(Interval { elements, tile });
    }

    /// The work of all the vertices, on `chip`.
    pub fn finish(mut self, chip: usize) -> Work {
        let accesses = |buffers: BTreeMap<BufferRef, Vec<Interval>>| {
            buffers.into_iter().map(|(buffer, intervals)| Access::new(buffer, Regions::listed(intervals))).collect()
        };
        self.codelets.iter_mut().for_each(|(_, tiles)| tiles.retain(|vertices| vertices.count > 0));
        let cycles = self.workers.iter().map(|busy| busy[WORKERS - 1].saturating_mul(WORKERS as u64));
        let cycles = cycles.enumerate().filter(|&(_, cycles)| cycles > 0).collect();
        let vertices = Vertices::Listed(VertexList { codelets: self.codelets, cycles });
        let superstep = Superstep { vertices, inputs: accesses(self.inputs), outputs: accesses(self.outputs) };
        Work { chip, supersteps: vec![superstep], temporaries: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tile_takes_as_long_as_its_busiest_worker() {
        let codelet = Codelet { name: "Test".into(), code_bytes: 0, default_estimate: false };
        let mut list = WorkBuilder::default();
        for (tile, count) in [(0, 1), (1, 6), (3, 7)] {
            (0..count).for_each(|_| list.add(tile, &codelet, Workers::One, 10, 8));
        }
        list.add(0, &codelet, Workers::All, 5, 8);
        let Vertices::Listed(list) = &list.finish(0).supersteps[0].vertices else { unreachable!() };
        assert_eq!(list.cycles, [(0, 90), (1, 60), (3, 120)]);
    }
}
