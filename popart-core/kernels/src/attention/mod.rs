//! Flash attention: fused attention that never forms the whole matrix of scores.
//!
//! It follows Dao, Fu, Ermon, Rudra and Ré, "FlashAttention: Fast and Memory-Efficient Exact Attention with
//! IO-Awareness" (2022), with the division left to the end as in Dao's FlashAttention-2 (2023). A task takes some
//! queries of one head through the keys a block at a time: a GEMM for the scores, an online softmax, and a GEMM with
//! the values.

mod causal;
mod head;
mod softmax;
mod spec;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use causal::MASKED_SCORE;
pub use spec::{AttentionSpec, MAX_MASKS, Mask, Zeroed};

use crate::matmul::Operand;
use crate::matmul::matrix::Matrix;
use crate::matmul::microkernel::{Destination, MR};
use crate::matmul::packing::Packer;
use crate::matmul::panels::{MAX_NR, panel_width};
use crate::partition::{MIN_TASK_WORK, TASKS_PER_THREAD, even_part, parts};
use crate::scratch::{bytes_for, elements_mut, padded_stride, take};
use crate::threads::Disjoint;
use crate::vector::{MAX_LANES, Vector, rows, vectorised};
use crate::{DataType, Isa, ThreadPool};
use causal::{CausalSkip, Summation, Term};
use head::{Head, Masks};
use softmax::{Scores, SoftmaxState};
use spec::keys_seen;

/// The most keys in a block.
const BLOCK_KEYS: usize = 256;
/// The queries that are multiplied by a block at a time, so that their scores stay in L1.
const CHUNK_QUERIES: usize = 4 * MR;
/// The most queries in a task: enough to repay packing the keys and values.
const TASK_QUERIES: usize = 24 * CHUNK_QUERIES;

/// A planned `softmax(masks(scale * query @ key)) @ value`.
#[derive(Clone, Debug)]
pub struct Attention {
    spec: AttentionSpec,
    isa: Isa,
    /// How the operands are packed for `query @ key`, and for `weights @ value`.
    packers: [Packer; 2],
    skip: Option<CausalSkip>,
    block_keys: usize,
    task_queries: usize,
    workers: usize,
}

impl Attention {
    /// Plans attention for a pool of `threads` threads. Panics if the types are wrong, or the result overlaps itself.
    pub fn new(spec: &AttentionSpec, isa: Isa, threads: usize) -> Self {
        spec.check_types();
        let &AttentionSpec { queries, keys, depth, value_depth, .. } = spec;
        // Rounding only takes time unless there are instructions for it, and queries enough to reuse the keys and
        // values.
        let rounds = spec.bf16_products && isa.has_bf16_products() && queries > MR;
        let packer = |left, right, size| Packer::choose(isa, right, size, rounds, rounds).with_left(left, rounds);
        let weights = Operand::contiguous(DataType::F32, &[queries, keys], 0);
        let packers = [
            packer(&spec.query, &spec.key, [queries, depth, keys]),
            packer(&weights, &spec.value, [queries, keys, value_depth]),
        ];
        let work = (spec.heads() * queries.max(MR)).saturating_mul(keys * (depth + value_depth));
        let workers = threads.min(work / MIN_TASK_WORK).max(1);
        // Heads are the cheapest tasks. Splitting a head's queries packs its keys and values again for each part.
        let wanted = if spec.heads().is_multiple_of(workers) { 1 } else { workers * TASKS_PER_THREAD };
        let max_queries = queries.div_ceil(wanted.div_ceil(spec.heads().max(1))).min(TASK_QUERIES);
        let (block_keys, task_queries) =
            (even_part(keys, BLOCK_KEYS, MAX_NR), even_part(queries, max_queries, CHUNK_QUERIES));
        Self { spec: spec.clone(), isa, packers, skip: CausalSkip::plan(spec), block_keys, task_queries, workers }
    }

    fn sums_stride(&self) -> usize {
        self.spec.value_depth.next_multiple_of(MAX_LANES)
    }

    /// The `f32`s of scratch space for each operand of both GEMMs, for the scores and for the sums.
    fn scratch_parts(&self) -> [usize; 6] {
        let ([first, second], keys) = (self.packers, self.block_keys);
        [
            first.left_scratch([CHUNK_QUERIES, self.spec.depth]),
            first.right_scratch([self.spec.depth, keys]),
            second.left_scratch([CHUNK_QUERIES, keys]),
            second.right_scratch([keys, self.spec.value_depth]),
            CHUNK_QUERIES * padded_stride(keys),
            self.task_queries * self.sums_stride(),
        ]
    }

