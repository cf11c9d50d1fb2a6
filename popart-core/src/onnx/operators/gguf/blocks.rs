//! Reading the fields of all blocks at once. Every tensor has a row for each block, and its integers are `u32`s.

use crate::onnx::operators::prelude::*;

/// A name, how many elements and bytes a block has, and what gives each block's `f32`s.
#[derive(Clone, Copy)]
pub struct Format(pub &'static str, pub usize, pub usize, pub fn(Blocks) -> Tensor);

/// The bytes, as `u8[blocks, bytes]`.
#[derive(Clone, Copy)]
pub struct Blocks(pub Tensor);

impl Blocks {
    pub fn bytes(self, offset: usize, count: usize) -> Tensor {
        converted(sliced(self.0, 1, offset, count), DataType::U32)
    }

    pub fn signed_bytes(self, offset: usize, count: usize) -> Tensor {
        float(bitcast(sliced(self.0, 1, offset, count), DataType::I8))
    }

    /// Little-endian words of `size` bytes.
    pub fn words(self, offset: usize, count: usize, size: usize) -> Tensor {
        assembled(self.bytes(offset, count * size), 8, size)
    }

    pub fn half(self, offset: usize) -> Tensor {
        half_of(self.words(offset, 1, 2))
    }

    /// The fields of `bits` in `count` bytes. Each `run` of bytes gives all its lowest fields, then all its next.
    pub fn planes(self, offset: usize, count: usize, bits: usize, run: usize) -> Tensor {
        let runs = reshape_axes(self.bytes(offset, count), 1, 1, &[count / run, 1, run]);
        rows(runs >> (iota(DataType::U32, 8 / bits, 1) * bits) & ((1 << bits) - 1))
    }

    /// The fields of `bits` in `count` bytes, in order.
    pub fn fields(self, offset: usize, count: usize, bits: usize) -> Tensor {
        self.planes(offset, count, bits, 1)
    }
}

/// All the axes after the first, as one.
pub fn rows(x: Tensor) -> Tensor {
    reshaped(x, &[x.dim(0), x.dims()[1..].iter().product()])
}

pub fn float(x: Tensor) -> Tensor {
    converted(x, DataType::F32)
}

/// The value of an `f16`'s bits.
pub fn half_of(bits: Tensor) -> Tensor {
    float(bitcast(converted(bits, DataType::U16), DataType::F16))
}

/// The lowest `count` fields of `bits` in each word.
pub fn digits(words: Tensor, bits: usize, count: usize) -> Tensor {
    rows(reshape_axes(words, 2, 0, &[1]) >> (iota(DataType::U32, count, 0) * bits) & ((1 << bits) - 1))
}

/// Undoes [`digits`].
pub fn assembled(digits: Tensor, bits: usize, count: usize) -> Tensor {
    let groups = reshape_axes(digits, 1, 1, &[digits.dim(1) / count, count]);
    rows(summed(groups << (iota(DataType::U32, count, 0) * bits), &[2]))
}

/// A function of each of `x` and the one of `shared` that serves its part of the block.
pub fn by_parts(function: fn(Tensor, Tensor) -> Tensor, x: Tensor, shared: Tensor) -> Tensor {
    let parts = shared.dim(1);
    rows(function(reshape_axes(x, 1, 1, &[parts, x.dim(1) / parts]), reshape_axes(shared, 2, 0, &[1])))
}

pub fn scaled(x: Tensor, scales: Tensor) -> Tensor {
    by_parts(multiply, x, scales)
}

/// For each code, its row of a table of `[codes, width]`, whose elements are `element(code, column)`.
pub fn looked_up(codes: Tensor, [count, width]: [usize; 2], element: impl Fn(usize, usize) -> f64) -> Tensor {
    let table = constant_from_fn(TensorInfo::new(DataType::F32, [count, width]), |at| element(at / width, at % width));
    rows(take_axis(table, codes, 0, false))
}
