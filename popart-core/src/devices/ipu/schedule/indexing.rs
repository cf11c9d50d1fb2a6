//! Gathers and scatters.
//!
//! An exchange can't depend on data, so every tile that holds part of the table sees every index that might concern it.
//! The table is therefore split into the narrowest strips, which need nothing of each other, before its rows are.

use super::builder::{RESULT, Scheduler};
use crate::devices::ipu::costs;
use crate::devices::ipu::partition::Stencil;
use crate::primitives::Reduction;
use crate::tiles::machine::grid::{AxisSplit, Grid};
use crate::tiles::machine::mapping::MIN_BYTES_PER_TILE;
use crate::tiles::machine::work::{Access, BufferRef, GridVertices};
use crate::types::TensorInfo;

const TABLE: BufferRef = BufferRef::Read(0);
const INDICES: BufferRef = BufferRef::Read(1);
const UPDATES: BufferRef = BufferRef::Read(2);

/// A split of each axis of `[batch, rows, inner]`.
type Strips = [AxisSplit; 3];

impl Scheduler<'_> {
    pub(super) fn gather(&mut self) {
        let (table, result) = (self.info(TABLE), self.info(RESULT));
        let (rows, look_ups) = (table.shape()[1], result.shape()[1]);

        // A small table is copied to the tiles that make the result.
        let [batch, part, inner] = self.strips(&result);
        let copies = self.mapper.grid([batch, AxisSplit::whole(rows), inner, part.shared()]);
        if rows <= look_ups && self.iterations(copies.largest() * table.data_type().size()) == 1 {
            let grid = self.mapper.grid([batch, part, inner]);
            let inputs = vec![self.read(TABLE, copies), self.read_indices([batch, part, inner], None)];
            let vertices = self.look_up("Gather", &grid, [batch, part, inner], 1);
            return self.push_to(vertices, inputs, RESULT);
        }

        // Otherwise each tile gives the rows that it holds and zeros for the rest, and the results are summed.
        let (vertices, inputs, found, part) = self.search_table("Gather", look_ups);
        let (tiles, iterations) = (vertices.grid.block_count(), vertices.iterations);
        let found = self.mapper.grid(found);
        if part.parts == 1 {
            let output = self.write(RESULT, found);
            return self.push(vertices, inputs, vec![output]);
        }
        let partials = self.partials(table.data_type(), tiles, found.largest().div_ceil(iterations));
        self.push(vertices, inputs, vec![partials.clone()]);
        self.combine(Reduction::Sum, partials.buffer, part.parts, iterations, Some(RESULT));
    }

    pub(super) fn scatter(&mut self) {
        let look_ups = self.info(UPDATES).shape()[1];
        let (vertices, mut inputs, seen, part) = self.search_table("Scatter", look_ups);
        let updates = vertices.grid.with_splits(seen.into_iter().chain([part.shared()]));
        inputs.push(self.read(UPDATES, updates).in_slices(vertices.iterations));
        self.push_to(vertices, inputs, RESULT);
    }

    /// Vertices that each try all `look_ups` on their own block of the table. Also returns what they read, their blocks
    /// of the look-ups, and the split of the table's rows.
    fn search_table(&mut self, name: &str, look_ups: usize) -> (GridVertices, Vec<Access>, Strips, AxisSplit) {
        let table = self.info(TABLE);
        let [batch, part, inner] = self.strips(&table);
        let (grid, seen) = (self.mapper.grid([batch, part, inner]), [batch, AxisSplit::whole(look_ups), inner]);
        let ((count, bytes), index_bytes) = (self.look_ups(seen), self.info(INDICES).data_type().size());
        let iterations = self.iterations(count * (bytes + index_bytes));
        let inputs = vec![self.read(TABLE, grid.clone()), self.read_indices(seen, Some(part)).in_slices(iterations)];
        (self.look_up(name, &grid, seen, iterations), inputs, seen, part)
    }

    fn strips(&mut self, info: &TensorInfo) -> Strips {
        let tiles = (info.bytes() / MIN_BYTES_PER_TILE).clamp(1, self.mapper.tiles);
        let splits = self.mapper.spread(info, &[1], tiles);
        let strips = splits[0].parts * splits[2].parts;
        [splits[0], AxisSplit::even(info.shape()[1], 1, tiles / strips, strips), splits[2]]
    }

    /// Reads the indices for these blocks of the look-ups, on each of the tiles that `copies` tells apart.
    fn read_indices(&mut self, blocks: Strips, copies: Option<AxisSplit>) -> Access {
        let info = self.info(INDICES);
        let splits = blocks.into_iter().zip(info.shape()).map(|(split, &length)| match length {
            1 => split.shared(),
            _ => Stencil::shifted(0).split(split, length),
        });
        self.read(INDICES, self.mapper.grid(splits.chain(copies.map(AxisSplit::shared))))
    }

    /// How many indices a tile follows for these blocks, and how many bytes it moves for each.
    fn look_ups(&mut self, [batch, rows, inner]: Strips) -> (usize, usize) {
        let (count, size) = (batch.largest() * rows.largest(), self.result.info.data_type().size());
        match self.info(INDICES).shape()[2] {
            1 => (count, inner.largest() * size),
            _ => (count * inner.largest(), size),
        }
    }

    fn look_up(&mut self, name: &str, grid: &Grid, blocks: Strips, iterations: usize) -> GridVertices {
        let (count, bytes) = self.look_ups(blocks);
        let cycles = costs::look_up(count.div_ceil(iterations), bytes);
        GridVertices::new(name, self.result.info.data_type(), grid, cycles).repeated(iterations)
    }
}
