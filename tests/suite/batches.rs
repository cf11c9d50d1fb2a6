//! Batches of training data.
