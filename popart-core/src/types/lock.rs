//! Locks that outlive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock is held while anything is half changed, so a panic elsewhere doesn't matter.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
