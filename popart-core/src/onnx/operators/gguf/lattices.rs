//! The formats in which each code names a point of a lattice, which gives four or eight elements.

use super::blocks::*;
use crate::onnx::operators::prelude::*;

pub const FORMATS: &[Format] = &[
    Format("gguf:iq1_s", 256, 50, |it| {
        let extras = it.words(34, 8, 2);
        let points = nudged(it.bytes(2, 32) | digits(extras, 3, 4) << 8, extras >> 15);
        scaled(points, it.half(0) * odd(extras >> 12 & 7))
    }),
    Format("gguf:iq1_m", 256, 56, |it| {
        let (extras, scales) = (it.fields(32, 16, 4), it.words(48, 4, 2));
        let points = nudged(it.bytes(0, 32) | (extras & 7) << 8, extras >> 3);
        scaled(points, half_of(assembled(scales >> 12, 4, 4)) * odd(digits(scales, 3, 4)))
    }),
    Format("gguf:iq2_xxs", 256, 66, |it| {
        let pairs = reshape_axes(it.words(2, 16, 4), 1, 1, &[8, 2]);
        let [codes, extras] = [0, 1].map(|at| rows(sliced(pairs, 2, at, 1)));
        let points = IQ2_XXS.points(digits(codes, 8, 4)) * even_signs(digits(extras, 7, 4));
        scaled(points, it.half(0) * odd(extras >> 28) / 8)
    }),
    Format("gguf:iq2_xs", 256, 74, |it| {
        let words = it.words(2, 32, 2);
        scaled(IQ2_XS.points(words & 511) * even_signs(words >> 9), it.half(0) * odd(it.fields(66, 8, 4)) / 8)
    }),
    Format("gguf:iq2_s", 256, 82, |it| {
        let points = IQ2_S.points(it.bytes(2, 32) | it.fields(66, 8, 2) << 8) * signs(it.fields(34, 32, 1));
        scaled(points, it.half(0) * odd(it.fields(74, 8, 4)) / 8)
    }),
    Format("gguf:iq3_xxs", 256, 98, |it| {
        let extras = it.words(66, 8, 4);
        scaled(IQ3_XXS.points(it.bytes(2, 64)) * even_signs(digits(extras, 7, 4)), it.half(0) * odd(extras >> 28) / 4)
    }),
    Format("gguf:iq3_s", 256, 110, |it| {
        let points = IQ3_S.points(it.bytes(2, 64) | it.fields(66, 8, 1) << 8) * signs(it.fields(74, 32, 1));
        scaled(points, it.half(0) * odd(it.fields(106, 4, 4)))
    }),
];

/// The points of all the lattices. Each is a little-endian `u16` whose fields, the lowest first, number its levels.
///
/// They are GGML's, as ONNX's specification gives them. `points.LICENSE` has the notice.
const POINTS: &[u8] = include_bytes!("points.bin");

const IQ1: Lattice = Lattice { first: 0, count: 2048, width: 8, levels: &[0, 1, -1] };
const IQ2_XXS: Lattice = Lattice { first: 2048, count: 256, width: 8, levels: &[8, 25, 43] };
const IQ2_XS: Lattice = Lattice { first: 2304, count: 512, ..IQ2_XXS };
const IQ2_S: Lattice = Lattice { first: 2816, count: 1024, ..IQ2_XXS };
const IQ3_XXS: Lattice = Lattice { first: 3840, count: 256, width: 4, levels: &[4, 12, 20, 28, 36, 44, 52, 62] };
const IQ3_S: Lattice = Lattice { first: 4096, count: 512, width: 4, levels: &[1, 3, 5, 7, 9, 11, 13, 15] };

/// A run of [`POINTS`], each of `width` elements.
struct Lattice {
    first: usize,
    count: usize,
    width: usize,
    levels: &'static [i8],
}

impl Lattice {
    fn points(&self, codes: Tensor) -> Tensor {
        let bits = 16 / self.width;
        looked_up(codes, [self.count, self.width], |code, column| {
            let point = u16::from_le_bytes(POINTS.as_chunks().0[self.first + code]);
            self.levels[usize::from(point >> (column * bits)) % (1 << bits)].into()
        })
    }
}

fn odd(codes: Tensor) -> Tensor {
    float(codes * 2 + 1)
}

fn signs(bits: Tensor) -> Tensor {
    1 - float(bits) * 2
}

/// Eight signs from seven bits. The last makes the number of negative ones even.
fn even_signs(codes: Tensor) -> Tensor {
    let bit = |code: usize, column| if column == 7 { code.count_ones() as usize } else { code >> column } & 1;
    looked_up(codes, [128, 8], |code, column| [1.0, -1.0][bit(code, column)])
}

/// Ternary points, moved up or down by an eighth.
fn nudged(codes: Tensor, is_down: Tensor) -> Tensor {
    by_parts(add, IQ1.points(codes), signs(is_down) / 8)
}
