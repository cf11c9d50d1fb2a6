//! The planner's result.

use std::sync::Arc;

use popart_kernels::DataType;
use smallvec::SmallVec;

use super::product::{Product, Role, Side};
use crate::devices::ipu::costs::Amp;
use crate::tiles::machine::grid::Splits;

/// The vertex that multiplies.
#[derive(Clone, Copy, Debug)]
pub enum Method {
    /// The AMP unit, on windows as they lie or after im2col.
    Amp { amp: Amp, im2col: bool },
    /// The AMP unit on a few channels and a few taps of a row at once, for depthwise and other slim convolutions.
    Slic(Amp),
    /// Horizontal multiply-accumulate: dot products on the vector unit, for few rows or columns.
    Hmac,
    /// Vertical multiply-accumulate: elementwise products, for a depth of one, for a depthwise
    /// weight update, and for types that nothing else takes.
    Vmac,
}

/// How a product is carried out.
#[derive(Clone, Debug)]
pub struct ProductPlan {
    pub product: Arc<Product>,
    pub method: Method,
    /// The type in which sums are kept.
    pub partials: DataType,
    /// The operand that stays in the AMP unit while the other streams past.
    pub stationary: Side,
    /// How each role's axes are split across tiles, by [`Role`].
    pub splits: [Splits; 4],
    /// The serial split of the depth: how many slices of it a tile takes one after another.
    pub serial_depth: usize,
    /// The serial split of the stationary operand's other axes, within each slice of the depth.
    pub serial_width: usize,
    /// Whether each tensor, by [`Side`], is padded to the vertex's blocks, and so is rearranged element by element.
    pub padded: [bool; 3],
    /// What one iteration takes on the busiest tile.
    pub iteration: Iteration,
}

/// The busiest tile's part in one iteration.
#[derive(Clone, Copy, Debug)]
pub struct Iteration {
    /// To slice the operands, unfold windows and multiply.
    pub multiply_cycles: u64,
    /// The unfolded elements that it makes.
    pub unfolded: usize,
    /// The partial sums that it makes.
    pub partials: usize,
    /// To add the iteration's sums to the earlier ones, cast them and put them in their order and place, or zero if they are
    /// there.
    pub finish_cycles: u64,
}

impl ProductPlan {
    /// Into how many parts a role is split across tiles.
    pub fn parts(&self, role: Role) -> usize {
        self.splits[role as usize].iter().map(|split| split.parts).product()
    }
}

/// How many partial results are combined at once in each stage of reducing `partials` of them to one.
/// The thresholds for two and three stages are PopLibs'.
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
