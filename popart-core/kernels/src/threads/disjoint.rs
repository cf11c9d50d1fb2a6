//! A slice that several tasks write to.

use std::marker::PhantomData;

/// A mutable slice that lends parts of itself to tasks, which promise that the parts don't overlap.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands each element to one thread at a time, which is sending it.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), length: data.len(), borrow: PhantomData }
    }

    /// The first element, for parts that aren't slices.
    pub fn start(&self) -> *mut T {
        self.start
    }

    /// The `length` elements from `start`. Panics if they are out of bounds.
    ///
    /// # Safety
    /// Nothing else may use these elements while the result lives.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice(&self, start: usize, length: usize) -> &mut [T] {
        assert!(start <= self.length && length <= self.length - start, "a task's part is out of bounds");
        // SAFETY: the range is in bounds, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}
