//! The closed set of operations that devices implement. Every other op expands into these.
//!
//! Each has one result. Operands are contiguous and row-major, axes count from the front, and element types never
//! promote.

mod primitive;
mod rules;

pub use popart_kernels::function::{Function, Reduction, Scan};
pub use popart_kernels::recurrence::{Cell, Layer, Pass};
pub use popart_kernels::{Window, WindowAxis};
pub use primitive::{PadAxis, Primitive, Real, SliceAxis};
pub use rules::broadcast_shapes;
