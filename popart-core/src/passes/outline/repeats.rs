//! Finds repeats by seed and extend.
//!
//! All occurrences of a token are extended to the left and the right for as long as they agree. The repeats that save most
//! are taken greedily. The search is then repeated on what is left, and on one range of each function, so functions nest.

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::function::Function;
use super::saving::Savings;
use super::sequence::Sequence;

/// The most times that the search runs, which keeps it linear.
const ROUNDS: usize = 8;

/// The functions that are worth calling. One that is called in another comes after it.
pub(super) fn find(sequence: &Sequence<'_>, savings: &Savings<'_>) -> Vec<Function> {
    let count = sequence.items.len();
    let mut credits = FxHashMap::default();
    let credits =
        sequence.items.iter().enumerate().map(|(at, it)| *credits.entry(it.node.origin.credit()).or_insert(at));
    let mut search = Search {
        sequence,
        tokens: sequence.tokens(),
        credits: credits.collect(),
        walls: vec![false; count + 1],
        within_chains: sequence.within_chains(),
        owners: vec![None; count],
        functions: Vec::new(),
    };
    sequence.spans.iter().for_each(|span| search.walls[span.end] = true);
    for _ in 0..ROUNDS {
        let mut repeats = search.repeats(savings);
        if repeats.is_empty() {
            break;
        }
        repeats.sort_by_key(|repeat| Reverse(repeat.saving));
        let mut is_claimed = vec![false; count];
        for repeat in repeats {
            // One that overlaps a better one is found again in the next round. Lesser ones must not cut it up meanwhile.
            let is_free = repeat.ranges().all(|range| !is_claimed[range].contains(&true));
            repeat.ranges().for_each(|range| is_claimed[range].fill(true));
            if is_free {
                search.take(repeat);
            }
        }
    }
    search.functions
}

struct Repeat {
    /// Where each of its copies of the code starts.
    starts: Vec<usize>,
    function: Function,
    saving: usize,
}

impl Repeat {
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.starts.iter().map(|&start| start..start + self.function.length)
    }
}

struct Search<'a> {
    sequence: &'a Sequence<'a>,
    /// An item whose code is another's has none.
    tokens: Vec<Option<usize>>,
    /// Equal numbers for the items that reports credit to one op.
    credits: Vec<usize>,
    /// Whether a graph or a function begins or ends just before each item.
    walls: Vec<bool>,
    within_chains: Vec<bool>,
    /// For each item, the innermost function that has it in its first range.
    owners: Vec<Option<usize>>,
    functions: Vec<Function>,
}

impl Search<'_> {
    fn repeats(&self, savings: &Savings<'_>) -> Vec<Repeat> {
        let mut seeds = FxHashMap::<_, Vec<_>>::default();
        for (index, token) in self.tokens.iter().enumerate().filter(|(_, token)| token.is_some()) {
            seeds.entry(token).or_default().push(index);
        }
        let mut seeds: Vec<_> = seeds.into_values().filter(|indices| indices.len() > 1).collect();
        seeds.sort_unstable_by_key(|indices| (indices.len(), indices[0]));
        let (mut repeats, mut extended_with) = (Vec::new(), vec![0; self.tokens.len()]);
        for indices in seeds {
            // Within a repeat that has as many occurrences, extending would only find that repeat again.
            if extended_with[indices[0]] == indices.len() {
                continue;
            }
            let (left, right) = self.extend(&indices);
            extended_with[indices[0] - left..indices[0] + right].fill(indices.len());
            for starts in self.wired_alike(indices.iter().map(|index| index - left), left + right) {
                let everywhere = starts.iter().flat_map(|&start| self.twins(start)).collect();
                let function = Function::new(self.sequence, everywhere, left + right);
                repeats.extend(savings.of(&function, &starts).map(|saving| Repeat { starts, function, saving }));
            }
        }
        repeats
    }

    /// How many items before each seed, and how many from it on, make ranges that agree and don't overlap.
    fn extend(&self, seeds: &[usize]) -> (usize, usize) {
        let period = seeds.array_windows().map(|[one, next]| next - one).min().unwrap_or(1);
        let first = seeds[0];
        let is_like =
            |index: usize, other: usize| self.tokens[index].is_some() && self.tokens[index] == self.tokens[other];
        let agrees_before = |&n: &usize| seeds.iter().all(|&it| !self.walls[it + 1 - n] && is_like(it - n, first - n));
        let agrees_after = |&n: &usize| seeds.iter().all(|&it| !self.walls[it + n] && is_like(it + n, first + n));
        let most = (1..period.min(first + 1)).take_while(agrees_before).count();
        let left = (0..=most).rfind(|&n| seeds.iter().all(|&it| !self.within_chains[it - n])).unwrap_or(most);
        let most = 1 + (1..period - left).take_while(agrees_after).count();
        (left, (1..=most).rfind(|&n| seeds.iter().all(|&it| !self.within_chains[it + n])).unwrap_or(most))
    }

    /// Equal tokens aren't enough: the same items must read each other, and belong to one op.
    fn wired_alike(&self, starts: impl Iterator<Item = usize>, length: usize) -> Vec<Vec<usize>> {
        let mut groups = FxHashMap::<_, Vec<_>>::default();
        for start in starts {
            let (mut wiring, mut firsts) = (Vec::new(), FxHashMap::default());
            for index in start..start + length {
                wiring.push(Some(*firsts.entry(self.credits[index]).or_insert(index - start)));
                wiring.extend(self.sequence.items[index].operands.iter().map(|it| it.maker?.checked_sub(start)));
            }
            groups.entry(wiring).or_default().push(start);
        }
        let mut groups: Vec<_> = groups.into_values().filter(|starts| starts.len() > 1).collect();
        groups.sort_unstable();
        groups
    }

    /// An item, and those that have its place in the other calls of the functions around it.
    fn twins(&self, index: usize) -> Vec<usize> {
        let Some(Function { starts, .. }) = self.owners[index].map(|it| &self.functions[it]) else {
            return vec![index];
        };
        starts.iter().map(|start| start + (index - starts[0])).collect()
    }

    fn take(&mut self, repeat: Repeat) {
        let first = repeat.ranges().next().expect("a repeat has ranges");
        repeat.ranges().skip(1).for_each(|range| self.tokens[range].fill(None));
        let (calls, origin) = (repeat.starts.len(), &self.sequence.items[first.start].node.origin);
        log::debug!(target: "popart::transform", "outlining {calls} runs of {} primitives from {} at {}", first.len(), origin.op, origin.source);
        (self.walls[first.start], self.walls[first.end]) = (true, true);
        self.owners[first].fill(Some(self.functions.len()));
        self.functions.push(repeat.function);
    }
}
