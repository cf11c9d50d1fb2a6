//! The order of the examples in each epoch.
//!
//! A run that resumes relies on the order that its seed gave before, so this must never change, and uses no other crate.

use std::sync::Mutex;

/// A permutation for each epoch, which depends only on the seed, the epoch and the number of examples.
#[derive(Debug)]
pub(super) struct Shuffle {
    seed: u64,
    examples: usize,
    /// The epoch that was asked for last, and its order.
    latest: Mutex<Option<(u64, Vec<usize>)>>,
}

impl Shuffle {
    pub(super) fn new(seed: u64, examples: usize) -> Self {
        Self { seed, examples, latest: Mutex::default() }
    }

    /// The examples at some places in an epoch's order.
    pub(super) fn examples(&self, epoch: u64, places: std::ops::Range<usize>) -> Vec<usize> {
        let mut latest = self.latest.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        latest.take_if(|(other, _)| *other != epoch);
        latest.get_or_insert_with(|| (epoch, self.order(epoch))).1[places].to_vec()
    }

    /// Fisher and Yates's shuffle.
    fn order(&self, epoch: u64) -> Vec<usize> {
        let key = split_mix(split_mix(self.seed, 0), epoch);
        let mut order = Vec::from_iter(0..self.examples);
        for place in 1..self.examples {
            let other = (u128::from(split_mix(key, place as u64)) * (place as u128 + 1)) >> 64;
            order.swap(place, other as usize);
        }
        order
    }
}

/// Number `index` of the SplitMix64 generator that starts at `seed`.
fn split_mix(seed: u64, index: u64) -> u64 {
    let x = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
