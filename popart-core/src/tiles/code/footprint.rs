//! The elements that a statement touches.

use std::collections::BTreeMap;

use rangemap::RangeSet;

use crate::tiles::view::Run;

/// Some elements of each of some variables.
pub type ElementSets = BTreeMap<usize, RangeSet<usize>>;

/// Elements that are read and that are written, by variable.
#[derive(Clone, Default)]
pub struct Footprint {
    pub reads: ElementSets,
    pub writes: ElementSets,
}

impl Footprint {
    pub fn new(reads: impl IntoIterator<Item = Run>, writes: impl IntoIterator<Item = Run>) -> Self {
        Self { reads: by_variable(reads), writes: by_variable(writes) }
    }
}

fn by_variable(runs: impl IntoIterator<Item = Run>) -> ElementSets {
    let mut sets = ElementSets::new();
    for run in runs.into_iter().filter(|run| !run.elements.is_empty()) {
        sets.entry(run.variable).or_default().insert(run.elements);
    }
    sets
}
