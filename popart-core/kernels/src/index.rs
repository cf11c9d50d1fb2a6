//! Gather and scatter: reading and writing the rows of a table that indices name.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::copy::{MIN_TASK_BYTES, with_size, with_slice_copy};
use crate::function::Reduction;
use crate::number::{Number, with_integer, with_number, with_reduction};
use crate::scratch::{elements, elements_mut};
use crate::vector::vectorised;
use crate::{DataType, Isa, ThreadPool};

/// How many indices are turned into places in the table at a time. That keeps their type out of the loops that copy.
const RUN: usize = 512;
/// What finding a slice costs, as bytes copied.
const LOOK_UP_BYTES: usize = 16;

/// Which elements of a table of `[batch, rows, inner]` some indices of `[batch or 1, count, inner or 1]` name.
///
/// Element `[b, j, i]` of what is gathered or scattered is element `[b, indices[b, j, i], i]` of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Indexing {
    /// The type of the table's elements.
    pub data_type: DataType,
    /// The table's shape.
    pub table: [usize; 3],
    /// The type of the indices: any integer.
    pub index_type: DataType,
    /// The shape of the indices.
    pub indices: [usize; 3],
    /// Whether a negative index counts from the end.
    pub wrap: bool,
}

/// An index names no row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("index {index} is out of range for an axis of length {rows}")]
pub struct OutOfRange {
    /// The index as it was given.
    pub index: i128,
    /// How many rows there are.
    pub rows: usize,
}

/// Index number `position` of a buffer of integers.
#[inline(always)]
pub fn index_at(index_type: DataType, indices: &[u8], position: usize) -> i128 {
    with_integer!(index_type, T => elements::<T>(indices)[position].into())
}

impl Indexing {
    /// Whether every index names a row.
    pub fn check(&self, pool: &ThreadPool, indices: &[u8]) -> Result<(), OutOfRange> {
        let (rows, count, has_stray) = (self.table[1], self.indices.iter().product::<usize>(), AtomicBool::new(false));
        let (valid, group) = (if self.wrap { -(rows as i128) } else { 0 }..rows as i128, MIN_TASK_BYTES / 4);
        pool.run(count.div_ceil(group), |task, _| {
            let extremes: [i128; 2] = with_integer!(self.index_type, T => {
                let indices = &elements::<T>(indices)[task * group..count.min((task + 1) * group)];
                let widen = |(least, most): (T, T), &index: &T| (least.min(index), most.max(index));
                // SAFETY: there is an `Isa`.
                let (least, most) = unsafe { vectorised!(pool.isa(), V => indices.iter().fold((T::MAX, T::MIN), widen)) };
                [least.into(), most.into()]
            });
            if !extremes.iter().all(|index| valid.contains(index)) {
                has_stray.store(true, Relaxed);
            }
        });
        let suspects = 0..if has_stray.into_inner() { count } else { 0 };
        let stray =
            suspects.map(|position| index_at(self.index_type, indices, position)).find(|it| !valid.contains(it));
        stray.map_or(Ok(()), |index| Err(OutOfRange { index, rows }))
    }

    /// The size of a slice, which is what one index names: a whole row, or one element.
    fn slice_bytes(&self) -> usize {
        self.table[2] / self.indices[2].max(1) * self.data_type.size()
    }

    /// Goes through some of the slices that are gathered or scattered, by their numbers, whose indices have been checked.
    /// `visit` is given a run of them at a time: where their bytes are, and the number in the table of each.
    fn for_each_run(
        &self,
        isa: Isa,
        indices: &[u8],
        slices: Range<usize>,
        visit: &mut dyn FnMut(Range<usize>, &[usize]),
    ) {
        let (mut places, bytes) = ([0; RUN], self.slice_bytes());
        for first in slices.clone().step_by(RUN) {
            let places = &mut places[..RUN.min(slices.end - first)];
            #[allow(clippy::unnecessary_cast)]
            // SAFETY: there is an `Isa`.
            unsafe {
                with_integer!(self.index_type, T => {
                    vectorised!(isa, V => self.locate(elements(indices), |index: T| index as i64, first, places))
                })
            };
            visit(first * bytes..(first + places.len()) * bytes, places);
        }
    }

    /// Writes the number in the table of each slice from number `first` on.
    #[inline(always)]
    fn locate<T: Copy>(&self, indices: &[T], widen: impl Fn(T) -> i64, first: usize, all: &mut [usize]) {
        let ([batches, count, columns], rows) = (self.indices, self.table[1]);
        let per_batch = count * columns;
        let mut known = if batches == 1 { per_batch.min(all.len()) } else { all.len() };
        let mut places = &mut all[..known];
        let (mut batch, mut position, mut column) = (first / per_batch, first % per_batch, first % columns);
        // Along a segment, either the column stays the same or it counts up.
        let step = usize::from(columns > 1);
        while !places.is_empty() {
            let length = places.len().min(if columns > 1 { columns - column } else { per_batch - position });
            let indices = &indices[if batches == 1 { position } else { batch * per_batch + position }..][..length];
            let mut start = batch * rows * columns + column;
            for (place, &index) in places.split_off_mut(..length).unwrap_or_default().iter_mut().zip(indices) {
                let index = widen(index);
                *place = start + (if index < 0 { index + rows as i64 } else { index }) as usize * columns;
                start += step;
            }
            (batch, position) =
                if position + length == per_batch { (batch + 1, 0) } else { (batch, position + length) };
            column = 0;
        }
        // Where batches share their indices, the places so far repeat, further on in the table.
        while known < all.len() {
            let ((earlier, later), distance) = (all.split_at_mut(known), known / count * rows);
            later.iter_mut().zip(earlier).for_each(|(later, earlier)| *later = *earlier + distance);
            known *= 2;
        }
    }

