//! The distinct rows of a matrix. A hash table finds them, so only those are sorted.

use crate::DataType;
use crate::lines::Ranked;
use crate::number::with_number;
use crate::scratch::{bytes_for, elements, elements_mut, take};
use crate::size::product;

/// The slots that the hash table starts with. It grows with the distinct rows, so that it stays in cache while they are few.
const FIRST_SLOTS: usize = 1 << 10;

/// Groups equal rows, and numbers the groups in lexicographic order. All NaNs are equal, and come last.
#[derive(Clone, Copy, Debug)]
pub struct Distinct {
    /// `f32`, `f64`, `i64` or `u64`.
    pub data_type: DataType,
    /// The shape of the matrix.
    pub shape: [usize; 2],
}

impl Distinct {
    fn slots(&self) -> usize {
        product([self.shape[0], 2]).next_power_of_two().max(FIRST_SLOTS)
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        let parts = [product(self.shape), self.slots(), product([self.shape[0], 2])];
        parts.into_iter().map(bytes_for::<u64>).fold(0, usize::saturating_add)
    }

    /// Writes as `i64` each row's group, and each group's first row and size. Gives the number of groups.
    pub fn run(&self, matrix: &[u8], results: [&mut [u8]; 3], mut scratch: &mut [u8]) -> usize {
        let ([rows, width], [groups, firsts, counts]) = (self.shape, results.map(elements_mut::<i64>));
        let (keys, slots) = (take::<u64>(&mut scratch, rows * width), take::<u64>(&mut scratch, self.slots()));
        let found = with_number!(@ self.data_type, T, match width {
            1 => number::<T>(elements(matrix), 1, keys, slots, groups),
            _ => number::<T>(elements(matrix), width, keys, slots, groups),
        }, F32 f32, F64 f64, I64 i64, U64 u64);

        let (order, key) =
            (take::<[u64; 2]>(&mut scratch, found), |group: u64| &keys[group as usize * width..][..width]);
        (0..).zip(&mut *order).for_each(|(group, it)| *it = [key(group).first().copied().unwrap_or(0), group]);
        match width {
            1 => order.sort_unstable_by_key(|it| it[0]),
            _ => order.sort_unstable_by(|a, b| a[0].cmp(&b[0]).then_with(|| key(a[1]).cmp(key(b[1])))),
        }
        let ranks = slots;
        (0..).zip(&*order).for_each(|(rank, it)| ranks[it[1] as usize] = rank);
        counts[..found].fill(0);
        for (row, group) in groups.iter_mut().enumerate().rev() {
            let rank = ranks[*group as usize] as usize;
            (*group, firsts[rank], counts[rank]) = (rank as i64, row as i64, counts[rank] + 1);
        }
        found
    }
}

/// Numbers the groups as they come, and keeps the keys of each. Gives how many they are.
#[inline(always)]
fn number<T: Ranked>(matrix: &[T], width: usize, keys: &mut [u64], slots: &mut [u64], groups: &mut [i64]) -> usize {
    let (mut found, mut size) = (0, FIRST_SLOTS);
    slots[..size].fill(0);
    for (row, group) in groups.iter_mut().enumerate() {
        // The row's keys are written where a new group's belong, and stay if it is one.
        keys[found * width..][..width].iter_mut().zip(&matrix[row * width..]).for_each(|(key, x)| *key = x.rank());
        *group = insert(&mut slots[..size], keys, width, found) as i64;
        found += usize::from(*group == found as i64);
        if 4 * found > size && size < slots.len() {
            size = slots.len().min(8 * size);
            slots[..size].fill(0);
            (0..found).for_each(|known| _ = insert(&mut slots[..size], keys, width, known));
        }
    }
    found
}

/// The group in the table that has the keys of `new`, which is put there if there is none. A slot holds a group plus one.
#[inline(always)]
fn insert(slots: &mut [u64], keys: &[u64], width: usize, new: usize) -> usize {
    let of = |group: usize| &keys[group * width..][..width];
    let mix = |hash: u64, key: &u64| (hash ^ key ^ key >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
    let mut slot = mix(0, &of(new).iter().fold(0, mix)) as usize;
    // Linear probing ends, since at most half of the slots are in use.
    loop {
        slot &= slots.len() - 1;
        match slots[slot] as usize {
            0 => {
                slots[slot] = new as u64 + 1;
                return new;
            }
            held if of(held - 1).iter().eq(of(new)) => return held - 1,
            _ => slot += 1,
        }
    }
}
