//! What a file needs and can't have, gathered so that one error can list it all.

use std::collections::BTreeMap;
use std::fmt::Display;

/// How many places are named for each problem.
const SHOWN: usize = 10;

/// Each problem, with the node or the tensor that has it.
#[derive(Default)]
pub struct Problems(Vec<(String, String)>);

impl Problems {
    pub fn add(&mut self, problem: impl Display, place: impl Display) {
        self.0.push((problem.to_string(), place.to_string()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// A line for each problem.
    pub fn lines(&self) -> Vec<String> {
        let mut places = BTreeMap::<&str, Vec<&str>>::new();
        self.0.iter().for_each(|(problem, place)| places.entry(problem).or_default().push(place));
        let line = |(problem, places): (&str, Vec<&str>)| {
            let (shown, others) = places.split_at(places.len().min(SHOWN));
            let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            format!("{}{more}: {problem}", shown.join(", "))
        };
        places.into_iter().map(line).collect()
    }
}
