//! The functions of lines.

use crate::function::Scan;

/// What is done to each line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LineFunction {
    /// Exponentials that sum to one.
    Softmax {
        /// Whether to give their logarithms.
        log: bool,
    },
    /// Divides by the root of the mean square: RMS normalisation, or with `centre`, layer normalisation.
    Normalize {
        /// What is added to the mean square.
        epsilon: f64,
        /// Whether the mean is subtracted first.
        centre: bool,
    },
    /// The reduction of each element and those before it.
    Scan(Scan),
    /// The `i64` position of the extreme element, or of a NaN if there is one. An empty line gives 0.
    ArgReduce {
        /// Whether that is the largest, and not the smallest.
        largest: bool,
        /// Whether the last of equal elements is picked, and not the first.
        last: bool,
    },
    /// The `i64` positions of the first elements in sorted order. NaN is the largest, and equal elements keep their order.
    Sort {
        /// Whether the largest comes first.
        descending: bool,
        /// How many.
        count: usize,
    },
}
