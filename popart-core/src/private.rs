//! All that the code written by the macros names. It is no part of the public API.

pub use inventory;
pub use std::option::Option::{None, Some};

pub use crate::ir::{AttributeReader, Attributes, Model, Op, Registration, Schema, Slots, Tensor, Tensors};
pub use crate::ir::{current, hooks, named};
pub use crate::language::*;
pub use crate::shape::{
    Accept, Dim, Layout, Ruling, Shape, TypeClass, Value, check, conform, either_rank, either_type, expect_class,
};
pub use crate::tiles::vertex;
pub use crate::types::{DataType, Element, Result};
pub use crate::{ops, ops as built_in};
