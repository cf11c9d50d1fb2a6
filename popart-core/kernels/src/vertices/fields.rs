//! Lending a batch's fields as slices.

use std::marker::PhantomData;
use std::slice;

use bytemuck::{CheckedBitPattern, NoUninit};

use super::blocks::Blocks;
use super::tables::{Batch, Field, ROW_BYTES, Rows};
use crate::memory::Region;

/// The fields of a batch, each of which is lent once, in order.
///
/// A method panics if the next field wasn't planned in the form that it asks for, or doesn't hold `T`s.
pub struct Fields<'a> {
    fields: slice::Iter<'a, Field>,
    rows: &'a [Rows],
    starts: &'a [*mut u8],
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Fields<'a> {
    /// # Safety
    /// The blocks must hold all of the batch's pieces, and nothing else may use those that it writes.
    #[inline]
    pub(super) unsafe fn new(batch: &Batch<'a>, blocks: &'a Blocks<'_>) -> Self {
        Self { fields: batch.fields.iter(), rows: batch.rows, starts: blocks.starts(), borrow: PhantomData }
    }

    /// The next field, to read.
    #[inline(always)]
    pub fn vector<T: CheckedBitPattern>(&mut self) -> &'a [T] {
        let (_, bytes) = self.next(false, false);
        // SAFETY: no other field writes these bytes.
        elements(unsafe { &*bytes })
    }

    /// The next field, to write.
    #[inline(always)]
    pub fn vector_mut<T: CheckedBitPattern + NoUninit>(&mut self) -> &'a mut [T] {
        let (_, bytes) = self.next(false, true);
        // SAFETY: the field is planned to be written, so no other has these bytes, and it is lent once.
        elements_mut(unsafe { &mut *bytes })
    }

    /// The rows of the next field, to read.
    #[inline(always)]
    pub fn rows<T: CheckedBitPattern>(&mut self) -> &'a [&'a [T]] {
        // SAFETY: as for `vector`.
        self.table(false, |row| elements(unsafe { &*row }))
    }

    /// The rows of the next field, to write.
    #[inline(always)]
    pub fn rows_mut<T: CheckedBitPattern + NoUninit>(&mut self) -> &'a mut [&'a mut [T]] {
        // SAFETY: as for `vector_mut`.
        self.table(true, |row| elements_mut(unsafe { &mut *row }))
    }

    /// Lists a reference to each row of the next field, in the scratch space that is planned for that.
    #[inline(always)]
    fn table<R>(&mut self, writes: bool, lend: impl Fn(*mut [u8]) -> R) -> &'a mut [R] {
        const { assert!(size_of::<R>() == ROW_BYTES) };
        let (field, space) = self.next(true, writes);
        let mut runs = field.runs(self.rows).iter();
        let (table, count, mut filled) = (space.cast::<R>(), space.len() / ROW_BYTES, 0);
        if count == 0 {
            return &mut [];
        }
        assert!(table.is_aligned(), "the scratch space is misaligned");
        while filled < count {
            for row in runs.next().expect("each row is planned").each() {
                // SAFETY: the planner left space for as many references as the field's runs have rows.
                unsafe { table.add(filled).write(lend(self.locate(row))) };
                filled += 1;
            }
        }
        // SAFETY: all have been written, and no other field has this space.
        unsafe { slice::from_raw_parts_mut(table, count) }
    }

    #[inline(always)]
    fn next(&mut self, is_ragged: bool, writes: bool) -> (&'a Field, *mut [u8]) {
        let field = self.fields.next().expect("each field is planned");
        assert!(field.is_ragged == is_ragged && (field.is_written || !writes), "a field isn't used as planned");
        (field, self.locate(field.region()))
    }

    #[inline(always)]
    fn locate(&self, region: Region) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.starts[region.block].wrapping_add(region.start), region.length)
    }
}

#[inline(always)]
fn elements<T: CheckedBitPattern>(bytes: &[u8]) -> &[T] {
    // SAFETY: the bytes are that many valid elements.
    count::<T>(bytes).map_or(&[], |count| unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), count) })
}

#[inline(always)]
fn elements_mut<T: CheckedBitPattern + NoUninit>(bytes: &mut [u8]) -> &mut [T] {
    // SAFETY: as above, and any element that is written is valid bytes.
    count::<T>(bytes).map_or(&mut [], |count| unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), count) })
}

/// How many elements the bytes are, unless there are none, which needn't be aligned. Panics unless all are valid.
#[inline(always)]
fn count<T: CheckedBitPattern>(bytes: &[u8]) -> Option<usize> {
    // Unlike bytemuck's own check of `bool`s, this doesn't stop early, and so is vectorised.
    let are_valid = |all: &&[T::Bits]| all.iter().fold(true, |so_far, bits| so_far & T::is_valid_bit_pattern(bits));
    let checked = || bytemuck::try_cast_slice(bytes).ok().filter(are_valid).expect("a field doesn't hold its type");
    (!bytes.is_empty()).then(checked).map(<[_]>::len)
}
