//! Choosing the sizes to trace at.
//!
//! The sample may be special, as 1 is, so the survey first finds a centre where the trace has all its nodes. From there it
//! sweeps each dimension in turn, up and then down, and at last moves them together. That may reach conditions with
//! new thresholds, and then it goes round again.

use std::collections::{BTreeMap, BTreeSet};

use num_integer::gcd;

use super::compare::{empties, first_difference};
use super::tracer::{NODE_COST, Probe, Tracer};
use crate::ir::Graph;
use crate::language::Thresholds;
use crate::types::Error;

/// The sizes that are tried for the centre, beside some that are near the sample's or multiples of it.
const CENTRES: [usize; 8] = [3, 5, 7, 12, 48, 96, 224, 1536];
/// The sizes that code tends to test for, and the primes or odd numbers beside them.
const LANDMARKS: [usize; 33] = [
    31, 32, 33, 50, 63, 64, 65, 77, 100, 101, 128, 129, 197, 200, 255, 256, 257, 384, 500, 512, 513, 768, 1000, 1024,
    1025, 2048, 2053, 4096, 8209, 32_771, 65_536, 262_147, 1_048_583,
];
/// The largest of the code's own integers that is tried as a size.
const MAX_THRESHOLD: usize = 1 << 26;
/// How many times the survey goes round, at most.
const ROUNDS: usize = 4;
/// A sweep starts with a run of neighbouring sizes, which is as long as these many nodes allow, within limits.
const RUN_NODES: usize = 8000;
const RUN_LENGTHS: [usize; 2] = [16, 300];
/// A sweep goes no further once a trace costs this much more than the centre's.
const MAX_GROWTH: usize = 8 << 20;
/// How many random combinations of sizes are traced, and the largest size in one.
const COMBINATIONS: usize = 16;
const MAX_COMBINED: usize = 300;
/// Some dimensions are traced at as many combinations of thresholds as these many nodes allow, within limits.
const CROSSING_NODES: usize = 100_000;
const CROSSINGS: [usize; 2] = [128, 1024];
/// The largest product of sizes that are tried together, and that beyond which a failure is put down to overflow.
const MAX_VOLUME: usize = 1 << 30;
const SAFE_VOLUME: usize = 1 << 26;

/// The dimension that has to be fixed, and why.
pub type Objection = (usize, Error);

/// The largest product of some dimensions that the survey could afford to trace. Nothing is known beyond it.
pub type Ceilings = BTreeMap<Vec<usize>, usize>;

/// A way to change a dimension, with those that the model needs to change beside it.
struct Move {
    lead: usize,
    followers: Vec<usize>,
    tie: Tie,
}

#[derive(Clone, Copy)]
enum Tie {
    Difference,
    Ratio,
    Equality,
}

impl Move {
    fn to(&self, size: usize, from: &[usize]) -> Option<Vec<usize>> {
        let (mut sizes, old) = (from.to_vec(), from[self.lead]);
        sizes[self.lead] = size;
        for &follower in &self.followers {
            sizes[follower] = match self.tie {
                Tie::Difference => (from[follower] + size).checked_sub(old)?,
                Tie::Ratio => {
                    (from[follower] * size).checked_div(old).filter(|it| it * old == from[follower] * size)?
                }
                Tie::Equality => size,
            };
        }
        Some(sizes)
    }
}

pub struct Survey<'a> {
    tracer: &'a Tracer<'a>,
    moves: Vec<Move>,
    thresholds: Thresholds,
    pub ceilings: Ceilings,
    pub centre: Vec<usize>,
    pub probes: BTreeMap<Vec<usize>, Probe>,
}

