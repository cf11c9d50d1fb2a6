//! Matrix products and convolutions, as their plans say.

use super::builder::{RESULT, Schedule};
use crate::devices::ipu::costs;
use crate::devices::ipu::planner::{Method, Plan, Role, Side};
use crate::primitives::Reduction;
use crate::tiles::machine::work::{Access, GridVertices, Slot};
use crate::types::TensorInfo;

impl Schedule<'_> {
    pub(super) fn product(&mut self, plan: &Plan) {
        let product = &plan.product;
        let (passes, depth_parts) = (plan.depth_passes * plan.width_passes, plan.parts(Role::Depth));
        let inputs = [Side::Left, Side::Right].map(|side| {
            self.read_factor(plan, side).in_slices(if side == plan.held { passes } else { plan.depth_passes })
        });

        let method = match plan.method {
            Method::Amp { .. } => "Amp",
            Method::Dot => "DotProduct",
            Method::MultiplyAdd => "MultiplyAdd",
        };
        let grid = self.layouts.grid(plan.cuts.iter().flatten().copied());
        let mut step = GridVertices::new(method, product.data_type, &grid, plan.pass.multiply_cycles);
        step.codelet.name = format!("{method}<{}, {}>", product.data_type, plan.partials).into();
        let step = step.with_large_code().repeated(passes);
        let mut outputs = Vec::new();
        if plan.pass.unfolded > 0 {
            outputs.push(self.partials(product.data_type, grid.block_count(), plan.pass.unfolded));
        }
        let blocks = self.layouts.grid(product.blocks(Side::Result, &plan.cuts));
        let is_finished = plan.pass.finish_cycles == 0;
        if depth_parts == 1 && is_finished {
            outputs.push(self.write(RESULT, blocks));
            return self.push(step, inputs.into(), outputs);
        }

        let partials = outputs.push_mut(self.partials(plan.partials, grid.block_count(), plan.pass.partials)).slot;
        let mut sums = Vec::new();
        if plan.depth_passes > 1 {
            let row = (plan.pass.partials * plan.width_passes).div_ceil(depth_parts);
            sums.push(self.partials(plan.partials, grid.block_count(), row));
        }
        self.push(step, inputs.into_iter().chain(sums.clone()).collect(), outputs);
        let partials = self.combine(Reduction::Sum, partials, depth_parts, passes, is_finished.then_some(RESULT));
        if !is_finished {
            let grid = self.grid_of(partials).expect("partials are mapped by a rule");
            let name = if passes == 1 { "Cast" } else { "Accumulate" };
            let step = GridVertices::new(name, plan.partials, &grid, plan.pass.finish_cycles).repeated(passes);
            sums.push(match depth_parts {
                1 => self.write(RESULT, blocks),
                _ => self.write_spread(RESULT, grid.block_count()),
            });
            self.push(step, vec![Access::new(partials, grid)], sums);
        }
    }

    /// Reads each tile's block of an operand. One that was laid out for something else is first rearranged into the
    /// order that the vertex wants, which is cheaper before it is broadcast than after.
    fn read_factor(&mut self, Plan { product, cuts, .. }: &Plan, side: Side) -> Access {
        let (slot, info) = (Slot::Read(side as usize), TensorInfo::new(product.data_type, product.shape(side)));
        let blocks = self.layouts.grid(product.blocks(side, cuts));
        let wanted = if blocks.is_partition() { blocks.clone() } else { self.layouts.even_grid(&info) };
        let is_new = self.operand(slot).mapping.is_none();
        self.lay_out(slot, wanted.clone(), blocks.is_partition());
        let transposes = product.transposed[side as usize];
        if is_new || (!transposes && self.grid_of(slot).is_some_and(|grid| grid.cuts == wanted.cuts)) {
            return Access::new(slot, blocks);
        }
        let cost = if transposes { costs::transpose } else { costs::copy };
        let step = GridVertices::moving("Rearrange", info.data_type(), &wanted, cost);
        let rearranged = self.temporary(info);
        self.push_to(step, vec![Access::new(slot, wanted)], rearranged);
        Access::new(rearranged, blocks)
    }
}
