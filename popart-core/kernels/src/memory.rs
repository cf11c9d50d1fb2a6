//! The arena: aligned blocks of bytes, and the lending of their regions to kernels.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;
use smallvec::SmallVec;

#[cfg(unix)]
use crate::pages::Pages;
use crate::scratch::CACHE_LINE;

/// A huge page takes one page fault to map, and one entry in the TLB.
const HUGE_PAGE: usize = 2 << 20;
/// Fewer bytes than this aren't worth a mapping of their own.
#[cfg(unix)]
const MIN_SPARSE: usize = 64 << 10;

/// Bytes that start on a cache line, and lie in huge pages where they fill those, unless they are [sparse](Self::sparse).
#[derive(Debug, Default)]
pub struct Bytes {
    storage: Vec<u8>,
    start: usize,
    /// Where they are instead, if they are sparse.
    #[cfg(unix)]
    pages: Option<Pages>,
}

impl Bytes {
    /// `length` zeros, or `None` if they can't be allocated. Pages aren't touched until they are used.
    pub fn zeroed(length: usize) -> Option<Self> {
        Self::aligned(length, |length| bytemuck::try_zeroed_vec(length).ok().map(in_huge_pages))
    }

    /// As [`Self::zeroed`], but they hold [anything at all](uncleared).
    pub fn uncleared(length: usize) -> Option<Self> {
        Self::aligned(length, uncleared)
    }

    fn aligned(length: usize, allocate: fn(usize) -> Option<Vec<u8>>) -> Option<Self> {
        // Allocating more than is needed leaves space to align the start.
        let alignment = if length < HUGE_PAGE { CACHE_LINE } else { HUGE_PAGE };
        let mut storage = allocate(length.checked_add(alignment)?)?;
        let start = storage.as_ptr().addr().wrapping_neg() % alignment;
        storage.truncate(start + length);
        Some(Self {
            storage,
            start,
            #[cfg(unix)]
            pages: None,
        })
    }

    /// As [`Self::zeroed`], for bytes of which few may ever be written. Only the small pages that are written take memory,
    /// or take time to copy.
    pub fn sparse(length: usize) -> Option<Self> {
        #[cfg(unix)]
        if length >= MIN_SPARSE {
            return Pages::zeroed(length).map(Self::in_pages);
        }
        Self::zeroed(length)
    }

    /// Whether they are [sparse](Self::sparse).
    pub fn is_sparse(&self) -> bool {
        self.storage.len() < self.len()
    }

    /// A [sparse](Self::sparse) copy.
    pub fn to_sparse(&self) -> Option<Self> {
        #[cfg(unix)]
        if self.len() >= MIN_SPARSE {
            return self.pages.as_ref().map_or_else(|| Pages::of(self), Pages::copy).map(Self::in_pages);
        }
        let mut copy = Self::zeroed(self.len())?;
        copy.copy_from_slice(self);
        Some(copy)
    }

    #[cfg(unix)]
    fn in_pages(pages: Pages) -> Self {
        Self { pages: Some(pages), ..Self::default() }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        #[cfg(unix)]
        if let Some(pages) = &self.pages {
            return pages.bytes();
        }
        &self.storage[self.start..]
    }
}

impl DerefMut for Bytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        #[cfg(unix)]
        if let Some(pages) = &mut self.pages {
            return pages.bytes_mut();
        }
        &mut self.storage[self.start..]
    }
}