impl<'a> Survey<'a> {
    /// Varies these dimensions. The others keep their samples' sizes.
    pub fn new(tracer: &'a Tracer<'a>, open: &[usize]) -> Result<Self, Objection> {
        let (moves, thresholds, ceilings, probes) = Default::default();
        let mut survey = Self { tracer, moves, thresholds, ceilings, centre: tracer.sample_sizes(), probes };
        survey.probe(tracer.sample_sizes()).graph.as_ref().map_err(|error| (open[0], error.clone()))?;
        let find_moves =
            |survey: &mut Self| -> Result<_, _> { open.iter().map(|&lead| survey.find_move(lead, open)).collect() };
        survey.moves = match find_moves(&mut survey) {
            Err((stuck, _)) if survey.leave_broadcast(stuck) => find_moves(&mut survey),
            moves => moves,
        }?;
        for _ in 0..ROUNDS {
            let known = survey.thresholds.all();
            (0..open.len()).try_for_each(|at| survey.sweep(at))?;
            survey.combine();
            for group in groups(open.len()) {
                survey.climb(&group);
                survey.cross(&group);
            }
            if survey.thresholds.all().is_subset(&known) {
                break;
            }
        }
        Ok(survey)
    }

    /// The trace at the centre.
    pub fn graph(&self) -> &Graph {
        self.probes[&self.centre].graph.as_ref().expect("the model accepts the centre")
    }

    /// The probes that one dimension's sweep has made, the centre among them.
    pub fn sweep_of(&self, dimension: usize) -> Vec<&Probe> {
        let on_line = |probe: &&Probe| {
            let mut own = self.moves.iter().filter(|it| it.lead == dimension);
            own.any(|it| it.to(probe.sizes[dimension], &self.centre).as_ref() == Some(&probe.sizes))
        };
        self.probes.values().filter(on_line).collect()
    }

    /// Traces this many sizes in a row, along each dimension.
    pub fn add_runs(&mut self, length: usize) {
        for at in 0..self.moves.len() {
            let first = self.centre[self.moves[at].lead];
            (first..=first + length).for_each(|size| _ = self.accepts(at, size));
        }
    }

    fn probe(&mut self, sizes: Vec<usize>) -> &Probe {
        self.probes.entry(sizes).or_insert_with_key(|sizes| self.tracer.probe(sizes.clone(), &mut self.thresholds))
    }

    /// The sizes of a move's dimension that the model takes, in order.
    fn accepted(&self, at: usize) -> Vec<usize> {
        let lead = self.moves[at].lead;
        let probes = self.sweep_of(lead).into_iter().filter(|probe| probe.graph.is_ok());
        BTreeSet::from_iter(probes.map(|probe| probe.sizes[lead])).into_iter().collect()
    }

    fn thresholds(&self) -> impl Iterator<Item = usize> + use<> {
        self.thresholds.all().into_iter().filter(|&it| it <= MAX_THRESHOLD)
    }

    /// How many traces make up this many nodes, within limits.
    fn affordable(&self, nodes: usize, [least, most]: [usize; 2]) -> usize {
        (nodes * NODE_COST / self.probes[&self.centre].cost.max(1)).clamp(least, most)
    }

    /// How much more a trace has cost than the centre's.
    fn growth(&self, sizes: &[usize]) -> usize {
        self.probes.get(sizes).map_or(0, |probe| probe.cost.saturating_sub(self.probes[&self.centre].cost))
    }

    fn accepts(&mut self, at: usize, size: usize) -> bool {
        self.moves[at].to(size, &self.centre).is_some_and(|sizes| self.probe(sizes).graph.is_ok())
    }

    fn is_too_costly(&self, sizes: &[usize]) -> bool {
        self.growth(sizes) > MAX_GROWTH
    }

