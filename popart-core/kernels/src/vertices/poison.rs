//! Finding the elements of an output that a vertex doesn't write, by poisoning them.
//!
//! Outputs are filled with a poison value before a vertex runs. If that is still there afterwards, the vertex may have
//! meant it, so it runs again with another. An element that keeps both was never written, or was computed from itself.
//! Only an element's upper half is compared, so that adding a little to an integer doesn't hide the poison.

use bytemuck::Pod;

use crate::DataType;
use crate::scratch::{CACHE_LINE, elements, elements_mut};
use crate::vector::barrier;

/// A value that few vertices write. In every floating-point type it is a NaN, which arithmetic hands on.
#[derive(Clone, Copy, PartialEq)]
pub enum Poison {
    First,
    Second,
}

/// An element's bits, as a signed integer.
trait Word: Pod + Ord {
    /// As many of the upper bits as it holds.
    fn from_upper(bits: u64) -> Self;

    /// With zeros for its lower half, if it has two.
    fn upper(self) -> Self;
}

macro_rules! words {
    ($($type:ty),*) => {$(
        impl Word for $type {
            #[inline(always)]
            fn from_upper(bits: u64) -> Self {
                (bits >> (u64::BITS - Self::BITS)) as Self
            }

            #[inline(always)]
            fn upper(self) -> Self {
                self & (-1 << (size_of::<Self>() / 2 * 8))
            }
        }
    )*};
}

words!(i8, i16, i32, i64);

/// Evaluates an expression with `W` naming the [`Word`] of a type.
macro_rules! with_word {
    ($data_type:expr, $W:ident => $body:expr) => {
        with_word!(@ $data_type, $W, $body, 1 i8, 2 i16, 4 i32, _ i64)
    };
    (@ $data_type:expr, $W:ident, $body:expr, $($size:tt $type:ty),*) => {
        match $data_type.size() {
            $($size => {
                type $W = $type;
                $body
            })*
        }
    };
}

impl Poison {
    /// Gives every element this poison.
    #[inline(always)]
    pub fn fill<'a>(self, rows: impl Iterator<Item = &'a mut [u8]>, data_type: DataType) {
        with_word!(data_type, W => fill::<W, { CACHE_LINE / size_of::<W>() }>(rows, self.word(data_type)))
    }

    /// Whether each element has this poison.
    #[inline(always)]
    fn found_in<W: Word>(self, bytes: &[u8], data_type: DataType) -> impl Iterator<Item = bool> + Clone {
        let poison = self.word::<W>(data_type).upper();
        elements::<W>(bytes).iter().map(move |word| word.upper() == poison)
    }

    #[inline(always)]
    fn word<W: Word>(self, data_type: DataType) -> W {
        W::from_upper(match (self, data_type) {
            (Self::First, DataType::Bool) => 1 << 56,
            (Self::Second, DataType::Bool) => 0,
            (Self::First, _) => 0x7FFA_5A5A_5A5A_5A5A,
            (Self::Second, _) => 0xFFF9_A5A5_A5A5_A5A5,
        })
    }
}

/// Whether any element has the first poison.
#[inline(always)]
pub fn has_first<'a>(rows: impl Iterator<Item = &'a [u8]> + Clone, data_type: DataType) -> bool {
    with_word!(data_type, W => {
        // Little is above the poison, and a maximum takes one instruction where a comparison takes three.
        let may_have = reaches::<W, { CACHE_LINE / size_of::<W>() }>(rows.clone(), Poison::First.word::<W>(data_type).upper());
        let mut is_found = false;
        for row in rows.take_while(|_| may_have) {
            is_found |= any(Poison::First.found_in::<W>(row, data_type));
        }
        is_found
    })
}

/// The first byte of the first element that has the first poison in `first`, and the second in `second`.
#[inline(always)]
pub fn find_both(first: &[u8], second: &[u8], data_type: DataType) -> Option<usize> {
    with_word!(data_type, W => {
        let pairs = Poison::First.found_in::<W>(first, data_type).zip(Poison::Second.found_in::<W>(second, data_type));
        let mut both = pairs.map(|(first, second)| first & second);
        any(both.clone()).then(|| both.position(|is_found| is_found)).flatten().map(|index| index * size_of::<W>())
    })
}

/// Unlike [`Iterator::any`], this doesn't stop early, and so is vectorised.
#[inline(always)]
fn any(truths: impl Iterator<Item = bool>) -> bool {
    truths.fold(false, |any, truth| any | truth)
}

/// How many words come before the first that starts a cache line.
#[inline(always)]
fn unaligned<W>(words: &[W]) -> usize {
    words.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<W>()
}

/// A row is covered by its first and its last `N` words, and the whole cache lines between. They may overlap.
#[inline(always)]
fn fill<'a, W: Word, const N: usize>(rows: impl Iterator<Item = &'a mut [u8]>, poison: W) {
    for words in rows.map(elements_mut::<W>) {
        let (length, skipped) = (words.len(), unaligned(words));
        if length < N {
            words.fill(poison);
            continue;
        }
        words[..N].fill(poison);
        for line in words[skipped..].as_chunks_mut().0 {
            *line = [poison; N];
            barrier();
        }
        words[length - N..].fill(poison);
    }
}

/// Whether any word is at least `bound`. It covers each row as [`fill`] does.
#[inline(always)]
fn reaches<'a, W: Word, const N: usize>(rows: impl Iterator<Item = &'a [u8]>, bound: W) -> bool {
    let (mut most, mut is_reached) = ([W::zeroed(); N], false);
    for words in rows.map(elements::<W>) {
        let (Some(first), Some(last)) = (words.first_chunk::<N>(), words.last_chunk::<N>()) else {
            is_reached |= any(words.iter().map(|&word| word >= bound));
            continue;
        };
        let (fours, rest) = words[unaligned(words)..].as_chunks::<N>().0.as_chunks();
        for [a, b, c, d] in fours {
            most = max(&most, &max(&max(a, b), &max(c, d)));
            barrier();
        }
        for line in rest {
            most = max(&most, line);
            barrier();
        }
        most = max(&most, &max(first, last));
    }
    is_reached || most.into_iter().fold(W::zeroed(), W::max) >= bound
}

#[inline(always)]
fn max<W: Word, const N: usize>(a: &[W; N], b: &[W; N]) -> [W; N] {
    let mut most = *a;
    for lane in 0..N {
        most[lane] = most[lane].max(b[lane]);
    }
    most
}
