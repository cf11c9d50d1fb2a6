//! SIMD loops over slices, and the threads that run them.
//!
//! This crate knows no graph. Its entry points take bytes and a [`DataType`] rather than a type parameter, so they are
//! compiled here, once, and one profile setting optimises them even in a dev build.

#![allow(unsafe_code)]

pub mod attention;
pub mod compaction;
pub mod conv;
pub mod copy;
mod data_type;
pub mod distinct;
pub mod elimination;
pub mod fft;
pub mod function;
pub mod index;
pub mod interpolation;
pub mod ipu;
mod isa;
mod layout;
pub mod limits;
pub mod lines;
pub mod map;
pub mod matmul;
pub mod maxima;
pub mod memory;
#[cfg(test)]
mod misuse;
mod multiversion;
mod number;
#[cfg(unix)]
mod pages;
mod partition;
pub mod random;
mod real;
pub mod recurrence;
pub mod reduce;
mod scratch;
mod size;
mod taps;
#[cfg(test)]
mod testing;
mod threads;
pub mod trees;
mod vector;
pub mod vertices;
mod window;

pub use data_type::DataType;
pub use isa::{Isa, IsaError};
pub use layout::{Axis, Layout};
pub use multiversion::multiversion;
pub use threads::{AdaptiveLoop, ThreadPool};
pub use window::{Window, WindowAxis};

/// Whether this crate was compiled with optimisation. Without it, kernels are tens of times slower.
pub const fn is_optimised() -> bool {
    cfg!(optimised)
}