    /// Finds how a dimension can change, and moves the centre to where the most axes are longer than 1.
    fn find_move(&mut self, lead: usize, open: &[usize]) -> Result<Move, Objection> {
        let (centre, own) = (self.centre.clone(), self.centre[lead]);
        let mut sizes = [&CENTRES[..], &[own + 1, own + 2, 2 * own, 3 * own]].concat();
        sizes.retain(|&size| size != own && size > 1);
        sizes.sort_unstable();
        sizes.dedup();
        let others: Vec<_> = open.iter().copied().filter(|&other| other != lead).collect();
        let equals = others.iter().copied().filter(|&other| centre[other] == own).collect();
        let groups =
            others.iter().map(|&other| vec![other]).chain([equals, others.clone()]).filter(|it| !it.is_empty());
        let tied =
            groups.flat_map(|group| [Tie::Difference, Tie::Ratio, Tie::Equality].map(|tie| (group.clone(), tie)));
        let mut refusal = None;
        for (followers, tie) in [(Vec::new(), Tie::Equality)].into_iter().chain(tied) {
            let (found, mut accepted) = (Move { lead, followers, tie }, Vec::new());
            for sizes in sizes.iter().filter_map(|&size| found.to(size, &centre)) {
                match &self.probe(sizes.clone()).graph {
                    Ok(graph) => accepted.push((richness(graph), sizes.clone())),
                    Err(error) => refusal = refusal.or(Some(error.clone())),
                }
                if self.is_too_costly(&sizes) {
                    break;
                }
            }
            // One other size may only be where the dimension broadcasts.
            if accepted.len() > usize::from(refusal.is_some()) {
                accepted.push((richness(self.graph()), centre));
                self.centre = accepted.into_iter().rev().max_by_key(|it| it.0).unwrap_or_default().1;
                return Ok(found);
            }
        }
        Err((lead, refusal.unwrap_or_else(|| Error::new("the model takes no other size"))))
    }

    /// A dimension of length 1 may only be broadcast to another, or to the sum of two. If so, the centre gets that length.
    fn leave_broadcast(&mut self, lead: usize) -> bool {
        let (centre, alone) = (self.centre.clone(), Move { lead, followers: Vec::new(), tie: Tie::Equality });
        let sums = centre.iter().flat_map(|a| centre.iter().chain(&[0]).map(move |b| a + b));
        let mut points = sums.filter(|&size| centre[lead] == 1 && size > 1).filter_map(|size| alone.to(size, &centre));
        let found = points.find(|sizes| self.probe(sizes.clone()).graph.is_ok());
        found.map(|sizes| self.centre = sizes).is_some()
    }

    fn sweep(&mut self, at: usize) -> Result<(), Objection> {
        let lead = self.moves[at].lead;
        let (own, sample) = (self.centre[lead], self.tracer.dimensions[lead].sample);
        let run = self.affordable(RUN_NODES, RUN_LENGTHS);
        let beside = self.thresholds().flat_map(|it| [it.saturating_sub(1), it, it + 1]);
        // A branch may compare two dimensions.
        let known = LANDMARKS.into_iter().chain(beside).chain(self.centre.clone()).chain([sample]);
        let wanted: Vec<_> = (0..=run).chain(own..=own + RUN_LENGTHS[0]).chain(known).collect();
        self.visit(at, wanted.clone())?;

        // If the model takes only every so many sizes, few of those were any use.
        let unit = self.accepted(at).iter().fold(0, |unit, &size| gcd(unit, size as i64 - own as i64)).max(1) as usize;
        let steps = (0..=run).chain(wanted.iter().map(|size| size / unit));
        self.visit(at, steps.map(|step| own % unit + step * unit).collect())?;

        // The ends of its range are found by bisection.
        let (accepted, tried) =
            (self.accepted(at), Vec::from_iter(self.sweep_of(lead).iter().map(|it| it.sizes[lead])));
        let (least, most) = (accepted.iter().fold(own, |a, &b| a.min(b)), accepted.iter().fold(own, |a, &b| a.max(b)));
        let tried = tried.into_iter().filter(|size| size % unit == own % unit);
        let ends = [(least, tried.clone().filter(|it| *it < least).max()), (most, tried.filter(|it| *it > most).min())];
        for (mut inside, outside) in ends {
            let Some(mut outside) = outside else { continue };
            while inside.abs_diff(outside) > unit {
                let middle = inside.min(outside) + inside.abs_diff(outside) / unit / 2 * unit;
                *if self.accepts(at, middle) { &mut inside } else { &mut outside } = middle;
            }
        }
        self.find_turns(at);
        Ok(())
    }

