//! Turns a primitive into supersteps: which tile runs which vertex on which elements.
//!
//! An operand that has no mapping yet is laid out for the primitive at hand. One that has is read from where it lies,
//! and what that costs is counted later.

mod elementwise;
mod indexing;
mod movement;
mod products;
mod reductions;

use std::sync::Arc;

pub(super) use products::PlannedProduct;

use super::layout::Layouts;
use crate::primitives::Primitive;
use crate::tiles::machine::chip::Chip;
use crate::tiles::machine::grid::{Cut, Cuts, Grid};
use crate::tiles::machine::work::{Access, Codelet, Placement, Slot, Superstep, TileCycles, Vertices};
use crate::tiles::machine::{Mapping, Work};
use crate::types::{DataType, TensorInfo};

const RESULT: Slot = Slot::Write(0);

/// The code of a vertex with one simple loop.
const SMALL_CODE_BYTES: usize = 140;

/// The code of a vertex that reduces, multiplies or sorts.
const LARGE_CODE_BYTES: usize = 1024;

/// A pointer or a length in a vertex's state.
const FIELD_BYTES: usize = 4;

/// A layout is kept while its fullest tile has at most this many times the even share.
const TOLERATED_IMBALANCE: usize = 2;

/// Look-ups and pools are split in time until their buffers take at most one part in this many of a tile.
const MEMORY_SHARE: usize = 4;

/// What a task computes.
#[derive(Clone)]
pub(super) enum Job {
    Primitive(Primitive),
    Product(Arc<PlannedProduct>),
}

/// A tensor that a schedule reads or writes.
#[derive(Clone)]
pub(super) struct Operand {
    pub info: TensorInfo,
    pub mapping: Option<Mapping>,
    pub placing: Placing,
}

/// Where a small tensor that has no mapping yet is put.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placing {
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
pub(super) struct Schedule<'a> {
    layouts: &'a mut Layouts,
    chip: Chip,
    ipu: usize,
    pub reads: Vec<Operand>,
    pub result: Operand,
    temporaries: Vec<Operand>,
    supersteps: Vec<Superstep>,
}

/// A vertex for each block of a grid.
struct Step {
    codelet: Codelet,
    grid: Grid,
    /// The slowest tile's, in one pass.
    cycles: u64,
    passes: usize,
}

impl Step {
    fn new(name: &str, data_type: DataType, grid: &Grid, cycles: u64) -> Self {
        let name = format!("{name}<{data_type}>").into();
        let codelet = Codelet { name, code_bytes: SMALL_CODE_BYTES, default_estimate: false };
        Self { codelet, grid: grid.clone(), cycles, passes: 1 }
    }

    fn with_large_code(mut self) -> Self {
        self.codelet.code_bytes = LARGE_CODE_BYTES;
        self
    }

    fn repeated(self, passes: usize) -> Self {
        Self { passes, ..self }
    }
}

/// A partition of a tensor, with its cuts grouped by the tensor's axes.
struct Layout {
    grid: Grid,
    axes: Vec<Cuts>,
}

impl Layout {
    /// The same tiles, with the cuts of each axis replaced.
    fn map<C: IntoIterator<Item = Cut>>(&self, mut cuts: impl FnMut(usize, &Cuts) -> C) -> Grid {
        self.grid.with_cuts(self.axes.iter().enumerate().flat_map(|(axis, own)| cuts(axis, own)))
    }

    fn parts(&self, axis: usize) -> usize {
        self.axes[axis].iter().map(|cut| cut.parts).product()
    }

    /// The most elements that a tile has along an axis.
    fn largest(&self, axis: usize) -> usize {
        self.axes[axis].iter().map(Cut::largest).product()
    }
}

/// An axis of one element in place of these cuts' own.
fn shared(cuts: &Cuts) -> Cuts {
    cuts.iter().map(|cut| cut.shared()).collect()
}

impl<'a> Schedule<'a> {
    pub fn new(layouts: &'a mut Layouts, chip: Chip, ipu: usize, reads: Vec<Operand>, result: Operand) -> Self {
        Self { layouts, chip, ipu, reads, result, temporaries: Vec::new(), supersteps: Vec::new() }
    }

    /// Schedules the job, and maps the result and the operands that it reads.
    pub fn run(&mut self, job: &Job) -> Work {
        match job {
            _ if self.result.info.elements() == 0 => {}
            Job::Product(product) => self.product(product),
            Job::Primitive(primitive) => self.primitive(primitive),
        }
        let mapped = |operand: Operand| (operand.info.data_type(), operand.mapping.expect("a temporary is written"));
        let temporaries = self.temporaries.drain(..).map(mapped).collect();
        Work { chip: self.ipu, supersteps: std::mem::take(&mut self.supersteps), temporaries }
    }

