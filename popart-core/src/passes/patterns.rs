//! Choosing which rewrites run.

use std::collections::BTreeMap;

use super::simplify::BUILT_IN;
use crate::types::{Result, ensure, near_miss};

/// Which patterns rewrite a graph. By default, all do. None changes a value, a shape or a NaN.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patterns {
    others: bool,
    chosen: BTreeMap<String, bool>,
}

impl Patterns {
    /// No patterns.
    pub fn none() -> Self {
        Self { others: false, chosen: BTreeMap::new() }
    }

    /// These patterns, with the one of this name switched on or off. The name is checked when a session is built.
    pub fn with(mut self, name: &str, is_on: bool) -> Self {
        self.chosen.insert(name.into(), is_on);
        self
    }

    /// The name of every pattern, built in or registered.
    pub fn names() -> Vec<&'static str> {
        BUILT_IN.to_vec()
    }

    /// Whether the pattern of this name runs.
    pub fn is_on(&self, name: &str) -> bool {
        self.chosen.get(name).copied().unwrap_or(self.others)
    }

    pub(crate) fn check(&self) -> Result<()> {
        for name in self.chosen.keys() {
            let names = Self::names();
            ensure!(names.contains(&name.as_str()), "unknown pattern '{name}'{}", near_miss(name, names));
        }
        Ok(())
    }
}

impl Default for Patterns {
    fn default() -> Self {
        Self { others: true, chosen: BTreeMap::new() }
    }
}
