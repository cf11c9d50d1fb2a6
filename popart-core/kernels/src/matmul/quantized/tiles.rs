//! The microkernel for weights in blocks.
//!
//! It sums each block's products with the codes as they are. The block then ends with one conversion, one product of
//! scales and one multiply-add, into a second tile of `f32` sums. So a tile has half the elements of an ordinary one.

#![allow(clippy::needless_range_loop)] // As in `microkernel`.

use std::marker::PhantomData;

use super::rows::{HEADER_WORDS, Header};
use super::weights::{Weights, code_in_place};
use crate::Isa;
use crate::matmul::microkernel::{Destination, MR, Tiles, select};
use crate::scratch::CACHE_LINE;
use crate::vector::dot::{Dot, SIGN_BITS, with_dot};
use crate::vector::integers::Integers;
use crate::vector::{Vector, opaque, prefetch_l2, with_vector};

/// A tile's operands. The weights start at its first column.
pub struct TileArgs {
    /// The first prepared row, and the words from one to the next.
    pub left: *const f32,
    pub left_row: usize,
    pub blocks: usize,
    /// The words of codes that each column has in a block.
    pub steps: usize,
    pub weights: Weights,
    /// How far ahead codes are prefetched from memory, in words.
    pub ahead: usize,
    pub to: Destination,
    pub last_lanes: usize,
}

/// An instance of [`tile`], which says what its caller must ensure.
pub type TileKernel = unsafe fn(&TileArgs);

/// The most vectors in each row of a tile of this many rows, on a panel of `panel_vectors`.
pub const fn max_vectors(rows: usize, panel_vectors: usize) -> usize {
    if 2 * rows <= MR { panel_vectors } else { panel_vectors / 2 }
}

/// The kernel for codes of which a word has `per_word`, and rows that are quantised or not.
pub fn kernel(isa: Isa, per_word: usize, is_quantized: bool, rows: usize, vectors: usize) -> TileKernel {
    match (is_quantized, per_word) {
        (true, 4) => with_dot!(isa, D => select::<Steps<Bytes<D, 4>>>(rows, vectors)),
        (true, _) => with_dot!(isa, D => select::<Steps<Bytes<D, 8>>>(rows, vectors)),
        (false, 4) => with_vector!(isa, V => select::<Steps<Floats<V, 4>>>(rows, vectors)),
        (false, _) => with_vector!(isa, V => select::<Steps<Floats<V, 8>>>(rows, vectors)),
    }
}

/// How one word of codes in each lane is multiplied by a row's elements.
trait Step {
    type Vector: Integers;
    /// The words that those elements take.
    const LEFT_WORDS: usize;

    /// # Safety
    /// The processor must have the instructions.
    unsafe fn enter(body: impl FnOnce());

    /// Adds the products of each row with each vector of codes.
    ///
    /// # Safety
    /// The call must be inside [`Self::enter`], and each row must have `LEFT_WORDS` words from `at` on.
    unsafe fn add_products<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[Self::Vector; VECTORS]; ROWS],
        rows: &[*const f32; ROWS],
        at: usize,
        codes: [Self::Vector; VECTORS],
    );

    fn to_floats(sums: Self::Vector) -> Self::Vector;
}

/// Rows of `i8`, by `PER_WORD` codes at a time.
struct Bytes<D, const PER_WORD: usize>(PhantomData<D>);

impl<D: Dot, const PER_WORD: usize> Step for Bytes<D, PER_WORD> {
    type Vector = D::Vector;
    const LEFT_WORDS: usize = PER_WORD / 4;

    #[inline(always)]
    unsafe fn enter(body: impl FnOnce()) {
        // SAFETY: the caller has the instructions.
        unsafe { D::enter(body) }
    }

    #[inline(always)]
    unsafe fn add_products<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[D::Vector; VECTORS]; ROWS],
        rows: &[*const f32; ROWS],
        at: usize,
        codes: [D::Vector; VECTORS],
    ) {
        for row in 0..ROWS {
            for index in 0..VECTORS {
                let (sum, codes, left) = (sums[row][index], codes[index], rows[row].wrapping_add(at));
                // SAFETY: the caller has the instructions and these words.
                sums[row][index] = unsafe {
                    if PER_WORD == 4 {
                        D::dot(sum, codes.xor_bits(codes.integer(SIGN_BITS)), codes.constant(*left))
                    } else {
                        let (high, mask) = (codes.shift_right(codes.integer(4)), codes.integer(0x0f0f_0f0f));
                        let left = [codes.constant(*left), codes.constant(*left.add(1))];
                        D::dot_nibbles(sum, [codes.and_bits(mask), high.and_bits(mask)], left)
                    }
                };
            }
        }
    }

    #[inline(always)]
    fn to_floats(sums: D::Vector) -> D::Vector {
        sums.to_floats()
    }
}

