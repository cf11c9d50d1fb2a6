//! Low-rank adapters (LoRA), which train a few small matrices beside a model's frozen weights.
//!
//! [`Lora`] adds them to any model, by the names of its weights, and [`merge`] adds them into those weights afterwards.

pub use popart_core::lora::{Lora, merge};
