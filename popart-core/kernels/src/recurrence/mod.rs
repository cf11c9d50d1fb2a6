//! The recurrence of an RNN, a GRU or an LSTM, from its first step to its last, and its gradient.
//!
//! As in Appleyard, Kočiský and Blunsom, "Optimizing Performance of Recurrent Neural Networks on GPUs" (2016), the input's
//! share of the gates is one GEMM beforehand, and the gates follow the state's product while that is in cache. As in Diamos
//! et al., "Persistent RNNs" (2016), each thread keeps to its own weights, so that they stay in its cache.

mod backward;
mod spec;
mod step;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use spec::{Cell, Layer, Pass, RecurrenceOperands, RecurrenceSpec};

use crate::matmul::microkernel::MR;
use crate::matmul::panels::{Format, PackedLayout, panel_width};
use crate::partition::{MIN_TASK_WORK, part_start};
use crate::scratch::{bytes_for, elements, elements_mut, padded_stride, take};
use crate::size::product;
use crate::threads::{Disjoint, Progress, in_lockstep};
use crate::{Isa, ThreadPool};
use step::Sequences;

/// The most threads that take part.
const MAX_WORKERS: usize = 32;
/// The fewest multiply-adds in a thread's share of a step that repay the barrier after it.
const MIN_STEP_WORK: usize = 1 << 15;
/// The most weights that stay in a core's L2 cache from one step to the next.
const CACHED_WEIGHTS: usize = 256 << 10;

/// A planned recurrence.
///
/// Directions and sequences are independent, so they go to different teams of threads. A team shares out the hidden units,
/// and meets after each step. Every sum is taken in one order, however the work is split.
#[derive(Clone, Debug)]
pub struct Recurrence {
    spec: RecurrenceSpec,
    /// That of one gate's weights, or in the backward pass of one direction's.
    layout: PackedLayout,
    /// The sizes of `x`, the packed weights, the biases, the first state and the result.
    bytes: [usize; 5],
    /// How many directions run at once.
    concurrent: usize,
    /// How many teams share a direction's sequences.
    teams: usize,
    team_size: usize,
}

impl Recurrence {
    /// Plans a recurrence for a pool of `threads` threads.
    pub fn new(spec: &RecurrenceSpec, isa: Isa, threads: usize) -> Self {
        let &RecurrenceSpec { layer, time, batch, directions, hidden } = spec;
        let weights = product([layer.cell.gates(), hidden, hidden]);
        // Reading the weights takes about as long as multiplying them by two rows.
        let workers = (product([time, directions, batch.max(2), weights]) / MIN_TASK_WORK).clamp(1, threads.max(1));
        let workers = workers.min(MAX_WORKERS);
        let widest = |rows| (product([rows, weights]) / MIN_STEP_WORK).min(hidden.div_ceil(panel_width(isa))).max(1);
        // Threads first share the weights until each one's part stays in its cache, which matters less the more sequences use
        // it. Then they take what needs no barrier.
        let sharers = weights.div_ceil(product([CACHED_WEIGHTS, batch.max(1)]));
        let spare = workers / sharers.clamp(1, workers.min(widest(1)));
        let concurrent = directions.clamp(1, spare);
        let teams = (batch / MR).clamp(1, spare / concurrent);
        let team_size = widest(batch / teams).min(workers / (concurrent * teams));
        assert!(layer.pass == Pass::Forward || layer.cell.is_trainable(), "the cell has only a forward pass");
        let gates = layer.cell.gates();
        let (matrices, depth) =
            if layer.pass == Pass::Backward { (1, product([gates, hidden])) } else { (gates, hidden) };
        let layout = PackedLayout { isa, format: Format::F32, depth, columns: hidden };
        let floats = |shape: &[usize]| product(shape.iter().copied().chain([size_of::<f32>()]));
        let [x, _, biases, first] = spec.operand_shapes().map(|shape| floats(&shape));
        let bytes = [x, product([directions, matrices, layout.bytes()]), biases, first, floats(&spec.result_shape())];
        Self { spec: *spec, layout, bytes, concurrent, teams, team_size }
    }

    /// The distance between one sequence's sums of products and the next one's.
    fn sums_stride(&self) -> usize {
        padded_stride(product([self.spec.layer.cell.gates(), self.spec.hidden]))
    }

    fn sums_count(&self) -> usize {
        product([self.spec.directions, self.spec.batch, self.sums_stride()])
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        bytes_for::<f32>(self.sums_count())
    }

    /// Computes the result of the pass.
    pub fn run(&self, pool: &ThreadPool, operands: RecurrenceOperands<'_>, result: &mut [u8], mut scratch: &mut [u8]) {
        let (&RecurrenceSpec { layer, time, batch, directions, hidden }, layout) = (&self.spec, self.layout);
        let sizes = [operands.x, operands.weights, operands.biases, operands.first, result].map(<[u8]>::len);
        assert_eq!(sizes, self.bytes, "an operand has the wrong size");
        assert!(
            operands.lengths.is_none_or(|it| it.len() == product([batch, size_of::<i64>()])),
            "lengths are missing"
        );
        if result.is_empty() {
            return;
        }
        let [x, weights, biases, first] =
            [operands.x, operands.weights, operands.biases, operands.first].map(elements::<f32>);
        let lengths = operands.lengths.map(elements::<i64>);
        let (result, sums) =
            (Disjoint::new(elements_mut(result)), Disjoint::new(take(&mut scratch, self.sums_count())));
        let (sums_stride, width) = (self.sums_stride(), panel_width(layout.isa));
        let sequences =
            Sequences { spec: self.spec, layout, x, weights, biases, first, lengths, result, sums, sums_stride };
        // The reset gate must be whole before the new gate's product can start.
        let phases = if layer.cell == Cell::GruResetFirst { 2 } else { 1 };
        let is_backward = layer.pass == Pass::Backward;

        for start in (0..directions).step_by(self.concurrent) {
            let progress: [Progress; MAX_WORKERS] = Default::default();
            pool.run(self.concurrent.min(directions - start) * self.teams * self.team_size, |worker, _| {
                let (team, own) = (worker / self.team_size, worker % self.team_size);
                let (direction, rows) = (start + team / self.teams, share(batch, self.teams, team % self.teams));
                let team = &progress[team * self.team_size..][..self.team_size];
                in_lockstep(team, own, time * phases + usize::from(is_backward), |round, member| {
                    let panels = share(layout.panel_count(), self.team_size, member);
                    let units = panels.start * width..hidden.min(panels.end * width);
                    // SAFETY: the extents were checked, no other task has these units of these rows of this direction,
                    // and the rounds before this one have finished.
                    unsafe {
                        match is_backward {
                            true => sequences.retreat(direction, time - round, rows.clone(), units),
                            false => sequences.step(direction, round / phases, round % phases, rows.clone(), units),
                        }
                    };
                });
            });
        }
    }
}

/// One of `parts` even shares of `0..total`.
fn share(total: usize, parts: usize, part: usize) -> Range<usize> {
    part_start(total, parts, part)..part_start(total, parts, part + 1)
}
