//! Deciding when to look for a [`Family`] of programs, and how far ahead to extend one.
//!
//! Both take compiles that no request has asked for. Those are paid for by the requests that families have served, so a
//! model that has none wastes only a few.
//!
//! A family may have guards that don't depend on the lengths, such as the flag that tells a decoder whether it has a cache.

use std::slice;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::linked::Stage;
use crate::compile::{Compiler, Family, Inputs, Line, Sample, Variant};
use crate::ir::{BackwardSlice, Graph, TensorId};
use crate::trace::{Evaluator, Values};
use crate::types::{Error, Result, TensorData, TensorInfo, lock};

/// How many families are kept.
const MAX_FAMILIES: usize = 8;
/// A range is extended to three times the length that is asked for, and by at least this many steps.
const MIN_EXTENSION: i64 = 128;
/// What a further compile costs. A request that is compiled earns 1, and one that a family serves earns this much.
const PRICE: usize = 16;
/// What a session starts with, and the most that it can have.
const MAX_CREDIT: usize = 8 * PRICE;

/// The families of a session and its forks. No lock is held during a compile.
#[derive(Default)]
pub(super) struct Families(Mutex<State>);

#[derive(Default)]
struct State {
    /// The latest last.
    ranges: Vec<Range>,
    /// For each variant, the inputs that were last compiled for, and the line that led to them.
    last: FxHashMap<Variant, (Inputs, Option<Line>)>,
    /// How much less than [`MAX_CREDIT`] there is.
    spent: usize,
}

#[derive(Clone)]
pub(super) struct Range {
    pub family: Family,
    /// What runs before each of its programs.
    pub stages: Vec<Stage>,
    /// The nearest positions below and above it whose programs are known to differ, or are taken to.
    floor: i64,
    ceiling: i64,
}

/// Compiles for lengths that no request has had.
pub(super) struct Prober<'a> {
    pub compiler: &'a Compiler,
    pub values: &'a dyn Fn() -> Values,
    /// How long its compiles have taken.
    pub time: Duration,
}

impl Families {
    /// The range that has these inputs, if need be once it has been extended to well beyond them.
    pub fn find(&self, variant: Variant, inputs: &[Option<TensorInfo>], prober: &mut Prober<'_>) -> Option<Range> {
        let (inputs, mut state) = (inputs.to_vec(), lock(&self.0));
        let (position, mut range) = state.take_nearest(variant, &inputs)?;
        let mut is_within = range.family.range.contains(&position);
        if !is_within && state.pay() {
            drop(state);
            // Where a family ends is found by bisection.
            let far = match position < *range.family.range.start() {
                true => position - (position - range.floor) / 2,
                false => position + ((range.ceiling - position) / 2).min(MIN_EXTENSION.max(2 * position)),
            };
            let sample = prober.sample(variant, &range.family.inputs_at(far), &range.stages);
            match sample.and_then(|sample| range.family.extended(&sample)) {
                Some(family) => (range.family, is_within) = (family, true),
                None => range.end_at(far),
            }
            state = lock(&self.0);
        }
        state.spent = state.spent.saturating_sub(if is_within { PRICE } else { 0 });
        let range = state.ranges.push_mut(range);
        is_within.then(|| range.clone())
    }

    /// Is told of a request's program, which may extend a family or start one.
    pub fn learn(&self, sample: &Sample, stages: &[Stage], prober: &mut Prober<'_>) {
        let (variant, inputs) = (sample.compiled.variant, &sample.compiled.input_infos);
        let mut state = lock(&self.0);
        state.spent = state.spent.saturating_sub(1);
        let (line, last_line) = match state.last.remove(&variant) {
            Some((last, last_line)) => (Line::through(&last, inputs), last_line),
            None => (None, None),
        };
        state.last.insert(variant, (inputs.clone(), line.clone()));
        let is_alike = |(one, other): (&Stage, &Stage)| one.value == other.value && one.computes_as(&other.program);
        let has_stages =
            |range: &&mut Range| range.stages.len() == stages.len() && range.stages.iter().zip(stages).all(is_alike);
        for range in state.ranges.iter_mut().filter(has_stages) {
            match range.family.extended(sample) {
                Some(family) => return range.family = family,
                None => range.family.position(variant, inputs).into_iter().for_each(|position| range.end_at(position)),
            }
        }
        // Two shapes are common, and always lie on a line. Three in a row are a trend.
        let Some(line) = line.filter(|line| last_line.as_ref() == Some(line) && state.pay()) else { return };
        drop(state);
        let next = prober.sample(variant, &line.moved(inputs, 1), stages);
        if let Some(family) = next.and_then(|next| Family::of(line, sample, next)) {
            let ranges = &mut lock(&self.0).ranges;
            ranges.drain(..ranges.len().saturating_sub(MAX_FAMILIES - 1));
            ranges.push(Range { family, stages: stages.to_vec(), floor: 1, ceiling: i64::MAX });
        }
    }
}

impl State {
    /// Takes out the range that has some inputs, or else the nearest that may come to have them, with their position.
    fn take_nearest(&mut self, variant: Variant, inputs: &Inputs) -> Option<(i64, Range)> {
        let distance = |(index, Range { family, floor, ceiling, .. }): (usize, &Range)| {
            let position = family.position(variant, inputs)?;
            let distance = position.abs_diff(position.clamp(*family.range.start(), *family.range.end()));
            (distance == 0 || (floor + 1..*ceiling).contains(&position)).then_some((distance, position, index))
        };
        let (_, position, index) = self.ranges.iter().enumerate().filter_map(distance).min()?;
        Some((position, self.ranges.remove(index)))
    }

    /// Whether there is credit for a further compile. If so, it is spent.
    fn pay(&mut self) -> bool {
        let can_pay = self.spent + PRICE <= MAX_CREDIT;
        self.spent += if can_pay { PRICE } else { 0 };
        can_pay
    }
}

impl Range {
    /// Notes a position whose program differs.
    fn end_at(&mut self, position: i64) {
        if position < *self.family.range.start() {
            self.floor = self.floor.max(position);
        } else {
            self.ceiling = self.ceiling.min(position);
        }
    }
}

impl Prober<'_> {
    /// The program for some inputs, if it follows the same `stages` as the others of its family.
    fn sample(&mut self, variant: Variant, inputs: &[Option<TensorInfo>], stages: &[Stage]) -> Option<Sample> {
        let (compiler, started) = (self.compiler, Instant::now());
        let mut replay = Replay { compiler, variant, inputs, stages: stages.iter() };
        let step =
            compiler.step(variant, inputs, (self.values)(), &mut replay).ok().filter(|_| replay.stages.len() == 0);
        let sample = step.and_then(|step| {
            Some(Sample { traced: step.traced.clone()?, compiled: compiler.compile(step).ok()?.0.into() })
        });
        self.time += started.elapsed();
        sample
    }
}

/// Gives a trace the values of an earlier one, for as long as it has the very same stages.
struct Replay<'a> {
    compiler: &'a Compiler,
    variant: Variant,
    inputs: &'a [Option<TensorInfo>],
    stages: slice::Iter<'a, Stage>,
}

impl Evaluator for Replay<'_> {
    fn value(&mut self, graph: &Graph, tensor: TensorId) -> Result<TensorData> {
        let slice = BackwardSlice::new(graph, tensor, |_| false);
        let compiled = self.compiler.compile_stage((self.variant, self.inputs), graph, &slice, vec![tensor])?;
        let stage = self.stages.next().filter(|stage| stage.computes_as(&compiled));
        stage.map(|stage| stage.value.clone()).ok_or_else(|| Error::new("a stage depends on the lengths"))
    }
}
