//! A compute set as a task: what the host runs for it, and what each tile would do.

use std::borrow::Borrow;
use std::sync::Arc;

use popart_kernels::ThreadPool;
use popart_kernels::memory::Bytes;

use super::batches::{BATCH_WEIGHT, BatchedVertices, Fault, weight};
use super::buffers::TaskBuffers;
use super::estimate::estimates;
use crate::program::{Kernel, Operands};
use crate::tiles::code::{MappedVertex, Part, VertexSet};
use crate::tiles::machine::Work;
use crate::tiles::machine::work::{Codelet, WorkBuilder};
use crate::types::memory::at_least;
use crate::types::{Error, Result};

/// The size that is assumed for the code of a user's vertex, which is never compiled for a tile.
const DEFAULT_CODE_BYTES: usize = 256;

/// The kernel of a compute set.
pub struct ComputeSetKernel {
    set: Arc<VertexSet>,
    pub buffers: TaskBuffers,
    vertices: BatchedVertices,
    /// The items of each vertex, if they are the host's parts of a spread one and not the tiles'.
    host_parts: Option<Vec<Part>>,
    threads: usize,
}

impl ComputeSetKernel {
    /// The kernel for this many threads of a device that has no tiles.
    pub fn for_host(set: Arc<VertexSet>, threads: usize) -> Self {
        let Some(spread) = set.spread.as_ref().filter(|spread| !spread.is_fixed) else {
            return Self::of_tiles(&set, set.on_tiles(), threads);
        };
        let count = weight(spread.cut_fields(&set.vertices[0])).div_ceil(BATCH_WEIGHT);
        let (buffers, parts) = (TaskBuffers::new(set.footprint()), Vec::from_iter(spread.host_parts(count)));
        let vertices = parts.iter().map(|(items, tile)| spread.part(&set.vertices[0], items.clone(), *tile));
        let vertices = BatchedVertices::new(vertices, parts.len(), &buffers, true, threads);
        Self { set, buffers, vertices, host_parts: Some(parts), threads }
    }

    /// The kernel that runs the very vertices that a chip would, and what each tile does.
    pub fn for_chip(set: Arc<VertexSet>, chip: usize, threads: usize) -> Result<(Self, Work)> {
        let (vertices, mut list) = (Vec::from_iter(set.on_tiles()), WorkBuilder::default());
        let kernel = Self::of_tiles(&set, vertices.iter().map(|vertex| &**vertex), threads);
        let mut estimates = estimates(&vertices)?.into_iter();
        for alike in vertices.chunk_by(|a, b| std::ptr::eq(a.instance, b.instance)) {
            let name = alike[0].instance.name.into();
            let mut codelet = Codelet { name, code_bytes: DEFAULT_CODE_BYTES, default_estimate: false };
            for (vertex, estimate) in alike.iter().zip(&mut estimates) {
                codelet.default_estimate = estimate.is_none();
                let cycles = estimate.unwrap_or_else(|| vertex.default_cycles());
                list.add(vertex.tile, &codelet, vertex.instance.workers, cycles as u64, vertex.state_bytes());
            }
        }
        for edge in vertices.iter().flat_map(|vertex| vertex.edges()) {
            let (tile, variable, elements) = (edge.vertex.tile, edge.region.variable, &edge.region.elements);
            if edge.direction.reads() {
                list.read(tile, kernel.buffers.read(variable), elements.clone());
            }
            if edge.direction.writes() {
                list.write(tile, kernel.buffers.write(variable), elements.clone());
            }
        }
        Ok((kernel, list.finish(chip)))
    }

    pub fn vertex_count(&self) -> usize {
        self.vertices.count()
    }

    /// The kernel for `vertices`, which are the set's on its tiles.
    fn of_tiles(set: &Arc<VertexSet>, vertices: impl Iterator<Item: Borrow<MappedVertex>>, threads: usize) -> Self {
        let buffers = TaskBuffers::new(set.footprint());
        let vertices = BatchedVertices::new(vertices, set.count_on_tiles(), &buffers, false, threads);
        Self { set: set.clone(), buffers, vertices, host_parts: None, threads }
    }

    /// One of the host's parts covers many of the tiles', so those run in its place to find the one to blame.
    fn blame(&self, number: usize, fault: Fault, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<Error> {
        let (Some(spread), Some(parts)) = (&self.set.spread, &self.host_parts) else {
            return Ok(fault.blame(&self.set.on_tiles().nth(number).expect("it has run")));
        };
        let (whole, (failed, tile)) = (&self.set.vertices[0], parts[number].clone());
        let within =
            spread.tile_parts().map(|(items, tile)| (items.start.max(failed.start)..items.end.min(failed.end), tile));
        let within = within.filter(|(items, _)| !items.is_empty());
        let vertices: Vec<_> = within.map(|(items, tile)| spread.part(whole, items, tile)).collect();
        let (batched, mut scratch) =
            (BatchedVertices::new(vertices.iter(), vertices.len(), &self.buffers, false, 1), Bytes::default());
        let scratch = at_least(&mut scratch, batched.scratch_bytes(1), "a vertex's fields")?;
        Ok(match batched.run(Operands { scratch, ..operands }, &ThreadPool::new(1, pool.isa())) {
            Err((number, fault)) => fault.blame(&vertices[number]),
            Ok(()) => fault.blame(&spread.part(whole, failed, tile)),
        })
    }
}

impl Kernel for ComputeSetKernel {
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let Operands { reads, shared, writes, scratch } = operands;
        // Any further reads only keep what the set doesn't write of a variable.
        let reads = &reads[..self.buffers.reads.len()];
        match self.vertices.run(Operands { reads, shared, writes, scratch }, pool) {
            Ok(()) => Ok(()),
            Err((number, fault)) => {
                Err(self.blame(number, fault, Operands { reads, shared, writes, scratch }, pool)?)
            }
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.vertices.scratch_bytes(self.threads)
    }

    fn can_fail(&self) -> bool {
        true
    }
}
