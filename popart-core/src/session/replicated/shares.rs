//! Dividing the host's arrays among replicas, and putting their results together.

use crate::session::Lent;
use crate::types::{Result, TensorData, TensorInfo, bail};

/// How an array holds the inputs of several replicas.
#[derive(Clone, Copy)]
pub(in crate::session) enum Division {
    /// As one batch, whose first axis is cut into equal parts. A scalar is for all of them.
    Rows,
    /// Along a first axis of its own.
    Stacked,
}

impl Division {
    /// The share of the replica at `position` among `count`.
    pub(super) fn share<'a>(self, input: &'a Lent<'_>, position: usize, count: usize) -> Result<Lent<'a>> {
        let whole = input.info();
        // Synthetic inputs have no bytes, and one replica's shape.
        let is_synthetic = input.bytes().len() != whole.bytes();
        let info = match (self, whole.shape()) {
            _ if count == 1 || is_synthetic => return Ok(input.clone()),
            (Self::Rows, []) => return Ok(input.clone()),
            (Self::Rows, [rows, ..]) if rows.is_multiple_of(count) => whole.with_length(0, rows / count),
            (Self::Stacked, [length, shape @ ..]) if *length == count => whole.with_shape(shape),
            (Self::Rows, _) => bail!("the first axis of {whole} doesn't divide among {count} replicas"),
            (Self::Stacked, _) => bail!("a batch is {whole}, but must start with an axis for the {count} replicas"),
        };
        let bytes = &input.bytes()[position * info.bytes()..][..info.bytes()];
        Ok(Lent::Borrowed(info, bytes))
    }
}

/// What holds a tensor of each of `count` replicas. One replica needs no axis.
pub(in crate::session) fn stacked(each: &TensorInfo, count: usize) -> TensorInfo {
    if count == 1 { each.clone() } else { each.with_shape([&[count], each.shape()].concat()) }
}

/// [`stacked`] results of this type and shape, joined along their first axis if they have one.
pub(in crate::session) fn as_one_batch(results: &TensorData, each: &TensorInfo) -> TensorData {
    match (each.shape(), results.shape()) {
        ([rows, ..], [count, ..]) if results.info() != each => results.reinterpreted(each.with_length(0, count * rows)),
        _ => results.clone(),
    }
}
