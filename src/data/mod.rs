//! Shuffled and padded batches of training data, which can resume at any batch.
//!
//! ```
//! use popart::data::{Batches, Padded};
//! use popart::prelude::*;
//!
//! let words = Padded::new([vec![4_i64, 2], vec![7], vec![1, 3, 5]], 0);
//! let batches = Batches::new((&words, words.lengths()), 2)?;
//! assert_eq!(batches.get(0), (array![[4, 2], [7, 0]], array![2, 1]));
//! assert_eq!(batches.get(1), (array![[1, 3, 5]], array![3]));
//! # Ok::<(), popart::Error>(())
//! ```

mod batches;
mod dataset;
mod order;
mod padded;

pub use batches::Batches;
pub use dataset::Dataset;
pub use padded::{Paddable, Padded};
