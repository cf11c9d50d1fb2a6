//! Convolution of bytes by bytes with exact sums, as an implicit GEMM.
//!
//! A matrix product is the case of one tap, and a batch of them is the case of several groups.

use super::images::Images;
use super::padded::{Conversion, Padded};
use crate::conv::ConvSpec;
use crate::matmul::Epilogue;
use crate::matmul::gemm::{Gemm, MAX_MC};
use crate::matmul::macrokernel::Panels;
use crate::matmul::microkernel::Destination;
use crate::matmul::quantized::integer::IntegerGemm;
use crate::matmul::quantized::{IntegerParameters, PackCodes, Requantization, Sums};
use crate::scratch::{bytes_for, take};
use crate::size::product;
use crate::threads::Disjoint;
use crate::{DataType, ThreadPool};

/// A planned convolution of `u8` or `i8` images.
#[derive(Clone, Debug)]
pub struct IntegerConv {
    images: Images,
    is_signed: bool,
    padded: Padded,
    filters: PackCodes,
    /// Whether it packs the filters itself, at each run.
    packs: bool,
    sums: Sums,
    gemm: Gemm,
}

impl IntegerConv {
    /// Plans a convolution by filters of `[groups, taps…, channels / groups, filters / groups]`, which are packed
    /// beforehand unless it `packs` them. Panics if they aren't bytes of that shape.
    pub fn new(spec: &ConvSpec, filters: PackCodes, packs: bool, sums: Sums, threads: usize) -> Self {
        let (images, groups, layout) = (Images::of(spec), spec.groups, filters.layout);
        let (is_signed, channels) = (spec.data_type == DataType::I8, spec.channels / groups);
        assert!((is_signed || spec.data_type == DataType::U8) && filters.code.bits == 8, "only bytes are multiplied");
        let expected = [groups, channels, product([images.taps(), channels.div_ceil(4)]), spec.filters / groups];
        assert_eq!(
            [filters.groups(), filters.depth(), layout.depth, layout.columns],
            expected,
            "the filters don't fit"
        );
        let padded = Padded::new(images, groups, Conversion::Bytes { is_signed });
        let gemm = Gemm::of_words(groups, images.positions(), layout, threads);
        Self { images, is_signed, padded, filters, packs, sums, gemm }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        let packed = bytes_for::<u8>(if self.packs { self.filters.bytes() } else { 0 });
        packed.saturating_add(self.padded.scratch_bytes()).saturating_add(self.gemm.scratch_bytes())
    }

    /// Computes the output from `[images, filters]`. Unless it is `f32`, its epilogue can only be a hook.
    pub fn run(
        &self,
        pool: &ThreadPool,
        ([input, mut filters], parameters): ([&[u8]; 2], IntegerParameters<'_>),
        output: &mut [u8],
        mut scratch: &mut [u8],
        epilogue: &Epilogue<'_>,
    ) {
        let (layout, size) = (self.filters.layout, self.sums.data_type().size());
        let (rows, row_length) = (self.images.positions(), self.filters.groups() * layout.columns);
        let requantization = Requantization::new(self.sums, parameters, epilogue, (output, [rows, row_length]));
        if self.packs {
            let packed = take(&mut scratch, self.filters.bytes());
            self.filters.run(pool, filters, packed);
            filters = packed;
        }

        // The images are made unsigned, and padded with their zero point.
        let left_zero = parameters.left_zero + 128 * i32::from(self.is_signed);
        let input = self.padded.of(pool, input, f32::from_ne_bytes([left_zero as u8; 4]), &mut scratch);
        let ((panels, column_sums), output) = (self.filters.parts(filters), Disjoint::new(output));
        let right_shift = self.filters.code.bias() - 128;
        let gemm = IntegerGemm { isa: layout.isa, requantization, left_zero, right_shift, column_sums };
        self.gemm.for_each_task(pool, scratch, |task| {
            let (group, mut table) = (task.batch, [0; MAX_MC]);
            let left = self.padded.windows(&input[self.padded.group(group)..], task.rows.clone(), &mut table);
            let all = Panels::packed(layout, panels.as_ptr().wrapping_byte_add(group * layout.bytes()).cast());
            let right = all.at(0, task.columns.start).with_next(all.at(0, task.columns.end % layout.columns));
            let columns = group * layout.columns + task.columns.start..group * layout.columns + task.columns.end;
            let to = Destination { start: output.start().cast(), stride: row_length, post_ops: epilogue.post_ops() };
            // SAFETY: every size was checked, and tasks don't overlap.
            unsafe {
                gemm.multiply(left, right, layout.depth, [task.rows.clone(), columns.clone()], to);
                epilogue.call_hook(output.start(), size, row_length, [task.rows, columns]);
            }
        });
    }
}
