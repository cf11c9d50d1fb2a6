//! Exact products of bytes, as in Jacob et al., "Quantization and Training of Neural Networks for Efficient
//! Integer-Arithmetic-Only Inference" (2018).
//!
//! The microkernel is that of `f32`, with a dot product for the multiply-add. It multiplies the bytes as they are, and the
//! zero points come in afterwards, through the sum of each row and of each column:
//! `Σ (a - za)(w - zw) = Σ a w - za Σ w - zw Σ (a - za)`.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::requantize::{IntegerParameters, Requantization, load};
use crate::Isa;
use crate::matmul::gemm::MAX_MC;
use crate::matmul::macrokernel::Panels;
use crate::matmul::microkernel::{
    Destination, F32Panel, LeftBlock, MR, Microkernel, PanelType, Tiles, microkernel, select,
};
use crate::matmul::panels::{MAX_NR, panel_width};
use crate::partition::parts;
use crate::vector::dot::{Dot, with_dot};
use crate::vector::integers::Integers;
use crate::vector::rows::first;
use crate::vector::{MAX_LANES, Vector, lanes, prefetch_l1, vectorised};

/// A product of unsigned bytes and panels of signed ones.
pub struct IntegerGemm<'a> {
    pub isa: Isa,
    pub requantization: Requantization<'a>,
    /// The zero point of the unsigned bytes.
    pub left_zero: i32,
    /// What must be added to the right zero points, since the panels' bytes may have been made signed.
    pub right_shift: i32,
    pub column_sums: &'a [i32],
}

/// The most tiles whose sums are finished together.
const TILES: usize = 4;

/// The sums of those, in rows of [`MAX_NR`].
#[repr(align(64))]
struct Block(MaybeUninit<[f32; TILES * MR * MAX_NR]>);

impl IntegerGemm<'_> {
    /// Computes a block of the result `to`, from those rows and from the panels of those columns, each of `steps` words.
    ///
    /// # Safety
    /// As for [`Panels::multiply`], with words for floats and at most [`MAX_MC`] rows. `to` must be the result that the
    /// requantisation was checked against, and there must be a sum for each of its columns.
    pub unsafe fn multiply(
        &self,
        left: LeftBlock,
        panels: Panels,
        steps: usize,
        block: [Range<usize>; 2],
        to: Destination,
    ) {
        let ([rows, columns], zeros) = (block, self.requantization.parameters.right_zeros);
        let zeros = zeros.get(columns.clone()).unwrap_or(zeros);
        let has_zeros = zeros.iter().fold(0, |any, zero| any | (zero + self.right_shift)) != 0;
        let row_sums = &mut [0; MAX_MC][..if has_zeros { rows.len() } else { 0 }];
        // SAFETY: the caller says that the rows are there.
        unsafe { with_dot!(self.isa, D => sum_rows::<D>(left, steps, self.left_zero, row_sums)) };

        let (max_rows, mut block) = (with_dot!(self.isa, D => D::MAX_ROWS).min(MR), Block(MaybeUninit::uninit()));
        let sums = Destination::new(block.0.as_mut_ptr().cast(), MAX_NR);
        for part in parts(columns.clone(), panel_width(self.isa)) {
            let (panel, size) =
                (panels.panel(part.start - columns.start, columns.len()), [rows.len(), steps, part.len()]);
            self.prefetch(&part);
            panel.tiles(left, size, sums, max_rows, |height, vectors, args| {
                let kernel = with_dot!(self.isa, D => select::<BytePanel<D>>(height, vectors));
                for tiles in parts(0..args.count, TILES) {
                    let done = args.first_row..args.first_row + tiles.len() * height;
                    (args.count, args.result, args.last_lanes) = (tiles.len(), sums.start, lanes(self.isa));
                    let (row_sums, rows) = (row_sums.get(done.clone()), rows.start + done.start..rows.start + done.end);
                    // SAFETY: these tiles are within what the caller guarantees, and the block holds them.
                    unsafe {
                        kernel(args);
                        vectorised!(self.isa, V => self.finish::<V>(sums.start, row_sums, [&rows, &part], to));
                    }
                }
            });
        }
    }

    /// Prefetches the numbers of some columns, which are as far from the cache as the weights are.
    fn prefetch(&self, columns: &Range<usize>) {
        let IntegerParameters { bias, scales, .. } = self.requantization.parameters;
        for list in [self.column_sums, bias, bytemuck::cast_slice(scales)] {
            list.get(columns.clone()).unwrap_or_default().iter().step_by(MAX_LANES).for_each(|it| prefetch_l1(it));
        }
    }

    /// Brings in the zero points, and requantises.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. `sums` must be a [`Block`] with these rows and columns, and `to` must
    /// have them too.
    #[inline(always)]
    unsafe fn finish<V: Integers>(
        &self,
        sums: *mut f32,
        row_sums: Option<&[i32]>,
        [rows, columns]: [&Range<usize>; 2],
        to: Destination,
    ) {
        let offset = with_dot!(self.isa, D => D::OFFSET);
        for part in parts(columns.clone(), V::LANES) {
            // SAFETY: the caller has the instruction set, and these columns of the block, the lists and the result.
            unsafe {
                let sums = sums.add(part.start - columns.start);
                let column_sums = V::load_first(self.column_sums.as_ptr().add(part.start).cast(), part.len());
                let correction = column_sums.mul_integers(column_sums.integer(offset - self.left_zero));
                if let Some(row_sums) = row_sums {
                    let zeros = load::<V, _>(self.requantization.parameters.right_zeros, part.start, part.len());
                    let zeros = zeros.add_integers(zeros.integer(self.right_shift));
                    for (row, &sum) in row_sums.iter().enumerate() {
                        let sums = sums.add(row * MAX_NR);
                        V::load(sums).add_integers(zeros.mul_integers(zeros.integer(sum))).store(sums);
                    }
                }
                self.requantization.store(
                    (
                        rows.len(),
                        #[inline(always)]
                        |row| V::load(sums.add(row * MAX_NR)).add_integers(correction),
                    ),
                    to,
                    [rows.start * to.stride + part.start, part.start],
                    part.len(),
                );
            }
        }
    }
}