    fn primitive(&mut self, primitive: &Primitive) {
        use Primitive::*;
        match primitive {
            Concat { axis } => self.concat(*axis),
            _ if self.reads[0].info.elements() == 0 => self.fill("Fill"),
            Map(function) => self.map_primitive(*function),
            // It costs what any pass over `bool`s does.
            Assert(_) => self.map_primitive(crate::primitives::Function::Not),
            Broadcast(_) => self.broadcast(),
            RandomBits(_) => self.fill("Random"),
            Reshape(_) => self.reshape(),
            Transpose(order) => self.transpose(order),
            Slice(axes) => self.slice(axes),
            Pad(axes) => self.pad(axes),
            DynamicSlice { .. } => self.dynamic_slice(),
            DynamicUpdate { axis } => self.dynamic_update(*axis),
            Unfold { window } => self.unfold(window),
            Fold { window, .. } => self.fold(window),
            Unpool { window } => self.unpool(window),
            Gather { .. } => self.gather(),
            Scatter { .. } => self.scatter(),
            Reduce { reduction, axes } => self.reduce(*reduction, Slot::Read(0), axes, RESULT),
            ArgReduce { axis, .. } => self.arg_reduce(*axis),
            Scan { reduction, axis } => self.scan(*reduction, *axis),
            Sort { axis, .. } => self.sort(*axis),
            Softmax { axis, log } => self.softmax(*axis, *log),
            Normalize { centre, .. } => self.normalize(*centre),
            Pool { window, reduction } => self.pool(window, *reduction),
            // Only a product of nothing has no plan.
            MatMul | Conv { .. } | ConvTranspose { .. } | ConvWeights { .. } => self.fill("Fill"),
            Attention { .. } => unreachable!("attention is spelt out for this device"),
        }
    }

    fn operand(&mut self, slot: Slot) -> &mut Operand {
        match slot {
            Slot::Read(index) => &mut self.reads[index],
            Slot::Write(_) => &mut self.result,
            Slot::Temporary(index) => &mut self.temporaries[index],
        }
    }

    fn info(&mut self, slot: Slot) -> TensorInfo {
        self.operand(slot).info.clone()
    }

    /// The grid on which an operand lies, if it has been mapped by a rule.
    fn grid_of(&mut self, slot: Slot) -> Option<Grid> {
        self.operand(slot).mapping.as_ref()?.grid().cloned()
    }

    fn temporary(&mut self, info: TensorInfo) -> Slot {
        self.temporaries.push(Operand { info, mapping: None, placing: Placing::Plain });
        Slot::Temporary(self.temporaries.len() - 1)
    }

    /// In how many passes a tile works through this many bytes.
    fn passes(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.chip.tile_bytes() / MEMORY_SHARE).max(1)
    }

    /// An even cut of each axis, over all tiles.
    fn spread(&mut self, info: &TensorInfo, kept: &[usize]) -> Cuts {
        self.layouts.spread(info, kept, self.layouts.tiles())
    }

    fn spread_grid(&mut self, info: &TensorInfo) -> Grid {
        let cuts = self.spread(info, &[]);
        self.layouts.grid(cuts)
    }

    /// Maps an operand, unless it is mapped already. `is_wanted` says that tiles will read it just where it is put.
    fn lay_out(&mut self, slot: Slot, grid: Grid, is_wanted: bool) {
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

    /// The layout in which to work on an operand: its own, if that is even enough. A new one keeps `lanes` whole if it can.
    fn layout(&mut self, slot: Slot, lanes: &[usize]) -> Layout {
        let info = self.info(slot);
        let largest = |cuts: &Cuts| cuts.iter().map(Cut::largest).product::<usize>();
        let (even, whole_lanes) = (self.spread(&info, &[]), self.spread(&info, lanes));
        let limit = TOLERATED_IMBALANCE * largest(&even);
        let cuts = if largest(&whole_lanes) <= limit { whole_lanes } else { even };
        let fresh = self.layouts.grid(cuts.iter().copied());
        self.lay_out(slot, fresh.clone(), false);
        let own = self.grid_of(slot).filter(|grid| grid.largest() <= limit);
        let own = own.and_then(|grid| Some(Layout { axes: grid.fitted(info.shape())?, grid }));
        own.unwrap_or_else(|| Layout {
            grid: fresh,
            axes: cuts.into_iter().map(|cut| Cuts::from_slice(&[cut])).collect(),
        })
    }

    /// Each tile reads its block of an operand.
    fn read(&mut self, slot: Slot, grid: Grid) -> Access {
        if grid.is_partition() {
            self.lay_out(slot, grid.clone(), true);
        } else if self.operand(slot).mapping.is_none() {
            let info = self.info(slot);
            let spread = self.spread_grid(&info);
            self.lay_out(slot, spread, false);
        }
        Access::new(slot, grid)
    }

    /// Each tile of a grid reads all of an operand.
    fn read_everywhere(&mut self, slot: Slot, grid: &Grid) -> Access {
        let whole = Cut::whole(self.info(slot).elements());
        self.read(slot, grid.with_cuts(shared(&grid.cuts).into_iter().chain([whole])))
    }

    /// Each tile writes its block of an operand.
    fn write(&mut self, slot: Slot, grid: Grid) -> Access {
        self.lay_out(slot, grid.clone(), true);
        Access::new(slot, grid)
    }

    fn push(&mut self, step: Step, mut inputs: Vec<Access>, outputs: Vec<Access>) {
        // A pointer to the code, one to each operand, and a length. Of a concatenation's operands, a tile sees few.
        let state_bytes = FIELD_BYTES * (inputs.len().min(3) + outputs.len() + 2);
        inputs.retain(|input| self.operand(input.slot).placing != Placing::Immediate);
        let grid = Arc::new(step.grid);
        let vertices =
            Vertices { codelet: step.codelet, placement: Placement::Grid { grid: grid.clone(), state_bytes } };
        let cycles = TileCycles::Grid { grid, slowest: step.cycles };
        self.supersteps.push(Superstep { passes: step.passes, vertices: vec![vertices], cycles, inputs, outputs });
    }

    /// Adds a step in which each tile writes its own block of `to`.
    fn push_to(&mut self, step: Step, inputs: Vec<Access>, to: Slot) {
        let output = self.write(to, step.grid.clone());
        self.push(step, inputs, vec![output]);
    }
}
