//! Flash attention: fused attention that never forms the whole matrix of scores.
//!
//! It follows Dao, Fu, Ermon, Rudra and Ré, "FlashAttention: Fast and Memory-Efficient Exact Attention with
//! IO-Awareness" (2022), with the division left to the end as in Dao's FlashAttention-2 (2023). A task takes some
//! queries of one head through the keys a block at a time: a GEMM for the scores, an online softmax, and a GEMM with
//! the values. Query heads that share keys and values are stacked into one, so that they share the reading of those too.

mod causal;
mod head;
mod segments;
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
use crate::partition::{MIN_TASK_WORK, TASKS_PER_THREAD, even_part, overlap, parts};
use crate::scratch::{bytes_for, elements_mut, padded_stride, take};
use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::{MAX_LANES, Vector, rows, vectorised};
use crate::{DataType, Isa, ThreadPool};
use causal::{CausalSkip, Summation, Term};
use head::{Group, Head, Masks};
use segments::Segments;
use softmax::{Scores, SoftmaxState};
use spec::Band;

/// The most keys in a block.
const BLOCK_KEYS: usize = 256;
/// The rows of queries that are multiplied by a block at a time, so that their scores stay in L1.
const CHUNK_ROWS: usize = 4 * MR;
/// The most rows in a task: enough to repay packing the keys and values.
const TASK_ROWS: usize = 24 * CHUNK_ROWS;

/// The query, the key and the value, and what each mask reads.
type Inputs<'a> = ([&'a [u8]; 3], &'a [&'a [u8]; MAX_MASKS]);

/// A planned `softmax(masks(scale * query @ key)) @ value`.
#[derive(Clone, Debug)]
pub struct Attention {
    spec: AttentionSpec,
    isa: Isa,
    /// How the operands are packed for `query @ key`, and for `weights @ value`.
    packers: [Packer; 2],
    skip: Option<CausalSkip>,
    group: Group,
    segments: Option<Segments>,
    block_keys: usize,
    task_rows: usize,
    workers: usize,
}

impl Attention {
    /// Plans attention for a pool of `threads` threads. Panics if the types are wrong, or the result overlaps itself.
    pub fn new(spec: &AttentionSpec, isa: Isa, threads: usize) -> Self {
        spec.check_types();
        let (&AttentionSpec { depth, value_depth, .. }, group) = (spec, spec.group());
        let (heads, rows, keys) = (spec.heads() / group, product([spec.queries, group]), spec.keys_read());
        // Rounding only takes time unless there are instructions for it, and rows enough to reuse the keys and values.
        let rounds = spec.bf16_products && isa.has_bf16_products() && rows > MR;
        let packer = |left, right, size| Packer::choose(isa, right, size, rounds, rounds).with_left(left, rounds);
        // The weights lie in scratch space, and so do a group's queries.
        let floats = Operand::contiguous(DataType::F32, &[1, 1], 0);
        let packers = [
            packer(if group > 1 { &floats } else { &spec.query }, &spec.key, [rows, depth, keys]),
            packer(&floats, &spec.value, [rows, keys, value_depth]),
        ];
        let work = product([heads, rows.max(MR), keys, depth.saturating_add(value_depth)]);
        let workers = threads.min(work / MIN_TASK_WORK).max(1);
        // Heads are the cheapest tasks. Splitting a head's rows packs its keys and values again for each part.
        let wanted = if heads.is_multiple_of(workers) { 1 } else { workers * TASKS_PER_THREAD };
        let max_rows = rows.div_ceil(wanted.div_ceil(heads.max(1))).min(TASK_ROWS);
        let (block_keys, task_rows) = (even_part(keys, BLOCK_KEYS, MAX_NR), even_part(rows, max_rows, CHUNK_ROWS));
        let is_decoding = spec.queries == 1 && rows <= CHUNK_ROWS;
        let segments = Segments::plan(heads, keys, rows, sums_stride(spec)).filter(|_| is_decoding);
        let (skip, group) = (CausalSkip::plan(spec), Group(group));
        Self { spec: spec.clone(), isa, packers, skip, group, segments, block_keys, task_rows, workers }
    }

    /// The scratch space that the segments leave their results in.
    fn partial_bytes(&self) -> usize {
        self.segments.map_or(0, |it| product([self.spec.heads() / self.group.0, it.count, it.bytes()]))
    }

