//! Rounding rows of `f32` to half their width, on the way into a product or out of it.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::matrix::Matrix;
use super::panels::Format;
use super::tile::Left;
use crate::number::Number;
use crate::scratch::odd_lines;
use crate::vector::vectorised;
use crate::{DataType, Isa};

/// The `f32`s between rows of `depth` elements that [`round_rows`] writes.
pub fn rounded_stride(format: Format, depth: usize) -> usize {
    odd_lines(format.steps(depth))
}

/// Rounds the rows of a left operand to `bf16`: in pairs if the panels' `format` is, or else still as `f32`.
///
/// Rows are written in order, so that one may overwrite the zeros that fill up the last vector of the one before.
///
/// # Safety
/// `from` must have these rows of `f32`, and `to` room for them, `stride` apart and each up to a whole vector.
pub unsafe fn round_rows(
    isa: Isa,
    format: Format,
    from: Matrix,
    size: [usize; 2],
    to: *mut f32,
    stride: usize,
) -> Left {
    // SAFETY: the caller says that the rows are there. Pairs are chosen only where there are bf16 instructions.
    unsafe {
        match format {
            #[cfg(target_arch = "x86_64")]
            Format::Pairs => round_to_pairs(from, size, to, stride),
            _ => vectorised!(isa, V => for row in 0..size[0] {
                let (from, to) = (from.floats().wrapping_add(row * from.row_stride), to.add(row * stride));
                for index in 0..size[1] {
                    to.add(index).write(bf16::narrow(from.add(index).read()).widen());
                }
            }),
        }
    }
    Left::rows(to, stride)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
unsafe fn round_to_pairs(from: Matrix, [rows, depth]: [usize; 2], to: *mut f32, stride: usize) {
    use crate::vector::{Avx512, Vector};
    use std::arch::x86_64::{__m512bh, _mm512_cvtne2ps_pbh};
    let (whole, rest) = (depth / 32, depth % 32);
    for row in 0..rows {
        let (from, to) = (from.floats().wrapping_add(row * from.row_stride), to.wrapping_add(row * stride));
        // SAFETY: only `count` elements are read, and there is a vector at `to` for each 32.
        let round = |index: usize, count: usize| unsafe {
            let low = Avx512::load_first(from.add(32 * index), count.min(16));
            let high =
                if count > 16 { Avx512::load_first(from.add(32 * index + 16), count - 16) } else { Avx512::splat(0.0) };
            to.cast::<__m512bh>().add(index).write_unaligned(_mm512_cvtne2ps_pbh(high.0, low.0));
        };
        for index in 0..whole {
            round(index, 32);
        }
        if rest > 0 {
            round(whole, rest);
        }
    }
}

/// Rounds contiguous rows of sums to rows of `f16` or `bf16` that are `stride` apart.
///
/// # Safety
/// Both must have that size.
pub unsafe fn narrow_rows(
    isa: Isa,
    data_type: DataType,
    sums: *const f32,
    [rows, width]: [usize; 2],
    to: *mut u16,
    stride: usize,
) {
    for row in 0..rows {
        // SAFETY: the caller says that both rows are there.
        unsafe {
            let (from, to) = (std::slice::from_raw_parts(sums.add(row * width), width), to.add(row * stride));
            if data_type == DataType::F16 {
                std::slice::from_raw_parts_mut(to.cast::<f16>(), width).convert_from_f32_slice(from);
            } else {
                vectorised!(isa, V => for (index, &sum) in from.iter().enumerate() {
                    to.cast::<bf16>().add(index).write(bf16::narrow(sum));
                });
            }
        }
    }
}
