//! Matrix products and convolutions, as their plans say.

use super::builder::{RESULT, Scheduler};
use crate::devices::ipu::costs;
use crate::devices::ipu::planner::{Method, ProductPlan, Role, Side};
use crate::primitives::Reduction;
use crate::tiles::machine::work::{Access, BufferRef, GridVertices};
use crate::types::TensorInfo;

impl Scheduler<'_> {
    pub(super) fn product(&mut self, plan: &ProductPlan) {
        let product = &plan.product;
        let (iterations, depth_parts) = (plan.serial_depth * plan.serial_width, plan.parts(Role::Depth));
        let inputs = [Side::Left, Side::Right].map(|side| {
            self.read_factor(plan, side).in_slices(if side == plan.stationary { iterations } else { plan.serial_depth })
        });

        let method = match plan.method {
            Method::Amp { .. } => "Amp",
            Method::Slic(_) => "Slic",
            Method::Hmac => "DotProduct",
            Method::Vmac => "MultiplyAdd",
        };
        let grid = self.mapper.grid(plan.splits.iter().flatten().copied());
        let mut vertices = GridVertices::new(method, product.data_type, &grid, plan.iteration.multiply_cycles);
        vertices.codelet.name = format!("{method}<{}, {}>", product.data_type, plan.partials).into();
        let vertices = vertices.with_large_code().repeated(iterations);
        let mut outputs = Vec::new();
        // The im2col buffer is a temporary that only this superstep touches.
        if plan.iteration.unfolded > 0 {
            outputs.push(self.partials(product.data_type, grid.block_count(), plan.iteration.unfolded));
        }
        let blocks = self.mapper.grid(product.blocks(Side::Result, &plan.splits));
        let is_finished = plan.iteration.finish_cycles == 0;
        if depth_parts == 1 && is_finished {
            outputs.push(self.write(RESULT, blocks));
            return self.push(vertices, inputs.into(), outputs);
        }

        let partials =
            outputs.push_mut(self.partials(plan.partials, grid.block_count(), plan.iteration.partials)).buffer;
        // With a serial split of the depth, running sums live through all of these supersteps.
        let mut sums = Vec::new();
        if plan.serial_depth > 1 {
            let row = (plan.iteration.partials * plan.serial_width).div_ceil(depth_parts);
            sums.push(self.partials(plan.partials, grid.block_count(), row));
        }
        self.push(vertices, inputs.into_iter().chain(sums.clone()).collect(), outputs);
        let partials = self.combine(Reduction::Sum, partials, depth_parts, iterations, is_finished.then_some(RESULT));
        if !is_finished {
            let grid = self.grid_of(partials).expect("partials are mapped by a rule");
            let name = match iterations {
                1 if plan.partials == product.result_type() => "Reorder",
                1 => "Cast",
                _ => "Accumulate",
            };
            let vertices =
                GridVertices::new(name, plan.partials, &grid, plan.iteration.finish_cycles).repeated(iterations);
            sums.push(match depth_parts {
                1 => self.write(RESULT, blocks),
                _ => self.write_spread(RESULT, grid.block_count()),
            });
            self.push(vertices, vec![Access::new(partials, grid)], sums);
        }
    }

    /// Reads each tile's block of an operand. One that needs padding or was mapped for something else is first
    /// rearranged into the order that the vertex wants, which is cheaper before it is broadcast than after.
    fn read_factor(&mut self, ProductPlan { product, splits, padded, .. }: &ProductPlan, side: Side) -> Access {
        let (buffer, info) = (BufferRef::Read(side as usize), TensorInfo::new(product.data_type, product.shape(side)));
        let blocks = self.mapper.grid(product.blocks(side, splits));
        let wanted = if blocks.is_exact_cover() { blocks.clone() } else { self.mapper.even_grid(&info) };
        let is_new = self.operand(buffer).mapping.is_none();
        self.map_once(buffer, wanted.clone(), blocks.is_exact_cover());
        let reorders = padded[side as usize] || (product.transposed[side as usize] && !is_new);
        if !reorders && (is_new || self.grid_of(buffer).is_some_and(|grid| grid.splits == wanted.splits)) {
            return Access::new(buffer, blocks);
        }
        let (size, source) = (info.data_type().size(), Access::new(buffer, wanted.clone()));
        let (cycles, source) = match reorders {
            true => (costs::rearrange(wanted.largest() * size, size), source),
            // The exchange puts it in its place, and leaves the vertex little to copy.
            false => (costs::copy(0), source.unbuffered()),
        };
        let vertices = GridVertices::new("Rearrange", info.data_type(), &wanted, cycles);
        let rearranged = self.temporary(info);
        self.push_to(vertices, vec![source], rearranged);
        Access::new(rearranged, blocks)
    }
}
