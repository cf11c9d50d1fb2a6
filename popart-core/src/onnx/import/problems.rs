//! What a file needs and can't have, gathered so that one error can list it all.

use std::collections::BTreeMap;
use std::fmt::Display;

/// How many places are named for each problem.
const SHOWN: usize = 10;

/// Each problem, and the nodes or tensors that have it.
#[derive(Default)]
pub struct Problems(BTreeMap<String, Vec<String>>);

impl Problems {
    pub fn add(&mut self, problem: impl Display, place: impl Display) {
        self.0.entry(problem.to_string()).or_default().push(place.to_string());
    }

    /// A line for each problem.
    pub fn lines(&self) -> Vec<String> {
        let line = |(problem, places): (&String, &Vec<String>)| {
            let (shown, others) = places.split_at(places.len().min(SHOWN));
            let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            format!("{}{more}: {problem}", shown.join(", "))
        };
        self.0.iter().map(line).collect()
    }
}