    /// Copies what each index names to `result`. Nothing is written if an index is out of range.
    pub fn gather(&self, pool: &ThreadPool, table: &[u8], indices: &[u8], result: &mut [u8]) -> Result<(), OutOfRange> {
        let bytes = self.slice_bytes();
        self.gather_runs(pool, indices, result, &|places, to| match bytes == self.data_type.size() {
            true => with_size!(bytes, T => {
                let table = elements::<T>(table);
                elements_mut::<T>(to).iter_mut().zip(places).for_each(|(to, &place)| *to = table[place]);
            }),
            false => with_slice_copy!(bytes, copy => for (to, place) in to.chunks_exact_mut(bytes).zip(places) {
                copy(to, &table[place * bytes..][..bytes]);
            }),
        })
    }

    /// The same for a table in another form. `copy` is given the number of each slice, and where that is to go.
    pub fn gather_by(
        &self,
        pool: &ThreadPool,
        indices: &[u8],
        result: &mut [u8],
        copy: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<(), OutOfRange> {
        self.gather_runs(pool, indices, result, &|places, to| {
            places.iter().zip(to.chunks_exact_mut(self.slice_bytes())).for_each(|(&place, to)| copy(place, to));
        })
    }

    fn gather_runs(
        &self,
        pool: &ThreadPool,
        indices: &[u8],
        result: &mut [u8],
        copy: &(dyn Fn(&[usize], &mut [u8]) + Sync),
    ) -> Result<(), OutOfRange> {
        self.check(pool, indices)?;
        let bytes = self.slice_bytes();
        let group = MIN_TASK_BYTES.div_ceil(bytes + LOOK_UP_BYTES);
        pool.chunks(result, group * bytes, |task, mut part| {
            let slices = task * group..task * group + part.len() / bytes;
            self.for_each_run(pool.isa(), indices, slices, &mut |run, places| {
                copy(places, part.split_off_mut(..run.len()).unwrap_or_default());
            });
        });
        Ok(())
    }

    /// Combines each of `updates`, in order, into what its index names, or with no reduction replaces it. Nothing is
    /// written if an index is out of range.
    pub fn scatter(
        &self,
        pool: &ThreadPool,
        reduction: Option<Reduction>,
        table: &mut [u8],
        indices: &[u8],
        updates: &[u8],
    ) -> Result<(), OutOfRange> {
        self.check(pool, indices)?;
        if updates.is_empty() {
            return Ok(());
        }
        let (bytes, batches) = (self.slice_bytes(), self.table[0]);
        let [held, given] = [table.len(), updates.len()].map(|length| length / bytes / batches);
        let worth = (batches * given * (bytes + LOOK_UP_BYTES)).div_ceil(MIN_TASK_BYTES);
        // Each task keeps to its own slices of the table. Tasks that share a batch each read all of its indices, which pays
        // only for long slices.
        let group = match batches == 1 && bytes >= 128 {
            true => held.div_ceil(worth.min(pool.threads())),
            false => batches.div_ceil(worth) * held,
        };
        pool.chunks(table, group * bytes, |task, part| {
            let first = task * group;
            let slices = first / held * given..(first + part.len() / bytes).div_ceil(held) * given;
            self.for_each_run(pool.isa(), indices, slices, &mut |run, places| {
                let updates = Updates { bytes: &updates[run], places, first };
                match reduction {
                    None if bytes == self.data_type.size() => {
                        with_size!(bytes, T => updates.apply::<T>(part, |_, y| y))
                    }
                    None => with_slice_copy!(bytes, copy => updates.apply_to_slices(part, copy)),
                    Some(reduction) => updates.combine(reduction, self.data_type, part),
                }
            });
        });
        Ok(())
    }
}

/// A run of updates, for a part of a table that starts at slice number `first`.
#[derive(Clone, Copy)]
struct Updates<'a> {
    bytes: &'a [u8],
    places: &'a [usize],
    first: usize,
}

