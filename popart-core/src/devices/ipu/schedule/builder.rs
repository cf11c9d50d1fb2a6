//! What the schedules of all primitives are built from: mapping operands, accesses to them, and supersteps.

use crate::devices::ipu::layout::Layouts;
use crate::tiles::machine::grid::{Cut, Cuts, Grid};
use crate::tiles::machine::work::{Access, Codelet, GridVertices, Slot, Superstep, Vertices};
use crate::tiles::machine::{Chip, Mapping, Work};
use crate::types::{DataType, TensorInfo};

pub const SOURCE: Slot = Slot::Read(0);
pub const RESULT: Slot = Slot::Write(0);

/// The code of a vertex with one simple loop.
const SMALL_CODE_BYTES: usize = 140;

/// The code of a vertex that reduces, multiplies or sorts.
const LARGE_CODE_BYTES: usize = 1024;

/// A pointer or a length in a vertex's state.
const FIELD_BYTES: usize = 4;

/// A layout is kept while its fullest tile has at most this many times the even share.
pub const TOLERATED_IMBALANCE: usize = 2;

/// Look-ups and pools are split in time until their buffers take at most one part in this many of a tile.
const MEMORY_SHARE: usize = 4;

/// A tensor that a schedule reads or writes.
#[derive(Clone)]
pub struct Operand {
    pub info: TensorInfo,
    pub mapping: Option<Mapping>,
    pub placing: Placing,
}

/// Where a small tensor that has no mapping yet is put.
#[derive(Clone, Copy, PartialEq)]
pub enum Placing {
    /// Where its first user wants it, or else from the first tile.
    Plain,
    /// Where its first user wants it, or else after the last one.
    Staggered,
    /// After the last one.
    Offset,
    /// It is one constant, of which each vertex has a copy in its state.
    Immediate,
}

/// The work of one task, in the making.
pub struct Schedule<'a> {
    pub layouts: &'a mut Layouts,
    chip: Chip,
    ipu: usize,
    pub reads: Vec<Operand>,
    pub result: Operand,
    temporaries: Vec<Operand>,
    supersteps: Vec<Superstep>,
}

impl GridVertices {
    pub fn new(name: &str, data_type: DataType, grid: &Grid, cycles: u64) -> Self {
        let name = format!("{name}<{data_type}>").into();
        let codelet = Codelet { name, code_bytes: SMALL_CODE_BYTES, default_estimate: false };
        Self { codelet, grid: grid.clone(), cycles, passes: 1, state_bytes: 0 }
    }

    /// Vertices that only move their blocks, at a `cost` that depends on the bytes.
    pub fn moving(name: &str, data_type: DataType, grid: &Grid, cost: fn(usize) -> u64) -> Self {
        Self::new(name, data_type, grid, cost(grid.largest() * data_type.size()))
    }

    pub fn with_large_code(mut self) -> Self {
        self.codelet.code_bytes = LARGE_CODE_BYTES;
        self
    }

    pub fn repeated(self, passes: usize) -> Self {
        Self { passes, ..self }
    }
}

/// A partition of a tensor, with its cuts grouped by the tensor's axes.
pub struct Layout {
    pub grid: Grid,
    pub axes: Vec<Cuts>,
}

impl Layout {
    /// The same tiles, with the cuts of each axis replaced.
    pub fn map<C: IntoIterator<Item = Cut>>(&self, mut cuts: impl FnMut(usize, &Cuts) -> C) -> Grid {
        self.grid.with_cuts(self.axes.iter().enumerate().flat_map(|(axis, own)| cuts(axis, own)))
    }

    pub fn parts(&self, axis: usize) -> usize {
        self.axes[axis].iter().map(|cut| cut.parts).product()
    }

    /// The most elements that a tile has along an axis.
    pub fn largest(&self, axis: usize) -> usize {
        self.axes[axis].iter().map(Cut::largest).product()
    }
}

/// An axis of one element in place of these cuts' own.
pub fn shared(cuts: &Cuts) -> Cuts {
    cuts.iter().map(|cut| cut.shared()).collect()
}

impl<'a> Schedule<'a> {
    pub fn new(layouts: &'a mut Layouts, chip: Chip, ipu: usize, reads: Vec<Operand>, result: Operand) -> Self {
        Self { layouts, chip, ipu, reads, result, temporaries: Vec::new(), supersteps: Vec::new() }
    }

    /// The supersteps that have been pushed.
    pub fn take_work(&mut self) -> Work {
        let mapped = |operand: Operand| (operand.info.data_type(), operand.mapping.expect("a temporary is written"));
        let temporaries = self.temporaries.drain(..).map(mapped).collect();
        Work { chip: self.ipu, supersteps: std::mem::take(&mut self.supersteps), temporaries }
    }

