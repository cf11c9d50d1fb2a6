//! Products and look-ups whose weights are quantised in blocks.

use super::off::Off;
use crate::onnx::operators::prelude::*;
use crate::onnx::operators::quantization::with_parameters;
use crate::ops::quantization::{BlockWeights, dequantized, unpacked};

operators! {
    MatMulNBits 1
    (a, codes: Quantized, scales: Quantized, zeros: Option<Quantized>, groups: Option<Setting>, bias: Option<Tensor>)
    [K: usize, N: usize, bits: usize = 4, block_size: usize, accuracy_level: i64 = 0, weight_prepacked: Off] => {
        let format = Format::new(bits, block_size)?;
        let weights = format.weights([codes.0, scales.0], zeros.map(|it| it.0), &[N], K)?;
        let weights = match groups {
            Some(groups) => regrouped(&weights, groups.0, K)?,
            None => BlockWeights { allows_int8: accuracy_level == 4, ..weights }.dequantized(K),
        };
        in_full_precision(a, |a| plus(matmul(a, swapped(weights, 0, 1)), bias.map(widened)))
    };
    GatherBlockQuantized 1 (codes: Quantized, indices, scales: Quantized, zeros: Option<Quantized>)
    [bits: usize = 4, block_size: usize = 128, gather_axis: i64 = 0, quantize_axis: i64 = 1] => {
        let (codes, scales, zeros) = (codes.0, scales.0, zeros.map(|it| it.0));
        let table = match codes.data_type() {
            DataType::U8 => table_of_bytes([codes, scales], zeros, quantize_axis, Format::new(bits, block_size)?)?,
            _ => table_of_elements([codes, scales], zeros, quantize_axis, block_size)?,
        };
        converted(taken_or_zero(table, indices, resolve_axis(table, gather_axis)), scales.data_type())
    };
    // Training mode changes no result.
    MatMulBnb4 1 (a, codes: Quantized, scales: Quantized)
    [K: usize, N: usize, block_size: usize, quant_type: usize, transB: bool = true, training_mode: bool = false] => {
        let Some(levels) = [FP4, NF4].get(quant_type) else { bail!("`quant_type` is {quant_type}, but must be 0 or 1") };
        let weights = reshaped(from_levels(levels, [codes.0, scales.0], N.saturating_mul(K), block_size)?, &[N, K]);
        in_full_precision(a, |a| matmul(a, if transB { swapped(weights, 0, 1) } else { weights }))
    };
}

/// How unsigned codes are packed along the last axis.
#[derive(Clone, Copy)]
pub struct Format {
    bits: usize,
    block_size: usize,
}

impl Format {
    pub fn new(bits: usize, block_size: usize) -> Result<Self> {
        ensure!(matches!(bits, 2 | 4 | 8), "the codes have {bits} bits, but must have 2, 4 or 8");
        ensure!(block_size > 0 && block_size.is_multiple_of(8 / bits), "blocks of {block_size} don't fill whole bytes");
        Ok(Self { bits, block_size })
    }

    /// How many bytes so many codes take.
    fn bytes(self, codes: usize) -> usize {
        codes.div_ceil(8 / self.bits)
    }

    /// Weights of `[rows…, length]`, whose parts may be flat. Zero points are floats, or are packed as the codes are.
    pub fn weights(
        self,
        [codes, scales]: [Tensor; 2],
        zeros: Option<Tensor>,
        rows: &[usize],
        length: usize,
    ) -> Result<BlockWeights> {
        ensure!(codes.data_type() == DataType::U8, "the codes are {}, but must be u8", codes.info());
        let blocks = length.div_ceil(self.block_size);
        let by_row = |name, x, row: &[usize]| shaped(name, x, &[rows, row].concat());
        let numbers = |zeros: Tensor| match zeros.data_type() {
            DataType::U8 => by_row("zero_points", zeros, &[self.bytes(blocks)])
                .map(|bytes| sliced(unpacked(bytes, self.bits), rows.len(), 0, blocks)),
            _ => by_row("zero_points", zeros, &[blocks]),
        };
        Ok(BlockWeights {
            codes: by_row("codes", codes, &[blocks, self.bytes(self.block_size)])?,
            scales: by_row("scales", scales, &[blocks])?,
            zeros: zeros.map(numbers).transpose()?,
            bits: self.bits,
            allows_int8: false,
        })
    }
}

