//! The integers that graph code compares things with. An export tries those sizes, since the code may branch there.

use std::cell::RefCell;
use std::collections::BTreeSet;

thread_local! {
    static NOTED: RefCell<Option<BTreeSet<u32>>> = const { RefCell::new(None) };
}

/// Is called with those of each graph function that runs.
pub fn compares_with(literals: &[u32]) {
    NOTED.with_borrow_mut(|noted| noted.iter_mut().for_each(|noted| noted.extend(literals)));
}

/// Runs graph code, and gives those of the functions that it has called too.
pub(crate) fn noting_literals<T>(body: impl FnOnce() -> T) -> (T, BTreeSet<u32>) {
    let outer = NOTED.replace(Some(BTreeSet::new()));
    (body(), NOTED.replace(outer).unwrap_or_default())
}
