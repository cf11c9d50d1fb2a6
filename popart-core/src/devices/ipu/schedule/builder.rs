//! What the schedules of all primitives are built from: mapping operands, accesses to them, and supersteps.

use crate::devices::ipu::partition::TileMapper;
use crate::tiles::machine::grid::{AxisSplit, Grid, Splits};
use crate::tiles::machine::work::{Access, BufferRef, Codelet, GridVertices, Superstep, Vertices};
use crate::tiles::machine::{Mapping, Work};
use crate::types::{DataType, TensorInfo};

pub const SOURCE: BufferRef = BufferRef::Read(0);
pub const RESULT: BufferRef = BufferRef::Write(0);

/// The code of a vertex with one simple loop.
const SMALL_CODE_BYTES: usize = 140;

/// The code of a vertex that reduces, multiplies or sorts.
const LARGE_CODE_BYTES: usize = 1024;

/// What each further function adds to that loop: eight instructions.
const FUNCTION_CODE_BYTES: usize = 32;

/// A pointer or a length in a vertex's state.
const FIELD_BYTES: usize = 4;

/// The most inputs that a vertex has, unless it is fused.
const PLAIN_INPUTS: usize = 3;

/// A layout is kept while its fullest tile has at most this many times the even share.
pub const TOLERATED_IMBALANCE: usize = 2;

/// Look-ups, pools and maps are split serially until their buffers take at most one part in this many of a tile.
const MEMORY_SHARE: usize = 4;

/// A tensor that a schedule reads or writes.
#[derive(Clone)]
pub struct MappedTensor {
    pub info: TensorInfo,
    pub mapping: Option<Mapping>,
    pub policy: MappingPolicy,
}

/// Where a small tensor that has no mapping yet is put.
#[derive(Clone, Copy, PartialEq)]
pub enum MappingPolicy {
    /// Where its first user wants it, or else from the first tile.
    Plain,
    /// Where its first user wants it, or else after the last small tensor.
    Staggered,
    /// After the last small tensor, whatever its first user wants.
    Offset,
    /// It is a scalar constant, of which each vertex has a copy in its state.
    Immediate,
}

/// The work of one task, in the making.
pub struct Scheduler<'a> {
    pub mapper: &'a mut TileMapper,
    ipu: usize,
    pub reads: Vec<MappedTensor>,
    pub result: MappedTensor,
    /// Only a fused map has any.
    pub further_results: Vec<MappedTensor>,
    temporaries: Vec<MappedTensor>,
    supersteps: Vec<Superstep>,
}

impl GridVertices {
    pub fn new(name: &str, data_type: DataType, grid: &Grid, cycles: u64) -> Self {
        let name = format!("{name}<{data_type}>").into();
        let codelet = Codelet { name, code_bytes: SMALL_CODE_BYTES, default_estimate: false };
        Self { codelet, grid: grid.clone(), cycles, iterations: 1, state_bytes: 0 }
    }

    /// Vertices that only move their blocks, at a `cost` that depends on the bytes.
    pub fn moving(name: &str, data_type: DataType, grid: &Grid, cost: fn(usize) -> u64) -> Self {
        Self::new(name, data_type, grid, cost(grid.largest() * data_type.size()))
    }

    pub fn with_large_code(mut self) -> Self {
        self.codelet.code_bytes = LARGE_CODE_BYTES;
        self
    }

    /// Vertices that apply this many functions in one loop, to this many inputs.
    pub fn fused(mut self, functions: usize, inputs: usize) -> Self {
        self.codelet.code_bytes += FUNCTION_CODE_BYTES * functions.saturating_sub(1);
        Self { state_bytes: FIELD_BYTES * inputs.saturating_sub(PLAIN_INPUTS), ..self }
    }

    pub fn repeated(self, iterations: usize) -> Self {
        Self { iterations, ..self }
    }
}

/// A grid that covers a tensor, with its splits grouped by the tensor's axes.
pub struct AxisGrid {
    pub grid: Grid,
    pub axes: Vec<Splits>,
}

impl AxisGrid {
    /// The same tiles, with the splits of each axis replaced.
    pub fn map<C: IntoIterator<Item = AxisSplit>>(&self, mut splits: impl FnMut(usize, &Splits) -> C) -> Grid {
        self.grid.with_splits(self.axes.iter().enumerate().flat_map(|(axis, own)| splits(axis, own)))
    }

    pub fn parts(&self, axis: usize) -> usize {
        self.axes[axis].iter().map(|split| split.parts).product()
    }

    /// The most elements that a tile has along an axis.
    pub fn largest(&self, axis: usize) -> usize {
        self.axes[axis].iter().map(AxisSplit::largest).product()
    }
}

/// The splits of a broadcast axis: every part needs its one element.
pub fn shared(splits: &Splits) -> Splits {
    splits.iter().map(|split| split.shared()).collect()
}

impl<'a> Scheduler<'a> {
    pub fn new(
        mapper: &'a mut TileMapper,
        ipu: usize,
        reads: Vec<MappedTensor>,
        mut results: Vec<MappedTensor>,
    ) -> Self {
        let result = results.remove(0);
        Self { mapper, ipu, reads, result, further_results: results, temporaries: Vec::new(), supersteps: Vec::new() }
    }

