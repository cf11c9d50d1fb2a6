//! The gradient of a convolution's filters, as an implicit GEMM: the transposed im2col matrix times the output's
//! gradient.
//!
//! The inner dimension, the positions, is by far the longest, so this is a split-K GEMM. The splits depend only on the
//! shape, and their products are added in order, so the number of threads doesn't change the result.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::depthwise_gradient;
use super::images::Images;
use super::padded::{Conversion, Padded};
use crate::conv::ConvSpec;
use crate::matmul::macrokernel::Panels;
use crate::matmul::matrix::Matrix;
use crate::matmul::microkernel::{Destination, LeftBlock, RowOffsets};
use crate::matmul::panels::{Format, PackedLayout};
use crate::partition::{even_part, parts};
use crate::scratch::{bytes_for, elements, elements_mut, take};
use crate::threads::Disjoint;
use crate::vector::MAX_LANES;
use crate::{Isa, ThreadPool, multiversion};

/// The most positions that are multiplied at a time.
const CHUNK: usize = 256;
/// The most rows and columns of the result in a task.
const TASK_SIZE: [usize; 2] = [384, 256];
/// How many tasks the splits are to make, if there are enough positions.
const TASKS: usize = 16;
/// The fewest elements of the result that are worth handing to another thread, when the splits' sums are added.
const MIN_ADDED: usize = 1 << 13;

/// The gradient of a convolution's filters, from its input and the gradient of its output.
#[derive(Clone, Debug)]
pub struct ConvWeights {
    images: Images,
    /// With one channel to a group there is no matrix to multiply, and so none of this.
    gemm: Option<Gemm>,
    isa: Isa,
    filters: usize,
    result_elements: usize,
    /// The rows of positions in a split.
    split: usize,
    threads: usize,
}

impl ConvWeights {
    /// Plans the gradient for a pool of `threads` threads. Panics where [`Conv::new`](super::Conv::new) does.
    pub fn new(spec: &ConvSpec, isa: Isa, threads: usize) -> Self {
        let (images, filters) = (Images::of(spec), spec.filters);
        let gemm = (!spec.is_depthwise()).then(|| Gemm::new(spec, isa));
        let splits = TASKS.div_ceil(gemm.as_ref().map_or(1, Gemm::blocks));
        let split = images.position_rows().div_ceil(splits).max(chunk_rows(&images));
        Self { images, gemm, isa, filters, result_elements: spec.filters_shape().iter().product(), split, threads }
    }

    fn splits(&self) -> usize {
        self.images.position_rows().div_ceil(self.split)
    }

    /// The elements of the sums of all splits but the first, which goes straight to the result.
    fn partial_elements(&self) -> usize {
        (self.splits() - 1) * self.result_elements
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        let gemm = self.gemm.as_ref().map_or(0, |it| it.padded.scratch_bytes() + self.threads * it.worker_bytes());
        gemm + bytes_for::<f32>(self.partial_elements())
    }

    /// Computes `filters`, which has the shape of the convolution's filters.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], output: &[u8], filters: &mut [u8], mut scratch: &mut [u8]) {
        let (input, output, filters) = (elements(input), elements(output), elements_mut::<f32>(filters));
        let (images, size) = (&self.images, self.result_elements);
        images.check(input, output, self.filters);
        assert_eq!(filters.len(), size);
        let input = self.gemm.as_ref().map_or(input, |gemm| gemm.padded.of(pool, input, 0.0, &mut scratch));
        let partials = take::<f32>(&mut scratch, self.partial_elements());
        let (first, others) = (Disjoint::new(filters), Disjoint::new(partials));
        let (blocks, worker_bytes) = self.gemm.as_ref().map_or((1, 0), |gemm| (gemm.blocks(), gemm.worker_bytes()));
        pool.run_with_scratch(self.splits() * blocks, scratch, worker_bytes, |task, scratch| {
            let (split, block) = (task / blocks, task % blocks);
            let sums = if split == 0 { first.start() } else { others.start().wrapping_add((split - 1) * size) };
            let rows = split * self.split..images.position_rows().min((split + 1) * self.split);
            // SAFETY: every size was checked, and each task has its own block of its split's sums.
            unsafe {
                if let Some(gemm) = &self.gemm {
                    return gemm.multiply(block, rows, [input, output], sums, scratch);
                }
                let positions = rows.start * images.across.positions..rows.end * images.across.positions;
                depthwise_gradient::sum(self.isa, images, positions, [input, output], from_raw_parts_mut(sums, size));
            }
        });
        pool.chunks(if partials.is_empty() { &mut [] } else { filters }, MIN_ADDED, |task, sums| {
            multiversion(
                self.isa,
                #[inline(always)]
                || {
                    for partial in partials.chunks_exact(size) {
                        sums.iter_mut().zip(&partial[task * MIN_ADDED..]).for_each(|(sum, term)| *sum += term);
                    }
                },
            )
        });
    }
}

