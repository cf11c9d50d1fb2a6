//! Memory that an op works in.

use std::panic::RefUnwindSafe;
use std::sync::Mutex;

use crate::types::{Element, lock};

/// Each part starts a cache line, so that threads share none.
const ALIGNMENT: usize = 64;

/// The memory that [`Compute::compute`](super::Compute::compute) needs besides its operands.
///
/// It is planned with the program's other memory, so that a run allocates none of it and `memory_budget` counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Scratch {
    /// In bytes, as the other is.
    pub(super) shared: Option<usize>,
    pub(super) per_thread: Option<usize>,
}

impl Scratch {
    /// None.
    pub fn new() -> Self {
        Self::default()
    }

    /// With this many elements for the whole op, which [`Threads::scratch`](super::Threads::scratch) gives.
    pub fn shared<T: Element>(self, elements: usize) -> Self {
        Self { shared: Some(elements.saturating_mul(size_of::<T>())), ..self }
    }

    /// With this many elements for each thread, which
    /// [`Threads::for_each_with_scratch`](super::Threads::for_each_with_scratch) gives.
    pub fn per_thread<T: Element>(self, elements: usize) -> Self {
        Self { per_thread: Some(elements.saturating_mul(size_of::<T>())), ..self }
    }

    /// The distance between two threads' parts.
    pub(super) fn stride(self) -> usize {
        padded(self.per_thread)
    }

    pub(super) fn bytes(self, threads: usize) -> usize {
        padded(self.shared).saturating_add(self.stride().saturating_mul(threads))
    }
}

fn padded(bytes: Option<usize>) -> usize {
    bytes.unwrap_or(0).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// One run's scratch memory. Behind a `dyn`, it leaves an operand covariant in its lifetime.
pub(super) trait Lender: Sync + RefUnwindSafe {
    /// The shared part, the first time.
    #[allow(clippy::mut_from_ref, reason = "it is given once")]
    fn take_shared(&self) -> Option<&mut [u8]>;

    /// All threads' parts, the first time.
    #[allow(clippy::mut_from_ref, reason = "they are given once")]
    fn take_parts(&self) -> &mut [u8];

    /// Calls `work` with all threads' parts, unless they are lent already.
    fn lend_parts(&self, work: &mut dyn FnMut(&mut [u8]));
}

#[derive(Default)]
pub(super) struct Space<'a> {
    shared: Mutex<Option<&'a mut [u8]>>,
    parts: Mutex<&'a mut [u8]>,
}

impl<'a> Space<'a> {
    pub fn new(bytes: &'a mut [u8], scratch: Scratch) -> Self {
        let (shared, parts) = bytes.split_at_mut(padded(scratch.shared));
        Self { shared: Mutex::new(Some(&mut shared[..scratch.shared.unwrap_or(0)])), parts: Mutex::new(parts) }
    }
}

impl Lender for Space<'_> {
    fn take_shared(&self) -> Option<&mut [u8]> {
        lock(&self.shared).take()
    }

    fn take_parts(&self) -> &mut [u8] {
        std::mem::take(&mut *lock(&self.parts))
    }

    fn lend_parts(&self, work: &mut dyn FnMut(&mut [u8])) {
        if let Ok(mut parts) = self.parts.try_lock() {
            work(&mut parts);
        }
    }
}
