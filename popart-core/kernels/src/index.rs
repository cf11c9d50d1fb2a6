//! Gather and scatter: reading and writing the rows of a table that indices name.

use crate::copy::{MIN_TASK_BYTES, with_size};
use crate::function::Reduction;
use crate::number::{Number, Sum, with_number, with_reduction};
use crate::scratch::{elements, elements_mut};
use crate::{DataType, ThreadPool};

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

/// Evaluates an expression with `T` naming an integer type.
macro_rules! with_integer {
    ($data_type:expr, $T:ident => $body:expr) => {
        with_number!(@ $data_type, $T, $body, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64)
    };
}

/// Index number `position` of a buffer of integers.
#[inline(always)]
pub fn index_at(index_type: DataType, indices: &[u8], position: usize) -> i128 {
    with_integer!(index_type, T => elements::<T>(indices)[position].into())
}

impl Indexing {
    /// Whether every index names a row.
    pub fn check(&self, indices: &[u8]) -> Result<(), OutOfRange> {
        let (rows, count) = (self.table[1], self.indices.iter().product());
        let stray = with_integer!(self.index_type, T => {
            elements::<T>(indices)[..count].iter().map(|&index| index.into()).find(|&index| self.row(index) >= rows)
        });
        stray.map_or(Ok(()), |index| Err(OutOfRange { index, rows }))
    }

    /// The row that an index names, which is beyond the table if there is none.
    #[inline(always)]
    fn row(&self, index: i128) -> usize {
        usize::try_from(if index < 0 && self.wrap { index + self.table[1] as i128 } else { index })
            .unwrap_or(usize::MAX)
    }

    /// The size of a slice, which is what one index names: a whole row, or one element.
    fn slice_bytes(&self) -> usize {
        self.table[2] / self.indices[2].max(1) * self.data_type.size()
    }

    /// Visits each of `items` with the number in the table of its slice. The first is for slice number `first` of those
    /// that are gathered or scattered.
    fn with_slices<I: Iterator>(&self, indices: &[u8], first: usize, items: I, mut visit: impl FnMut(I::Item, usize)) {
        let [batches, count, columns] = self.indices;
        let per_batch = count * columns;
        let (mut batch, mut position, mut column) = (first / per_batch, first % per_batch, first % columns);
        with_integer!(self.index_type, T => {
            let indices = elements::<T>(indices);
            // One table's rows are the usual case, and short ones cost less than counting does.
            if self.table[0] == 1 && columns == 1 {
                return items.zip(&indices[first..]).for_each(|(item, &index)| visit(item, self.row(index.into())));
            }
            for item in items {
                let row = self.row(indices[if batches == 1 { position } else { batch * per_batch + position }].into());
                visit(item, (batch * self.table[1] + row) * columns + column);
                column = if column + 1 == columns { 0 } else { column + 1 };
                (batch, position) = if position + 1 == per_batch { (batch + 1, 0) } else { (batch, position + 1) };
            }
        })
    }

    /// Copies what each index names to `result`. Nothing is written if an index is out of range.
    pub fn gather(&self, pool: &ThreadPool, table: &[u8], indices: &[u8], result: &mut [u8]) -> Result<(), OutOfRange> {
        self.gather_by(
            pool,
            indices,
            result,
            #[inline(always)]
            |slice, to| copy_slice(&table[slice * to.len()..][..to.len()], to),
        )
    }

    /// The same for a table in another form. `copy` is given the number of each slice, and where that is to go.
    pub fn gather_by(
        &self,
        pool: &ThreadPool,
        indices: &[u8],
        result: &mut [u8],
        copy: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<(), OutOfRange> {
        self.check(indices)?;
        let bytes = self.slice_bytes();
        let group = MIN_TASK_BYTES.div_ceil(bytes + 32);
        pool.chunks(result, group * bytes, |task, part| {
            self.with_slices(
                indices,
                task * group,
                part.chunks_exact_mut(bytes),
                #[inline(always)]
                |to, slice| copy(slice, to),
            );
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
        self.check(indices)?;
        if updates.is_empty() {
            return Ok(());
        }
        // Each task reads every index and keeps to its own part of the table, so sharing pays only for long slices.
        let bytes = self.slice_bytes();
        let tasks = if bytes >= 128 { pool.threads().min(updates.len().div_ceil(MIN_TASK_BYTES)) } else { 1 };
        let group = (table.len() / bytes).div_ceil(tasks);
        pool.chunks(table, group * bytes, |task, part| {
            self.with_slices(indices, 0, updates.chunks_exact(bytes), |update, slice| {
                let slice = slice.wrapping_sub(task * group);
                if slice < group {
                    combine_slice(reduction, self.data_type, update, &mut part[slice * bytes..][..bytes]);
                }
            });
        });
        Ok(())
    }
}

/// `copy_from_slice`, without a call for a single element.
#[inline(always)]
fn copy_slice(from: &[u8], to: &mut [u8]) {
    match to.len() {
        size @ (1 | 2 | 4 | 8) => with_size!(size, T => to[..size_of::<T>()].copy_from_slice(&from[..size_of::<T>()])),
        _ => to.copy_from_slice(from),
    }
}

fn combine_slice(reduction: Option<Reduction>, data_type: DataType, update: &[u8], row: &mut [u8]) {
    let (reduction, data_type) = match (reduction, data_type) {
        (None, _) => return copy_slice(update, row),
        (Some(Reduction::Sum | Reduction::Max), DataType::Bool) => (Reduction::Max, DataType::U8),
        (Some(reduction), DataType::Bool) => (reduction, DataType::U8),
        (Some(reduction), _) => (reduction, data_type),
    };
    with_number!(data_type, T => {
        let pairs = elements_mut::<T>(row).iter_mut().zip(elements::<T>(update));
        if reduction == Reduction::Sum && data_type == DataType::F32 {
            return pairs.for_each(|(x, y)| *x = T::narrow(x.widen().plus(y.widen())));
        }
        // Other combinations are rare, so they share one loop for each type.
        type Wide = <T as Number>::Sum;
        let combine = with_reduction!(reduction, Wide, (_, combine) => combine as fn(Wide, Wide) -> Wide);
        pairs.for_each(|(x, y)| *x = T::narrow(combine(x.widen(), y.widen())));
    });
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
            let [batch, rows, count] = [rng.usize(..3), rng.usize(1..20), rng.usize(..90)];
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
