//! Preparing the left operand of a product by weights in blocks.
//!
//! A prepared row has a [`Header`] for each block, and after each header that block's elements.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::CodeType;
use super::weights::place;
use crate::vector::integers::Integers;
use crate::vector::math::{abs, neg};
use crate::vector::rows::lanes_of;
use crate::vector::{MAX_LANES, Vector};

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

/// Quantises a row to `i8`, with the largest magnitude in each block as 127. `zero` is the unsigned code that weights share for
/// zero, and a prepared block has `words` words.
///
/// # Safety
/// The processor must have `V`'s instruction set.
#[inline(always)]
pub unsafe fn quantize<V: Integers>(row: &[f32], [block_size, words]: [usize; 2], zero: i32, prepared: &mut [f32]) {
    let (whole, rest) = row.split_at(row.len() - row.len() % block_size);
    let (prepared, last) = prepared.split_at_mut(whole.len() / block_size * words);
    for (blocks, size, prepared) in [(whole, block_size, prepared), (rest, rest.len().max(1), last)] {
        // SAFETY: the caller has the instruction set.
        unsafe {
            match size {
                // The usual size is compiled apart, since a loop of two vectors costs more than its body.
                32 => quantize_blocks::<V>(blocks, [32, words], zero, prepared),
                _ => quantize_blocks::<V>(blocks, [size, words], zero, prepared),
            }
        }
    }
}

/// # Safety
/// As for [`quantize`], which this is for whole blocks.
#[inline(always)]
unsafe fn quantize_blocks<V: Integers>(row: &[f32], [block_size, words]: [usize; 2], zero: i32, prepared: &mut [f32]) {
    assert!(block_size <= 4 * (words - HEADER_WORDS));
    // Blocks go a vector's worth at a time, so that each has one lane of the steps that cross lanes or divide.
    for (blocks, prepared) in row.chunks(V::LANES * block_size).zip(prepared.chunks_mut(V::LANES * words)) {
        // SAFETY: the caller has the instruction set, and each part is within its block and within that block's bytes.
        unsafe {
            let mut totals = [V::splat(0.0); MAX_LANES];
            for (total, block) in totals.iter_mut().zip(blocks.chunks_exact(block_size)) {
                *total = fold_parts(
                    block,
                    *total,
                    #[inline(always)]
                    |total, _, x| total.max(abs(x)),
                );
            }
            let largest = fold_each(totals, V::max);
            let inverses = lanes_of((V::splat(127.0) / largest).at_most(V::splat(f32::MAX)));
            for ((total, block), (to, inverse)) in totals
                .iter_mut()
                .zip(blocks.chunks_exact(block_size))
                .zip(prepared.chunks_exact_mut(words).zip(inverses))
            {
                if block.len() < 4 * (words - HEADER_WORDS) {
                    to.fill(0.0);
                }
                let bytes = to[HEADER_WORDS..].as_mut_ptr().cast::<u8>();
                *total = fold_parts(
                    block,
                    V::splat(0.0),
                    #[inline(always)]
                    |total, part, x| {
                        let codes = (x * V::splat(inverse)).to_integers();
                        codes.store_low_bytes(bytes.add(part.start), part.len());
                        total.add_integers(codes)
                    },
                );
            }
            let (sums, scales) = (fold_each(totals, V::add_integers), largest / V::splat(127.0));
            let (starts, minus_sums) = (sums.mul_integers(sums.integer(-zero)), neg(sums.to_floats() * scales));
            let (starts, scales, minus_sums) = (lanes_of(starts), lanes_of(scales), lanes_of(minus_sums));
            for (block, to) in prepared.chunks_exact_mut(words).take(blocks.len().div_ceil(block_size)).enumerate() {
                let header = Header { start: starts[block], scale: scales[block], minus_sum: minus_sums[block] };
                to[..HEADER_WORDS].copy_from_slice(bytemuck::cast_slice(&[header]));
            }
        }
    }
}

/// Folds the vectors of a block, each with its range. The last is filled up with zeros.
#[inline(always)]
fn fold_parts<V: Vector>(block: &[f32], mut total: V, combine: impl Fn(V, Range<usize>, V) -> V) -> V {
    let whole = block.len() - block.len() % V::LANES;
    // SAFETY: there is a vector, so there is its instruction set, and only lanes within the block are read.
    unsafe {
        for start in (0..whole).step_by(V::LANES) {
            total = combine(total, start..start + V::LANES, V::load(block.as_ptr().add(start)));
        }
        if whole < block.len() {
            total = combine(total, whole..block.len(), V::load_first(block.as_ptr().add(whole), block.len() - whole));
        }
    }
    total
}

/// The vector whose each lane combines all the lanes of one of the first `LANES` vectors.
#[inline(always)]
fn fold_each<V: Vector>(mut vectors: [V; MAX_LANES], combine: impl Fn(V, V) -> V) -> V {
    for half in [8, 4, 2, 1] {
        for index in 0..if half < V::LANES { half } else { 0 } {
            let [low, high] = vectors[index].interleave(vectors[index + half]);
            vectors[index] = combine(low, high);
        }
    }
    vectors[0]
}

/// Prepares a row that stays in floats, as [`quantize`] does one that doesn't.
#[inline(always)]
pub fn copy(row: &[f32], [block_size, words]: [usize; 2], (code, zero): (CodeType, i32), prepared: &mut [f32]) {
    for (block, to) in row.chunks(block_size).zip(prepared.chunks_exact_mut(words)) {
        let (header, to) = to.split_at_mut(HEADER_WORDS);
        header.copy_from_slice(bytemuck::cast_slice(&[copy_block(block, code, zero, to)]));
    }
}

/// Copies a block of floats, each divided by the power of two that [`place`] leaves its code multiplied by.
#[inline(always)]
fn copy_block(block: &[f32], code: CodeType, zero: i32, to: &mut [f32]) -> Header {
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
