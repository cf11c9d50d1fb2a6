//! Preparing the left operand of a product by weights in blocks.
//!
//! A prepared row has a [`Header`] for each block, and after each header that block's elements.

use bytemuck::{Pod, Zeroable};

use super::CodeType;
use crate::partition::parts;
use crate::vector::integers::Integers;
use crate::vector::math::abs;
use crate::vector::rows::first;

/// The words of a [`Header`].
pub const HEADER_WORDS: usize = size_of::<Header>() / size_of::<f32>();

/// What a block's products need beside its elements.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// What its sums start at, which accounts for the zero point that all weights share. For bytes, this is an `i32`.
    pub start: f32,
    /// What they are multiplied by.
    pub scale: f32,
    /// Minus the sum of the values that its elements stand for, for weights that have zero points of their own.
    pub minus_sum: f32,
}

/// Quantises a block to `i8`, with its largest magnitude as 127. `zero` is the unsigned code that weights share for zero.
///
/// # Safety
/// The processor must have `V`'s instruction set.
#[inline(always)]
pub unsafe fn quantize<V: Integers>(block: &[f32], zero: i32, to: &mut [f32]) -> Header {
    let bytes = bytemuck::cast_slice_mut::<_, u8>(to);
    if block.len() < bytes.len() {
        bytes.fill(0);
    }
    let bytes = &mut bytes[..block.len()];
    // SAFETY: the caller has the instruction set, and each part is within the block and within its bytes.
    unsafe {
        let (mut largest, mut sum) = (V::splat(0.0), V::splat(0.0));
        for part in parts(0..block.len(), V::LANES) {
            largest = largest.max(abs(V::load_first(block.as_ptr().add(part.start), part.len())));
        }
        let largest = first(largest.fold(V::max));
        let inverse = V::splat((127.0 / largest).min(f32::MAX));
        for part in parts(0..block.len(), V::LANES) {
            let codes = (V::load_first(block.as_ptr().add(part.start), part.len()) * inverse).to_integers();
            codes.store_low_bytes(bytes.as_mut_ptr().add(part.start), part.len());
            sum = sum.add_integers(codes);
        }
        let (sum, scale) = (first(sum.fold(V::add_integers)).to_bits() as i32, largest / 127.0);
        Header { start: f32::from_bits(sum.wrapping_mul(-zero) as u32), scale, minus_sum: sum as f32 * -scale }
    }
}

/// Copies a block of floats, each divided by the power of two that [`place`] leaves its code multiplied by.
#[inline(always)]
pub fn copy(block: &[f32], code: CodeType, zero: i32, to: &mut [f32]) -> Header {
    let factors: [f32; 8] =
        std::array::from_fn(|at| 1.0 / (1 << place(code.per_word(), at % code.per_word()).1) as f32);
    let (to, padding) = to.split_at_mut(block.len());
    padding.fill(0.0);
    let mut sums = [0.0; 8];
    let mut copy = |to: &mut [f32], from: &[f32]| {
        for (((to, from), factor), sum) in to.iter_mut().zip(from).zip(factors).zip(&mut sums) {
            (*to, *sum) = (from * factor, *sum + from);
        }
    };
    let ((to, to_rest), (from, from_rest)) = (to.as_chunks_mut::<8>(), block.as_chunks::<8>());
    to.iter_mut().zip(from).for_each(|(to, from)| copy(to, from));
    copy(to_rest, from_rest);
    let minus_sum = -sums.iter().sum::<f32>();
    Header { start: if zero == 0 { 0.0 } else { zero as f32 * minus_sum }, scale: 1.0, minus_sum }
}

/// Where the code for a depth is in a word of so many: the first bit of its half, and its own first bit in that half.
///
/// Masking a code out where it lies takes fewer instructions than shifting it down.
#[inline(always)]
pub const fn place(per_word: usize, depth: usize) -> (usize, usize) {
    let bit = 8 * (depth % 4) + if per_word == 8 { 4 * (depth / 4) } else { 0 };
    (bit / 16 * 16, bit % 16)
}
