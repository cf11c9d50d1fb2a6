//! The IPU's arithmetic, where it differs from the host's: how `f16` is rounded, and the order in which a product that
//! is split across tiles is summed.

mod product;
mod rounding;
mod split_k;

pub use product::Product;
pub use rounding::{Overflow, Rounding, widen};
pub use split_k::SummationOrder;
