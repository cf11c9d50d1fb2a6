//! Weights that are held in a few bits: how they are asked for, laid out, and rounded.
//!
//! Rounding is to nearest, with one scale for each block and no zero point. As in llama.cpp's `Q4_0`, the element of the largest
//! magnitude gets the lowest code, so that all codes are used. That also makes rounding a second time change nothing.

use std::sync::Arc;

use crate::types::{DataType, Result, TensorData, TensorInfo, ensure};

/// The block sizes that onnxruntime has.
const BLOCK_SIZES: [usize; 5] = [16, 32, 64, 128, 256];
/// A matrix with fewer elements is quantised only if its declaration asks.
const MIN_ELEMENTS: usize = 1 << 12;
/// How many lines are worked on together, so that the columns of a matrix share the cache lines that are read.
const TILE: usize = 16;

/// How a matrix of weights is held: as integers of 8 or 4 bits, with an `f32` scale for each block of them.
///
/// [`Init::quantized`](super::Init::quantized) takes one for a single weight, and a session's option `quantization` for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Quantization {
    pub(crate) bits: usize,
    pub(crate) block_size: usize,
    pub(crate) allows_int8: bool,
}

impl Quantization {
    /// 8 bits, in blocks of 32.
    pub const fn int8() -> Self {
        Self { bits: 8, block_size: 32, allows_int8: true }
    }

    /// 4 bits, in blocks of 32.
    pub const fn int4() -> Self {
        Self { bits: 4, ..Self::int8() }
    }

    /// Sets how many weights share a scale: 16, 32, 64, 128 or 256.
    pub const fn with_block_size(self, block_size: usize) -> Self {
        Self { block_size, ..self }
    }

    /// Keeps the other operand of each product in `f32`. Otherwise the CPU rounds it to 8 bits in the same blocks, which is
    /// quicker.
    pub const fn with_float_activations(self) -> Self {
        Self { allows_int8: false, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let size = self.block_size;
        ensure!(
            BLOCK_SIZES.contains(&size),
            "the block size for quantising is {size}, but must be one of {BLOCK_SIZES:?}"
        );
        Ok(())
    }

    /// Whether a weight is an `f32` matrix that is large enough to gain.
    pub(crate) fn suits(info: &TensorInfo) -> bool {
        info.data_type() == DataType::F32 && info.rank() == 2 && info.elements() >= MIN_ELEMENTS
    }
}

/// A matrix that is held as two parts, its codes and its scales, in the layout of onnxruntime's `MatMulNBits`.
#[derive(Clone, Debug)]
pub struct QuantizedWeight {
    /// The name that the model has for it.
    pub name: Arc<str>,
    /// Its type and shape as floats.
    pub info: TensorInfo,
    /// The axis that blocks lie along. If that is the first, the parts are those of its transpose.
    pub axis: usize,
    /// Its width.
    pub quantization: Quantization,
}

/// A weight, with its codes and its scales.
pub type Parts = (QuantizedWeight, [TensorData; 2]);

impl QuantizedWeight {
    /// How long it is along its blocks.
    pub fn depth(&self) -> usize {
        self.info.shape()[self.axis]
    }

    /// How long it is across them.
    pub fn lines(&self) -> usize {
        self.info.shape()[1 - self.axis]
    }

    /// How many blocks a line has. The last is padded with zeros.
    pub fn blocks(&self) -> usize {
        self.depth().div_ceil(self.quantization.block_size)
    }

    /// What follows its name in those of its parts. The axis and the width show, as the shapes can't always tell them.
    pub fn suffixes(&self) -> [String; 2] {
        let turn = if self.axis == 0 { ".T" } else { "" };
        [format!("{turn}.q{}", self.quantization.bits), format!("{turn}.scales")]
    }

    /// The names of its parts.
    pub fn names(&self) -> [String; 2] {
        self.suffixes().map(|suffix| format!("{}{suffix}", self.name))
    }