/// The most rows of positions that are multiplied at a time.
fn chunk_rows(images: &Images) -> usize {
    (CHUNK / images.across.positions).max(1)
}

#[derive(Clone, Debug)]
struct Gemm {
    images: Images,
    padded: Padded,
    /// Where each channel of each tap lies in a window.
    rows: Vec<usize>,
    isa: Isa,
    groups: usize,
    /// The rows and columns of one group's result, and of a task's part of it.
    size: [usize; 2],
    task_size: [usize; 2],
}

impl Gemm {
    fn new(spec: &ConvSpec, isa: Isa) -> Self {
        let (images, groups) = (Images::of(spec), spec.groups);
        let size = [images.taps() * spec.channels / groups, spec.filters / groups];
        let task_size = [0, 1].map(|axis| even_part(size[axis], TASK_SIZE[axis], MAX_LANES));
        let padded = Padded::new(images, groups, Conversion::Floats);
        let rows = padded.taps().flat_map(|tap| tap..tap + spec.channels / groups).collect();
        Self { images, padded, rows, isa, groups, size, task_size }
    }

    /// How many tasks share a split.
    fn blocks(&self) -> usize {
        self.groups * self.size[0].div_ceil(self.task_size[0]) * self.size[1].div_ceil(self.task_size[1])
    }

    fn worker_bytes(&self) -> usize {
        bytes_for::<f32>(CHUNK * self.task_size[1])
    }

    /// Computes one block of a split's product, over these rows of positions.
    ///
    /// # Safety
    /// `input` must be the padded images, and `output` the gradient of the whole output. `sums` must have the filters'
    /// size, and nothing else may use this block of it.
    unsafe fn multiply(
        &self,
        block: usize,
        image_rows: Range<usize>,
        [input, output]: [&[f32]; 2],
        sums: *mut f32,
        scratch: &mut [u8],
    ) {
        let (group, block) = (block % self.groups, block / self.groups);
        let down = self.size[0].div_ceil(self.task_size[0]);
        let [rows, columns] = [(0, block % down), (1, block / down)]
            .map(|(axis, part)| part * self.task_size[axis]..self.size[axis].min((part + 1) * self.task_size[axis]));
        let (filters, first) = (self.groups * self.size[1], group * self.size[1] + columns.start);
        let (sums, width) = (sums.wrapping_add(rows.start * filters + first), self.images.across.positions);
        let (mut segments, mut to) = ([0; CHUNK], Destination::new(sums, filters));
        // A chunk is some whole rows of positions, or a part of one. Each row is a segment of the left operand.
        for image_rows in parts(image_rows.clone(), even_part(image_rows.len(), chunk_rows(&self.images), 1)) {
            for xs in parts(0..width, even_part(width, CHUNK, 1)) {
                for (segment, row) in segments.iter_mut().zip(image_rows.clone()) {
                    *segment = self.padded.window(row, xs.start);
                }
                let left = LeftBlock {
                    start: input[self.padded.group(group)..].as_ptr(),
                    rows: RowOffsets::Indirect(self.rows[rows.clone()].as_ptr()),
                    segments: &segments[..image_rows.len()],
                    step: self.padded.window(0, 1),
                };
                let right = Matrix::rows(output.as_ptr(), filters).at(image_rows.start * width + xs.start, first);
                let size @ [_, depth, columns] = [rows.len(), image_rows.len() * xs.len(), columns.len()];
                let layout = PackedLayout { isa: self.isa, format: Format::F32, depth, columns };
                // SAFETY: the chunk is within both operands, and the block within the sums.
                unsafe { Panels::pack(layout, right, scratch).multiply(left, size, to) };
                to = to.accumulating();
            }
        }
    }
}