/// `length` elements that hold anything at all, for a kernel to fill, or `None` if they can't be allocated.
///
/// Zeroing them first would take one thread about as long as a simple kernel takes on all.
pub fn uncleared<T: Pod>(length: usize) -> Option<Vec<T>> {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    {
        let mut elements = Vec::<T>::new();
        elements.try_reserve_exact(length).ok()?;
        // SAFETY: the space is there, and any bits are a `T`. As far as the compiler can tell, the assembly writes them.
        unsafe {
            std::arch::asm!("/* {} */", in(reg) elements.as_mut_ptr(), options(nostack, preserves_flags));
            elements.set_len(length);
        }
        Some(in_huge_pages(elements))
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    bytemuck::try_zeroed_vec(length).ok().map(in_huge_pages)
}

/// Asks for huge pages where the elements fill them.
#[allow(unused_mut)]
fn in_huge_pages<T: Pod>(mut elements: Vec<T>) -> Vec<T> {
    #[cfg(target_os = "linux")]
    {
        let start = elements.as_mut_ptr().cast::<u8>();
        let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
        if let pages @ 1.. = size_of_val(&elements[..]).saturating_sub(skipped) / HUGE_PAGE {
            // SAFETY: these pages are the vector's own, and the advice changes no byte. A refusal only costs speed.
            unsafe { libc::madvise(start.add(skipped).cast(), pages * HUGE_PAGE, libc::MADV_HUGEPAGE) };
        }
    }
    elements
}

/// Has the allocator keep blocks of these sizes when they are freed, so that the next call needn't fault their pages in again.
///
/// glibc returns the top of its heap to the system once that is twice the largest block that it has seen freed. So one block
/// as large as all of them is freed here, untouched.
pub fn expect_to_allocate(sizes: impl Iterator<Item = usize>) {
    /// glibc takes no notice of larger ones.
    const LARGEST: usize = 31 << 20;
    static EXPECTED: AtomicUsize = AtomicUsize::new(64 << 10);
    let bytes = sizes.fold(0, usize::saturating_add).saturating_mul(2).min(LARGEST);
    if bytes > EXPECTED.load(Relaxed) {
        EXPECTED.store(bytes, Relaxed);
        _ = std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes);
    }
}

/// A range of bytes in one of a [`Memory`]'s blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Region {
    /// The block's number.
    pub block: usize,
    /// The first byte.
    pub start: usize,
    /// How many bytes there are.
    pub length: usize,
}

impl Region {
    fn overlaps(&self, other: &Self) -> bool {
        let end = |region: &Self| region.start.saturating_add(region.length);
        self.block == other.block && self.start.max(other.start) < end(self).min(end(other))
    }
}

/// The regions that one kernel uses, checked once so that they can be lent many times.
#[derive(Clone, Debug)]
pub struct Access {
    reads: SmallVec<[Region; 4]>,
    shared: SmallVec<[Option<usize>; 4]>,
    /// The scratch space comes last.
    writes: SmallVec<[Region; 3]>,
}

impl Access {
    /// Panics if a region that is written overlaps another, unless that is a read of the very same region.
    pub fn new(
        reads: impl IntoIterator<Item = Region>,
        writes: impl IntoIterator<Item = Region>,
        scratch: Region,
    ) -> Self {
        let (reads, mut writes) = (SmallVec::<[_; 4]>::from_iter(reads), SmallVec::<[_; 3]>::from_iter(writes));
        let shared: SmallVec<[_; 4]> =
            reads.iter().map(|read| writes.iter().position(|write| write == read && read.length > 0)).collect();
        writes.push(scratch);
        for (index, write) in writes.iter().enumerate() {
            let lent = reads.iter().zip(&shared).filter(|(_, shared)| shared.is_none()).map(|(read, _)| read);
            assert!(!lent.chain(&writes[..index]).any(|other| other.overlaps(write)), "operands overlap");
        }
        Self { reads, shared, writes }
    }

    /// Whether it is what [`Self::new`] makes of these.
    pub fn is(
        &self,
        reads: impl Iterator<Item = Region>,
        writes: impl Iterator<Item = Region>,
        scratch: Region,
    ) -> bool {
        reads.eq(self.reads.iter().copied()) && writes.chain([scratch]).eq(self.writes.iter().copied())
    }
}

/// What a kernel is lent. Each slice is aligned for its elements, unless it is empty.
#[derive(Debug)]
pub struct Operands<'a, 'b> {
    /// What it reads. One that is `shared` is empty.
    pub reads: &'a [&'b [u8]],
    /// For each read, the write that holds its bytes, if the kernel runs in place.
    pub shared: &'a [Option<usize>],
    /// What it writes, which holds anything at all beforehand unless it is shared.
    pub writes: &'a mut [&'b mut [u8]],
    /// Space for its own use, which starts on a cache line and holds anything at all.
    pub scratch: &'a mut [u8],
}

/// The lists behind a [`Memory`], kept from run to run so that a run allocates nothing.
#[derive(Debug, Default)]
pub struct MemoryTable {
    blocks: Vec<Buffer>,
    reads: Vec<*const [u8]>,
    writes: Vec<*mut [u8]>,
}

// SAFETY: the pointers are followed only through a `Memory`, which borrows both the table and what they point to.
unsafe impl Send for MemoryTable {}
// SAFETY: as above, and a shared reference gives access to nothing.
unsafe impl Sync for MemoryTable {}

#[derive(Clone, Copy, Debug)]
struct Buffer {
    start: *mut u8,
    length: usize,
    is_writable: bool,
}