    fn worker_bytes(&self) -> usize {
        self.scratch_parts().map(bytes_for::<f32>).iter().sum::<usize>() + bytes_for::<SoftmaxState>(self.task_queries)
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        self.workers * self.worker_bytes()
    }

    /// Computes the result. Each slice starts at its operand's first element, and a mask that has no operand reads
    /// none.
    pub fn run(
        &self,
        pool: &ThreadPool,
        [query, key, value]: [&[u8]; 3],
        masks: &[&[u8]; MAX_MASKS],
        result: &mut [u8],
        scratch: &mut [u8],
    ) {
        let spec = &self.spec;
        spec.check_extents([query, key, value, result], masks);
        let (result, tasks) = (Disjoint::new(elements_mut::<f32>(result)), spec.queries.div_ceil(self.task_queries));
        let scratch = &mut scratch[..self.scratch_bytes()];
        pool.run_with_scratch(spec.heads() * tasks, scratch, self.worker_bytes(), |task, mut scratch| {
            let (index, first) = (task / tasks, task % tasks * self.task_queries);
            let queries = first..spec.queries.min(first + self.task_queries);
            let [query, key, value] = [(&spec.query, query), (&spec.key, key), (&spec.value, value)]
                .map(|(operand, bytes)| Matrix::of(operand, bytes, operand.offset(&spec.batch, index)));
            let start =
                |number| spec.masks.get(number).and_then(Mask::operand).map_or(0, |it| it.offset(&spec.batch, index));
            let masks = Masks { masks: &spec.masks, bytes: masks, starts: std::array::from_fn(start) };
            let states = &mut take::<SoftmaxState>(&mut scratch, self.task_queries)[..queries.len()];
            let mut parts = self.scratch_parts().map(|count| take::<f32>(&mut scratch, count));
            let to =
                result.start().wrapping_add(spec.result.offset(&spec.batch, index) + first * spec.result.row_stride);
            // SAFETY: every extent was checked, and each task has its own rows of the result.
            unsafe { self.run_task(&Head { query, key, value, masks }, queries, states, &mut parts, to) };
        });
    }

