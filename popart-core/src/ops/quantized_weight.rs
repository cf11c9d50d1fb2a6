//! The floats of a quantised weight. They come from one op, so that a subgraph can have its own copy of it.

use super::prelude::*;
use super::quantization::BlockWeights;
use crate::trace::Infer;
use crate::types::{Result, ensure};

/// The matrix that some codes and scales stand for, which is `depth` long along the `axis` of its blocks.
#[custom_op(signature = (codes: u8[lines, blocks, bytes], scales: f32[lines, blocks]) -> _, function = dequantize, no_grad)]
pub struct DequantizeWeight {
    pub axis: usize,
    pub depth: usize,
    pub bits: usize,
    pub allows_int8: bool,
}

impl Infer for DequantizeWeight {
    fn infer(&self, (_, scales): (TensorInfo, TensorInfo)) -> Result<TensorInfo> {
        ensure!(self.axis < 2 && matches!(self.bits, 4 | 8), "`axis` must be 0 or 1, and `bits` 4 or 8");
        let lines = scales.shape()[0];
        Ok(scales.with_shape(if self.axis == 0 { [self.depth, lines] } else { [lines, self.depth] }))
    }
}

impl Expand for DequantizeWeight {
    fn expand(&self, (codes, scales): Self::Inputs) -> Tensor {
        let weights = BlockWeights { codes, scales, zeros: None, bits: self.bits, allows_int8: self.allows_int8 };
        swapped(weights.dequantized(self.depth), self.axis, 1)
    }
}