    /// Finds by bisection where each comparison first turns from less to greater or back, as `n / 2 == limit` does.
    fn find_turns(&mut self, at: usize) {
        let outcomes = |survey: &mut Self, size| {
            let sizes = survey.moves[at].to(size, &survey.centre);
            sizes.map(|sizes| survey.probe(sizes).outcomes.clone()).unwrap_or_default()
        };
        let mut turned = BTreeSet::new();
        for neighbours in self.accepted(at).windows(2) {
            let later = outcomes(self, neighbours[1]);
            for (place, before) in outcomes(self, neighbours[0]) {
                if before.is_eq() || later.get(&place) != Some(&before.reverse()) || !turned.insert(place) {
                    continue;
                }
                let (mut low, mut high) = (neighbours[0], neighbours[1]);
                while high - low > 1 {
                    let middle = low.midpoint(high);
                    *if outcomes(self, middle).get(&place) == Some(&before) { &mut low } else { &mut high } = middle;
                }
                self.thresholds.add(high);
            }
        }
    }

    /// Traces these sizes of a move's dimension. Small ones come last: a loop over `n - 1` that wraps would never end.
    fn visit(&mut self, at: usize, mut wanted: Vec<usize>) -> Result<(), Objection> {
        let (lead, own) = (self.moves[at].lead, self.centre[self.moves[at].lead]);
        wanted.sort_unstable_by_key(|&size| (size < own, size.abs_diff(own)));
        let mut ceiling = self.ceilings.get(&[lead][..]).copied().unwrap_or(usize::MAX);
        for size in wanted {
            let Some(sizes) = self.moves[at].to(size, &self.centre) else { continue };
            if size > ceiling {
                self.ceilings.insert(vec![lead], ceiling);
                continue;
            }
            self.probe(sizes.clone());
            // An op that is expanded only for empty operands is no loop.
            if let Ok(graph) = &self.probes[&sizes].graph
                && graph.nodes.len() > self.graph().nodes.len()
                && (size > own || empties(graph) <= empties(self.graph()))
            {
                let [ours, theirs] = [&sizes, &self.centre].map(|sizes| self.tracer.describe(sizes));
                let message = format!("the code records more ops for {ours} than for {theirs}");
                return Err((lead, first_difference(graph, self.graph()).iter().fold(Error::new(message), Error::at)));
            }
            if ceiling == usize::MAX && self.is_too_costly(&sizes) {
                ceiling = size.max(own).max(self.tracer.dimensions[lead].sample);
            }
        }
        Ok(())
    }

