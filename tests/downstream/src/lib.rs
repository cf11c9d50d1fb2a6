//! Graph functions and ops in a crate that calls popart `tensors`, and in which any warning is an error.

pub mod crowded;
pub mod layers;
mod unmentioned;
