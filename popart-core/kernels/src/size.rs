//! Sizes that can't wrap.
//!
//! Kernels are built without overflow checks, and trust a buffer once its length has been compared with a size. So each
//! such size is a [`product`]. Planning for a size that is too large doesn't panic, which lets the caller report that
//! it is out of memory.

/// More bytes than any buffer has. It can still be rounded up without wrapping.
pub const TOO_LARGE: usize = isize::MAX as usize + 1;

/// The product of some lengths, or [`TOO_LARGE`] if that is less.
#[inline]
pub fn product(lengths: impl IntoIterator<Item = usize>) -> usize {
    lengths.into_iter().fold(1, usize::saturating_mul).min(TOO_LARGE)
}