/// A matrix in which `groups` says whose scale and zero point each column has, as after GPTQ's reordering.
fn regrouped(weights: &BlockWeights, groups: Tensor, length: usize) -> Result<Tensor> {
    let [count] = lengths("g_idx", groups)?;
    ensure!(count >= length, "`g_idx` is {}, but there are {length} columns", groups.info());
    let per_column = |per_block| take_axis(per_block, sliced(groups, 0, 0, length), 1, false);
    let codes = unpacked(weights.codes, weights.bits);
    let codes = sliced(reshape_axes(codes, 1, 2, &[codes.dim(1) * codes.dim(2)]), 1, 0, length);
    let zeros = weights.zeros.map(|zeros| per_column(converted(zeros, DataType::F32)));
    let middle = || scalar(DataType::F32, f64::from(1 << (weights.bits - 1)));
    Ok(dequantized(codes, per_column(weights.scales), Some(zeros.unwrap_or_else(middle))))
}

fn table_of_bytes([codes, scales]: [Tensor; 2], zeros: Option<Tensor>, axis: i64, format: Format) -> Result<Tensor> {
    let (shape, axis) = (codes.dims(), resolve_axis(codes, axis));
    ensure!(axis + 1 == shape.len(), "{} must be quantised along its last axis", codes.info());
    let length = shape[axis] * (8 / format.bits);
    let format = Format { block_size: format.block_size.min(length.max(8 / format.bits)), ..format };
    let whole_blocks = fitted(codes, axis, shape[axis].next_multiple_of(format.bytes(format.block_size)), 0.0);
    Ok(format.weights([whole_blocks, scales], zeros, &shape[..axis], length)?.dequantized(length))
}

/// A block size of 0 is the whole axis. Along the others, the scales may broadcast.
fn table_of_elements([codes, scales]: [Tensor; 2], zeros: Option<Tensor>, axis: i64, size: usize) -> Result<Tensor> {
    let (place, length) = (resolve_axis(codes, axis), codes.dim(axis));
    let size = if size == 0 { length.max(1) } else { size };
    let scales = broadcasted(scales, codes.info().with_length(place, length.div_ceil(size)).shape());
    with_parameters(codes, scales, zeros, (axis, size), |codes, scale, zero| Ok(dequantized(codes, scale, zero)))
}

/// As `Gather`, but an index that is out of range gives zeros.
fn taken_or_zero(table: Tensor, indices: Tensor, axis: usize) -> Tensor {
    let (indices, length) = (converted(indices, DataType::I64), table.dims()[axis] as i64);
    let is_inside = greater_equal(indices, -length) & less(indices, length);
    let taken = take_axis(table, select(is_inside, indices, 0), axis, true);
    select(reshape_axes(is_inside, indices.rank(), 0, &vec![1; table.rank() - axis - 1]), taken, 0)
}

/// What each code of bitsandbytes' 4-bit float stands for. The highest bit is the sign.
const FP4: [f32; 16] = {
    let (mut levels, sizes, mut code) = ([0.0; 16], [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0], 0);
    while code < 8 {
        (levels[code], levels[code + 8]) = (sizes[code] / 12.0, sizes[code] / -12.0);
        code += 1;
    }
    levels
};

/// The same for QLoRA's NormalFloat, whose levels are quantiles of the normal distribution.
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

/// `count` weights, each a level times its block's scale. The earlier of a byte's codes is in its high bits.
fn from_levels(levels: &[f32; 16], [codes, scales]: [Tensor; 2], count: usize, block_size: usize) -> Result<Tensor> {
    let (format, blocks) = (Format::new(4, block_size)?, count.div_ceil(block_size.max(1)));
    ensure!(codes.data_type() == DataType::U8, "the codes are {}, but must be u8", codes.info());
    let (codes, scales) = (shaped("B", codes, &[format.bytes(count)])?, shaped("absmax", scales, &[blocks])?);
    let pairs = ndarray::Array2::from_shape_fn((256, 2), |(byte, at)| levels[[byte >> 4, byte & 15][at]]);
    let unscaled = sliced(flatten(take_axis(constant(pairs), codes, 0, false)), 0, 0, count);
    with_parameters(unscaled, widened(scales), None, (0, block_size), |unscaled, scale, _| Ok(unscaled * scale))
}
