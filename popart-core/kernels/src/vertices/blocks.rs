//! A task's operands, as threads share them.

use std::marker::PhantomData;
use std::{ptr, slice};

use smallvec::SmallVec;

use super::tables::{SCRATCH, Staging, Tables};
use crate::memory::Region;

/// Where a worker's scratch space, each read and each write start.
pub struct Blocks<'a> {
    starts: SmallVec<[*mut u8; 16]>,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the pointers are followed only in `unsafe` methods, whose callers keep threads apart.
unsafe impl Sync for Blocks<'_> {}

impl<'a> Blocks<'a> {
    /// Panics unless the operands are those that the tables are for.
    #[inline]
    pub fn new(reads: &'a [&[u8]], writes: &'a mut [&mut [u8]], tables: &Tables) -> Self {
        assert_eq!(reads.len(), tables.reads, "the reads aren't those that were planned");
        let reads = reads.iter().map(|bytes| (bytes.as_ptr().cast_mut(), bytes.len()));
        let mut operands = reads.chain(writes.iter_mut().map(|bytes| (bytes.as_mut_ptr(), bytes.len())));
        let mut starts = SmallVec::new();
        starts.push(ptr::null_mut());
        for &extent in &tables.extents {
            let (start, length) = operands.next().expect("a field has no operand");
            assert!(extent <= length, "a field leaves its operand");
            starts.push(start);
        }
        Self { starts, borrow: PhantomData }
    }

    /// The same operands, with one worker's scratch space.
    #[inline]
    pub fn with_scratch<'b>(&'b self, scratch: &'b mut [u8]) -> Blocks<'b> {
        let mut starts = SmallVec::from_slice(&self.starts);
        starts[SCRATCH] = scratch.as_mut_ptr();
        Blocks { starts, borrow: PhantomData }
    }

    /// The first byte of each block.
    #[inline]
    pub fn starts(&self) -> &[*mut u8] {
        &self.starts
    }

    /// # Safety
    /// The region must be in its block, and nothing may write it while the result lives.
    #[inline]
    pub unsafe fn slice(&self, region: Region) -> &[u8] {
        // SAFETY: the caller has seen to both.
        unsafe { slice::from_raw_parts(self.starts[region.block].add(region.start), region.length) }
    }

    /// # Safety
    /// The region must be in a block that can be written, and nothing else may use it while the result lives.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice_mut(&self, region: Region) -> &mut [u8] {
        // SAFETY: the caller has seen to both.
        unsafe { slice::from_raw_parts_mut(self.starts[region.block].add(region.start), region.length) }
    }

    /// Copies rows into scratch space.
    ///
    /// # Safety
    /// As for [`slice`](Self::slice) of the rows, and [`slice_mut`](Self::slice_mut) of their copies.
    pub unsafe fn gather(&self, staging: &Staging) {
        // SAFETY: the caller has seen to both.
        staging.each().for_each(|(row, copy)| unsafe { self.slice_mut(copy).copy_from_slice(self.slice(row)) });
    }

    /// Copies rows back.
    ///
    /// # Safety
    /// As for [`slice_mut`](Self::slice_mut) of the rows, and [`slice`](Self::slice) of their copies.
    pub unsafe fn scatter(&self, staging: &Staging) {
        // SAFETY: the caller has seen to both.
        staging.each().for_each(|(row, copy)| unsafe { self.slice_mut(row).copy_from_slice(self.slice(copy)) });
    }
}
