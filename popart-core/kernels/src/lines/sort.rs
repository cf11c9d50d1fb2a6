//! Argsort, argmax and argmin of rows, by mapping each value to an unsigned key of the same order.

use crate::number::Sum;

/// A working type whose values can be ranked by unsigned integers of its own size. NaN ranks highest.
pub trait Ranked: Sum {
    fn rank(self) -> u64;
}

impl Ranked for u64 {
    fn rank(self) -> u64 {
        self
    }
}

impl Ranked for i64 {
    fn rank(self) -> u64 {
        self.abs_diff(Self::MIN)
    }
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

floats!(f32: u32, f64: u64);

/// A key that is highest for the largest or the smallest element, or for a NaN.
#[inline(always)]
pub fn extreme_key<T: Ranked>(x: T, largest: bool) -> u64 {
    // Inverting the key finds the minimum, but NaN must still win.
    if largest || x.is_unordered() { x.rank() } else { !x.rank() & u64::MAX >> (64 - 8 * size_of::<T>()) }
}

/// The position of the largest or smallest element, or of a NaN.
#[inline(always)]
pub fn arg_reduce<T: Ranked>(row: &[T], largest: bool, last: bool) -> usize {
    let Some(last_position) = row.len().checked_sub(1) else { return 0 };
    let tie_break = |position: usize| if last { position } else { last_position - position };
    let keys = row.iter().map(|&x| extreme_key(x, largest)).enumerate();
    // Where a key and a position fit in one word together, this is a plain maximum, which is vectorised.
    tie_break(if size_of::<T>() == size_of::<u32>() && u32::try_from(row.len()).is_ok() {
        keys.fold(0, |best, (position, key)| best.max(key << 32 | tie_break(position) as u64)) as u32 as usize
    } else {
        keys.map(|(position, key)| (key, tie_break(position))).max().map_or(0, |best| best.1)
    })
}

/// Writes the positions of the elements in sorted order.
pub fn sort<T: Ranked>(row: &[T], positions: &mut [u64], descending: bool) {
    let key = |position: u64| row[position as usize].rank() ^ if descending { u64::MAX } else { 0 };
    // Where a key and a position fit in one word together, there is no need to look keys up.
    let is_packed = size_of::<T>() == size_of::<u32>() && u32::try_from(row.len()).is_ok();
    for (position, word) in (0..).zip(&mut *positions) {
        *word = if is_packed { key(position) << 32 | position } else { position };
    }
    if is_packed {
        positions.sort_unstable();
        positions.iter_mut().for_each(|word| *word &= u64::from(u32::MAX));
    } else {
        sort_by_key(positions, &key);
    }
}

#[inline(never)]
fn sort_by_key(positions: &mut [u64], key: &dyn Fn(u64) -> u64) {
    positions.sort_unstable_by_key(|&position| (key(position), position));
}
