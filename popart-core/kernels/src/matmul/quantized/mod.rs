//! GEMM by quantised weights.
//!
//! The weights' codes are packed into the same panels as `f32`, with four bytes or eight nibbles of successive depths in
//! place of each float. That is the VNNI layout: a lane is a column, so no sum crosses lanes.
//!
//! - `codes` packs them, and unpacks them again.
//! - `integer` multiplies bytes by bytes exactly, for convolutions too, and `requantize` finishes those sums.
//! - `blocks` multiplies floats by weights that have a scale for each block. `rows` prepares those floats, `weights`
//!   reads the panels, and `tiles` has the microkernel.

mod blocks;
mod codes;
pub(crate) mod integer;
mod requantize;
mod rows;
#[cfg(test)]
mod tests;
mod tiles;
mod weights;

pub use blocks::{BlockMatMul, BlockOperands, BlockSpec, Zeros};
pub use codes::{CodeType, PackCodes};
pub use requantize::{IntegerParameters, Residual, Sums};
pub(crate) use requantize::{Requantization, Widening};
