//! The elements that a statement touches.

use std::collections::BTreeMap;

use rangemap::RangeSet;

use crate::tiles::view::Region;

/// Some elements of each of some variables.
pub type Touched = BTreeMap<usize, RangeSet<usize>>;

/// Elements that are read and that are written, by variable.
#[derive(Clone, Default)]
pub struct Footprint {
    pub reads: Touched,
    pub writes: Touched,
}

impl Footprint {
    pub fn new(reads: impl IntoIterator<Item = Region>, writes: impl IntoIterator<Item = Region>) -> Self {
        Self { reads: by_variable(reads), writes: by_variable(writes) }
    }
}

fn by_variable(regions: impl IntoIterator<Item = Region>) -> Touched {
    let mut sets = Touched::new();
    for region in regions.into_iter().filter(|region| !region.elements.is_empty()) {
        sets.entry(region.variable).or_default().insert(region.elements);
    }
    sets
}
