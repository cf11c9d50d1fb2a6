//! An LRU cache of programs by input shapes, up to a number of bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::linked::Linked;
use crate::compile::Variant;
use crate::types::TensorInfo;

type Key = (Variant, Vec<Option<TensorInfo>>);

pub(super) struct Cache {
    /// Each program with the time of its last use. Those with one key differ in the values that they relied on.
    programs: FxHashMap<Key, Vec<(u64, Arc<Linked>)>>,
    by_time: BTreeMap<u64, Arc<Linked>>,
    time: u64,
    bytes: usize,
    limit: usize,
}

impl Cache {
    pub fn new(limit: usize) -> Self {
        Self { programs: FxHashMap::default(), by_time: BTreeMap::new(), time: 0, bytes: 0, limit }
    }

    pub fn candidates(&self, variant: Variant, inputs: &[Option<TensorInfo>]) -> Vec<Arc<Linked>> {
        let found = self.programs.get(&(variant, inputs.to_vec()));
        found.into_iter().flatten().map(|(_, linked)| linked.clone()).collect()
    }

    /// Adds a program, or marks it as used.
    pub fn touch(&mut self, linked: &Arc<Linked>) {
        self.remove(linked);
        self.time += 1;
        self.bytes += linked.bytes();
        self.programs.entry(key(linked)).or_default().push((self.time, linked.clone()));
        self.by_time.insert(self.time, linked.clone());
        while self.bytes > self.limit
            && let Some((_, oldest)) = self.by_time.pop_first()
        {
            self.remove(&oldest);
        }
    }

    fn remove(&mut self, linked: &Arc<Linked>) {
        let key = key(linked);
        let Some(list) = self.programs.get_mut(&key) else { return };
        for (time, _) in list.extract_if(.., |(_, other)| Arc::ptr_eq(other, linked)) {
            self.by_time.remove(&time);
            self.bytes -= linked.bytes();
        }
        if list.is_empty() {
            self.programs.remove(&key);
        }
    }
}

fn key(linked: &Linked) -> Key {
    (linked.variant, linked.input_infos.clone())
}
