//! Reading images between their pixels, and the adjoints of that.
//!
//! A *tap* is a pixel that a result reads, with its weight. The kernels differ in where their taps come from: a table for
//! each axis, the coordinates of points, or the bins of regions.

mod points;
mod regions;
mod resample;

pub use points::{MAX_AXES, Outside, Sampler, Sampling};
pub use regions::RegionPooling;
pub use resample::{Resampling, Table};
