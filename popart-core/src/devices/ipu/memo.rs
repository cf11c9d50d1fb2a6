//! Results that outlive a compilation, since fitting a model compiles much the same program many times.

use std::hash::Hash;
use std::sync::{Mutex, PoisonError};

use rustc_hash::{FxBuildHasher, FxHashMap};

/// The results of a pure function. All are forgotten when there are `capacity` of them.
pub(super) struct Memo<K, V> {
    known: Mutex<FxHashMap<K, V>>,
    capacity: usize,
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    pub const fn new(capacity: usize) -> Self {
        Self { known: Mutex::new(FxHashMap::with_hasher(FxBuildHasher)), capacity }
    }

    /// Other threads needn't wait while `compute` runs.
    pub fn get(&self, key: K, compute: impl FnOnce(&K) -> V) -> V {
        let lock = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = lock().get(&key) {
            return value.clone();
        }
        let (value, mut known) = (compute(&key), lock());
        if known.len() >= self.capacity {
            known.clear();
        }
        known.insert(key, value.clone());
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_are_kept_until_it_is_full() {
        let (memo, mut computed) = (Memo::new(2), Vec::new());
        for key in [1, 2, 1, 2, 3, 3, 1] {
            assert_eq!(memo.get(key, |&key| -*computed.push_mut(key)), -key);
        }
        assert_eq!(computed, [1, 2, 3, 1]);
    }
}
