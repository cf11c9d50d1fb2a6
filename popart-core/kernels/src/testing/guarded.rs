//! Memory between two pages that can't be touched.

use std::cell::RefCell;
use std::ptr::NonNull;

/// A multiple of every system's page size.
const PAGE: usize = 64 << 10;

thread_local! {
    static PLACES: RefCell<fastrand::Rng> = const { RefCell::new(fastrand::Rng::with_seed(0)) };
}

pub struct Guarded {
    pub bytes: NonNull<[u8]>,
    pages: NonNull<[u8]>,
}

// SAFETY: it owns its bytes, as a `Vec` does.
unsafe impl Sync for Guarded {}

impl Guarded {
    pub fn new(length: usize) -> Self {
        let usable = length.next_multiple_of(PAGE);
        let pages = system::reserve(usable + 2 * PAGE);
        let gap = if PLACES.with_borrow_mut(|rng| rng.u8(0..4)) == 0 { 0 } else { usable - length };
        // SAFETY: both offsets are within the pages.
        let start = unsafe { pages.cast::<u8>().add(PAGE + gap) };
        Self { bytes: NonNull::slice_from_raw_parts(start, length), pages }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: the pages came from `reserve`, and nothing borrows them any more.
        unsafe { system::release(self.pages) }
    }
}

#[cfg(unix)]
mod system {
    use super::*;

    /// Zeroed pages, of which the first and the last can't be touched.
    pub fn reserve(length: usize) -> NonNull<[u8]> {
        // SAFETY: the mapping is new, and the protected range lies within it.
        unsafe {
            let start =
                libc::mmap(std::ptr::null_mut(), length, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANON, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            // QEMU refuses an empty range.
            let usable = length - 2 * PAGE;
            assert!(
                usable == 0 || libc::mprotect(start.byte_add(PAGE), usable, libc::PROT_READ | libc::PROT_WRITE) == 0
            );
            NonNull::slice_from_raw_parts(NonNull::new_unchecked(start.cast()), length)
        }
    }

    /// # Safety
    /// The pages must come from `reserve`, and nothing may use them afterwards.
    pub unsafe fn release(pages: NonNull<[u8]>) {
        // SAFETY: the caller gives up the mapping.
        unsafe { libc::munmap(pages.as_ptr().cast(), pages.len()) };
    }
}

/// Without `mmap`, the pages are ordinary ones.
#[cfg(not(unix))]
mod system {
    use std::alloc::{Layout, alloc_zeroed, dealloc};

    use super::*;

    pub fn reserve(length: usize) -> NonNull<[u8]> {
        // SAFETY: the length isn't zero.
        let start = unsafe { alloc_zeroed(Layout::from_size_align(length, PAGE).unwrap()) };
        NonNull::slice_from_raw_parts(NonNull::new(start).unwrap(), length)
    }

    /// # Safety
    /// The pages must come from `reserve`, and nothing may use them afterwards.
    pub unsafe fn release(pages: NonNull<[u8]>) {
        // SAFETY: the caller gives up the allocation, which had this layout.
        unsafe { dealloc(pages.as_ptr().cast(), Layout::from_size_align(pages.len(), PAGE).unwrap()) }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    /// Whether the system can read the byte at `address`, which it is asked to write to a pipe.
    fn is_readable(address: *const u8) -> bool {
        use std::os::fd::AsRawFd;
        let (_reader, writer) = std::io::pipe().unwrap();
        // SAFETY: a bad address makes the call fail, and nothing worse.
        unsafe { libc::write(writer.as_raw_fd(), address.cast(), 1) == 1 }
    }

    #[test]
    fn guards_stand_at_one_end_or_the_other() {
        let sides = [(); 20].map(|()| {
            let guarded = Guarded::new(13);
            let start = guarded.bytes.as_ptr().cast::<u8>();
            [-1, 0, 12, 13].map(|offset| is_readable(start.wrapping_offset(offset)))
        });
        let [before, after] = [[false, true, true, true], [true, true, true, false]];
        assert!(sides.contains(&before) && sides.contains(&after));
        assert!(sides.iter().all(|side| [before, after].contains(side)));
    }
}
