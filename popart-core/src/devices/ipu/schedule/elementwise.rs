//! Maps, which run where their operands lie.

use super::builder::{Layout, RESULT, Schedule, TOLERATED_IMBALANCE, shared};
use crate::devices::ipu::costs;
use crate::primitives::Function;
use crate::tiles::machine::grid::Grid;
use crate::tiles::machine::work::{GridVertices, Slot};
use crate::types::Dims;

impl Schedule<'_> {
    pub(super) fn map_primitive(&mut self, function: Function) {
        let inputs: Vec<_> = (0..self.reads.len()).map(Slot::Read).collect();
        self.map(&[function], &inputs, RESULT);
    }

    /// One vertex applies `functions` in turn.
    pub(super) fn map(&mut self, functions: &[Function], inputs: &[Slot], to: Slot) {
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
    pub(super) fn fill(&mut self, name: &str, inputs: &[Slot]) {
        let data_type = self.result.info.data_type();
        self.elementwise(inputs, RESULT, |grid| GridVertices::moving(name, data_type, grid, costs::copy));
    }

    fn elementwise(&mut self, inputs: &[Slot], to: Slot, step: impl FnOnce(&Grid) -> GridVertices) {
        let shapes: Vec<_> = inputs.iter().map(|&slot| Dims::from_slice(self.info(slot).shape())).collect();
        let axes = collapse(self.info(to).shape(), &shapes);
        let layout = self.elementwise_layout(inputs, to, &axes.iter().map(|axis| axis.length).collect::<Dims>());
        let reads = inputs.iter().enumerate().map(|(input, &slot)| {
            let has = |axis: usize| axes[axis].operands >> input & 1 == 1;
            let blocks = layout.map(|axis, cuts| if has(axis) { cuts.clone() } else { shared(cuts) });
            self.read(slot, blocks)
        });
        let reads = reads.collect();
        self.push_to(step(&layout.grid), reads, to);
    }

    /// The layout of the result or of an operand as large, or else a new one.
    fn elementwise_layout(&mut self, inputs: &[Slot], to: Slot, shape: &[usize]) -> Layout {
        let info = self.info(to);
        let full: Vec<_> =
            inputs.iter().copied().filter(|&slot| self.info(slot).elements() == info.elements()).collect();
        let even = self.layouts.even_grid(&info);
        let limit = TOLERATED_IMBALANCE * even.largest();
        let fit = |grid: Grid| Some(Layout { axes: grid.fitted(shape).filter(|_| grid.largest() <= limit)?, grid });

        let mut own = [to].into_iter().chain(full.iter().copied()).filter_map(|slot| self.grid_of(slot));
        if let Some(layout) = own.find_map(fit) {
            return layout;
        }
        let fresh = full.into_iter().find(|&slot| self.operand(slot).mapping.is_none()).and_then(|slot| {
            self.lay_out(slot, even.clone(), false);
            self.grid_of(slot)
        });
        fit(fresh.unwrap_or(even)).expect("a cut of each axis fits the shape")
    }
}

/// Neighbouring axes of a result along which the same operands are broadcast.
struct Axis {
    length: usize,
    /// A bit for each operand that has them.
    operands: u32,
}

fn collapse(result: &[usize], operands: &[Dims]) -> Vec<Axis> {
    let mut axes: Vec<Axis> = Vec::new();
    for (axis, &length) in result.iter().enumerate().filter(|&(_, &length)| length != 1) {
        let has = |shape: &Dims| (axis + shape.len()).checked_sub(result.len()).is_some_and(|axis| shape[axis] != 1);
        let operands = operands.iter().enumerate().map(|(index, shape)| u32::from(has(shape)) << index).sum();
        match axes.last_mut() {
            Some(last) if last.operands == operands => last.length *= length,
            _ => axes.push(Axis { length, operands }),
        }
    }
    axes
}