    /// The types and shapes of its parts.
    pub fn infos(&self) -> [TensorInfo; 2] {
        let (lines, blocks) = (self.lines(), self.blocks());
        [
            TensorInfo::new(DataType::U8, [lines, blocks, self.block_bytes()]),
            TensorInfo::new(DataType::F32, [lines, blocks]),
        ]
    }

    /// The parts that are nearest to these `f32`s.
    pub fn quantize(&self, floats: &TensorData) -> Result<[TensorData; 2]> {
        let (floats, [codes, scales]) = (floats.as_slice::<f32>()?, self.infos());
        let mut parts = [TensorData::zeros(codes)?, TensorData::zeros(scales)?];
        let [codes, scales] = &mut parts;
        let (codes, scales) = (codes.bytes_mut()?, scales.as_slice_mut::<f32>()?);
        let (zero, bytes) = (self.zero(), self.block_bytes());
        let mut block = vec![0.0; self.quantization.block_size];
        for Block { number, first, step, length } in self.all_blocks() {
            block[..length].iter_mut().enumerate().for_each(|(at, x)| *x = floats[first + at * step]);
            block[length..].fill(0.0);
            // With the sign as their lowest bit, floats sort by magnitude, and NaN comes last.
            let largest = block.iter().fold(0, |largest, x| x.to_bits().rotate_left(1).max(largest));
            let largest = f32::from_bits(largest.rotate_right(1));
            ensure!(largest.is_finite(), "'{}' holds {largest}, which can't be quantised", self.name);
            let scale = largest / -zero;
            let divisor = if scale == 0.0 { 1.0 } else { scale };
            scales[number] = scale.abs().copysign(divisor);
            let code = |x: f32| nearest_byte((x / divisor + zero).clamp(0.0, 2.0 * zero - 1.0));
            let codes = codes[number * bytes..][..bytes].iter_mut();
            match self.quantization.bits {
                4 => {
                    codes.zip(block.as_chunks().0).for_each(|(byte, &[low, high])| *byte = code(low) | code(high) << 4)
                }
                _ => codes.zip(&block).for_each(|(byte, &x)| *byte = code(x)),
            }
        }
        Ok(parts)
    }

    /// The `f32`s that its parts stand for.
    pub fn dequantize(&self, [codes, scales]: &[TensorData; 2]) -> Result<TensorData> {
        let (scales, mut data) = (scales.as_slice::<f32>()?, TensorData::zeros(self.info.clone())?);
        let (floats, bits, zero) = (data.as_slice_mut::<f32>()?, self.quantization.bits, self.zero());
        for Block { number, first, step, length } in self.all_blocks() {
            let codes = &codes.bytes()[number * self.block_bytes()..];
            for at in 0..length {
                let code = codes[at * bits / 8] >> (at * bits % 8) & (u8::MAX >> (8 - bits));
                floats[first + at * step] = (f32::from(code) - zero) * scales[number];
            }
        }
        Ok(data)
    }

    /// The code of zero.
    fn zero(&self) -> f32 {
        f32::from(1u8 << (self.quantization.bits - 1))
    }

    fn block_bytes(&self) -> usize {
        self.quantization.block_size * self.quantization.bits / 8
    }

    fn all_blocks(&self) -> impl Iterator<Item = Block> {
        let (lines, depth, blocks, size) = (self.lines(), self.depth(), self.blocks(), self.quantization.block_size);
        let (across, step) = if self.axis == 0 { (1, lines) } else { (depth, 1) };
        let tiles = (0..lines).step_by(TILE).flat_map(move |tile| (0..blocks).map(move |block| (tile, block)));
        tiles.flat_map(move |(tile, block)| {
            (tile..lines.min(tile + TILE)).map(move |line| Block {
                number: line * blocks + block,
                first: line * across + block * size * step,
                step,
                length: size.min(depth - block * size),
            })
        })
    }
}

/// A block's number among the scales, and where its elements lie among the floats.
struct Block {
    number: usize,
    first: usize,
    step: usize,
    length: usize,
}

/// Rounds a number from 0 to 255. Adding 2²³ leaves the integer in the low bits, which vectorises on any processor.
fn nearest_byte(x: f32) -> u8 {
    (x + 8_388_608.0).to_bits() as u8
}