    /// The `f32`s of scratch space for each operand of both GEMMs, for the scores and for the sums.
    fn scratch_parts(&self) -> [usize; 6] {
        let ([first, second], keys) = (self.packers, self.block_keys);
        [
            first.left_scratch([CHUNK_ROWS, self.spec.depth]),
            first.right_scratch([self.spec.depth, keys]),
            second.left_scratch([CHUNK_ROWS, keys]),
            second.right_scratch([keys, self.spec.value_depth]),
            CHUNK_ROWS * padded_stride(keys),
            self.task_rows * sums_stride(&self.spec),
        ]
    }

    fn take_parts<'a>(&self, scratch: &mut &'a mut [u8]) -> [&'a mut [f32]; 6] {
        self.scratch_parts().map(|count| take(scratch, count))
    }

    /// The `f32`s of scratch space that a group's queries are stacked in.
    fn stacked_queries(&self) -> usize {
        product([(self.group.0 > 1).into(), self.task_rows, padded_stride(self.spec.depth)])
    }

    fn worker_bytes(&self) -> usize {
        let floats = self.scratch_parts().into_iter().chain([self.stacked_queries()]).map(bytes_for::<f32>);
        floats.fold(bytes_for::<SoftmaxState>(self.task_rows), usize::saturating_add)
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        product([self.workers, self.worker_bytes()]).saturating_add(self.partial_bytes())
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
        let (spec, group) = (&self.spec, self.group);
        spec.check_extents([query, key, value, result], masks);
        let (result, rows) = (Disjoint::new(elements_mut::<f32>(result)), spec.queries * group.0);
        let (tasks, scratch) = (rows.div_ceil(self.task_rows), scratch.get_mut(..self.scratch_bytes()));
        let scratch = scratch.expect("the scratch space is too small");
        let inputs = ([query, key, value], masks);
        if let Some(segments) = self.segments {
            // SAFETY: every extent was checked.
            return unsafe { self.decode(pool, segments, inputs, &result, scratch) };
        }
        pool.run_with_scratch(spec.heads() / group.0 * tasks, scratch, self.worker_bytes(), |task, mut scratch| {
            let (index, first) = (task / tasks, task % tasks * self.task_rows);
            let rows = first..rows.min(first + self.task_rows);
            let states = &mut take::<SoftmaxState>(&mut scratch, self.task_rows)[..rows.len()];
            // SAFETY: every extent was checked, and each task has its own rows of the result.
            unsafe {
                let head = self.head(inputs, index, rows, &mut scratch);
                self.run_task(&head, states, &mut self.take_parts(&mut scratch), self.first_row(&result, index));
            }
        });
    }

    /// Computes the result by segments.
    ///
    /// # Safety
    /// The inputs and the result must have the spec's extents.
    unsafe fn decode(
        &self,
        pool: &ThreadPool,
        segments: Segments,
        inputs: Inputs<'_>,
        result: &Disjoint<'_, f32>,
        scratch: &mut [u8],
    ) {
        let ((partials, scratch), rows) = (scratch.split_at_mut(self.partial_bytes()), 0..self.group.0);
        let attend = |task: usize, partial: &mut [u8], mut scratch: &mut [u8]| {
            // SAFETY: the caller's promise is passed on, and a segment's keys are among its head's.
            unsafe {
                let head = self.head(inputs, task / segments.count, rows.clone(), &mut scratch);
                let Some(keys) = segments.split(head.keys.clone()).nth(task % segments.count) else { return };
                let ((states, sums), mut parts) = (segments.partial(partial), self.take_parts(&mut scratch));
                parts[5] = sums;
                self.attend(&Head { keys, ..head }, rows.clone(), None, states, &mut parts);
            }
        };
        pool.chunks_with_scratch(partials, segments.bytes(), scratch, self.worker_bytes(), attend);
        for (index, partials) in partials.chunks_exact_mut(segments.count * segments.bytes()).enumerate() {
            let mut scratch = &mut *scratch;
            // SAFETY: the caller's promise is passed on, and the tasks have ended.
            unsafe {
                let head = self.head(inputs, index, 0..0, &mut scratch);
                let ((states, sums), mut parts) =
                    (segments.merge(head.keys.clone(), partials), self.take_parts(&mut scratch));
                parts[5] = sums;
                self.divide(&head, 0, states, &mut parts, self.first_row(result, index));
            }
        }
    }

    /// Where the result of the head of keys of this number starts.
    fn first_row(&self, result: &Disjoint<'_, f32>, index: usize) -> *mut f32 {
        result.start().wrapping_add(self.spec.result.offset(&self.spec.batch, index * self.group.0))
    }

    /// The operands of the head of keys of this number. Its stacked queries take some of `scratch`.
    ///
    /// # Safety
    /// The inputs must have the spec's extents, and the head must have these rows, which must be no more than a task's.
    unsafe fn head<'a>(
        &'a self,
        ([query, key, value], bytes): Inputs<'a>,
        index: usize,
        rows: Range<usize>,
        scratch: &mut &mut [u8],
    ) -> Head<'a> {
        let (spec, group) = (&self.spec, self.group);
        let offset = |operand: &Operand| operand.offset(&spec.batch, index * group.0);
        let [query, key, value] = [(&spec.query, query), (&spec.key, key), (&spec.value, value)]
            .map(|(operand, bytes)| Matrix::of(operand, bytes, offset(operand)));
        let starts = std::array::from_fn(|number| spec.masks.get(number).and_then(Mask::operand).map_or(0, offset));
        let masks = Masks { masks: &spec.masks, bytes, starts, group };
        let band = masks.first_band().filter(|_| spec.zeroed == Zeroed::MaskedRows);
        let keys = band.map_or(0..spec.keys, |band| band.seen(0..spec.queries, &(0..spec.keys)));
        // SAFETY: the caller's promise is passed on.
        let query = unsafe { self.stack(query, rows.clone(), take(scratch, self.stacked_queries())) };
        Head { rows, query, key, value, keys, masks }
    }

    /// Some rows of the group whose first head is `query`, as one matrix.
    ///
    /// # Safety
    /// The group must have these rows, which must be no more than a task's. `scratch` must be that for stacked queries.
    unsafe fn stack(&self, query: Matrix, rows: Range<usize>, scratch: &mut [f32]) -> Matrix {
        if self.group.0 == 1 {
            return query.at(rows.start, 0);
        }
        let (depth, stride) = (self.spec.depth, padded_stride(self.spec.depth));
        for (row, to) in rows.zip(scratch.chunks_exact_mut(stride)) {
            let start = query.start.wrapping_add(self.group.offset(&self.spec.query, row) * query.data_type.size());
            // SAFETY: the row is there, and `to` holds it in whole vectors.
            unsafe { Matrix { start, ..query }.copy(self.isa, [1, depth], to.as_mut_ptr(), stride) };
        }
        Matrix::rows(scratch.as_ptr(), stride)
    }

    /// Computes the head's rows of the result, whose row 0 is at `to`.
    ///
    /// Whether keys are skipped is decided for a head and for a chunk, never for a task, so that threads change no bit.
    ///
    /// # Safety
    /// The head must have the spec's extents. Nothing else may use its rows of the result.
    unsafe fn run_task(
        &self,
        head: &Head<'_>,
        states: &mut [SoftmaxState],
        scratch: &mut [&mut [f32]; 6],
        to: *mut f32,
    ) {
        let (spec, isa) = (&self.spec, self.isa);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let sums = &mut Summation { isa, buffer: scratch[4] };
            let skip = self.skip.zip(head.masks.first_band());
            let skip = skip.filter(|&(skip, band)| skip.is_exact_for_head(spec, head, band, sums));
            self.attend(head, head.rows.clone(), skip.map(|(_, band)| band), states, scratch);
            self.divide(head, head.rows.start, states, scratch, to);
            let Some((skip, band)) = skip else { return };
            // Skipping was optimistic. Chunks for which it may have changed the result are computed again in full.
            for (chunk, states) in parts(head.rows.clone(), CHUNK_ROWS).zip(states.chunks_mut(CHUNK_ROWS)) {
                let sums = &mut Summation { isa, buffer: scratch[4] };
                if !skip.is_exact_for_rows(spec, head, band, &chunk, states, sums) {
                    self.attend(head, chunk.clone(), None, states, scratch);
                    self.divide(head, chunk.start, states, scratch, to);
                }
            }
        }
    }

    /// Leaves each row's sum of weighted values in the last part of `scratch`, and the sum of its weights in `states`.
    /// Of the keys that `band` hides from a whole chunk, it skips the earlier blocks and the later panels.
    ///
    /// # Safety
    /// The head must have the spec's extents, and these must be among its rows.
    unsafe fn attend(
        &self,
        head: &Head<'_>,
        rows: Range<usize>,
        band: Option<Band>,
        states: &mut [SoftmaxState],
        scratch: &mut [&mut [f32]; 6],
    ) {
        let (&AttentionSpec { depth, value_depth, scale, .. }, isa, [first, second]) =
            (&self.spec, self.isa, self.packers);
        let [query_scratch, key_scratch, weight_scratch, value_scratch, floats, sums] = scratch;
        let (stride, sums_stride) = (padded_stride(self.block_keys), sums_stride(&self.spec));
        states.fill(SoftmaxState::START);
        sums[..rows.len() * sums_stride].fill(0.0);
        let wanted = head.seen(band, &rows);
        for keys in parts(head.keys.clone(), self.block_keys).filter(|keys| !overlap(keys, &wanted).is_empty()) {
            // SAFETY: the blocks and chunks are within the operands, and the scratch space holds each.
            unsafe {
                let key = first.pack_right(head.key.at(0, keys.start), [depth, keys.len()], key_scratch);
                let value = second.pack_right(head.value.at(keys.start, 0), [keys.len(), value_depth], value_scratch);
                for chunk in parts(rows.clone(), CHUNK_ROWS) {
                    let seen = head.seen(band, &chunk);
                    if overlap(&keys, &seen).is_empty() {
                        continue;
                    }
                    let (height, row) = (chunk.len(), chunk.start - rows.start);
                    let width = keys.len().min((seen.end - keys.start).next_multiple_of(panel_width(isa)));
                    let query = first.pack_left(head.query_at(chunk.start), [height, depth], query_scratch);
                    key.multiply(query, [height, depth, width], Destination::new(floats.as_mut_ptr(), stride));

                    let (states, sums) = (&mut states[row..][..height], &mut sums[row * sums_stride..]);
                    let mut scores = Scores { floats, stride, rows: chunk, keys: keys.start..keys.start + width };
                    vectorised!(isa, V => {
                        scores.scale_and_mask(scale, &head.masks);
                        scores.exponentiate::<V>(states, sums, sums_stride);
                    });

                    let weights = Matrix::rows(floats.as_ptr(), stride);
                    let weights = second.pack_left(weights, [height, width], weight_scratch);
                    let to = Destination::new(sums.as_mut_ptr(), sums_stride).accumulating();
                    value.multiply(weights, [height, width, value_depth], to);
                }
            }
        }
    }

    /// Divides the sums of weighted values by the sums of weights, into the result whose row 0 is at `to`.
    ///
    /// # Safety
    /// The head must have the spec's extents, and a row from `first_row` on for each state. Nothing else may use those
    /// rows of the result.
    unsafe fn divide(
        &self,
        head: &Head<'_>,
        first_row: usize,
        states: &[SoftmaxState],
        [.., buffer, sums]: &mut [&mut [f32]; 6],
        to: *mut f32,
    ) {
        let (result @ &Operand { column_stride, .. }, width) = (&self.spec.result, self.spec.value_depth);
        // SAFETY: the caller has these rows to itself.
        unsafe {
            vectorised!(self.isa, V => for (row, state) in states.iter().enumerate() {
                let (sums, to) = (&mut sums[row * sums_stride(&self.spec)..][..width], to.wrapping_add(self.group.offset(result, first_row + row)));
                let mut factor = state.total.recip();
                // A sum over no keys is zero, but a softmax of keys that are all hidden is NaN.
                if !factor.is_finite() && (self.spec.zeroed == Zeroed::NanRows || self.spec.keys == 0) {
                    factor = 1.0;
                    // The weights are zeros, and so are the sums unless a value isn't finite.
                    for (column, sum) in sums.iter_mut().enumerate().filter(|_| state.total != 0.0) {
                        *sum = Summation { isa: self.isa, buffer }.of(head.value.at(0, column), [self.spec.keys, 1], Term::Zero);
                    }
                } else if !factor.is_finite() && self.spec.zeroed == Zeroed::MaskedRows && head.masks.hide_all(first_row + row, &head.keys) {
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

/// The distance between the rows of sums of weighted values.
fn sums_stride(spec: &AttentionSpec) -> usize {
    spec.value_depth.next_multiple_of(MAX_LANES)
}
