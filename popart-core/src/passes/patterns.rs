//! Choosing which rewrites run.

use std::collections::BTreeMap;

use super::Pattern;
use super::simplify::BUILT_IN;
use crate::ir::Graph;
use crate::types::{Result, ensure, near_miss};

/// Which patterns rewrite a graph. The default is the built-in and the registered ones. No built-in one changes a value, a shape or a NaN.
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
        BUILT_IN.into_iter().chain(Pattern::all().iter().map(|pattern| pattern.name)).collect()
    }

    /// Whether the pattern of this name runs.
    pub fn is_on(&self, name: &str) -> bool {
        let is_default =
            || BUILT_IN.contains(&name) || Pattern::all().iter().any(|it| it.name == name && it.is_default);
        self.chosen.get(name).copied().unwrap_or_else(|| self.others && is_default())
    }

    /// Applies the registered patterns that are on, in the order of their names.
    pub(crate) fn apply_registered(&self, graph: Graph) -> Result<Graph> {
        Pattern::all()
            .into_iter()
            .filter(|pattern| self.is_on(pattern.name))
            .try_fold(graph, |graph, it| it.apply(&graph))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let names = Self::names();
        for (index, name) in names.iter().enumerate() {
            ensure!(!names[..index].contains(name), "pattern '{name}' is registered twice");
        }
        for name in self.chosen.keys() {
            ensure!(names.contains(&name.as_str()), "unknown pattern '{name}'{}", near_miss(name, &names));
        }
        Ok(())
    }
}

impl Default for Patterns {
    fn default() -> Self {
        Self { others: true, chosen: BTreeMap::new() }
    }
}
