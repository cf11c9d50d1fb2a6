//! An LRU cache of programs by input shapes, up to a number of bytes.
//!
//! Programs share constants, packed weights and stages. Each of those counts once, and not at all while the program in use
//! has it too. So the limit is on what dropping the other programs would free.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::linked::Linked;
use crate::compile::Variant;
use crate::types::TensorInfo;

type Key = (Variant, Vec<Option<TensorInfo>>);

pub(super) struct Cache {
    /// The times at which the programs for each key were last used, rising. They differ in the values of their guards.
    times: FxHashMap<Key, Vec<u64>>,
    programs: BTreeMap<u64, Cached>,
    time: u64,
    /// How many programs have the allocation at each address, and the size of all those together.
    holders: FxHashMap<usize, usize>,
    bytes: usize,
    limit: usize,
}

struct Cached {
    linked: Arc<Linked>,
    /// Its [allocations](Linked::allocations).
    allocations: FxHashMap<usize, usize>,
}

impl Cache {
    pub fn new(limit: usize) -> Self {
        let (times, programs, holders) = Default::default();
        Self { times, programs, time: 0, holders, bytes: 0, limit }
    }

    /// The programs for these shapes, the latest last.
    pub fn candidates(&self, variant: Variant, inputs: &[Option<TensorInfo>]) -> Vec<Arc<Linked>> {
        let times = self.times.get(&(variant, inputs.to_vec()));
        times.into_iter().flatten().map(|time| self.programs[time].linked.clone()).collect()
    }

    /// The program of a variant that was used last, for any shapes.
    pub fn latest(&self, variant: Variant) -> Option<Arc<Linked>> {
        self.programs.values().rev().map(|it| &it.linked).find(|linked| linked.variant == variant).cloned()
    }

    /// Marks a program as the one in use, and adds it if it is new.
    pub fn touch(&mut self, linked: &Arc<Linked>) {
        self.time += 1;
        let times = self.times.entry(key(linked)).or_default();
        let last_use = times.extract_if(.., |time| Arc::ptr_eq(&self.programs[time].linked, linked)).next();
        times.push(self.time);
        if let Some(cached) = last_use.and_then(|time| self.programs.remove(&time)) {
            self.programs.insert(self.time, cached);
            return;
        }
        let allocations = linked.allocations();
        for (&address, &bytes) in &allocations {
            let holders = self.holders.entry(address).or_default();
            self.bytes += if *holders == 0 { bytes } else { 0 };
            *holders += 1;
        }
        let limit = self.limit.saturating_add(allocations.values().sum());
        while self.bytes > limit
            && let Some((time, oldest)) = self.programs.pop_first()
        {
            self.forget(time, &oldest);
        }
        self.programs.insert(self.time, Cached { linked: linked.clone(), allocations });
    }

    fn forget(&mut self, time: u64, Cached { linked, allocations }: &Cached) {
        if let Entry::Occupied(mut times) = self.times.entry(key(linked)) {
            times.get_mut().retain(|other| *other != time);
            if times.get().is_empty() {
                times.remove();
            }
        }
        for (&address, &bytes) in allocations {
            if let Entry::Occupied(holders) = self.holders.entry(address).and_modify(|holders| *holders -= 1)
                && *holders.get() == 0
            {
                holders.remove();
                self.bytes -= bytes;
            }
        }
    }
}

fn key(linked: &Linked) -> Key {
    (linked.variant, linked.input_infos.clone())
}
