//! Packing a block of an operand as pairs of `bf16` along the inner dimension, in one pass from any float type.
//!
//! A *line* is a row of the left operand or a column of the right, and a *word* is two neighbouring elements of one.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

use half::{bf16, f16};

use super::matrix::{Float, Matrix};
use crate::vector::pairs::{PairVector, with_pair_vector};
use crate::vector::{MAX_LANES, Vector, prefetch_l2};
use crate::{DataType, Isa};

/// Packs the rows of a left operand, in order. Each is filled up with zeros to a whole vector.
///
/// # Safety
/// `from` must have these rows and columns, and `to` must hold the padded rows, `stride` words apart.
pub unsafe fn pack_left(isa: Isa, from: Matrix, size: [usize; 2], to: *mut f32, stride: usize) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        with_pair_vector!(isa, V => pack::<V, true>(from, size, |line, word| to.wrapping_add(line * stride + word)))
    }
}

/// Packs a right operand into panels.
///
/// # Safety
/// `from` must have these rows and columns.
pub unsafe fn pack_right(isa: Isa, from: Matrix, [depth, columns]: [usize; 2], to: &mut [f32]) {
    let (lines, steps) =
        (Matrix { row_stride: from.column_stride, column_stride: from.row_stride, ..from }, depth.div_ceil(2));
    // SAFETY: the caller guarantees the matrix, and `to` is cut to the panels' size.
    unsafe {
        with_pair_vector!(isa, V => {
            let (width, padded) = (V::NR_VECTORS * V::LANES, columns.next_multiple_of(V::LANES));
            let to = to[..steps * padded].as_mut_ptr();
            pack::<V, false>(lines, [columns, depth], #[inline(always)] |word, line| {
                let first = line - line % width;
                to.wrapping_add(first * steps + word * width.min(padded - first) + line - first)
            })
        })
    }
}

/// Packs the lines that are the rows of `from`. A vector is stored at `place(line, word)` and runs along the words if
/// `BY_LINES`, and otherwise at `place(word, line)` and runs across the lines.
///
/// # Safety
/// The processor must have `V`'s instructions for pairs. `from` must have this size, and each place must hold a vector.
#[inline(always)]
unsafe fn pack<V: PairVector, const BY_LINES: bool>(
    from: Matrix,
    size: [usize; 2],
    place: impl Fn(usize, usize) -> *mut f32,
) {
    // SAFETY: the caller's promise is passed on, with the element type that the matrix says it has.
    unsafe {
        V::enter_pairs(
            #[inline(always)]
            || match from.data_type {
                DataType::F16 => pack_as::<V, f16, BY_LINES>(from, size, place),
                DataType::BF16 => pack_as::<V, bf16, BY_LINES>(from, size, place),
                _ => pack_as::<V, f32, BY_LINES>(from, size, place),
            },
        )
    }
}

/// # Safety
/// As for [`pack`]. The call must be inside `V::enter_pairs`, and `T` must be the element type.
#[inline(always)]
unsafe fn pack_as<V: PairVector, T: Float, const BY_LINES: bool>(
    from: Matrix,
    [lines, depth]: [usize; 2],
    place: impl Fn(usize, usize) -> *mut f32,
) {
    let (Matrix { row_stride, column_stride, .. }, words) = (from, depth.div_ceil(2));
    let element = |line: usize, at: usize| from.start.cast::<T>().wrapping_add(line * row_stride + at * column_stride);
    // SAFETY: only elements within the lines are loaded, and only vectors that hold one are stored.
    unsafe {
        // Vectors are loaded in the direction in which the elements are contiguous.
        if column_stride == 1 || row_stride != 1 {
            copy::<V>(
                [lines, words],
                !BY_LINES,
                place,
                #[inline(always)]
                |line, word| {
                    let (at, rest) = (2 * word, depth - 2 * word);
                    prefetch_l2(element(line + MAX_LANES, at));
                    prefetch_l2(element(line + MAX_LANES, at + V::LANES));
                    let second = load_some(element(line, at + V::LANES), column_stride, rest.saturating_sub(V::LANES));
                    V::round_to_pairs(load_some(element(line, at), column_stride, rest), second)
                },
            );
        } else {
            copy::<V>(
                [words, lines],
                BY_LINES,
                place,
                #[inline(always)]
                |word, line| {
                    let (at, rest) = (2 * word, lines - line);
                    let ahead = if BY_LINES { 2 * V::LANES } else { 4 };
                    prefetch_l2(element(line, at + ahead));
                    prefetch_l2(element(line, at + ahead + 1));
                    let odd = load_some(element(line, at + 1), 1, if at + 1 < depth { rest } else { 0 });
                    let [low, high] = load_some::<V, T>(element(line, at), 1, rest).interleave(odd);
                    V::round_to_pairs(low, high)
                },
            );
        }
    }
}

/// Stores each vector of a matrix that `load` gives, or else of its transpose, at its `place`.
///
/// # Safety
/// The processor must have `V`'s instruction set, and each place must hold a vector.
#[inline(always)]
unsafe fn copy<V: Vector>(
    [rows, columns]: [usize; 2],
    transposes: bool,
    place: impl Fn(usize, usize) -> *mut f32,
    load: impl Fn(usize, usize) -> V,
) {
    // SAFETY: the caller has the instruction set and the places.
    unsafe {
        for row in (0..rows).step_by(if transposes { V::LANES } else { 1 }) {
            for column in (0..columns).step_by(V::LANES) {
                if !transposes {
                    load(row, column).store(place(row, column));
                    continue;
                }
                let mut square = [V::splat(0.0); MAX_LANES];
                for (lane, vector) in square[..V::LANES].iter_mut().enumerate() {
                    if row + lane < rows {
                        *vector = load(row + lane, column);
                    }
                }
                V::transpose(&mut square);
                for (lane, vector) in square[..V::LANES].iter().enumerate() {
                    if column + lane < columns {
                        vector.store(place(column + lane, row));
                    }
                }
            }
        }
    }
}

/// Up to a vector of the `count` elements that are `stride` apart, and then zeros.
///
/// # Safety
/// The processor must have `V`'s instruction set, and the elements must be there.
#[inline(always)]
unsafe fn load_some<V: Vector, T: Float>(from: *const T, stride: usize, count: usize) -> V {
    /// # Safety
    /// The elements must be there.
    #[cold]
    #[inline(never)]
    unsafe fn gather<T: Float>(from: *const T, stride: usize, count: usize) -> [f32; MAX_LANES] {
        // SAFETY: the caller guarantees these elements.
        std::array::from_fn(|lane| if lane < count { unsafe { from.add(lane * stride).read().widen() } } else { 0.0 })
    }
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match stride {
            1 if count >= V::LANES => T::load(from),
            1 if size_of::<T>() == size_of::<f32>() => V::load_first(from.cast(), count),
            _ => V::load(gather(from, stride, count).as_ptr()),
        }
    }
}
