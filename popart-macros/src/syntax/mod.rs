//! What `graph!` and `#[custom_op]` share: tensor types, signatures, and what the source says of a host value.

pub mod desugar;
pub mod names;
pub mod signature;
pub mod types;
pub mod values;
