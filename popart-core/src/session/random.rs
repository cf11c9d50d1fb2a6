//! Which stream of random numbers a session draws from.

use std::sync::atomic::{AtomicU64, Ordering};

/// A session's seed, and how many forks have had a seed from it.
pub(super) struct Stream {
    seed: u64,
    forks: AtomicU64,
}

impl Stream {
    pub fn new(seed: u64) -> Self {
        Self { seed, forks: AtomicU64::new(0) }
    }

    /// The next output of SplitMix64 (Steele, Lea and Flood), so that neither forks nor their forks meet.
    pub fn seed_for_fork(&self) -> u64 {
        let number = self.forks.fetch_add(1, Ordering::Relaxed) + 1;
        let mixed = self.seed.wrapping_add(number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }
}
