//! The domain's lists. Those of numbers are read as tensors, so that a trace shares them.

use crate::types::TensorData;

pub type Numbers = Option<TensorData>;
pub type Texts = Option<Vec<String>>;
