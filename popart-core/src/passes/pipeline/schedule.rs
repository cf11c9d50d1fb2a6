//! The schedule of a pipeline: fill, steady state and drain.
//!
//! In round `r`, stage `s` works on micro-batch `r - s`, and then the results are copied to the next chips. The rounds in
//! which every stage is busy are a loop, and those that fill and drain the pipeline stand around it.

use std::ops::Range;

use super::flow::Flow;
use super::routines::{Routine, Routines, own_origin};
use super::stages::Plan;
use crate::ir::{Graph, Tensor};
use crate::trace::{self, Expansion, Settings};
use crate::types::{Marks, Result};

pub(super) fn record(flow: &Flow<'_>, plan: &Plan, micro_batches: usize) -> Result<Graph> {
    let stages = plan.stages.len();
    let busy_in = |round: usize| (round + 1).saturating_sub(micro_batches)..stages.min(round + 1);
    let full_rounds = micro_batches.saturating_sub(stages - 1);
    trace::trace(Settings { expansion: Expansion::All, ..Settings::default() }, || {
        let mut recorder = Routines::new(flow, plan, micro_batches);
        let (mut state, mut routines) = (recorder.first_state(), vec![recorder.stage(0)]);
        // Each stage is recorded just before its first round, so that earlier stages decide the layout of shared weights.
        for number in 1..stages {
            state = round(&routines, busy_in(number - 1), state);
            routines.push(recorder.stage(number));
        }
        if full_rounds > 0 {
            let full = || trace::repeat(full_rounds, state, |state| round(&routines, 0..stages, state));
            state = trace::with_origin(own_origin("repeat", Marks::default()), full);
        }
        for number in stages - 1 + full_rounds..stages - 1 + micro_batches {
            state = round(&routines, busy_in(number), state);
        }
        recorder.finish(&state);
    })
}

/// The last stage goes first, so that each reads its inputs before the stage before it replaces them. A copy between
/// chips synchronises them, so the copies come after all the stages.
fn round(routines: &[[Routine; 2]], busy: Range<usize>, mut state: Vec<Tensor>) -> Vec<Tensor> {
    routines[busy.clone()].iter().rev().for_each(|[work, _]| work.run(&mut state));
    routines[busy].iter().for_each(|[_, copies]| copies.run(&mut state));
    state
}
