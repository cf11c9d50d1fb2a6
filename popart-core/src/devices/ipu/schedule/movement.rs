//! Primitives that only move elements. Each tile copies its block of the result together from what it receives.

use super::builder::{RESULT, SOURCE, Scheduler};
use super::reductions::is_one_window;
use crate::devices::ipu::costs;
use crate::devices::ipu::partition::Stencil;
use crate::primitives::{Function, PadAxis, SliceAxis, WindowAxis};
use crate::tiles::machine::grid::{AxisSplit, Grid, Splits};
use crate::tiles::machine::work::{Access, BufferRef, GridVertices};

impl Scheduler<'_> {
    /// Elements that a stride skips aren't exchanged, so a strided slice is costed as a contiguous one.
    pub(super) fn slice(&mut self, axes: &[SliceAxis]) {
        let lowest = |axis: &SliceAxis| axis.start as isize + (axis.length as isize - 1) * axis.step.min(0);
        let (splits, grid) = self.result_splits(&[]);
        let source = self.read_through(0, &splits, |axis| Stencil::shifted(lowest(&axes[axis])));
        self.copy(&grid, vec![source]);
    }

    pub(super) fn pad(&mut self, axes: &[PadAxis]) {
        let ((splits, grid), info) = (self.result_splits(&[]), self.info(SOURCE));
        let blocks = splits.iter().zip(axes).zip(info.shape()).map(|((&split, axis), &length)| match axis.between {
            0 => Stencil::shifted(-(axis.before as isize)).split(split, length),
            _ => AxisSplit::even(length, 1, split.parts, split.tile_stride),
        });
        let inputs = vec![self.read(SOURCE, grid.with_splits(blocks)), self.read_everywhere(BufferRef::Read(1), &grid)];
        self.copy(&grid, inputs);
    }

    pub(super) fn concat(&mut self, along: usize) {
        let ((splits, grid), mut start) = (self.result_splits(&[]), 0);
        let inputs = (0..self.reads.len()).map(|index| {
            let first = -start;
            start += self.reads[index].info.shape()[along] as isize;
            self.read_through(index, &splits, |axis| Stencil::shifted(if axis == along { first } else { 0 }))
        });
        let inputs = inputs.collect();
        self.copy(&grid, inputs);
    }

    /// An exchange is fixed at compile time, so it is costed as at the start of the axis wherever the slice lies.
    pub(super) fn dynamic_slice(&mut self) {
        let (splits, grid) = self.result_splits(&[]);
        let source = self.read_through(0, &splits, |_| Stencil::shifted(0));
        let inputs = vec![source, self.read_everywhere(BufferRef::Read(1), &grid)];
        self.copy(&grid, inputs);
    }

    /// The tiles that hold the tensor update it in place, and are costed as for an update at the start of the axis.
    pub(super) fn dynamic_update(&mut self, along: usize) {
        let (layout, update) = (self.layout(SOURCE, &[along]), self.info(BufferRef::Read(1)));
        let length = update.shape()[along];
        let blocks = layout.map(|axis, splits| match splits[..] {
            _ if axis != along => splits.clone(),
            [split] => Splits::from_slice(&[Stencil::shifted(0).split(split, length)]),
            [split, ..] => Splits::from_slice(&[AxisSplit::even(length, 1, split.parts, split.tile_stride)]),
            [] => Splits::from_slice(&[AxisSplit::whole(length)]),
        });
        let vertices = GridVertices::moving("Copy", self.result.info.data_type(), &blocks, costs::copy);
        let inputs = vec![
            self.read(SOURCE, layout.grid.clone()),
            self.read(BufferRef::Read(1), blocks),
            self.read_everywhere(BufferRef::Read(2), &layout.grid),
        ];
        let output = self.write(RESULT, layout.grid);
        self.push(vertices, inputs, vec![output]);
    }

    pub(super) fn unfold(&mut self, window: &[WindowAxis]) {
        let (mut splits, grid) = self.result_splits(&[2]);
        splits.remove(2);
        let ((source, iterations), data_type) = (self.read_windows(&splits, window), self.result.info.data_type());
        let cycles = costs::transpose(grid.largest().div_ceil(iterations) * data_type.size());
        self.push_to(GridVertices::new("Unfold", data_type, &grid, cycles).repeated(iterations), vec![source], RESULT);
    }

    pub(super) fn fold(&mut self, window: &[WindowAxis]) {
        let (source, data_type) = (self.info(SOURCE), self.result.info.data_type());
        // With one window to a plane nothing overlaps, so folding is only a copy.
        if is_one_window(&source.shape()[3..]) {
            let (from, (_, grid)) = (self.mapper.even_grid(&source), self.result_splits(&[]));
            let source =
                self.read(SOURCE, if source.elements() == self.result.info.elements() { grid.clone() } else { from });
            return self.copy(&grid, vec![source]);
        }
        let (grid, mut windows) = self.strides(window, &source.shape()[3..]);
        windows.insert(2, AxisSplit::whole(source.shape()[2]));
        let blocks = self.mapper.grid(windows);
        let cycles = costs::map(&[Function::Add], data_type, 2, blocks.largest());
        let source = self.read(SOURCE, blocks);
        self.push_to(GridVertices::new("Fold", data_type, &grid, cycles), vec![source], RESULT);
    }

    /// A grid of whole strides of the result, and the splits of the windows that lie over them, which have `positions`.
    fn strides(&mut self, window: &[WindowAxis], positions: &[usize]) -> (Grid, Splits) {
        let result = self.info(RESULT);
        let mut strides = result.shape().to_vec();
        strides[2..].iter_mut().zip(window).for_each(|(length, axis)| *length = length.div_ceil(axis.stride));
        let splits =
            self.mapper.spread_windows(&result.with_shape(strides), window.iter().map(|axis| axis.stride).product());
        let through = |stencil: fn(&WindowAxis) -> Stencil, lengths: &[usize]| -> Splits {
            let spatial = (0..window.len()).map(|axis| stencil(&window[axis]).split(splits[2 + axis], lengths[axis]));
            [splits[0], splits[1]].into_iter().chain(spatial).collect()
        };
        (self.mapper.grid(through(Stencil::stride, &result.shape()[2..])), through(Stencil::over, positions))
    }

    /// A split of each of the result's axes, and their grid: the one that its reader has chosen, or else an even one.
    fn result_splits(&mut self, kept: &[usize]) -> (Splits, Grid) {
        let one = |splits: Splits| (splits.len() < 2).then(|| splits.first().copied().unwrap_or(AxisSplit::whole(1)));
        let chosen = self.grid_of(RESULT).and_then(|grid| grid.fitted(self.result.info.shape()));
        let chosen = chosen.and_then(|axes| axes.into_iter().map(one).collect());
        let splits = chosen.unwrap_or_else(|| self.mapper.spread(&self.result.info, kept, self.mapper.tiles));
        (splits.clone(), self.mapper.grid(splits))
    }

    /// Reads what lies under the windows at the positions that `splits` give each tile, in some iterations.
    pub(super) fn read_windows(&mut self, splits: &[AxisSplit], window: &[WindowAxis]) -> (Access, usize) {
        let stencil =
            |axis: usize| axis.checked_sub(2).map_or(Stencil::shifted(0), |axis| Stencil::under(&window[axis]));
        let blocks = self.blocks_through(0, splits, stencil);
        let iterations = self.iterations(blocks.largest() * self.reads[0].info.data_type().size());
        if iterations > 1 {
            self.map_evenly(SOURCE);
        }
        (self.read(SOURCE, blocks).in_slices(iterations), iterations)
    }

    /// Reads what each tile's block of the result needs of an operand.
    fn read_through(&mut self, operand: usize, splits: &[AxisSplit], stencil: impl Fn(usize) -> Stencil) -> Access {
        self.read(BufferRef::Read(operand), self.blocks_through(operand, splits, stencil))
    }

    fn blocks_through(&self, operand: usize, splits: &[AxisSplit], stencil: impl Fn(usize) -> Stencil) -> Grid {
        let axes = splits.iter().zip(self.reads[operand].info.shape()).enumerate();
        self.mapper.grid(axes.map(|(axis, (&split, &length))| stencil(axis).split(split, length)))
    }

    fn copy(&mut self, grid: &Grid, inputs: Vec<Access>) {
        self.push_to(GridVertices::moving("Copy", self.result.info.data_type(), grid, costs::copy), inputs, RESULT);
    }
}
