//! Sparse memory: small pages straight from the system, which cost nothing until they are written.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};

/// The bits of an entry in Linux's page map that say that a page is in memory, or in swap.
const PRESENT_OR_SWAPPED: u64 = 3 << 62;
/// How many entries are read at a time.
const ENTRIES: usize = 2048;

/// An anonymous mapping. The allocator's zeros won't do, since it clears memory that it has used before.
#[derive(Debug)]
pub struct Pages(NonNull<[u8]>);

// SAFETY: it owns its bytes, as a `Box` does.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// `length` zeros, unless the system refuses.
    pub fn zeroed(length: usize) -> Option<Self> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: a new mapping at an address of the system's choice disturbs nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, access, kind, -1, 0) };
        let start = NonNull::new(start).filter(|start| start.as_ptr() != libc::MAP_FAILED)?;
        #[cfg(target_os = "linux")]
        // SAFETY: these pages are the mapping's, and the advice changes no byte.
        unsafe {
            libc::madvise(start.as_ptr(), length, libc::MADV_NOHUGEPAGE)
        };
        Some(Self(NonNull::slice_from_raw_parts(start.cast(), length)))
    }

    /// A copy of `bytes`, in which pages of zeros stay unwritten.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        Self::of_pages(bytes, |_| true)
    }

    /// As [`Self::of`], but pages that were never written aren't even read, where the system tells which those are.
    pub fn copy(&self) -> Option<Self> {
        let (map, first) = (PageMap::open(), self.bytes().as_ptr().addr() / page_size());
        let mut entries = None;
        Self::of_pages(self.bytes(), |page| {
            if page % ENTRIES == 0 {
                entries = map.as_ref().and_then(|map| map.read::<ENTRIES>(first + page));
            }
            entries.as_ref().is_none_or(|entries| entries[page % ENTRIES] & PRESENT_OR_SWAPPED != 0)
        })
    }

    /// Copies those pages that `may_hold` anything, and that do. It is asked of each in turn.
    fn of_pages(bytes: &[u8], mut may_hold: impl FnMut(usize) -> bool) -> Option<Self> {
        let (mut copy, size) = (Self::zeroed(bytes.len())?, page_size());
        for (page, (from, to)) in bytes.chunks(size).zip(copy.bytes_mut().chunks_mut(size)).enumerate() {
            if may_hold(page) && from.iter().fold(0, |bits, byte| bits | byte) != 0 {
                to.copy_from_slice(from);
            }
        }
        Some(copy)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: these bytes are owned and initialised.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: these bytes are owned and initialised.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it any more.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// What Linux knows of each of this process's pages. `mincore` won't do, since it can't tell a swapped page from none.
struct PageMap(File);

impl PageMap {
    fn open() -> Option<Self> {
        let map = Self(File::open("/proc/self/pagemap").ok()?);
        // A sandbox may make its entries up. A true map has the page of the stack that is in use.
        let [entry] = map.read(ptr::from_ref(&map).addr() / page_size())?;
        (entry & PRESENT_OR_SWAPPED != 0).then_some(map)
    }

    fn read<const N: usize>(&self, first_page: usize) -> Option<[u64; N]> {
        let mut entries = [0; N];
        let position = (first_page * size_of::<u64>()) as u64;
        self.0.read_exact_at(bytemuck::cast_slice_mut(&mut entries), position).ok().map(|()| entries)
    }
}

fn page_size() -> usize {
    // SAFETY: it only reads a setting, and one that every system has.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_has_every_byte_and_touches_only_the_pages_that_hold_any() {
        let length = 3 * ENTRIES * page_size() + 5;
        let (mut pages, mut expected) = (Pages::zeroed(length).unwrap(), vec![0; length]);
        for place in [0, ENTRIES * page_size() - 1, ENTRIES * page_size(), length - 1] {
            (pages.bytes_mut()[place], expected[place]) = (7, 7);
        }
        let (copy, sparse) = (pages.copy().unwrap(), Pages::of(&expected).unwrap());
        for (map, pages) in PageMap::open().iter().flat_map(|map| [(map, &pages), (map, &copy), (map, &sparse)]) {
            let entries = map.read::<{ 3 * ENTRIES + 1 }>(pages.bytes().as_ptr().addr() / page_size()).unwrap();
            assert_eq!(entries.iter().filter(|&entry| entry & PRESENT_OR_SWAPPED != 0).count(), 4);
        }
        assert!(copy.bytes() == expected && sparse.bytes() == expected);
    }
}