/// Rows of `f32`, by `PER_WORD` codes that are converted in turn.
struct Floats<V, const PER_WORD: usize>(PhantomData<V>);

impl<V: Integers, const PER_WORD: usize> Step for Floats<V, PER_WORD> {
    type Vector = V;
    const LEFT_WORDS: usize = PER_WORD;

    #[inline(always)]
    unsafe fn enter(body: impl FnOnce()) {
        // SAFETY: the caller has the instruction set.
        unsafe { V::enter(body) }
    }

    #[inline(always)]
    unsafe fn add_products<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[V; VECTORS]; ROWS],
        rows: &[*const f32; ROWS],
        at: usize,
        codes: [V; VECTORS],
    ) {
        for depth in 0..PER_WORD {
            for index in 0..VECTORS {
                let code = code_in_place::<V, PER_WORD>(codes[index], depth);
                for row in 0..ROWS {
                    // SAFETY: the caller has these words.
                    let left = code.constant(unsafe { *rows[row].wrapping_add(at + depth) });
                    sums[row][index] = left.mul_add(code, sums[row][index]);
                }
            }
        }
    }

    #[inline(always)]
    fn to_floats(sums: V) -> V {
        sums
    }
}

/// The tiles of a [`Step`].
struct Steps<S>(PhantomData<S>);

impl<S: Step> Tiles for Steps<S> {
    type Kernel = TileKernel;
    const NR_VECTORS: usize = S::Vector::NR_VECTORS;

    fn kernel<const ROWS: usize, const VECTORS: usize>() -> TileKernel {
        // The constant condition keeps the other tiles from being compiled.
        if const { VECTORS <= max_vectors(ROWS, Self::NR_VECTORS) && VECTORS.is_power_of_two() } {
            return tile::<S, ROWS, VECTORS>;
        }
        unreachable!("there is no tile of {ROWS} by {VECTORS}")
    }
}

/// Computes one tile.
///
/// # Safety
/// The processor must have `S`'s instructions. There must be `ROWS` rows that were prepared for `S`, and the panels, the
/// result and its post-ops must have `VECTORS` vectors of columns, of which the result's last needs only `last_lanes`.
unsafe fn tile<S: Step, const ROWS: usize, const VECTORS: usize>(args: &TileArgs) {
    // SAFETY: the caller guarantees the instructions and the pointers.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                let (zero, lanes) = (S::Vector::splat(0.0), S::Vector::LANES);
                let (mut totals, mut rows) = ([[zero; VECTORS]; ROWS], [args.left; ROWS]);
                for row in 0..ROWS {
                    rows[row] = args.left.add(row * args.left_row);
                }
                let (mut at, mut codes) = (0, args.weights.codes);
                for block in 0..args.blocks {
                    let (mut sums, headers) = ([[zero; VECTORS]; ROWS], at);
                    for row in 0..ROWS {
                        sums[row] = [zero.constant((*rows[row].add(headers).cast::<Header>()).start); VECTORS];
                    }
                    at += HEADER_WORDS;
                    for _ in 0..args.steps {
                        let mut words = [zero; VECTORS];
                        for index in 0..VECTORS {
                            words[index] = S::Vector::load(codes.add(index * lanes));
                        }
                        for line in 0..(VECTORS * size_of::<S::Vector>()).div_ceil(CACHE_LINE) {
                            prefetch_l2(codes.wrapping_add(args.ahead).wrapping_byte_add(line * CACHE_LINE));
                        }
                        S::add_products(&mut sums, &rows, at, words);
                        (at, codes) = (opaque(at + S::LEFT_WORDS), codes.wrapping_add(args.weights.width));
                    }
                    for index in 0..VECTORS {
                        let (scale, zeros) = args.weights.of_block::<S::Vector>(block, index * lanes);
                        for row in 0..ROWS {
                            let header = &*rows[row].add(headers).cast::<Header>();
                            let mut sum = S::to_floats(sums[row][index]) * zero.constant(header.scale);
                            if let Some(zeros) = zeros {
                                sum = zeros.mul_add(zero.constant(header.minus_sum), sum);
                            }
                            totals[row][index] = sum.mul_add(scale, totals[row][index]);
                        }
                    }
                }
                args.to.post_ops.store(totals, args.to.start, args.to.stride, args.last_lanes);
            },
        );
    }
}
