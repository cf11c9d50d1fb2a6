//! Exact products of bytes, as in Jacob et al., "Quantization and Training of Neural Networks for Efficient
//! Integer-Arithmetic-Only Inference" (2018).
//!
//! The microkernel is that of `f32`, with a dot product for the multiply-add. It multiplies the bytes as they are, and the
//! zero points come in afterwards, through the sum of each row and of each column:
//! `Σ (a - za)(w - zw) = Σ a w - za Σ w - zw Σ (a - za)`.

#![allow(clippy::needless_range_loop)] // As in `microkernel`.

use std::marker::PhantomData;
use std::ops::Range;

use crate::matmul::gemm::MAX_MC;
use crate::matmul::macrokernel::Panels;
use crate::matmul::microkernel::{
    Destination, F32Panel, LeftBlock, MR, MicrokernelArgs, PanelType, Tiles, accumulate, select,
};
use crate::matmul::panels::{MAX_NR, panel_width};
use crate::partition::parts;
use crate::vector::dot::{Dot, with_dot};
use crate::vector::integers::Integers;
use crate::vector::{Vector, vectorised};
use crate::{DataType, Isa};

/// What becomes of the exact sums, with their bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sums {
    /// They are the result, as `i32`.
    Exact,
    /// They are multiplied by the scale, as `f32`.
    Scaled,
    /// Those are then shifted and rounded, and `zero` is added. The result is bytes of this type, from `least` to `most`.
    #[allow(missing_docs)]
    Requantized { data_type: DataType, zero: i32, least: i32, most: i32 },
}

impl Sums {
    /// The result's type.
    pub fn data_type(self) -> DataType {
        match self {
            Self::Exact => DataType::I32,
            Self::Scaled => DataType::F32,
            Self::Requantized { data_type, .. } => data_type,
        }
    }
}

/// The numbers that go with a product of bytes. Each list has one for all columns, or one for each.
#[derive(Clone, Copy)]
pub struct IntegerParameters<'a> {
    /// The zero point of the left operand, in the range of its type.
    pub left_zero: i32,
    /// Those of the right one.
    pub right_zeros: &'a [i32],
    /// What is added to the sums.
    pub bias: &'a [i32],
    /// What they are then multiplied by, unless they stay exact.
    pub scales: &'a [f32],
    /// What is added after that, if they are requantised.
    pub shifts: &'a [f32],
}

/// A product of unsigned bytes and panels of signed ones.
pub struct IntegerGemm<'a> {
    pub isa: Isa,
    pub sums: Sums,
    /// The left zero point is that of the unsigned bytes.
    pub parameters: IntegerParameters<'a>,
    /// What must be added to the right zero points, since the panels' bytes may have been made signed.
    pub right_shift: i32,
    pub column_sums: &'a [i32],
}

/// What the tiles of one panel need to finish their sums.
#[repr(C, align(64))]
struct Finish<'a> {
    /// For each column: what is added, its zero point, its scale and its shift.
    offsets: [i32; MAX_NR],
    zeros: [i32; MAX_NR],
    scales: [f32; MAX_NR],
    shifts: [f32; MAX_NR],
    /// For each row, minus the sum of its centred bytes. There are none if no column has a zero point.
    row_sums: &'a [i32],
    sums: Sums,
    /// Where the first row's bytes go, if they are requantised.
    bytes: *mut u8,
}

impl IntegerGemm<'_> {
    /// Multiplies some rows by the whole depth of some columns, which `panels` starts at.
    ///
    /// # Safety
    /// As for [`Panels::multiply`], with words for floats and at most [`MAX_MC`] rows. `to` counts elements of the
    /// result's type, and has post-ops only if that is `f32`. The lists must have these columns.
    pub unsafe fn multiply(
        &self,
        left: LeftBlock,
        panels: Panels,
        ([rows, steps], columns): ([usize; 2], Range<usize>),
        to: Destination,
    ) {
        let Self { isa, sums, parameters: IntegerParameters { left_zero, right_zeros, bias, scales, shifts }, .. } =
            *self;
        let (offset, max_rows) = with_dot!(isa, D => (D::OFFSET, D::MAX_ROWS.min(MR)));
        let mut row_sums = [0; MAX_MC];
        let has_zeros = of_columns(right_zeros, &columns).iter().any(|zero| zero + self.right_shift != 0);
        let row_sums = &mut row_sums[..if has_zeros { rows } else { 0 }];
        // SAFETY: the caller says that the rows are there.
        unsafe { vectorised!(isa, _V => sum_rows(left, steps, left_zero, row_sums)) };

        let (offsets, zeros, bytes) = ([0; MAX_NR], [0; MAX_NR], to.start.cast());
        let mut finish = Finish { offsets, zeros, scales: [0.0; MAX_NR], shifts: [0.0; MAX_NR], row_sums, sums, bytes };
        for part in parts(columns.clone(), panel_width(isa)) {
            // SAFETY: an `Isa` is all that this needs.
            unsafe {
                vectorised!(isa, _V => {
                    spread(bias, &part, &mut finish.offsets, |bias| bias);
                    spread(right_zeros, &part, &mut finish.zeros, |zero| zero + self.right_shift);
                    spread(scales, &part, &mut finish.scales, |scale| scale);
                    spread(shifts, &part, &mut finish.shifts, |shift| shift);
                    for (total, sum) in finish.offsets.iter_mut().zip(&self.column_sums[part.clone()]) {
                        *total = total.wrapping_add(sum.wrapping_mul(offset - left_zero));
                    }
                })
            };
            let column = part.start - columns.start;
            finish.bytes = bytes.wrapping_add(column);
            let size = [rows, steps, part.len()];
            panels.panel(column, columns.len()).tiles(left, size, to.at(0, column), max_rows, |rows, vectors, args| {
                // SAFETY: these tiles are within what the caller guarantees, and `finish` is for their panel.
                unsafe { with_dot!(isa, D => select::<BytePanel<D>>(rows, vectors))(args, &finish) }
            });
        }
    }
}

