//! Gathers and scatters.
//!
//! An exchange can't depend on data, so every tile that holds part of the table sees every index that might concern it.
//! The table is therefore cut into the narrowest strips, which need nothing of each other, before its rows are.

use super::builder::{RESULT, Schedule};
use crate::devices::ipu::costs;
use crate::devices::ipu::layout::Reach;
use crate::primitives::Reduction;
use crate::tiles::machine::grid::{Cut, Grid};
use crate::tiles::machine::mapping::MIN_BYTES_PER_TILE;
use crate::tiles::machine::work::{Access, GridVertices, Slot};
use crate::types::TensorInfo;

const TABLE: Slot = Slot::Read(0);
const INDICES: Slot = Slot::Read(1);
const UPDATES: Slot = Slot::Read(2);

/// A cut of each axis of `[batch, rows, inner]`.
type Strips = [Cut; 3];

impl Schedule<'_> {
    pub(super) fn gather(&mut self) {
        let (table, result) = (self.info(TABLE), self.info(RESULT));
        let (rows, look_ups) = (table.shape()[1], result.shape()[1]);

        // A small table is copied to the tiles that make the result.
        let [batch, part, inner] = self.strips(&result);
        let copies = self.layouts.grid([batch, Cut::whole(rows), inner, part.shared()]);
        if rows <= look_ups && self.passes(copies.largest() * table.data_type().size()) == 1 {
            let grid = self.layouts.grid([batch, part, inner]);
            let inputs = vec![self.read(TABLE, copies), self.read_indices([batch, part, inner], None)];
            let step = self.look_up("Gather", &grid, [batch, part, inner], 1);
            return self.push_to(step, inputs, RESULT);
        }

        // Otherwise each tile finds what it has, and zero for the rest.
        let (step, inputs, found, part) = self.search_table("Gather", look_ups);
        let (tiles, passes) = (step.grid.block_count(), step.passes);
        let found = self.layouts.grid(found);
        if part.parts == 1 {
            let output = self.write(RESULT, found);
            return self.push(step, inputs, vec![output]);
        }
        let partials = self.partials(table.data_type(), tiles, found.largest().div_ceil(passes));
        self.push(step, inputs, vec![partials.clone()]);
        self.combine(Reduction::Sum, partials.slot, part.parts, passes, Some(RESULT));
    }

    pub(super) fn scatter(&mut self) {
        let look_ups = self.info(UPDATES).shape()[1];
        let (step, mut inputs, seen, part) = self.search_table("Scatter", look_ups);
        let updates = step.grid.with_cuts(seen.into_iter().chain([part.shared()]));
        inputs.push(self.read(UPDATES, updates).in_slices(step.passes));
        self.push_to(step, inputs, RESULT);
    }

    /// Vertices that each try all `look_ups` on their own block of the table. Also returns what they read, their blocks
    /// of the look-ups, and the cut of the table's rows.
    fn search_table(&mut self, name: &str, look_ups: usize) -> (GridVertices, Vec<Access>, Strips, Cut) {
        let table = self.info(TABLE);
        let [batch, part, inner] = self.strips(&table);
        let (grid, seen) = (self.layouts.grid([batch, part, inner]), [batch, Cut::whole(look_ups), inner]);
        let ((count, bytes), index_bytes) = (self.look_ups(seen), self.info(INDICES).data_type().size());
        let passes = self.passes(count * (bytes + index_bytes));
        let inputs = vec![self.read(TABLE, grid.clone()), self.read_indices(seen, Some(part)).in_slices(passes)];
        (self.look_up(name, &grid, seen, passes), inputs, seen, part)
    }

    fn strips(&mut self, info: &TensorInfo) -> Strips {
        let tiles = (info.bytes() / MIN_BYTES_PER_TILE).clamp(1, self.layouts.tiles);
        let cuts = self.layouts.spread(info, &[1], tiles);
        let strips = cuts[0].parts * cuts[2].parts;
        [cuts[0], Cut::even(info.shape()[1], 1, tiles / strips, strips), cuts[2]]
    }

    /// Reads the indices for these blocks of the look-ups, on each of the tiles that `copies` tells apart.
    fn read_indices(&mut self, blocks: Strips, copies: Option<Cut>) -> Access {
        let info = self.info(INDICES);
        let cuts = blocks.into_iter().zip(info.shape()).map(|(cut, &length)| match length {
            1 => cut.shared(),
            _ => Reach::shifted(0).cut(cut, length),
        });
        self.read(INDICES, self.layouts.grid(cuts.chain(copies.map(Cut::shared))))
    }

    /// How many indices a tile follows for these blocks, and how many bytes it moves for each.
    fn look_ups(&mut self, [batch, rows, inner]: Strips) -> (usize, usize) {
        let (count, size) = (batch.largest() * rows.largest(), self.result.info.data_type().size());
        match self.info(INDICES).shape()[2] {
            1 => (count, inner.largest() * size),
            _ => (count * inner.largest(), size),
        }
    }

    fn look_up(&mut self, name: &str, grid: &Grid, blocks: Strips, passes: usize) -> GridVertices {
        let (count, bytes) = self.look_ups(blocks);
        let cycles = costs::look_up(count.div_ceil(passes), bytes);
        GridVertices::new(name, self.result.info.data_type(), grid, cycles).repeated(passes)
    }
}
