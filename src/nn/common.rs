//! What several layers need.

use crate::{Init, init};

/// Fails the graph unless a condition on host values holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            $crate::fail($crate::Error::new(format!($($message)*)));
        }
    };
}

pub(super) use require;

/// PyTorch's first value for most weights and biases: uniform within `1 / sqrt(size)` of zero.
pub(super) fn uniform_for(size: usize) -> Init {
    let bound = if size == 0 { 0.0 } else { (size as f64).sqrt().recip() };
    init::uniform(-bound, bound)
}