fn of_columns<'a, T>(list: &'a [T], columns: &Range<usize>) -> &'a [T] {
    if list.len() == 1 { list } else { &list[columns.clone()] }
}

/// Gives each of a panel's columns a function of its number in a list.
#[inline(always)]
fn spread<T: Copy>(list: &[T], columns: &Range<usize>, to: &mut [T; MAX_NR], function: impl Fn(T) -> T) {
    match of_columns(list, columns) {
        &[all] => to.fill(function(all)),
        each => to.iter_mut().zip(each).for_each(|(to, &number)| *to = function(number)),
    }
}

/// Gives each row minus the sum of its bytes, less their zero point.
///
/// # Safety
/// `left` must have a row of `steps` contiguous words for each of `sums`.
#[inline(always)]
unsafe fn sum_rows(left: LeftBlock, steps: usize, zero: i32, sums: &mut [i32]) {
    for (row, sum) in sums.iter_mut().enumerate() {
        *sum = zero.wrapping_mul(4 * steps as i32);
        // SAFETY: the caller says that the row has these segments.
        unsafe {
            for &segment in &*left.segments {
                let bytes =
                    std::slice::from_raw_parts(left.row(row).add(segment).cast(), 4 * steps / left.segments.len());
                *sum = bytes.iter().fold(*sum, |sum, &byte: &u8| sum.wrapping_sub(byte.into()));
            }
        }
    }
}

/// Panels whose lanes each hold four signed bytes.
struct BytePanel<D>(PhantomData<D>);

impl<D: Dot> PanelType for BytePanel<D> {
    type Vector = D::Vector;

    #[inline(always)]
    unsafe fn load(row: *const u8, index: usize) -> D::Vector {
        // SAFETY: four bytes are as wide as an `f32`.
        unsafe { F32Panel::load(row, index) }
    }

    #[inline(always)]
    unsafe fn add_product(sums: D::Vector, left: D::Vector, right: D::Vector) -> D::Vector {
        // SAFETY: the caller has the instructions.
        unsafe { D::dot(sums, left, right) }
    }
}

impl<D: Dot> Tiles for BytePanel<D> {
    type Kernel = unsafe fn(&mut MicrokernelArgs, &Finish<'_>);
    const NR_VECTORS: usize = D::Vector::NR_VECTORS;

    fn kernel<const ROWS: usize, const VECTORS: usize>() -> Self::Kernel {
        microkernel::<D, ROWS, VECTORS>
    }
}

/// Computes `args.count` tiles, one below another.
///
/// # Safety
/// As for the microkernel of `f32`, with `D`'s instructions. `finish` must be for this panel and these rows.
unsafe fn microkernel<D: Dot, const ROWS: usize, const VECTORS: usize>(
    args: &mut MicrokernelArgs,
    finish: &Finish<'_>,
) {
    // SAFETY: the caller guarantees the instructions and the pointers.
    unsafe {
        D::enter(
            #[inline(always)]
            || {
                for _ in 0..args.count {
                    if finish.sums.data_type().size() == size_of::<f32>() {
                        args.prefetch_result::<D::Vector, ROWS, VECTORS>();
                    }
                    finish.store(accumulate::<BytePanel<D>, ROWS, VECTORS>(args), args);
                    args.advance(ROWS);
                }
            },
        );
    }
}

impl Finish<'_> {
    /// Finishes a tile while it is in registers, and stores it.
    ///
    /// # Safety
    /// The result must have the tile that `args` is at.
    #[inline(always)]
    unsafe fn store<V: Integers, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
        args: &MicrokernelArgs,
    ) {
        macro_rules! for_each {
            (|$sum:ident, $row:ident, $first:ident| $body:expr) => {
                for $row in 0..ROWS {
                    for index in 0..VECTORS {
                        let ($sum, $first) = (&mut sums[$row][index], index * V::LANES);
                        $body;
                    }
                }
            };
        }
        // SAFETY: the lists have a whole panel's columns, and only lanes that belong to the result are stored.
        unsafe {
            for_each!(|sum, _row, first| *sum = sum.add_integers(V::load(self.offsets.as_ptr().add(first).cast())));
            if !self.row_sums.is_empty() {
                for_each!(|sum, row, first| {
                    let row_sum = sum.integer(*self.row_sums.get_unchecked(args.first_row + row));
                    *sum = sum.add_integers(row_sum.mul_integers(V::load(self.zeros.as_ptr().add(first).cast())))
                });
            }
            let (scales, shifts) = (self.scales.as_ptr(), self.shifts.as_ptr());
            let Sums::Requantized { zero, least, most, .. } = self.sums else {
                if self.sums == Sums::Scaled {
                    for_each!(|sum, _row, first| *sum = sum.to_floats() * V::load(scales.add(first)));
                }
                return args.post_ops.store(sums, args.result, args.result_row, args.last_lanes);
            };
            let (least, most) = (V::splat((least - zero) as f32), V::splat((most - zero) as f32));
            for_each!(|sum, row, first| {
                let scaled = sum.to_floats().mul_add(V::load(scales.add(first)), V::load(shifts.add(first)));
                let codes = scaled.at_least(least).at_most(most).round_to_low_bits().add_integers(sum.integer(zero));
                let lanes = if first + V::LANES == VECTORS * V::LANES { args.last_lanes } else { V::LANES };
                codes.store_low_bytes(self.bytes.add((args.first_row + row) * args.result_row + first), lanes)
            });
        }
    }
}
