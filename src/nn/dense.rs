//! The layers that are one matrix.

use super::common::uniform_for;
use crate::ops::{self, transpose};
use crate::{DataType, Result, TensorData, graph, init};

graph! {
    /// `x @ transpose(weight) + bias`, with a `weight` of `[outputs, inputs]`. PyTorch's `Linear`.
    #[track_caller]
    pub fn linear<T: Float>(x: T[..lead, inputs], outputs: usize, bias: bool = true) -> T[..lead, outputs] {
        var weight: T[outputs, inputs] = uniform_for(inputs);
        let y = x @ transpose(weight);
        if !bias {
            return y;
        }
        var bias: T[outputs] = uniform_for(inputs);
        y + bias
    }

    /// The rows of a `weight` of `[rows, width]` that `ids` name. PyTorch's `Embedding`.
    ///
    /// The row `padding_idx` starts at zero, and gets no gradient.
    #[track_caller]
    pub fn embedding<I: Integer>(
        ids: I[..lead],
        rows: usize,
        width: usize,
        padding_idx: Option<usize> = None,
        dtype: DataType = DataType::F32,
    ) -> dtype[..lead, width] {
        var weight: dtype[rows, width] = init::normal(0.0, 1.0).map(move |table| without_row(table, padding_idx));
        ops::embedding(weight, ids, padding_idx = padding_idx)
    }
}

fn without_row(table: TensorData, row: Option<usize>) -> Result<TensorData> {
    let Some(row) = row.filter(|&row| row < table.shape()[0]) else { return Ok(table) };
    let (mut bytes, length) = (table.bytes().to_vec(), table.bytes().len() / table.shape()[0]);
    bytes[row * length..][..length].fill(0);
    TensorData::from_bytes(table.info().clone(), &bytes)
}
