//! The formats in which each code is the level of one element.

use super::blocks::*;
use crate::onnx::operators::prelude::*;

pub const FORMATS: &[Format] = &[
    Format("gguf:q1_0", 128, 18, |it| select(equal(it.fields(2, 16, 1), 0), -it.half(0), it.half(0))),
    Format("gguf:q2_0", 64, 18, |it| it.half(0) * (float(it.fields(2, 16, 2)) - 1)),
    Format("gguf:q4_0", 32, 18, |it| it.half(0) * (float(it.planes(2, 16, 4, 16)) - 8)),
    Format("gguf:q4_1", 32, 20, |it| it.half(0) * float(it.planes(4, 16, 4, 16)) + it.half(2)),
    Format("gguf:q5_0", 32, 22, |it| it.half(0) * (five_bits(it, 2) - 16)),
    Format("gguf:q5_1", 32, 24, |it| it.half(0) * five_bits(it, 4) + it.half(2)),
    Format("gguf:q8_0", 32, 34, |it| it.half(0) * it.signed_bytes(2, 32)),
    Format("gguf:q8_1", 32, 36, |it| it.half(0) * it.signed_bytes(4, 32)),
    Format("gguf:q2_k", 256, 84, |it| {
        let scales = it.bytes(0, 16);
        lowered(it.planes(16, 64, 2, 32), it.half(80) * float(scales & 15), it.half(82) * float(scales >> 4))
    }),
    Format("gguf:q3_k", 256, 110, |it| {
        let scales = float(it.planes(96, 8, 4, 8) | it.planes(104, 4, 2, 4) << 4) - 32;
        scaled(float(it.planes(32, 64, 2, 32) | it.planes(0, 32, 1, 32) << 2) - 4, it.half(108) * scales)
    }),
    Format("gguf:q4_k", 256, 144, |it| with_six_bit_scales(it, it.planes(16, 128, 4, 32))),
    Format("gguf:q5_k", 256, 176, |it| {
        with_six_bit_scales(it, it.planes(48, 128, 4, 32) | it.planes(16, 32, 1, 32) << 4)
    }),
    Format("gguf:q6_k", 256, 210, |it| {
        let codes = it.planes(0, 128, 4, 64) | it.planes(128, 64, 2, 32) << 4;
        scaled(float(codes) - 32, it.half(208) * it.signed_bytes(192, 16))
    }),
    Format("gguf:q8_k", 256, 292, |it| bitcast(it.words(0, 1, 4), DataType::F32) * it.signed_bytes(4, 256)),
    Format("gguf:iq4_nl", 32, 18, |it| it.half(0) * uneven(it.planes(2, 16, 4, 16))),
    Format("gguf:iq4_xs", 256, 136, |it| {
        let scales = float(it.fields(4, 4, 4) | it.fields(2, 2, 2) << 4) - 32;
        scaled(uneven(it.planes(8, 128, 4, 16)), it.half(0) * scales)
    }),
    Format("gguf:tq1_0", 256, 54, |it| {
        let runs =
            [(0, 32, 5), (32, 16, 5), (48, 4, 4)].map(|(offset, bytes, count)| trits(it.bytes(offset, bytes), count));
        it.half(52) * (float(concatenate(&runs, 1)) - 1)
    }),
    Format("gguf:tq2_0", 256, 66, |it| it.half(64) * (float(it.planes(0, 64, 2, 32)) - 1)),
    Format("gguf:mxfp4", 32, 17, |it| {
        looked_up(it.bytes(0, 1), [256, 1], |code, _| 2f64.powi(code as i32 - 128))
            * doubled_floats(it.planes(1, 16, 4, 16))
    }),
    Format("gguf:nvfp4", 64, 36, |it| {
        // A scale is an `f8e4m3fn` whose sign is ignored, and in which the positive NaN is zero.
        let scale = |code: usize, _| match (code >> 3 & 15, (code & 7) as f64) {
            _ if code == 127 => 0.0,
            (0, mantissa) => mantissa / 1024.0,
            (exponent, mantissa) => (8.0 + mantissa) * 2f64.powi(exponent as i32 - 11),
        };
        scaled(doubled_floats(it.planes(4, 32, 4, 8)), looked_up(it.bytes(0, 4), [256, 1], scale))
    }),
];

fn five_bits(blocks: Blocks, offset: usize) -> Tensor {
    float(blocks.planes(offset + 4, 16, 4, 16) | blocks.fields(offset, 4, 1) << 4)
}

fn lowered(codes: Tensor, scales: Tensor, drops: Tensor) -> Tensor {
    by_parts(subtract, scaled(float(codes), scales), drops)
}

/// Eight scales and eight drops share twelve bytes.
fn with_six_bit_scales(blocks: Blocks, codes: Tensor) -> Tensor {
    let eight = |first: Tensor, low: Tensor| float(concatenate(&[first & 63, low | first >> 6 << 4], 1));
    let [scales, drops, shared] = [4, 8, 12].map(|offset| blocks.bytes(offset, 4));
    lowered(codes, blocks.half(0) * eight(scales, shared & 15), blocks.half(2) * eight(drops, shared >> 4))
}

fn uneven(codes: Tensor) -> Tensor {
    const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    looked_up(codes, [16, 1], |code, _| LEVELS[code].into())
}

/// Twice the value of each `f4e2m1`.
fn doubled_floats(codes: Tensor) -> Tensor {
    const LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
    looked_up(codes, [16, 1], |code, _| LEVELS[code].into())
}

/// The first digits in base 3 of each byte over 256: all the first, then all the second.
fn trits(bytes: Tensor, count: usize) -> Tensor {
    let powers = constant_from_fn(TensorInfo::new(DataType::U32, [count, 1]), |place| 3f64.powi(place as i32));
    rows((((reshape_axes(bytes, 1, 0, &[1]) * powers) & 255) * 3) >> 8)
}