    /// Computes some queries' rows of the result, which start at `to`.
    ///
    /// Whether keys are skipped is decided for a head and for a chunk, never for a task, so that threads change no bit.
    ///
    /// # Safety
    /// The head must have the spec's extents, and the queries must be among the spec's. Nothing else may use their rows
    /// of the result.
    unsafe fn run_task(
        &self,
        head: &Head<'_>,
        queries: Range<usize>,
        states: &mut [SoftmaxState],
        scratch: &mut [&mut [f32]; 6],
        to: *mut f32,
    ) {
        let (spec, isa) = (&self.spec, self.isa);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let skip = self.skip.map(|skip| skip.for_head(head));
            let sums = &mut Summation { isa, buffer: scratch[4] };
            let skip = skip.filter(|skip| skip.is_exact_for_head(spec, head, sums));
            self.attend(head, queries.clone(), skip.map(|skip| skip.ahead), states, scratch);
            self.divide(head, queries.start, states, scratch, to);
            let Some(skip) = skip else { return };
            // Skipping was optimistic. Chunks for which it may have changed the result are computed again in full.
            for (chunk, states) in parts(queries.clone(), CHUNK_QUERIES).zip(states.chunks_mut(CHUNK_QUERIES)) {
                let sums = &mut Summation { isa, buffer: scratch[4] };
                if !skip.is_exact_for_queries(spec, head, chunk.clone(), states, sums) {
                    let to = to.wrapping_add((chunk.start - queries.start) * spec.result.row_stride);
                    self.attend(head, chunk.clone(), None, states, scratch);
                    self.divide(head, chunk.start, states, scratch, to);
                }
            }
        }
    }

    /// Leaves each query's sum of weighted values in the last part of `scratch`, and the sum of its weights in
    /// `states`. It skips whole panels of keys that are more than `ahead` beyond every query of a chunk.
    ///
    /// # Safety
    /// The head must have the spec's extents, and the queries must be among the spec's.
    unsafe fn attend(
        &self,
        head: &Head<'_>,
        queries: Range<usize>,
        ahead: Option<isize>,
        states: &mut [SoftmaxState],
        scratch: &mut [&mut [f32]; 6],
    ) {
        let (&AttentionSpec { depth, value_depth, scale, .. }, isa, [first, second]) =
            (&self.spec, self.isa, self.packers);
        let [query_scratch, key_scratch, weight_scratch, value_scratch, floats, sums] = scratch;
        let (stride, sums_stride) = (padded_stride(self.block_keys), self.sums_stride());
        states.fill(SoftmaxState::START);
        sums.fill(0.0);
        let blocks = parts(0..self.spec.keys, self.block_keys);
        for keys in blocks.take_while(|keys| keys.start < keys_seen(queries.end - 1, ahead, self.spec.keys)) {
            // SAFETY: the blocks and chunks are within the operands, and the scratch space holds each.
            unsafe {
                let key = first.pack_right(head.key.at(0, keys.start), [depth, keys.len()], key_scratch);
                let value = second.pack_right(head.value.at(keys.start, 0), [keys.len(), value_depth], value_scratch);
                for chunk in parts(queries.clone(), CHUNK_QUERIES) {
                    let seen = keys_seen(chunk.end - 1, ahead, self.spec.keys).saturating_sub(keys.start);
                    let (rows, width) = (chunk.len(), keys.len().min(seen.next_multiple_of(panel_width(isa))));
                    if width == 0 {
                        continue;
                    }
                    let query = first.pack_left(head.query.at(chunk.start, 0), [rows, depth], query_scratch);
                    key.multiply(query, [rows, depth, width], Destination::new(floats.as_mut_ptr(), stride));

                    let row = chunk.start - queries.start;
                    let (states, sums) = (&mut states[row..][..rows], &mut sums[row * sums_stride..]);
                    let mut scores = Scores { floats, stride, queries: chunk, keys: keys.start..keys.start + width };
                    vectorised!(isa, V => {
                        scores.scale_and_mask(scale, &head.masks);
                        scores.exponentiate::<V>(states, sums, sums_stride);
                    });

                    let weights = Matrix::rows(floats.as_ptr(), stride);
                    let weights = second.pack_left(weights, [rows, width], weight_scratch);
                    let to = Destination::new(sums.as_mut_ptr(), sums_stride).accumulating();
                    value.multiply(weights, [rows, width, value_depth], to);
                }
            }
        }
    }

    /// Divides the sums of weighted values by the sums of weights, into rows of the result that start at `to`.
    ///
    /// # Safety
    /// The head must have the spec's extents, and the queries must be among the spec's. Nothing else may use their rows
    /// of the result.
    unsafe fn divide(
        &self,
        head: &Head<'_>,
        first_query: usize,
        states: &[SoftmaxState],
        [.., buffer, sums]: &mut [&mut [f32]; 6],
        to: *mut f32,
    ) {
        let (&Operand { row_stride, column_stride, .. }, width) = (&self.spec.result, self.spec.value_depth);
        // SAFETY: the caller has these rows to itself.
        unsafe {
            vectorised!(self.isa, V => for (row, state) in states.iter().enumerate() {
                let (sums, to) = (&mut sums[row * self.sums_stride()..][..width], to.wrapping_add(row * row_stride));
                let mut factor = state.total.recip();
                // A sum over no keys is zero, but a softmax of keys that are all hidden is NaN.
                if !factor.is_finite() && (self.spec.zeroed == Zeroed::NanRows || self.spec.keys == 0) {
                    factor = 1.0;
                    // The weights are zeros, and so are the sums unless a value isn't finite.
                    for (column, sum) in sums.iter_mut().enumerate().filter(|_| state.total != 0.0) {
                        *sum = Summation { isa: self.isa, buffer }.of(head.value.at(0, column), [self.spec.keys, 1], Term::Zero);
                    }
                } else if !factor.is_finite() && self.spec.zeroed == Zeroed::MaskedRows && head.masks.hide_all(first_query + row, self.spec.keys) {
                    factor = 1.0;
                    sums.fill(0.0);
                }
                if column_stride == 1 && width > 0 {
                    rows::map(Some(sums), std::slice::from_raw_parts_mut(to, width), V::splat(0.0), |sums| sums * sums.constant(factor));
                } else {
                    sums.iter().enumerate().for_each(|(column, sum)| to.add(column * column_stride).write(sum * factor));
                }
            });
        }
    }
}
