//! Reductions, which run on each tile first and then across tiles in stages, and the primitives built from them.

use super::builder::{RESULT, SOURCE, Scheduler};
use crate::devices::ipu::costs;
use crate::devices::ipu::partition::vector;
use crate::devices::ipu::planner::fan_ins;
use crate::primitives::{Function, Reduction};
use crate::tiles::machine::grid::{AxisSplit, Grid, Splits};
use crate::tiles::machine::work::{Access, BufferRef, GridVertices};
use crate::types::{DataType, TensorInfo};

impl Scheduler<'_> {
    /// Adds a temporary with a row of `row` partials on each of the first `tiles` tiles. The access writes them.
    pub(super) fn partials(&mut self, data_type: DataType, tiles: usize, row: usize) -> Access {
        let buffer = self.temporary(TensorInfo::new(data_type, [tiles, row]));
        self.write(buffer, self.mapper.grid([AxisSplit::even(tiles, 1, tiles, 1), AxisSplit::whole(row)]))
    }

    /// Combines each `count` rows of partials into one, in stages. Each stage is a reduce-scatter among a few tiles, so
    /// that all stay busy. Returns where the results are: in `to`, or if there is none, in new partials.
    pub(super) fn combine(
        &mut self,
        reduction: Reduction,
        mut from: BufferRef,
        count: usize,
        iterations: usize,
        to: Option<BufferRef>,
    ) -> BufferRef {
        let fan_ins = fan_ins(count);
        for (stage, &fan_in) in fan_ins.iter().enumerate() {
            let info = self.info(from);
            let (data_type, tiles, row) = (info.data_type(), info.shape()[0], info.shape()[1]);
            let slices = AxisSplit::even(row, vector(data_type), fan_in.min(tiles), 1);
            let blocks = self.mapper.grid([AxisSplit::even(tiles, 1, tiles / fan_in, slices.parts), slices]);
            let cycles = costs::combine(reduction, data_type, slices.largest(), fan_in);
            let vertices = GridVertices::new(&format!("Combine{reduction:?}"), data_type, &blocks, cycles);
            let output = match to.filter(|_| stage + 1 == fan_ins.len()) {
                Some(to) => self.write_spread(to, blocks.block_count()),
                None => self.partials(data_type, blocks.block_count(), slices.largest()),
            };
            let input = Access::new(std::mem::replace(&mut from, output.buffer), blocks).in_every_iteration(iterations);
            self.push(vertices.with_large_code().repeated(iterations), vec![input], vec![output]);
        }
        from
    }

    /// The first `tiles` tiles each write an even share of a tensor, which stays there.
    pub(super) fn write_spread(&mut self, to: BufferRef, tiles: usize) -> Access {
        let info = self.info(to);
        let splits = self.mapper.spread(&info, &[], tiles);
        self.write(to, self.mapper.grid(splits))
    }

    pub(super) fn reduce(&mut self, reduction: Reduction, from: BufferRef, axes: &[usize], to: BufferRef) {
        let data_type = self.info(from).data_type();
        self.reduce_as(&format!("Reduce{reduction:?}"), reduction, data_type, from, axes, to);
    }

    /// Tracking indices can't be vectorised, so it is costed as an integer reduction whatever the type.
    pub(super) fn arg_reduce(&mut self, axis: usize) {
        self.reduce_as("ArgReduce", Reduction::Max, DataType::I64, SOURCE, &[axis], RESULT);
    }

    /// A reduction at the speed of one of `data_type`.
    fn reduce_as(
        &mut self,
        name: &str,
        reduction: Reduction,
        data_type: DataType,
        from: BufferRef,
        axes: &[usize],
        to: BufferRef,
    ) {
        let layout = self.layout(from, axes);
        let results = layout.map(|axis, splits| if axes.contains(&axis) { Splits::new() } else { splits.clone() });
        let cycles = costs::reduce(reduction, data_type, layout.grid.largest(), results.largest());
        let vertices = GridVertices::new(name, self.info(from).data_type(), &layout.grid, cycles).with_large_code();
        let input = self.read(from, layout.grid.clone());
        let count: usize = axes.iter().map(|&axis| layout.parts(axis)).product();
        if count == 1 {
            let output = self.write(to, results);
            return self.push(vertices, vec![input], vec![output]);
        }
        let widens = reduction == Reduction::Sum && data_type.is_half();
        let partial_type = if widens { DataType::F32 } else { data_type };
        let partials = self.partials(partial_type, layout.grid.block_count(), results.largest());
        self.push(vertices, vec![input], vec![partials.clone()]);
        self.combine(reduction, partials.buffer, count, 1, Some(to));
    }

    /// Reduces one axis into a new temporary.
    fn statistic(&mut self, reduction: Reduction, from: BufferRef, axis: usize) -> BufferRef {
        let info = self.info(from);
        let to = self.temporary(info.with_length(axis, 1));
        self.reduce(reduction, from, &[axis], to);
        to
    }

    pub(super) fn softmax(&mut self, axis: usize, log: bool) {
        let largest = self.statistic(Reduction::Max, SOURCE, axis);
        self.map(&[Function::Sub, Function::Exp], &[SOURCE, largest], RESULT);
        let sum = self.statistic(Reduction::Sum, RESULT, axis);
        match log {
            true => self.map(&[Function::Sub], &[SOURCE, sum], RESULT),
            false => self.map(&[Function::Mul], &[RESULT, sum], RESULT),
        }
    }

    /// A sum of squares takes one instruction per vector, so it is costed as a plain sum.
    pub(super) fn normalize(&mut self, centre: bool) {
        let (axis, mut centred) = (self.result.info.rank() - 1, SOURCE);
        if centre {
            let mean = self.statistic(Reduction::Sum, SOURCE, axis);
            self.map(&[Function::Sub], &[SOURCE, mean], RESULT);
            centred = RESULT;
        }
        let scale = self.statistic(Reduction::Sum, centred, axis);
        self.map(&[Function::Sqrt, Function::Div], &[scale], scale);
        self.map(&[Function::Mul], &[centred, scale], RESULT);
    }

    /// Each tile scans its own part, an element at a time. It then adds the totals of the earlier parts.
    pub(super) fn scan(&mut self, reduction: Reduction, axis: usize) {
        let (layout, data_type) = (self.layout(SOURCE, &[axis]), self.result.info.data_type());
        let cycles = costs::map(&[Function::Add], DataType::I32, 1, layout.grid.largest());
        let input = self.read(SOURCE, layout.grid.clone());
        self.push_to(GridVertices::new("Scan", data_type, &layout.grid, cycles), vec![input], RESULT);
        if layout.parts(axis) > 1 {
            let totals = self.statistic(reduction, RESULT, axis);
            self.map(&[Function::Add], &[RESULT, totals], RESULT);
        }
    }

    /// Each tile sorts its own part. Parts are then merged in a bitonic network, each round with one partner.
    pub(super) fn sort(&mut self, axis: usize) {
        let (layout, data_type) = (self.layout(SOURCE, &[axis]), self.info(SOURCE).data_type());
        let (grid, length) = (&layout.grid, layout.largest(axis));
        let vertices = GridVertices::new("Sort", data_type, grid, costs::sort(grid.largest() / length, length));
        let (input, all) = (self.read(SOURCE, grid.clone()), self.info(SOURCE).with_data_type(DataType::I64));
        let order = if all == self.result.info { RESULT } else { self.temporary(all) };
        self.push_to(vertices.with_large_code(), vec![input], order);

        let depth = layout.parts(axis).next_power_of_two().ilog2() as usize;
        if depth > 0 {
            let partner = Grid { offset: grid.offset + 1, ..grid.clone() };
            let rounds = depth * (depth + 1) / 2;
            let inputs = [SOURCE, order].map(|buffer| Access::new(buffer, partner.clone()).in_every_iteration(rounds));
            let vertices =
                GridVertices::new("Merge", data_type, grid, costs::gather(2 * grid.largest(), data_type.size() + 8));
            self.push_to(vertices.repeated(rounds), inputs.into(), order);
        }
        if order != RESULT {
            self.map_evenly(RESULT);
            let grid = self.layout(RESULT, &[]).grid;
            let first = self.read(order, grid.clone());
            self.push_to(GridVertices::moving("Copy", DataType::I64, &grid, costs::copy), vec![first], RESULT);
        }
    }
}

/// Whether a plane has one window, given their number along each of its axes.
pub(super) fn is_one_window(positions: &[usize]) -> bool {
    positions.iter().all(|&length| length == 1)
}