impl Updates<'_> {
    /// Calls `update` on each slice of the part that is named, and what it is given.
    #[inline(always)]
    fn apply_to_slices<T: bytemuck::Pod>(self, part: &mut [u8], update: impl Fn(&mut [T], &[T])) {
        let (part, given) = (elements_mut::<T>(part), elements::<T>(self.bytes));
        let length = given.len() / self.places.len();
        let held = part.len() / length;
        for (place, given) in
            self.places.iter().map(|place| place.wrapping_sub(self.first)).zip(given.chunks_exact(length))
        {
            if place < held {
                update(&mut part[place * length..][..length], given);
            }
        }
    }

    /// Replaces each element that is named by a function of it and what it is given.
    #[inline(always)]
    fn apply<T: bytemuck::Pod>(self, part: &mut [u8], update: impl Fn(T, T) -> T) {
        if self.bytes.len() > self.places.len() * size_of::<T>() {
            return self.apply_to_slices::<T>(part, |to, given| {
                to.iter_mut().zip(given).for_each(|(x, &y)| *x = update(*x, y))
            });
        }
        let part = elements_mut::<T>(part);
        for (place, &y) in self.places.iter().zip(elements(self.bytes)) {
            let x = &mut part[place - self.first];
            *x = update(*x, y);
        }
    }

    fn combine(self, reduction: Reduction, data_type: DataType, part: &mut [u8]) {
        let (reduction, data_type) = match (reduction, data_type) {
            (Reduction::Sum, DataType::Bool) => (Reduction::Max, DataType::U8),
            (_, DataType::Bool) => (reduction, DataType::U8),
            _ => (reduction, data_type),
        };
        with_number!(data_type, T => with_reduction!(reduction, <T as Number>::Sum, (_, combine) => {
            self.apply::<T>(part, |x, y| T::narrow(combine(x.widen(), y.widen())));
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;
    use crate::layout::tests::places;
    use crate::testing::{Aligned, pools, whole};

    #[test]
    fn gathers_and_scatters_match_a_loop() {
        let (mut rng, pools) = (fastrand::Rng::with_seed(5), pools());
        for _ in 0..100 {
            let data_type = [DataType::F32, DataType::F64, DataType::I32][rng.usize(..3)];
            let index_type = [DataType::I8, DataType::I32, DataType::I64][rng.usize(..3)];
            let [batch, rows, count] = [rng.usize(..4), rng.usize(1..20), rng.usize(..200)];
            let inner = [0, 1, 3, 400][rng.usize(..4)];
            let shape = [if rng.bool() { batch } else { 1 }, count, if rng.bool() { inner } else { 1 }];
            let table = Indexing { data_type, table: [batch, rows, inner], index_type, indices: shape, wrap: true };
            let named: Vec<_> =
                (0..shape.iter().product()).map(|_| rng.isize(-(rows as isize)..rows as isize)).collect();
            let indices = Aligned::of(index_type, &named.iter().map(|&index| index as f64).collect::<Vec<_>>());
            let positions = places(&Layout::contiguous(&shape).broadcast(&[batch, count, inner]));
            let place = |(element, &position): (usize, &usize)| {
                let row = named[position].rem_euclid(rows as isize) as usize;
                (element / (count * inner) * rows + row) * inner + element % inner
            };
            let places: Vec<_> = positions.iter().enumerate().map(place).collect();
            let (values, updates) = (whole(&mut rng, batch * rows * inner), whole(&mut rng, places.len()));
            let (reduction, combine): (_, fn(f64, f64) -> f64) = match rng.u8(..3) {
                0 => (None, |_, update| update),
                1 => (Some(Reduction::Min), f64::min),
                _ => (Some(Reduction::Sum), |a, b| a + b),
            };
            let gathered: Vec<_> = places.iter().map(|&place| values[place]).collect();
            let mut scattered = values.clone();
            places
                .iter()
                .zip(&updates)
                .for_each(|(&place, &update)| scattered[place] = combine(scattered[place], update));
            let [updates, gathered, scattered] = [updates, gathered, scattered].map(|x| Aligned::of(data_type, &x));
            for pool in &pools[..2] {
                let (mut bytes, mut result) = (Aligned::of(data_type, &values), Aligned::dirty(gathered.len()));
                table.gather(pool, &bytes, &indices, &mut result).unwrap();
                table.scatter(pool, reduction, &mut bytes, &indices, &updates).unwrap();
                assert!(*result == *gathered && *bytes == *scattered, "{table:?} {reduction:?}");
            }
        }
    }

    #[test]
    fn an_index_out_of_range_is_an_error_and_changes_nothing() {
        let pool = &pools()[0];
        for (wrap, index) in [(true, 3), (true, -4), (false, -1)] {
            let table = Indexing {
                data_type: DataType::U8,
                table: [1, 3, 1],
                index_type: DataType::I64,
                indices: [1, 2, 1],
                wrap,
            };
            let (indices, mut bytes) = (Aligned::of(DataType::I64, &[0.0, index as f64]), [1, 2, 3]);
            let error = Err(OutOfRange { index, rows: 3 });
            assert_eq!(table.gather(pool, &bytes, &indices, &mut [0; 2]), error);
            assert_eq!(table.scatter(pool, None, &mut bytes, &indices, &[7, 7]), error);
            assert_eq!(bytes, [1, 2, 3]);
        }
    }
}