    /// Traces what no sweep does: dimensions that change together, and followers that stay behind.
    fn combine(&mut self) {
        let usable = |at| {
            let mut sizes = self.accepted(at);
            sizes.retain(|&size| size > 0);
            sizes.truncate(sizes.partition_point(|&size| size <= MAX_COMBINED).max(4));
            sizes
        };
        let choices: Vec<_> = (0..self.moves.len()).map(usable).collect();
        let point = |choose: &mut dyn FnMut(usize) -> Option<usize>| {
            let step = |sizes: Vec<usize>, (at, it): (usize, &Move)| {
                let size = choose(at).and_then(|choice| choices[at].get(choice.checked_rem(choices[at].len())?));
                size.and_then(|&size| it.to(size, &sizes)).unwrap_or(sizes)
            };
            self.moves.iter().enumerate().fold(self.centre.clone(), step)
        };
        let mut points = vec![point(&mut |_| Some(0)), point(&mut |at| choices[at].len().checked_sub(1))];
        // Knuth's linear congruential generator, since an export mustn't vary.
        let mut state = 0u64;
        let mut draw = |_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            Some((state >> 40) as usize)
        };
        points.extend((0..COMBINATIONS).map(|_| point(&mut draw)));
        for (first, it) in self.moves.iter().enumerate() {
            points.extend((0..first).map(|second| point(&mut |at| [first, second].contains(&at).then_some(0))));
            let (alone, own) = (Move { followers: Vec::new(), ..*it }, self.centre[it.lead]);
            points.extend([1, own + 1, 2 * own].into_iter().filter_map(|size| alone.to(size, &self.centre)));
        }
        points.into_iter().for_each(|sizes| _ = self.probe(sizes));
    }

    /// Makes the dimensions of a group of moves large together, by steps, since their tables may grow fast.
    fn climb(&mut self, group: &[usize]) {
        let accepted = Vec::from_iter(group.iter().map(|&at| self.accepted(at)));
        for step in 4..=MAX_VOLUME.ilog2() / 2 {
            self.visit_together(group, &Vec::from_iter(accepted.iter().map(|sizes| at_least(sizes, 1 << step))));
        }
    }

    /// Traces the combinations of a group's sizes that are least, or at a threshold, or just beyond one.
    fn cross(&mut self, group: &[usize]) {
        /// A prime, so that its multiples reach every combination, and spread out if there are too many.
        const STRIDE: usize = (1 << 31) - 1;
        let wanted = Vec::from_iter(self.thresholds().flat_map(|it| [it.max(1), it + 1]).chain([1]));
        let choices = group.iter().map(|&at| {
            let accepted = self.accepted(at);
            Vec::from_iter(BTreeSet::from_iter(wanted.iter().map(|&size| at_least(&accepted, size))))
        });
        let choices: Vec<_> = choices.collect();
        let count = volume(choices.iter().map(Vec::len));
        for number in 0..count.min(self.affordable(CROSSING_NODES, CROSSINGS)) {
            let mut rest = number * STRIDE % count;
            let choose = |sizes: &Vec<usize>| {
                let size = sizes[rest % sizes.len()];
                rest /= sizes.len();
                size
            };
            self.visit_together(group, &Vec::from_iter(choices.iter().map(choose)));
        }
    }

    /// Traces a size for each move of a group. If they cost much more together than apart, that is the group's ceiling.
    fn visit_together(&mut self, group: &[usize], wanted: &[usize]) {
        let moves = || group.iter().map(|&at| &self.moves[at]).zip(wanted);
        let Some(sizes) = moves().try_fold(self.centre.clone(), |sizes, (it, &size)| it.to(size, &sizes)) else {
            return;
        };
        let product = |dimensions: &[usize], sizes: &[usize]| volume(dimensions.iter().map(|&it| sizes[it]));
        let leads = Vec::from_iter(moves().map(|(it, _)| it.lead));
        let total = product(&leads, &sizes);
        if total > MAX_VOLUME || self.ceilings.iter().any(|(dimensions, &most)| product(dimensions, &sizes) > most) {
            return;
        }
        let apart: usize = moves().filter_map(|(it, &size)| it.to(size, &self.centre)).map(|it| self.growth(&it)).sum();
        let is_new = !self.probes.contains_key(&sizes);
        if self.probe(sizes.clone()).graph.is_err() && is_new && total > SAFE_VOLUME {
            self.probes.remove(&sizes);
        } else if self.growth(&sizes) > apart + MAX_GROWTH && !self.has_ceiling_within(&leads) {
            let most = total.max(product(&leads, &self.tracer.sample_sizes()));
            self.ceilings.insert(leads, most);
        }
    }

    /// Whether a pair of these dimensions has a ceiling, which accounts for the cost of them all.
    fn has_ceiling_within(&self, leads: &[usize]) -> bool {
        self.ceilings.keys().any(|pair| pair.len() == 2 && pair != leads && pair.iter().all(|it| leads.contains(it)))
    }
}

/// Each two of so many moves, and then all of them.
fn groups(count: usize) -> impl Iterator<Item = Vec<usize>> {
    let pairs = (0..count).flat_map(|second| (0..second).map(move |first| vec![first, second]));
    pairs.chain((count > 2).then(|| (0..count).collect()))
}

/// The first of these sorted sizes that is as large as that, or else the last.
fn at_least(sizes: &[usize], least: usize) -> usize {
    sizes[sizes.partition_point(|&size| size < least).min(sizes.len() - 1)]
}

fn volume(sizes: impl Iterator<Item = usize>) -> usize {
    sizes.fold(1, usize::saturating_mul)
}

/// How far a trace is from the special cases in which ops do nothing.
fn richness(graph: &Graph) -> usize {
    let infos = graph.subgraphs().into_iter().flat_map(|subgraph| subgraph.all_infos()).chain(graph.all_infos());
    infos.map(|info| 1 + info.shape().iter().map(|&length| length.min(2)).sum::<usize>()).sum()
}
