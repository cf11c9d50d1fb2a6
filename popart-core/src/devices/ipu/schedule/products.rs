//! Matrix products and convolutions, as their plans say.

use super::{RESULT, Schedule, Step};
use crate::devices::ipu::costs;
use crate::devices::ipu::planner::{Method, Plan, Product, Role, Side};
use crate::primitives::Reduction;
use crate::tiles::machine::work::{Access, Slot};
use crate::types::TensorInfo;

/// A product, and how it is carried out.
pub struct PlannedProduct {
    pub product: Product,
    pub plan: Plan,
    /// Whether each operand is read against the order in which a forward pass would want it.
    pub transposed: [bool; 2],
}

impl Schedule<'_> {
    pub(super) fn product(&mut self, planned: &PlannedProduct) {
        let PlannedProduct { product, plan, .. } = planned;
        let (passes, depth_parts) = (plan.depth_passes * plan.width_passes, plan.parts(Role::Depth));
        let inputs = [Side::Left, Side::Right].map(|side| {
            self.read_factor(planned, side).in_slices(if side == plan.held { passes } else { plan.depth_passes })
        });

        let method = match plan.method {
            Method::Amp { .. } => "Amp",
            Method::Dot => "DotProduct",
            Method::MultiplyAdd => "MultiplyAdd",
        };
        let grid = self.layouts.grid(plan.cuts.iter().flatten().copied());
        let mut step = Step::new(method, product.data_type, &grid, plan.pass.multiply_cycles);
        step.codelet.name = format!("{method}<{}, {}>", product.data_type, plan.partials).into();
        let step = step.with_large_code().repeated(passes);
        let mut outputs = Vec::new();
        if plan.pass.unfolded > 0 {
            outputs.push(self.partials(product.data_type, plan.tiles(), plan.pass.unfolded).1);
        }
        let blocks = self.layouts.grid(product.blocks(Side::Result, &plan.cuts));
        let is_finished = plan.pass.finish_cycles == 0;
        if depth_parts == 1 && is_finished {
            outputs.push(self.write(RESULT, blocks));
            return self.push(step, inputs.into(), outputs);
        }

        let (partials, output) = self.partials(plan.partials, plan.tiles(), plan.pass.partials);
        outputs.push(output);
        let mut sums = Vec::new();
        if plan.depth_passes > 1 {
            let row = (plan.pass.partials * plan.width_passes).div_ceil(depth_parts);
            sums.push(self.partials(plan.partials, plan.tiles(), row).1);
        }
        self.push(step, inputs.into_iter().chain(sums.clone()).collect(), outputs);
        let partials = self.combine(Reduction::Sum, partials, depth_parts, passes, is_finished.then_some(RESULT));
        if !is_finished {
            let (grid, input) = self.read_partials(partials);
            let name = if passes == 1 { "Cast" } else { "Accumulate" };
            let step = Step::new(name, plan.partials, &grid, plan.pass.finish_cycles).repeated(passes);
            sums.push(match depth_parts {
                1 => self.write(RESULT, blocks),
                _ => self.write_spread(RESULT, grid.block_count()),
            });
            self.push(step, vec![input], sums);
        }
    }

    /// Reads each tile's block of an operand. One that was laid out for something else is first rearranged into the
    /// order that the vertex wants, which is cheaper before it is broadcast than after.
    fn read_factor(&mut self, PlannedProduct { product, plan, transposed }: &PlannedProduct, side: Side) -> Access {
        let (slot, info) = (Slot::Read(side as usize), TensorInfo::new(product.data_type, product.shape(side)));
        let blocks = self.layouts.grid(product.blocks(side, &plan.cuts));
        let wanted = if blocks.is_partition() { blocks.clone() } else { self.spread_grid(&info) };
        let is_new = self.operand(slot).mapping.is_none();
        self.lay_out(slot, wanted.clone(), blocks.is_partition());
        let transposes = transposed[side as usize];
        if is_new || (!transposes && self.grid_of(slot).is_some_and(|grid| grid.cuts == wanted.cuts)) {
            return Access::new(slot, blocks);
        }
        let cost = if transposes { costs::transpose } else { costs::copy };
        let step = Step::new("Rearrange", info.data_type(), &wanted, cost(wanted.largest() * info.data_type().size()));
        let rearranged = self.temporary(info);
        self.push_to(step, vec![Access::new(slot, wanted)], rearranged);
        Access::new(rearranged, blocks)
    }
}
