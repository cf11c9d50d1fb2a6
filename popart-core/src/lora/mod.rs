//! Low-rank adapters (Hu et al., 2021), with the conventions of Hugging Face's PEFT.
//!
//! While an adapted model is traced, `selection` picks weights by name, and `tracker` follows each through transposes, casts and
//! slices to the products that read it. There `adapter` adds its term. `layout` has the names and shapes that `merge` finds again.

mod adapter;
mod config;
mod layout;
mod merge;
mod selection;
mod tracker;

pub use config::Lora;
pub use merge::merge;
