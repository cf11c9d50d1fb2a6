//! Reading a panel of weights in blocks.

use std::ops::Range;

use crate::matmul::panels::Format;
use crate::vector::dot::SIGN_BITS;
use crate::vector::integers::Integers;
use crate::vector::{Vector, prefetch_l1, prefetch_l2};

/// How many words ahead a panel is prefetched, if it is used only once.
pub const STREAM_PREFETCH_WORDS: usize = 2 << 10;

/// The panels of the codes, the scales and the zero points, each from the same column on.
#[derive(Clone, Copy)]
pub struct Weights {
    /// The columns in each.
    pub width: usize,
    pub codes: *const f32,
    pub scales: (*const u8, Format),
    pub zeros: Option<(*const u8, Format)>,
}

impl Weights {
    /// A block's scales and zero points, from a column on.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set, and the panels must have a vector there.
    #[inline(always)]
    pub unsafe fn of_block<V: Vector>(&self, block: usize, column: usize) -> (V, Option<V>) {
        let at = block * self.width + column;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            (
                load(self.scales, at),
                self.zeros.map(
                    #[inline(always)]
                    |zeros| load(zeros, at),
                ),
            )
        }
    }

    /// Writes some rows as a panel of `f32`, and the rest of their last word after it. `zero` is the unsigned code
    /// that all blocks subtract.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. The panels must be whole, with `PER_WORD` codes to a word, and have these
    /// rows, which start on a word. A block must be whole words, or all the rows.
    #[inline(always)]
    pub unsafe fn dequantize<V: Integers, const PER_WORD: usize>(
        &self,
        rows: &Range<usize>,
        block_size: usize,
        zero: f32,
        to: &mut [f32],
    ) {
        let words = to[..rows.len().next_multiple_of(PER_WORD) * self.width].chunks_exact_mut(PER_WORD * self.width);
        for (first, to) in rows.clone().step_by(PER_WORD).zip(words) {
            let block = first / block_size;
            for column in (0..self.width).step_by(V::LANES) {
                // SAFETY: the caller says that the word is there, and `to` has its rows.
                unsafe {
                    let codes = self.codes.add(first / PER_WORD * self.width + column);
                    prefetch_l2(codes.wrapping_add(STREAM_PREFETCH_WORDS));
                    let (codes, (scale, own_zero)) = (V::load(codes), self.of_block::<V>(block, column));
                    let minus_zero = V::splat(-zero) - own_zero.unwrap_or(V::splat(0.0));
                    for depth in 0..PER_WORD {
                        let factor = V::splat(1.0 / (1 << place(PER_WORD, depth).1) as f32);
                        let weights = code_in_place::<V, PER_WORD>(codes, depth).mul_add(factor, minus_zero) * scale;
                        weights.store(to.as_mut_ptr().add(depth * self.width + column));
                    }
                }
            }
        }
    }
}

/// The unsigned code for a depth in each lane's word, times the power of two that its [`place`] gives.
#[inline(always)]
pub fn code_in_place<V: Integers, const PER_WORD: usize>(words: V, depth: usize) -> V {
    let ((half, bit), words) =
        (place(PER_WORD, depth), words.xor_bits(words.integer(if PER_WORD == 4 { SIGN_BITS } else { 0 })));
    words
        .shift_right(words.integer(half as i32))
        .and_bits(words.integer(((1 << (32 / PER_WORD)) - 1) << bit))
        .to_floats()
}

/// Where the code for a depth is in a word of so many: the first bit of its half, and its own first bit in that half.
///
/// Masking a code out where it lies takes fewer instructions than shifting it down.
#[inline(always)]
pub const fn place(per_word: usize, depth: usize) -> (usize, usize) {
    let bit = 8 * (depth % 4) + if per_word == 8 { 4 * (depth / 4) } else { 0 };
    (bit / 16 * 16, bit % 16)
}

/// Loads scales or zero points.
///
/// # Safety
/// The processor must have `V`'s instruction set, and the panel must have a vector from element `at` on.
#[inline(always)]
unsafe fn load<V: Vector>((panel, format): (*const u8, Format), at: usize) -> V {
    /// About as far ahead as the codes are.
    const PREFETCH_BYTES: usize = 2 << 10;
    let from = panel.wrapping_add(at * format.step_bytes());
    prefetch_l1(from.wrapping_add(PREFETCH_BYTES));
    // SAFETY: the caller says that the vector is there.
    unsafe {
        match format {
            Format::F16 => V::load_f16(from.cast()),
            Format::BF16 => V::load_bf16(from.cast()),
            _ => V::load(from.cast()),
        }
    }
}
