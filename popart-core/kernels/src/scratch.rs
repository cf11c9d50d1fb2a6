//! Carving a kernel's scratch space, and viewing bytes as elements.

use bytemuck::Pod;

use crate::size::{TOO_LARGE, product};

/// Bytes in a cache line. Scratch space starts on one, and so does each part of it.
pub const CACHE_LINE: usize = 64;

/// The scratch bytes that [`take`] uses up for `count` elements.
pub fn bytes_for<T>(count: usize) -> usize {
    product([count, size_of::<T>()]).next_multiple_of(CACHE_LINE)
}

/// A stride of at least `count` `f32`s that is an odd number of cache lines, so that rows fall in different cache sets.
pub fn padded_stride(count: usize) -> usize {
    const FLOATS: usize = CACHE_LINE / size_of::<f32>();
    (count.min(TOO_LARGE).div_ceil(FLOATS) | 1) * FLOATS
}

/// Splits `count` elements off the front of `scratch`.
pub fn take<'a, T: Pod>(scratch: &mut &'a mut [u8], count: usize) -> &'a mut [T] {
    let part = scratch.split_off_mut(..bytes_for::<T>(count)).expect("the scratch space is too small");
    &mut elements_mut(part)[..count]
}

/// The elements in `bytes`, which must be aligned unless there are none.
pub fn elements<T: Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

/// As [`elements`].
pub fn elements_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

/// The rows of an operand and of a result, side by side.
#[inline(always)]
pub fn zip_rows<'a, T: Pod, U: Pod>(
    from: &'a [u8],
    to: &'a mut [u8],
    length: usize,
) -> impl Iterator<Item = (&'a [T], &'a mut [U])> {
    elements(from).chunks_exact(length).zip(elements_mut(to).chunks_exact_mut(length))
}
