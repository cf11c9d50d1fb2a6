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
pub(super) fn find(
    sequence: &Sequence<'_>,
    tokens: Vec<Option<usize>>,
    within_chains: &[bool],
    savings: &Savings<'_>,
) -> Vec<Function> {
    let count = sequence.items.len();
    let mut credits = FxHashMap::default();
    let credits =
        sequence.items.iter().enumerate().map(|(at, it)| *credits.entry(it.node.origin.credit()).or_insert(at));
    let mut search = Search {
        sequence,
        tokens,
        within_chains,
        credits: credits.collect(),
        walls: vec![false; count + 1],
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
    within_chains: &'a [bool],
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
            let (before, after) = self.extend(&indices);
            extended_with[indices[0] - before..indices[0] + after].fill(indices.len());
            let Some((starts, length)) = self.trim(&indices, before, after) else { continue };
            for starts in self.wired_alike(starts, length) {
                let everywhere = starts.iter().flat_map(|&start| self.twins(start)).collect();
                let function = Function::new(self.sequence, everywhere, length);
                repeats.extend(savings.of(&function, &starts).map(|saving| Repeat { starts, function, saving }));
            }
        }
        repeats
    }

    /// How many items before each seed, and how many from it on, agree. Neither reaches the next seed.
    fn extend(&self, seeds: &[usize]) -> (usize, usize) {
        let (first, period) = (seeds[0], period(seeds));
        let is_like =
            |index: usize, other: usize| self.tokens[index].is_some() && self.tokens[index] == self.tokens[other];
        let agrees_before = |&n: &usize| seeds.iter().all(|&it| !self.walls[it + 1 - n] && is_like(it - n, first - n));
        let agrees_after = |&n: &usize| seeds.iter().all(|&it| !self.walls[it + n] && is_like(it + n, first + n));
        let before = (1..period.min(first + 1)).take_while(agrees_before).count();
        (before, 1 + (1..period).take_while(agrees_after).count())
    }

    /// The starts and the length of the longest ranges within those, if any, that neither overlap nor cut a chain.
    fn trim(&self, seeds: &[usize], before: usize, after: usize) -> Option<(Vec<usize>, usize)> {
        let is_cut = |offset: &usize| seeds.iter().all(|seed| !self.within_chains[seed - before + offset]);
        let cuts: Vec<_> = (0..=before + after).filter(is_cut).collect();
        let period = period(seeds);
        let length = |start: usize| cuts[cuts.partition_point(|&end| end <= start + period) - 1] - start;
        let start = *cuts.iter().min_by_key(|&&start| Reverse(length(start))).filter(|&&start| length(start) > 0)?;
        Some((seeds.iter().map(|seed| seed - before + start).collect(), length(start)))
    }

    /// Equal tokens aren't enough: the same items must read each other, and belong to one op.
    fn wired_alike(&self, starts: Vec<usize>, length: usize) -> Vec<Vec<usize>> {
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

/// The least distance between two seeds.
fn period(seeds: &[usize]) -> usize {
    seeds.array_windows().map(|[one, next]| next - one).min().unwrap_or(1)
}