impl MemoryTable {
    /// A memory of `blocks` blocks, all empty.
    pub fn open<'a>(&'a mut self, blocks: usize) -> Memory<'a> {
        self.blocks.clear();
        self.blocks.resize(blocks, Buffer { start: NonNull::dangling().as_ptr(), length: 0, is_writable: true });
        Memory { table: self, blocks: PhantomData }
    }
}

/// Numbered blocks of borrowed bytes.
#[derive(Debug)]
pub struct Memory<'a> {
    table: &'a mut MemoryTable,
    blocks: PhantomData<fn(&'a ()) -> &'a mut [u8]>,
}

impl<'a> Memory<'a> {
    /// Makes `bytes` a block that can only be read.
    #[inline]
    pub fn lend(&mut self, block: usize, bytes: &'a [u8]) {
        self.table.blocks[block] = Buffer { start: bytes.as_ptr().cast_mut(), length: bytes.len(), is_writable: false };
    }

    /// Makes `bytes` a block that can be written too.
    #[inline]
    pub fn lend_mut(&mut self, block: usize, bytes: &'a mut [u8]) {
        self.table.blocks[block] = Buffer { start: bytes.as_mut_ptr(), length: bytes.len(), is_writable: true };
    }

    /// The bytes of a region. Panics if it leaves its block.
    pub fn read(&self, region: Region) -> &[u8] {
        // SAFETY: the region lies in a borrowed block, and nothing is lent for writing while `self` is shared.
        unsafe { &*locate(&self.table.blocks, region, false) }
    }

    /// Calls `work` with the regions of `access`. Panics if one leaves its block, or writes one that is read-only.
    pub fn with<R>(&mut self, access: &Access, work: impl FnOnce(Operands<'_, '_>) -> R) -> R {
        let MemoryTable { blocks, reads, writes } = &mut *self.table;
        reads.clear();
        for (&region, shared) in access.reads.iter().zip(&access.shared) {
            let length = if shared.is_some() { 0 } else { region.length };
            reads.push(locate(blocks, Region { length, ..region }, false));
        }
        writes.clear();
        writes.extend(access.writes.iter().map(|&region| locate(blocks, region, true)));
        // SAFETY: pointers and references to slices have one layout. Each lies in a block that is borrowed for longer
        // than this call, writable blocks are exclusive, and `Access::new` made sure that no write overlaps another
        // slice.
        let (reads, writes) = unsafe {
            (
                &*(ptr::from_ref(reads.as_slice()) as *const [&[u8]]),
                &mut *(ptr::from_mut(writes.as_mut_slice()) as *mut [&mut [u8]]),
            )
        };
        let (scratch, writes) = writes.split_last_mut().expect("an access has scratch space");
        work(Operands { reads, shared: &access.shared, writes, scratch })
    }
}

#[inline]
fn locate(blocks: &[Buffer], region: Region, for_writing: bool) -> *mut [u8] {
    let block = blocks[region.block];
    assert!(region.start <= block.length && region.length <= block.length - region.start, "a region leaves its block");
    assert!(block.is_writable || !for_writing, "a read-only block is written");
    ptr::slice_from_raw_parts_mut(block.start.wrapping_add(region.start), region.length)
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn region(block: usize, start: usize, length: usize) -> Region {
        Region { block, start, length }
    }

    #[test]
    fn a_read_of_what_is_written_is_shared() {
        let (mut table, mut arena) = (MemoryTable::default(), [1, 2, 3, 4]);
        let mut memory = table.open(2);
        memory.lend_mut(0, &mut arena);
        let access = Access::new(vec![region(0, 0, 2), region(0, 2, 2)], vec![region(0, 2, 2)], region(1, 0, 0));
        memory.with(&access, |operands| {
            assert_eq!(operands.reads, [&[1, 2][..], &[]]);
            assert_eq!(operands.shared, [None, Some(0)]);
            operands.writes[0][1] += operands.reads[0][1];
        });
        assert_eq!(arena, [1, 2, 3, 6]);
    }

    #[test]
    #[should_panic(expected = "operands overlap")]
    fn a_partial_overlap_is_refused() {
        Access::new(vec![region(0, 0, 3)], vec![region(0, 2, 2)], region(1, 0, 0));
    }

    #[test]
    fn bytes_are_aligned_and_too_many_are_refused() {
        assert!(Bytes::zeroed(3).is_some_and(|bytes| bytes.len() == 3 && bytes.as_ptr().addr() % CACHE_LINE == 0));
        assert!(Bytes::zeroed(1 << 60).is_none());
    }
}
