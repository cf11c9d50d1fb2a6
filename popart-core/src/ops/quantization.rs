//! Linear quantisation, spelt in primitives.
//!
//! No primitive is particular to it. The CPU finds these forms by their structure, and then multiplies the integers as they
//! are. Any other device computes just what is written here.

use super::basis::*;
use super::{clip, round};
use crate::ir::Tensor;
use crate::primitives::Function;
use crate::trace::{constant, marked};
use crate::types::{DataType, Marks};

/// `codes - zero` in a wider type.
pub fn centred(codes: Tensor, zero: Option<Tensor>, data_type: DataType) -> Tensor {
    let codes = converted(codes, data_type);
    zero.map_or(codes, |zero| codes - converted(zero, data_type))
}

/// `(codes - zero) * scale` as `f32`. All three broadcast.
pub fn dequantized(codes: Tensor, scale: Tensor, zero: Option<Tensor>) -> Tensor {
    centred(codes, zero, DataType::F32) * converted(scale, DataType::F32)
}

/// The integers of type `to` that are nearest to `scaled + zero`. Ties go to the even distance from `zero`.
pub fn rounded(scaled: Tensor, zero: Option<Tensor>, to: DataType) -> Tensor {
    let nearest = round(scaled);
    let shifted = zero.map_or(nearest, |zero| nearest + converted(zero, scaled.data_type()));
    let (least, most) = match to {
        DataType::U2 => (0, 3),
        DataType::I2 => (-2, 1),
        DataType::U4 => (0, 15),
        DataType::I4 => (-8, 7),
        // A cast to a wider integer saturates by itself.
        _ => return converted(shifted, to),
    };
    converted(clip(shifted, least, most), to)
}

/// `a * b + c` of `f32`s, rounded as a fused multiply-add does.
pub fn mul_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor {
    let [a, b, c] = [a, b, c].map(|x| converted(x, DataType::F64));
    converted(a * b + c, DataType::F32)
}

/// The unsigned codes of 2, 4 or 8 bits that the bytes along the last axis hold, the lowest bits first.
pub fn unpacked(bytes: Tensor, bits: usize) -> Tensor {
    let (data_type, last) = match bits {
        2 => (DataType::U2, bytes.rank() - 1),
        4 => (DataType::U4, bytes.rank() - 1),
        _ => return bytes,
    };
    let shifts = constant(ndarray::Array1::from_iter((0..8).step_by(bits).map(|shift| shift as u8)));
    let codes = converted(map(Function::ShiftRight, [reshape_axes(bytes, last + 1, 0, &[1]), shifts]), data_type);
    reshape_axes(codes, last, 2, &[bytes.dims()[last] * 8 / bits])
}

/// Weights that are quantised in blocks along their last axis, laid out as onnxruntime's `MatMulNBits` has them.
pub struct BlockWeights {
    /// `u8[…, blocks, block_size * bits / 8]`, as [`unpacked`] reads them.
    pub codes: Tensor,
    /// Floats of `[…, blocks]`.
    pub scales: Tensor,
    /// Numbers of the same shape. Without them, the middle code is zero.
    pub zeros: Option<Tensor>,
    /// 2, 4 or 8.
    pub bits: usize,
    /// Whether a product may quantise its other operand to 8 bits, in the same blocks.
    pub allows_int8: bool,
}

impl BlockWeights {
    /// The `f32`s of `[…, length]`. The last block may have room to spare.
    ///
    /// On the CPU they are never formed if they are the right operand of a product along their blocks, or a table that rows
    /// are gathered from.
    pub fn dequantized(&self, length: usize) -> Tensor {
        let (codes, blocks) = (unpacked(self.codes, self.bits), self.scales.rank() - 1);
        let per_block = |x: Tensor| reshape_axes(x, blocks + 1, 0, &[1]);
        let zeros = self.zeros.map_or_else(|| scalar(DataType::F32, f64::from(1 << (self.bits - 1))), per_block);
        let marks = Marks { allows_int8: self.allows_int8, ..Marks::default() };
        let weights = marked(marks, || dequantized(codes, per_block(self.scales), Some(zeros)));
        sliced(reshape_axes(weights, blocks, 2, &[count(weights, &[blocks, blocks + 1])]), blocks, 0, length)
    }
}
