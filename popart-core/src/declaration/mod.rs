//! What declaring an op needs: argument conversions, and the twin that holds its shape rule.
//!
//! The code that `#[custom_op]` writes names only what this module exports, so a built-in op imports nothing above `ops`.

mod absent;
mod argument;
mod call;
#[doc(hidden)]
pub mod constants;
mod fallback;
mod keywords;
mod op_arguments;
mod twin;

pub use std::option::Option::{None, Some};

pub use absent::Absent;
pub(crate) use absent::{absent_function, refusing_twin};
pub use argument::{Argument, Sections};
pub use call::{Call, Outputs, Verdict, attribute, expect_inputs, expect_once, has_item};
pub(crate) use fallback::falls_back;
pub use inventory;
pub use keywords::{Allows, Count, Has, Name, allowed, fingerprint};
pub use op_arguments::{Positional, TakesNames};
pub use twin::{Declared, Identifies, OpTwin, Opaque, Twin, forbid};

pub use crate::ir::{AttributeReader, Attributes, Schema, Tensor};
pub use crate::shape::{Accept, Dim, Layout, Ruling, Shape, TypeClass, Value};
pub use crate::shape::{check, conform, either_rank, either_type, expect_class, shape_around, shape_of};
pub use crate::trace::{Op, Registration, hooks};
pub use crate::types::{DataType, Element, Result};
