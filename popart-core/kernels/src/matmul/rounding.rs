//! Rounding rows of `f32` to `bf16` or `f16`, for an operand or the result of a GEMM.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::matrix::Matrix;
use super::microkernel::LeftBlock;
use super::pairs;
use super::panels::Format;
use crate::number::Number;
use crate::vector::vectorised;
use crate::{DataType, Isa};

/// Rounds the rows of a left operand to `bf16`: in pairs if the panels' `format` is, or else still as `f32`.
///
/// Rows are written in order, so that one may overwrite the zeros that fill up the last vector of the one before.
///
/// # Safety
/// `from` must have these rows, of contiguous `f32` unless they become pairs, and `to` must hold them, `stride` apart and each padded to a whole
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
            Format::Pairs => pairs::pack_left(isa, from, size, to, stride),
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