    pub fn operand(&mut self, slot: Slot) -> &mut Operand {
        match slot {
            Slot::Read(index) => &mut self.reads[index],
            Slot::Write(_) => &mut self.result,
            Slot::Temporary(index) => &mut self.temporaries[index],
        }
    }

    pub fn info(&mut self, slot: Slot) -> TensorInfo {
        self.operand(slot).info.clone()
    }

    /// The grid on which an operand lies, if it has been mapped by a rule.
    pub fn grid_of(&mut self, slot: Slot) -> Option<Grid> {
        self.operand(slot).mapping.as_ref()?.grid().cloned()
    }

    pub fn temporary(&mut self, info: TensorInfo) -> Slot {
        self.temporaries.push(Operand { info, mapping: None, placing: Placing::Plain });
        Slot::Temporary(self.temporaries.len() - 1)
    }

    /// In how many passes a tile works through this many bytes.
    pub fn passes(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.chip.tile_bytes() / MEMORY_SHARE).max(1)
    }

    /// Maps an operand, unless it is mapped already. `is_wanted` says that tiles will read it just where it is put.
    pub fn lay_out(&mut self, slot: Slot, grid: Grid, is_wanted: bool) {
        if self.operand(slot).mapping.is_none() {
            let moves = match self.operand(slot).placing {
                Placing::Plain => false,
                Placing::Staggered => !is_wanted,
                Placing::Offset | Placing::Immediate => true,
            };
            let grid = if moves { self.layouts.moved_along(grid) } else { grid };
            self.operand(slot).mapping = Some(Mapping { chip: self.ipu, regions: grid.into() });
        }
    }

    /// Spreads an operand over all tiles, unless it is mapped already.
    pub fn lay_out_evenly(&mut self, slot: Slot) {
        let info = self.info(slot);
        let grid = self.layouts.even_grid(&info);
        self.lay_out(slot, grid, false);
    }

    /// The layout in which to work on an operand: its own, if that is even enough. A new one keeps `lanes` whole if it can.
    pub fn layout(&mut self, slot: Slot, lanes: &[usize]) -> Layout {
        let info = self.info(slot);
        let largest = |cuts: &Cuts| cuts.iter().map(Cut::largest).product::<usize>();
        let mut spread = |kept| self.layouts.spread(&info, kept, self.layouts.tiles);
        let (even, whole_lanes) = (spread(&[]), spread(lanes));
        let limit = TOLERATED_IMBALANCE * largest(&even);
        let cuts = if largest(&whole_lanes) <= limit { whole_lanes } else { even };
        let fresh = self.layouts.grid(cuts.iter().copied());
        self.lay_out(slot, fresh.clone(), false);
        let own = self.grid_of(slot).filter(|grid| grid.largest() <= limit);
        let own = own.and_then(|grid| Some(Layout { axes: grid.fitted(info.shape())?, grid }));
        own.unwrap_or_else(|| Layout { grid: fresh, axes: cuts.chunks(1).map(Cuts::from_slice).collect() })
    }

    /// Each tile reads its block of an operand.
    pub fn read(&mut self, slot: Slot, grid: Grid) -> Access {
        if grid.is_partition() {
            self.lay_out(slot, grid.clone(), true);
        } else {
            self.lay_out_evenly(slot);
        }
        Access::new(slot, grid)
    }

    /// Each tile of a grid reads all of an operand.
    pub fn read_everywhere(&mut self, slot: Slot, grid: &Grid) -> Access {
        let whole = Cut::whole(self.info(slot).elements());
        self.read(slot, grid.with_cuts(shared(&grid.cuts).into_iter().chain([whole])))
    }

    /// Each tile writes its block of an operand.
    pub fn write(&mut self, slot: Slot, grid: Grid) -> Access {
        self.lay_out(slot, grid.clone(), true);
        Access::new(slot, grid)
    }

    pub fn push(&mut self, step: GridVertices, mut inputs: Vec<Access>, outputs: Vec<Access>) {
        // A pointer to the code, one to each operand, and a length. Of a concatenation's operands, a tile sees few.
        let state_bytes = FIELD_BYTES * (inputs.len().min(3) + outputs.len() + 2);
        inputs.retain(|input| self.operand(input.slot).placing != Placing::Immediate);
        let vertices = Vertices::Grid(GridVertices { state_bytes, ..step });
        self.supersteps.push(Superstep { vertices, inputs, outputs });
    }

    /// Adds a step in which each tile writes its own block of `to`.
    pub fn push_to(&mut self, step: GridVertices, inputs: Vec<Access>, to: Slot) {
        let output = self.write(to, step.grid.clone());
        self.push(step, inputs, vec![output]);
    }
}
