//! SIMD loops over slices, and the threads that run them.
//!
//! This crate knows no graph. Its entry points take bytes and a [`DataType`] rather than a type parameter, so they are
//! compiled here, once, and one profile setting optimises them even in a dev build.

#![allow(unsafe_code)]

mod data_type;
pub mod function;
pub mod memory;
mod window;

pub use data_type::DataType;
pub use window::{Window, WindowAxis};
