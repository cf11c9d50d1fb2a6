//! Rounding rows of `f32` to `bf16` or `f16`, for an operand or the result of a GEMM.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::matrix::Matrix;
use super::microkernel::LeftBlock;
use super::panels::Format;
use crate::number::Number;
use crate::vector::pairs::{PairVector, with_pair_vector};
use crate::vector::vectorised;
use crate::{DataType, Isa};

/// Rounds the rows of a left operand to `bf16`: in pairs if the panels' `format` is, or else still as `f32`.
///
/// Rows are written in order, so that one may overwrite the zeros that fill up the last vector of the one before.
///
/// # Safety
/// `from` must have these rows of contiguous `f32`, and `to` must hold them, `stride` apart and each padded to a whole
/// vector.
pub unsafe fn round_rows(
    isa: Isa,
    format: Format,
    from: Matrix,
    size: [usize; 2],
    to: *mut f32,
    stride: usize,
) -> LeftBlock {
    // SAFETY: the caller says that the rows are there. Pairs are chosen only where there are bf16 instructions.
    unsafe {
        match format {
            Format::Pairs => with_pair_vector!(isa, V => round_to_pairs::<V>(from, size, to, stride)),
            _ => vectorised!(isa, V => for row in 0..size[0] {
                let (from, to) = (from.floats().wrapping_add(row * from.row_stride), to.add(row * stride));
                for index in 0..size[1] {
                    to.add(index).write(bf16::narrow(from.add(index).read()).widen());
                }
            }),
        }
    }
    LeftBlock::rows(to, stride)
}

/// # Safety
/// As for [`round_rows`], and the processor must have `V`'s instructions for pairs.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
unsafe fn round_to_pairs<V: PairVector>(from: Matrix, [rows, depth]: [usize; 2], to: *mut f32, stride: usize) {
    let (whole, rest) = (depth - depth % (2 * V::LANES), depth % (2 * V::LANES));
    // SAFETY: only `depth` elements of each row are read, and there is a vector at `to` for each two of those.
    unsafe {
        V::enter_pairs(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let (from, to) = (from.floats().wrapping_add(row * from.row_stride), to.wrapping_add(row * stride));
                    for at in (0..whole).step_by(2 * V::LANES) {
                        V::round_to_pairs(V::load(from.add(at)), V::load(from.add(at + V::LANES)))
                            .store(to.add(at / 2));
                    }
                    if rest > 0 {
                        let first = V::load_first(from.add(whole), rest.min(V::LANES));
                        let second = match rest > V::LANES {
                            true => V::load_first(from.add(whole + V::LANES), rest - V::LANES),
                            false => V::splat(0.0),
                        };
                        V::round_to_pairs(first, second).store(to.add(whole / 2));
                    }
                }
            },
        );
    }
}

/// Rounds contiguous rows of sums to rows of `f16` or `bf16` that are `stride` apart.
///
/// # Safety
/// `sums` and `to` must each have `rows` rows of `width` elements, and nothing else may use those of `to`.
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
