//! Elementwise primitives, which run on the tiles that hold their operands.

use super::builder::{AxisGrid, RESULT, Scheduler, TOLERATED_IMBALANCE, shared};
use crate::devices::ipu::costs;
use crate::primitives::Function;
use crate::tiles::machine::grid::Grid;
use crate::tiles::machine::work::{BufferRef, GridVertices};
use crate::types::Dims;

impl Scheduler<'_> {
    pub(super) fn map_primitive(&mut self, function: Function) {
        let inputs: Vec<_> = (0..self.reads.len()).map(BufferRef::Read).collect();
        self.map(&[function], &inputs, RESULT);
    }

    /// One vertex applies `functions` in turn.
    pub(super) fn map(&mut self, functions: &[Function], inputs: &[BufferRef], to: BufferRef) {
        let data_type = self.info(inputs[inputs.len() - 1]).data_type();
        let name = |function: &Function| match function {
            Function::Cast(to) | Function::Bitcast(to) => format!("CastTo{}", to.name().to_uppercase()),
            _ => format!("{function:?}"),
        };
        let name: String = functions.iter().map(name).collect();
        self.elementwise(inputs, to, |grid| {
            GridVertices::new(&name, data_type, grid, costs::map(functions, data_type, inputs.len(), grid.largest()))
        });
    }

    /// Tiles write the result a vector in each cycle, from broadcast `inputs` or from nothing.
    pub(super) fn fill(&mut self, name: &str, inputs: &[BufferRef]) {
        let data_type = self.result.info.data_type();
        self.elementwise(inputs, RESULT, |grid| GridVertices::moving(name, data_type, grid, costs::copy));
    }

    fn elementwise(&mut self, inputs: &[BufferRef], to: BufferRef, vertices: impl FnOnce(&Grid) -> GridVertices) {
        let shapes: Vec<_> = inputs.iter().map(|&buffer| Dims::from_slice(self.info(buffer).shape())).collect();
        let axes = collapse(self.info(to).shape(), &shapes);
        let layout = self.elementwise_layout(inputs, to, &axes.iter().map(|axis| axis.length).collect::<Dims>());
        let reads = inputs.iter().enumerate().map(|(input, &buffer)| {
            let has = |axis: usize| axes[axis].operands >> input & 1 == 1;
            let blocks = layout.map(|axis, splits| if has(axis) { splits.clone() } else { shared(splits) });
            self.read(buffer, blocks)
        });
        let reads = reads.collect();
        self.push_to(vertices(&layout.grid), reads, to);
    }

    /// The layout of the result or of an operand as large, or else a new one.
    fn elementwise_layout(&mut self, inputs: &[BufferRef], to: BufferRef, shape: &[usize]) -> AxisGrid {
        let info = self.info(to);
        let full: Vec<_> =
            inputs.iter().copied().filter(|&buffer| self.info(buffer).elements() == info.elements()).collect();
        let even = self.mapper.even_grid(&info);
        let limit = TOLERATED_IMBALANCE * even.largest();
        let fit = |grid: Grid| Some(AxisGrid { axes: grid.fitted(shape).filter(|_| grid.largest() <= limit)?, grid });

        // Prefer a mapping that exists, since it needs no exchange.
        let mut own = [to].into_iter().chain(full.iter().copied()).filter_map(|buffer| self.grid_of(buffer));
        if let Some(layout) = own.find_map(fit) {
            return layout;
        }
        // Otherwise map an unmapped operand evenly, and follow that, as it may have been staggered.
        let fresh = full.into_iter().find(|&buffer| self.operand(buffer).mapping.is_none()).and_then(|buffer| {
            self.map_once(buffer, even.clone(), false);
            self.grid_of(buffer)
        });
        fit(fresh.unwrap_or(even)).expect("a split of each axis fits the shape")
    }
}

/// Neighbouring axes of a result along which the same operands are broadcast.
struct MergedAxis {
    length: usize,
    /// A bit for each operand that has them.
    operands: u32,
}

fn collapse(result: &[usize], operands: &[Dims]) -> Vec<MergedAxis> {
    let mut axes: Vec<MergedAxis> = Vec::new();
    for (axis, &length) in result.iter().enumerate().filter(|&(_, &length)| length != 1) {
        let has = |shape: &Dims| (axis + shape.len()).checked_sub(result.len()).is_some_and(|axis| shape[axis] != 1);
        let operands = operands.iter().enumerate().map(|(index, shape)| u32::from(has(shape)) << index).sum();
        match axes.last_mut() {
            Some(last) if last.operands == operands => last.length *= length,
            _ => axes.push(MergedAxis { length, operands }),
        }
    }
    axes
}
