//! Primitives that only move elements. Each tile copies its block of the result together from what it receives.

use super::builder::{RESULT, SOURCE, Schedule};
use super::reductions::is_one_window;
use crate::devices::ipu::costs;
use crate::devices::ipu::layout::Reach;
use crate::primitives::{Function, PadAxis, Reduction, SliceAxis, WindowAxis};
use crate::tiles::machine::grid::{Cut, Cuts, Grid};
use crate::tiles::machine::work::{Access, GridVertices, Slot};

impl Schedule<'_> {
    /// Every element stays on its tile.
    pub(super) fn transpose(&mut self, order: &[usize]) {
        let (info, layout) = (self.info(SOURCE), self.layout(SOURCE, &[]));
        let grid = layout.map(|axis, _| layout.axes[order[axis]].clone());
        let keeps_rows = order.last().is_none_or(|&last| last + 1 == order.len());
        let cost = if keeps_rows { costs::copy } else { costs::transpose };
        let step = GridVertices::moving("Transpose", info.data_type(), &grid, cost);
        let source = self.read(SOURCE, layout.grid);
        self.push_to(step, vec![source], RESULT);
    }

    /// Elements that a step skips are left out, as if the rest had closed up.
    pub(super) fn slice(&mut self, axes: &[SliceAxis]) {
        let lowest = |axis: &SliceAxis| axis.start as isize + (axis.length as isize - 1) * axis.step.min(0);
        let (cuts, grid) = self.result_cuts(&[]);
        let source = self.read_through(0, &cuts, |axis| Reach::shifted(lowest(&axes[axis])));
        self.copy(&grid, vec![source]);
    }

    pub(super) fn pad(&mut self, axes: &[PadAxis]) {
        let ((cuts, grid), info) = (self.result_cuts(&[]), self.info(SOURCE));
        let blocks = cuts.iter().zip(axes).zip(info.shape()).map(|((&cut, axis), &length)| match axis.between {
            0 => Reach::shifted(-(axis.before as isize)).cut(cut, length),
            _ => Cut::even(length, 1, cut.parts, cut.tile_stride),
        });
        let inputs = vec![self.read(SOURCE, grid.with_cuts(blocks)), self.read_everywhere(Slot::Read(1), &grid)];
        self.copy(&grid, inputs);
    }

    pub(super) fn concat(&mut self, along: usize) {
        let ((cuts, grid), mut start) = (self.result_cuts(&[]), 0);
        let inputs = (0..self.reads.len()).map(|index| {
            let first = -start;
            start += self.reads[index].info.shape()[along] as isize;
            self.read_through(index, &cuts, |axis| Reach::shifted(if axis == along { first } else { 0 }))
        });
        let inputs = inputs.collect();
        self.copy(&grid, inputs);
    }

    /// An exchange is fixed at compile time, so it is costed as at the start of the axis wherever the slice lies.
    pub(super) fn dynamic_slice(&mut self) {
        let (cuts, grid) = self.result_cuts(&[]);
        let source = self.read_through(0, &cuts, |_| Reach::shifted(0));
        let inputs = vec![source, self.read_everywhere(Slot::Read(1), &grid)];
        self.copy(&grid, inputs);
    }

    /// The tiles that hold the tensor update it in place, and are costed as for an update at the start of the axis.
    pub(super) fn dynamic_update(&mut self, along: usize) {
        let (layout, update) = (self.layout(SOURCE, &[along]), self.info(Slot::Read(1)));
        let length = update.shape()[along];
        let blocks = layout.map(|axis, cuts| match cuts[..] {
            _ if axis != along => cuts.clone(),
            [cut] => Cuts::from_slice(&[Reach::shifted(0).cut(cut, length)]),
            [cut, ..] => Cuts::from_slice(&[Cut::even(length, 1, cut.parts, cut.tile_stride)]),
            [] => Cuts::from_slice(&[Cut::whole(length)]),
        });
        let step = GridVertices::moving("Copy", self.result.info.data_type(), &blocks, costs::copy);
        let inputs = vec![
            self.read(SOURCE, layout.grid.clone()),
            self.read(Slot::Read(1), blocks),
            self.read_everywhere(Slot::Read(2), &layout.grid),
        ];
        let output = self.write(RESULT, layout.grid);
        self.push(step, inputs, vec![output]);
    }

    pub(super) fn unfold(&mut self, window: &[WindowAxis]) {
        let (mut cuts, grid) = self.result_cuts(&[2]);
        cuts.remove(2);
        let ((source, passes), data_type) = (self.read_windows(&cuts, window), self.result.info.data_type());
        let cycles = costs::transpose(grid.largest().div_ceil(passes) * data_type.size());
        self.push_to(GridVertices::new("Unfold", data_type, &grid, cycles).repeated(passes), vec![source], RESULT);
    }

    pub(super) fn fold(&mut self, window: &[WindowAxis]) {
        let (source, data_type) = (self.info(SOURCE), self.result.info.data_type());
        // One window to a plane overlaps no other, so its taps only move.
        if is_one_window(&source.shape()[3..]) {
            let (from, (_, grid)) = (self.layouts.even_grid(&source), self.result_cuts(&[]));
            let source =
                self.read(SOURCE, if source.elements() == self.result.info.elements() { grid.clone() } else { from });
            return self.copy(&grid, vec![source]);
        }
        let (grid, mut windows) = self.strides(window, &source.shape()[3..]);
        windows.insert(2, Cut::whole(source.shape()[2]));
        let blocks = self.layouts.grid(windows);
        let cycles = costs::map(&[Function::Add], data_type, 2, blocks.largest());
        let source = self.read(SOURCE, blocks);
        self.push_to(GridVertices::new("Fold", data_type, &grid, cycles), vec![source], RESULT);
    }

    /// A tile finds each window's maximum again, and adds the window's gradient there.
    pub(super) fn unpool(&mut self, window: &[WindowAxis]) {
        let (gradient, data_type) = (self.info(Slot::Read(1)), self.result.info.data_type());
        if is_one_window(&gradient.shape()[2..]) {
            return self.unpool_planes();
        }
        let (grid, windows) = self.strides(window, &gradient.shape()[2..]);
        let (blocks, taps) = (self.layouts.grid(windows.clone()), window.iter().map(|axis| axis.size).product());
        let cycles = costs::combine(Reduction::Max, data_type, blocks.largest(), taps)
            + costs::look_up(blocks.largest(), data_type.size());
        let (source, passes) = self.read_windows(&windows, window);
        let inputs = vec![source, self.read(Slot::Read(1), blocks)];
        let step = GridVertices::new("Unpool", data_type, &grid, cycles.div_ceil(passes as u64));
        self.push_to(step.with_large_code().repeated(passes), inputs, RESULT);
    }

    /// A grid of whole strides of the result, and the cuts of the windows that lie over them, which have `positions`.
    fn strides(&mut self, window: &[WindowAxis], positions: &[usize]) -> (Grid, Cuts) {
        let result = self.info(RESULT);
        let mut strides = result.shape().to_vec();
        strides[2..].iter_mut().zip(window).for_each(|(length, axis)| *length = length.div_ceil(axis.stride));
        let cuts =
            self.layouts.spread_windows(&result.with_shape(strides), window.iter().map(|axis| axis.stride).product());
        let through = |reach: fn(&WindowAxis) -> Reach, lengths: &[usize]| -> Cuts {
            let spatial = (0..window.len()).map(|axis| reach(&window[axis]).cut(cuts[2 + axis], lengths[axis]));
            [cuts[0], cuts[1]].into_iter().chain(spatial).collect()
        };
        (self.layouts.grid(through(Reach::stride, &result.shape()[2..])), through(Reach::over, positions))
    }

    /// An even cut of each of the result's axes, and their grid.
    fn result_cuts(&mut self, kept: &[usize]) -> (Cuts, Grid) {
        let cuts = self.layouts.spread(&self.result.info, kept, self.layouts.tiles);
        (cuts.clone(), self.layouts.grid(cuts))
    }

    /// Reads what lies under the windows at the positions that `cuts` give each tile, in some passes.
    pub(super) fn read_windows(&mut self, cuts: &[Cut], window: &[WindowAxis]) -> (Access, usize) {
        let reach = |axis: usize| axis.checked_sub(2).map_or(Reach::shifted(0), |axis| Reach::under(&window[axis]));
        let blocks = self.blocks_through(0, cuts, reach);
        let passes = self.passes(blocks.largest() * self.reads[0].info.data_type().size());
        if passes > 1 {
            self.lay_out_evenly(SOURCE);
        }
        (self.read(SOURCE, blocks).in_slices(passes), passes)
    }

    /// Reads what each tile's block of the result needs of an operand.
    fn read_through(&mut self, operand: usize, cuts: &[Cut], reach: impl Fn(usize) -> Reach) -> Access {
        self.read(Slot::Read(operand), self.blocks_through(operand, cuts, reach))
    }

    fn blocks_through(&self, operand: usize, cuts: &[Cut], reach: impl Fn(usize) -> Reach) -> Grid {
        let axes = cuts.iter().zip(self.reads[operand].info.shape()).enumerate();
        self.layouts.grid(axes.map(|(axis, (&cut, &length))| reach(axis).cut(cut, length)))
    }

    fn copy(&mut self, grid: &Grid, inputs: Vec<Access>) {
        self.push_to(GridVertices::moving("Copy", self.result.info.data_type(), grid, costs::copy), inputs, RESULT);
    }
}
