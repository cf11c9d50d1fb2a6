//! Pipelining: the graph of one micro-batch becomes a program for many, in which the chips work at the same time.
//!
//! `flow` cuts the graph into stages, `stages` finds what each computes and what they pass on, `order` sorts that, `routines`
//! records them and `schedule` runs them. The results are those of running the micro-batches one after another.

mod flow;
mod order;
mod routines;
mod schedule;
mod stages;

use crate::ir::Graph;
use crate::types::{Result, ensure};
use flow::Flow;
pub use routines::{INPUT_STREAM, OUTPUT_STREAM};

/// A pipeline, whose two passes come at two points of compiling.
pub struct Pipeline {
    /// How many micro-batches go through it in one run.
    pub micro_batches: usize,
    /// The prefix of the accumulators' names. They are variables that are zero between runs, and are read only to add to
    /// them. What follows the last such addition runs once, after the pipeline: in training, that is the update.
    pub totals: String,
}

impl Pipeline {
    /// Keeps what a micro-batch assigns from being pruned, even if the update assigns the same variable again.
    pub fn keep_assignments(&self, step: &mut Graph) {
        flow::keep_assignments(step, &self.totals);
    }

    /// The program for a graph of primitives. Its inputs and outputs become streams, with an item for each micro-batch.
    pub fn apply(&self, graph: &Graph) -> Result<Graph> {
        let flow = Flow::new(graph, &self.totals);
        ensure!(
            flow.chips.len() > 1,
            "enable_pipelining needs ops on at least two IPUs: place them with `#[ipu(n)]`, or set auto_fit on a device that has several"
        );
        schedule::record(&flow, &stages::plan(&flow)?, self.micro_batches)
    }
}
