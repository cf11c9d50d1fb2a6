//! Gathers and scatters.
//!
//! An exchange can't depend on data, so every tile that holds part of the table sees every index that might concern it.
//! The table is therefore split into narrow strips, which need nothing of each other. The tiles of one strip then
//! share its rows, or if it has fewer rows than there are look-ups, each take a copy of it and share the look-ups.

use super::builder::{RESULT, Scheduler};
use crate::devices::ipu::costs;
use crate::devices::ipu::partition::{Partition, Stencil, partitions};
use crate::primitives::{Function, Reduction};
use crate::tiles::machine::chip::WORD_BYTES;
use crate::tiles::machine::grid::{AxisSplit, Grid};
use crate::tiles::machine::mapping::MIN_BYTES_PER_TILE;
use crate::tiles::machine::work::{Access, BufferRef, GridVertices};
use crate::types::DataType;

const TABLE: BufferRef = BufferRef::Read(0);
const INDICES: BufferRef = BufferRef::Read(1);
const UPDATES: BufferRef = BufferRef::Read(2);

/// How tiles share a table of `[batch, rows, inner]` and its look-ups of `[batch, look_ups, inner]`. Either the rows
/// or the look-ups are whole.
#[derive(Clone, Copy)]
struct Strips {
    batch: AxisSplit,
    rows: AxisSplit,
    look_ups: AxisSplit,
    inner: AxisSplit,
}

impl Strips {
    /// Each tile's block of the table.
    fn table(self) -> [AxisSplit; 4] {
        [self.batch, self.rows, self.inner, self.look_ups.shared()]
    }

    /// Each tile's block of what is looked up, or of the updates.
    fn found(self) -> [AxisSplit; 4] {
        [self.batch, self.look_ups, self.inner, self.rows.shared()]
    }

    /// The elements that a tile has at once. Where rows are split, it has what it found and what it receives to sum.
    fn elements(self) -> usize {
        let found = self.look_ups.largest() * if self.rows.parts > 1 { 2 } else { 1 };
        self.batch.largest() * (self.rows.largest() + found) * self.inner.largest()
    }
}

impl Scheduler<'_> {
    /// A tile gives the rows that it holds and zeros for the rest, and the results are summed.
    pub(super) fn gather(&mut self) {
        let (data_type, strips) = (self.result.info.data_type(), self.strips(self.result.info.shape()[1], true));
        let (table, found) = (self.mapper.grid(strips.table()), self.mapper.grid(strips.found()));
        let (vertices, indices) = self.look_up("Gather", costs::gather, strips, &found);
        let (iterations, inputs) = (vertices.iterations, vec![self.read(TABLE, table), indices]);
        if strips.rows.parts == 1 {
            return self.push_to(vertices, inputs, RESULT);
        }
        let partials = self.partials(data_type, found.block_count(), found.largest().div_ceil(iterations));
        self.push(vertices, inputs, vec![partials.clone()]);
        self.combine(Reduction::Sum, partials.buffer, strips.rows.parts, iterations, Some(RESULT));
    }

    /// Tiles can share the look-ups only if there is a `reduction` with which to combine their copies of the table.
    pub(super) fn scatter(&mut self, reduction: Option<Reduction>) {
        let (info, strips) = (self.info(TABLE), self.strips(self.reads[2].info.shape()[1], reduction.is_some()));
        let table = self.mapper.grid(strips.table());
        let (mut vertices, indices) = self.look_up("Scatter", costs::scatter, strips, &table);
        let updates = self.read(UPDATES, self.mapper.grid(strips.found())).in_slices(vertices.iterations);
        let Some(reduction) = reduction.filter(|_| strips.look_ups.parts > 1) else {
            let inputs = vec![self.read(TABLE, table).unbuffered(), indices, updates];
            return self.push_to(vertices, inputs, RESULT);
        };
        let data_type = if info.data_type().is_half() { DataType::F32 } else { info.data_type() };
        vertices.cycles += costs::copy(table.largest() * data_type.size() / vertices.iterations);
        let (partials, sums) = (self.partials(data_type, table.block_count(), table.largest()), self.temporary(info));
        self.push(vertices, vec![indices, updates], vec![partials.clone()]);
        self.combine(reduction, partials.buffer, strips.look_ups.parts, 1, Some(sums));
        self.map(&[Function::Add], &[TABLE, sums], RESULT);
    }

    /// The strips that take the least memory. They are whole words wide, since a tile can't store less.
    fn strips(&mut self, look_ups: usize, may_copy: bool) -> Strips {
        let (table, index_bytes) = (self.info(TABLE), self.info(INDICES).data_type().size());
        let (&[batch, rows, inner], size) = (table.shape(), table.data_type().size()) else {
            unreachable!("a table has three axes")
        };
        let tiles = (batch * rows.max(look_ups) * inner * size / MIN_BYTES_PER_TILE).clamp(1, self.mapper.tiles);
        let share = |strips: Partition| {
            let fits = self.iterations(strips.volume * rows * size) == 1;
            let shared = |length| AxisSplit::even(length, 1, tiles / strips.parts, strips.parts);
            let (rows, look_ups) = match may_copy && rows <= look_ups && fits {
                true => (AxisSplit::whole(rows), shared(look_ups)),
                false => (shared(rows), AxisSplit::whole(look_ups)),
            };
            Strips { batch: strips.splits[0], rows, look_ups, inner: strips.splits[1] }
        };
        let bytes = |it: &Strips| it.elements() * size + it.batch.largest() * it.look_ups.largest() * index_bytes;
        let candidates = partitions(&[batch, inner], WORD_BYTES.div_ceil(size), tiles).into_iter().map(share);
        candidates.min_by_key(bytes).expect("one strip can be all of the table")
    }

    /// A vertex for each block of `grid`, at a `cost` that depends on how many indices it follows and on the bytes that
    /// it moves for each. Also returns the access to those indices.
    fn look_up(
        &mut self,
        name: &str,
        cost: fn(usize, usize) -> u64,
        strips: Strips,
        grid: &Grid,
    ) -> (GridVertices, Access) {
        let (indices, data_type) = (self.info(INDICES), self.result.info.data_type());
        let (rows, width) = (strips.batch.largest() * strips.look_ups.largest(), strips.inner.largest());
        let (count, bytes) = match indices.shape()[2] {
            1 => (rows, width * data_type.size()),
            _ => (rows * width, data_type.size()),
        };
        let iterations = self.iterations(count * (bytes + indices.data_type().size()));
        let splits = strips.found().into_iter().zip(indices.shape()).map(|(split, &length)| match length {
            1 => split.shared(),
            _ => Stencil::shifted(0).split(split, length),
        });
        let indices = self.read(INDICES, self.mapper.grid(splits.chain([strips.rows.shared()])));
        let vertices = GridVertices::new(name, data_type, grid, cost(count.div_ceil(iterations), bytes));
        (vertices.repeated(iterations), indices.in_slices(iterations))
    }
}