/// Gives each row minus the sum of its bytes, less their zero point.
///
/// # Safety
/// The processor must have `D`'s instructions, and `left` must have a row of `steps` contiguous words for each of `sums`.
unsafe fn sum_rows<D: Dot>(left: LeftBlock, steps: usize, zero: i32, sums: &mut [i32]) {
    let (length, lanes) = (steps / left.segments.len(), D::Vector::LANES);
    // Lanes that are beyond a segment hold zeros, which count as much as any byte does.
    let offsets = D::OFFSET.wrapping_mul((4 * length.next_multiple_of(lanes) * left.segments.len()) as i32);
    // SAFETY: the caller has the instructions, and says that each row has these segments.
    unsafe {
        D::enter(
            #[inline(always)]
            || {
                for (row, sum) in sums.iter_mut().enumerate() {
                    let mut total = D::Vector::splat(0.0);
                    for &segment in &*left.segments {
                        for part in parts(segment..segment + length, lanes) {
                            let bytes = D::Vector::load_first(left.row(row).add(part.start), part.len());
                            total = D::dot(total, bytes, total.integer(0x0101_0101));
                        }
                    }
                    let total = first(total.fold(Integers::add_integers)).to_bits() as i32;
                    *sum = zero.wrapping_mul(4 * steps as i32).wrapping_sub(total.wrapping_add(offsets));
                }
            },
        );
    }
}

/// Panels whose lanes each hold four signed bytes.
struct BytePanel<D>(PhantomData<D>);

impl<D: Dot> PanelType for BytePanel<D> {
    type Vector = D::Vector;
    const IS_RESULT_CACHED: bool = true;

    #[inline(always)]
    unsafe fn load(row: *const u8, index: usize) -> D::Vector {
        // SAFETY: four bytes are as wide as an `f32`.
        unsafe { F32Panel::load(row, index) }
    }

    #[inline(always)]
    unsafe fn enter(body: impl FnOnce()) {
        // SAFETY: the caller has the instructions.
        unsafe { D::enter(body) }
    }

    #[inline(always)]
    unsafe fn add_product(sums: D::Vector, left: D::Vector, right: D::Vector) -> D::Vector {
        // SAFETY: the caller has the instructions.
        unsafe { D::dot(sums, left, right) }
    }
}

impl<D: Dot> Tiles for BytePanel<D> {
    type Kernel = Microkernel;
    const NR_VECTORS: usize = D::Vector::NR_VECTORS;

    fn kernel<const ROWS: usize, const VECTORS: usize>() -> Self::Kernel {
        // The constant condition keeps taller tiles from being compiled.
        if const { ROWS <= D::MAX_ROWS } {
            microkernel::<Self, ROWS, VECTORS>
        } else {
            unreachable!("the tile is too tall")
        }
    }
}
