//! Argsort and top-k of rows, by mapping each value to an unsigned key of the same order.

use bytemuck::Pod;

use crate::number::Sum;
use crate::vector::MAX_LANES;

/// The most entries that are sorted by comparing each with every other.
const MAX_COUNTED: usize = 12;

/// A working type whose values can be ranked by unsigned integers of its own size. NaN ranks highest.
pub trait Ranked: Sum {
    fn rank(self) -> u64;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Ranked for $type {
            #[inline(always)]
            fn rank(self) -> u64 {
                self.abs_diff(Self::MIN).into()
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $bits:ty),*) => {$(
        impl Ranked for $type {
            #[inline(always)]
            fn rank(self) -> u64 {
                let (middle, magnitude) = (1 << (<$bits>::BITS - 1), self.abs().to_bits());
                let rank = if self < 0.0 { middle - magnitude } else { middle + magnitude };
                if self.is_nan() { <$bits>::MAX } else { rank }.into()
            }
        }
    )*};
}

integers!(i32, i64, u64);
floats!(f32: u32, f64: u64);

/// What a rank is XORed with to reverse the order, if that is wanted.
#[inline(always)]
fn reversal<T>(is_wanted: bool) -> u64 {
    if is_wanted { u64::MAX >> (64 - 8 * size_of::<T>()) } else { 0 }
}

/// Whether a key and a position along a row fit in 64 bits together.
pub fn fit_together(size: usize, length: usize) -> bool {
    size == size_of::<u32>() && u32::try_from(length).is_ok()
}

/// A key and a position as one number, so that sorting looks nothing up.
pub trait Entry: Pod + Ord {
    fn new(key: u64, position: usize) -> Self;
    fn key(self) -> u64;
    fn position(self) -> u64;
}

macro_rules! entries {
    ($($type:ty: $half:ty),*) => {$(
        impl Entry for $type {
            #[inline(always)]
            fn new(key: u64, position: usize) -> Self {
                Self::from(key) << <$half>::BITS | position as Self
            }

            #[inline(always)]
            fn key(self) -> u64 {
                (self >> <$half>::BITS) as u64
            }

            #[inline(always)]
            fn position(self) -> u64 {
                (self as $half).into()
            }
        }
    )*};
}

entries!(u64: u32, u128: u64);

/// How many entries [`sort`] needs, for the first `count` of `length` elements.
pub fn entries_for(length: usize, count: usize) -> usize {
    length.min(2 * count + 2 * MAX_LANES)
}

/// Writes the positions of the first elements in sorted order.
///
/// Candidates are collected until there are twice as many as are wanted. Quickselect then keeps the better half, and only what
/// beats all but the last of those is a candidate from there on. So few of many take linear time, mostly in vectors.
#[inline(always)]
pub fn sort<T: Ranked, E: Entry>(row: &[T], positions: &mut [u64], descending: bool, entries: &mut [E]) {
    let (count, reversal) = (positions.len(), reversal::<T>(descending));
    let (mut held, mut worst_wanted) = (0, u64::MAX);
    let mut collect = |first: usize, group: &[T], worst_wanted: &mut u64| {
        if held + group.len() > entries.len() {
            (held, *worst_wanted) = (count, select(&mut entries[..held], count).key().saturating_sub(1));
        }
        for (position, x) in (first..).zip(group) {
            entries[held] = E::new(x.rank() ^ reversal, position);
            held += usize::from(x.rank() ^ reversal <= *worst_wanted);
        }
    };
    let (groups, rest) = row.as_chunks::<MAX_LANES>();
    for (index, group) in groups.iter().enumerate() {
        if group.iter().fold(false, |is_any, x| is_any | (x.rank() ^ reversal <= worst_wanted)) {
            collect(index * MAX_LANES, group, &mut worst_wanted);
        }
    }
    collect(row.len() - rest.len(), rest, &mut worst_wanted);
    finish(&mut entries[..held], positions);
}

/// Moves the first `count` entries to the front, and gives the last of those.
#[inline(never)]
fn select<E: Entry>(entries: &mut [E], count: usize) -> E {
    *entries.select_nth_unstable(count - 1).1
}

#[inline(never)]
fn finish<E: Entry>(entries: &mut [E], positions: &mut [u64]) {
    // An entry's place is the number that are less. Counting those takes no branch that could be mispredicted.
    if entries.len() <= MAX_COUNTED {
        let mut sorted = [0; MAX_COUNTED];
        for entry in &*entries {
            sorted[entries.iter().filter(|other| *other < entry).count()] = entry.position();
        }
        return positions.iter_mut().zip(sorted).for_each(|(position, sorted)| *position = sorted);
    }
    if positions.len() < entries.len() {
        select(entries, positions.len());
    }
    entries[..positions.len()].sort_unstable();
    positions.iter_mut().zip(entries).for_each(|(position, entry)| *position = entry.position());
}
