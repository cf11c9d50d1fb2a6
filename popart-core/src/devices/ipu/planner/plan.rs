//! The planner's result.

use std::sync::Arc;

use popart_kernels::DataType;
use smallvec::SmallVec;

use super::product::{Product, Role, Side};
use crate::devices::ipu::costs::Amp;
use crate::tiles::machine::grid::Cuts;

/// The vertex that multiplies.
#[derive(Clone, Copy, Debug)]
pub enum Method {
    /// The matrix engine, on windows as they lie or unfolded into rows.
    Amp { amp: Amp, unfolds: bool },
    /// Dot products on the vector unit, for few rows or columns.
    Dot,
    /// Elementwise products on the vector unit, for little depth and for types that nothing else takes.
    MultiplyAdd,
}

/// How a product is carried out.
#[derive(Clone, Debug)]
pub struct Plan {
    pub product: Arc<Product>,
    pub method: Method,
    /// The type in which sums are kept.
    pub partials: DataType,
    /// The operand that the matrix engine holds while the other streams past.
    pub held: Side,
    /// How each role's axes are cut across tiles, by [`Role`].
    pub cuts: [Cuts; 4],
    /// How many slices of its depth a tile takes one after another.
    pub depth_passes: usize,
    /// The same for the held operand's other axes, within each slice of the depth.
    pub width_passes: usize,
    /// What one pass takes on the busiest tile.
    pub pass: Pass,
}

/// The busiest tile's part in one pass.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// To slice the operands, unfold windows and multiply.
    pub multiply_cycles: u64,
    /// The unfolded elements that it makes.
    pub unfolded: usize,
    /// The partial sums that it makes.
    pub partials: usize,
    /// To add the pass's sums to the earlier ones, cast them and put them in their place, or zero if they are there.
    pub finish_cycles: u64,
}

impl Plan {
    /// Into how many parts a role is split across tiles.
    pub fn parts(&self, role: Role) -> usize {
        self.cuts[role as usize].iter().map(|cut| cut.parts).product()
    }
}

/// How many partial results are combined at once in each stage of reducing `partials` of them to one.
pub fn fan_ins(mut partials: usize) -> SmallVec<[usize; 3]> {
    let stages = match partials {
        0..2 => 0,
        2..16 => 1,
        16..125 => 2,
        _ => 3,
    };
    let fan_ins = (1..=stages).rev().map(|left| {
        let fan_in = if left == 1 { partials } else { (partials as f64).powf(1.0 / f64::from(left)).round() as usize };
        partials = partials.div_ceil(fan_in);
        fan_in
    });
    fan_ins.collect()
}