    /// The supersteps that have been pushed.
    pub fn take_work(&mut self) -> Work {
        let mapped =
            |operand: MappedTensor| (operand.info.data_type(), operand.mapping.expect("a temporary is written"));
        let temporaries = self.temporaries.drain(..).map(mapped).collect();
        Work { chip: self.ipu, supersteps: std::mem::take(&mut self.supersteps), temporaries }
    }

    pub fn operand(&mut self, buffer: BufferRef) -> &mut MappedTensor {
        match buffer {
            BufferRef::Read(index) => &mut self.reads[index],
            BufferRef::Write(0) => &mut self.result,
            BufferRef::Write(index) => &mut self.further_results[index - 1],
            BufferRef::Temporary(index) => &mut self.temporaries[index],
        }
    }

    pub fn info(&mut self, buffer: BufferRef) -> TensorInfo {
        self.operand(buffer).info.clone()
    }

    /// The grid on which an operand lies, if it has been mapped by a rule.
    pub fn grid_of(&mut self, buffer: BufferRef) -> Option<Grid> {
        self.operand(buffer).mapping.as_ref()?.grid().cloned()
    }

    pub fn temporary(&mut self, info: TensorInfo) -> BufferRef {
        self.temporaries.push(MappedTensor { info, mapping: None, policy: MappingPolicy::Plain });
        BufferRef::Temporary(self.temporaries.len() - 1)
    }

    /// In how many iterations a tile works through this many bytes.
    pub fn iterations(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.mapper.chip.tile_bytes() / MEMORY_SHARE).max(1)
    }

    /// Maps an operand, unless it is mapped already. `is_wanted` says that tiles will read it just where it is put.
    pub fn map_once(&mut self, buffer: BufferRef, grid: Grid, is_wanted: bool) {
        if self.operand(buffer).mapping.is_none() {
            let moves = match self.operand(buffer).policy {
                MappingPolicy::Plain => false,
                MappingPolicy::Staggered => !is_wanted,
                MappingPolicy::Offset | MappingPolicy::Immediate => true,
            };
            let grid = if moves { self.mapper.staggered(grid) } else { grid };
            self.operand(buffer).mapping = Some(Mapping { chip: self.ipu, regions: grid.into() });
        }
    }

    /// Spreads an operand over all tiles, unless it is mapped already.
    pub fn map_evenly(&mut self, buffer: BufferRef) {
        if self.operand(buffer).mapping.is_none() {
            let info = self.info(buffer);
            let grid = self.mapper.even_grid(&info);
            self.map_once(buffer, grid, false);
        }
    }

    /// The layout in which to work on an operand: its own, if that is even enough. A new one keeps the axes `lanes`
    /// whole if it can.
    pub fn layout(&mut self, buffer: BufferRef, lanes: &[usize]) -> AxisGrid {
        let info = self.info(buffer);
        let largest = |splits: &Splits| splits.iter().map(AxisSplit::largest).product::<usize>();
        let mut spread = |kept| self.mapper.spread(&info, kept, self.mapper.tiles);
        let (even, whole_lanes) = (spread(&[]), spread(lanes));
        let limit = TOLERATED_IMBALANCE * largest(&even);
        let splits = if largest(&whole_lanes) <= limit { whole_lanes } else { even };
        let fresh = self.mapper.grid(splits.iter().copied());
        self.map_once(buffer, fresh.clone(), false);
        let own = self.grid_of(buffer).filter(|grid| grid.largest() <= limit);
        let own = own.and_then(|grid| Some(AxisGrid { axes: grid.fitted(info.shape())?, grid }));
        own.unwrap_or_else(|| AxisGrid { grid: fresh, axes: splits.chunks(1).map(Splits::from_slice).collect() })
    }

    /// Each tile reads its block of an operand.
    pub fn read(&mut self, buffer: BufferRef, grid: Grid) -> Access {
        if grid.is_exact_cover() {
            self.map_once(buffer, grid.clone(), true);
        } else {
            self.map_evenly(buffer);
        }
        Access::new(buffer, grid)
    }

    /// Each tile of a grid reads all of an operand.
    pub fn read_everywhere(&mut self, buffer: BufferRef, grid: &Grid) -> Access {
        let whole = AxisSplit::whole(self.info(buffer).elements());
        self.read(buffer, grid.with_splits(shared(&grid.splits).into_iter().chain([whole])))
    }

    /// Each tile writes its block of an operand.
    pub fn write(&mut self, buffer: BufferRef, grid: Grid) -> Access {
        self.map_once(buffer, grid.clone(), true);
        Access::new(buffer, grid)
    }

    pub fn push(&mut self, vertices: GridVertices, mut inputs: Vec<Access>, outputs: Vec<Access>) {
        // A pointer to the code, one to each operand, and a length. Of a concatenation's operands, a tile sees few.
        let state_bytes = vertices.state_bytes + FIELD_BYTES * (inputs.len().min(PLAIN_INPUTS) + outputs.len() + 2);
        inputs.retain(|input| self.operand(input.buffer).policy != MappingPolicy::Immediate);
        let vertices = Vertices::Grid(Box::new(GridVertices { state_bytes, ..vertices }));
        self.supersteps.push(Superstep { vertices, inputs, outputs });
    }

    /// Adds a superstep in which each tile writes its own block of `to`.
    pub fn push_to(&mut self, vertices: GridVertices, inputs: Vec<Access>, to: BufferRef) {
        let output = self.write(to, vertices.grid.clone());
        self.push(vertices, inputs, vec![output]);
    }
}
