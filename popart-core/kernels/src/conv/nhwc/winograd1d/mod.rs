//! Winograd convolution along one axis, for any number of taps and any dilation.
//!
//! A *tile* is four outputs that are a dilation apart, and a *block* is as many tiles as interleave to cover consecutive
//! outputs. The taps are cut into groups of four, each of which is an F(4, 4) of seven components. A group reads what
//! the one before it reads for the next block. So each tile is transformed once, and a component is one GEMM whose inner
//! dimension runs through the groups. That takes 7/12 of the multiplications for 3 taps, 2/5 for 5, 1/2 for 7 and 21/44
//! for 11.
//!
//! Blocks that would be [inaccurate](conditioning) are convolved directly.

mod conditioning;
mod filters;
mod transforms;

use std::ops::Range;

pub use filters::Winograd1dFilters;

use super::images::{ConvOperands, Images};
use crate::ThreadPool;
use crate::matmul::microkernel::{Destination, LeftBlock, MR};
use crate::matmul::panels::panel_width;
use crate::partition::{MIN_TASK_WORK, part_start, parts};
use crate::scratch::{bytes_for, padded_stride, take};
use crate::vector::{MAX_LANES, Vector, prefetch_for_write, prefetch_l2, vectorised};
use conditioning::{are_tiles_safe, measure, slide};
use transforms::{ALPHA, FINITE, M, transform_input, transform_output};

/// With fewer outputs than this in a signal, its tiles are too few to repay reading the transformed filters.
pub const MIN_POSITIONS: usize = 2 * MR * M;
/// The most tiles in a task: enough to repay reading the filters, and few enough for their components to stay in cache.
const TASK_TILES: usize = 12 * MR;
/// How many tiles ahead the output and the addend are fetched.
const TILES_AHEAD: usize = 8;

#[derive(Clone, Debug)]
pub struct Winograd1d {
    images: Images,
    plan: Winograd1dFilters,
    /// How many blocks a signal has, and how many parts they are cut into.
    blocks: usize,
    block_parts: usize,
    task_filters: usize,
    workers: usize,
    /// Where each tap's pixel lies in a window.
    taps: Vec<usize>,
    /// Where each group's row of a component lies, from the first's.
    groups: Vec<usize>,
}

/// Some consecutive outputs of one signal, which start a block, and some of their filters.
struct Task<'a> {
    /// The pixels that they read, padding included, up to the end of a block.
    pixels: &'a [f32],
    outputs: usize,
    filters: Range<usize>,
    packed: &'a [f32],
    /// Where the first output's first filter goes.
    to: Destination,
}

impl Winograd1d {
    pub fn new(images: Images, plan: Winograd1dFilters, threads: usize) -> Self {
        let dilation = images.across.window.dilation;
        let blocks = images.across.positions.div_ceil(M * dilation);
        let work = images.positions().saturating_mul(plan.taps * plan.channels * plan.filters) / 2;
        let workers = threads.min(work / MIN_TASK_WORK).max(1);
        // Tasks that share tiles each transform them, so filters are shared out only if tiles are too few.
        let (fewest, wanted) = (blocks.div_ceil((TASK_TILES / dilation).max(1)), workers.div_ceil(images.batch));
        let block_parts = if fewest < wanted { fewest } else { fewest.next_multiple_of(wanted).min(blocks) };
        let task_filters = plan.filters.div_ceil(wanted.div_ceil(block_parts)).next_multiple_of(panel_width(plan.isa));
        let taps = (0..plan.taps).map(|tap| tap * dilation * plan.channels).collect();
        let groups = (0..plan.groups()).map(|group| group * dilation * Self::row(plan.channels)).collect();
        Self { images, plan, blocks, block_parts, task_filters, workers, taps, groups }
    }

    /// The distance between two tiles' rows of a component.
    fn row(columns: usize) -> usize {
        columns.next_multiple_of(MAX_LANES)
    }

    fn dilation(&self) -> usize {
        self.images.across.window.dilation
    }

    /// How many outputs a block has.
    fn block(&self) -> usize {
        M * self.dilation()
    }

    /// The most blocks that a task has.
    fn task_blocks(&self) -> usize {
        self.blocks.div_ceil(self.block_parts)
    }

    /// How many pixels so many blocks read.
    fn span(&self, blocks: usize) -> usize {
        (blocks + self.plan.groups()) * self.block()
    }

    /// The distances between the components of the tiles, and between those of one panel's products.
    fn strides(&self) -> [usize; 2] {
        let products = Self::row(self.plan.filters.min(panel_width(self.plan.isa)));
        let sizes =
            [(self.task_blocks() + self.plan.groups()) * Self::row(self.plan.channels), self.task_blocks() * products];
        sizes.map(|size| padded_stride(size * self.dilation()))
    }

    /// The `f32`s of a task's scratch space: padded pixels, three kinds of energy, components and products.
    fn scratch_parts(&self) -> [usize; 6] {
        let (span, [components, products]) = (Self::row(self.span(self.task_blocks())), self.strides());
        [span * self.plan.channels, span, span, span, ALPHA * components, ALPHA * products]
    }

    fn worker_bytes(&self) -> usize {
        self.scratch_parts().map(bytes_for::<f32>).iter().sum()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.workers * self.worker_bytes()
    }

    pub fn run(&self, pool: &ThreadPool, operands: &ConvOperands<'_>, scratch: &mut [u8]) {
        let &ConvOperands { input, filters: packed, ref output, epilogue } = operands;
        assert_eq!(size_of_val(packed), self.plan.bytes());
        let (Images { batch, across, .. }, all) = (self.images, self.plan.filters);
        let filter_parts = all.div_ceil(self.task_filters);
        pool.run_with_scratch(
            batch * self.block_parts * filter_parts,
            scratch,
            self.worker_bytes(),
            |task, mut scratch| {
                let [padded, buffers @ ..] = self.scratch_parts().map(|count| take::<f32>(&mut scratch, count));
                let (part, filter) = (task / filter_parts, task % filter_parts * self.task_filters);
                let (image, part) = (part / self.block_parts, part % self.block_parts);
                let [first, end] = [part, part + 1].map(|part| part_start(self.blocks, self.block_parts, part));
                let pixels = self.pixels(&input[self.images.row_of(image, 0)], first..end, padded);
                let [first, end] =
                    [first, end].map(|block| image * across.positions + across.positions.min(block * self.block()));
                let to = Destination { start: output.start(), stride: all, post_ops: epilogue.post_ops() }.at(first, 0);
                let task = Task {
                    pixels,
                    outputs: end - first,
                    filters: filter..all.min(filter + self.task_filters),
                    packed,
                    to,
                };
                // SAFETY: every size was checked, the buffers are the scratch parts, and tasks don't overlap.
                unsafe {
                    self.compute(&task, buffers);
                    epilogue.call_hook(output.start().cast(), size_of::<f32>(), all, [first..end, task.filters]);
                }
            },
        );
    }

    /// The pixels of a signal that some blocks read. If any is padding, they are copied to `padded`.
    fn pixels<'a>(&self, signal: &'a [f32], blocks: Range<usize>, padded: &'a mut [f32]) -> &'a [f32] {
        let Images { across, channels, .. } = self.images;
        let (first, count) = (across.element(blocks.start * self.block(), 0), self.span(blocks.len()));
        let inside = across.inside(first, 1, count);
        let start = (first + inside.start as isize).clamp(0, across.length as isize) as usize;
        let pixels = &signal[start * channels..][..inside.len() * channels];
        if inside.len() == count {
            return pixels;
        }
        let padded = &mut padded[..count * channels];
        padded.fill(0.0);
        padded[inside.start * channels..][..pixels.len()].copy_from_slice(pixels);
        padded
    }

    /// Computes a task's outputs, all but the epilogue's hook.
    ///
    /// # Safety
    /// The task must be one of [`Self::run`]'s, with checked operands, and the buffers its [scratch parts](Self::scratch_parts).
    unsafe fn compute(&self, task: &Task<'_>, [energies, windows, tiles, components, products]: [&mut [f32]; 5]) {
        let (plan, dilation, block) = (self.plan, self.dilation(), self.block());
        let blocks = task.outputs.div_ceil(block);
        let (windows, tiles) = (&mut windows[..task.outputs], &mut tiles[..blocks * block]);
        // SAFETY: there is an `Isa`.
        unsafe {
            vectorised!(plan.isa, V => {
                measure::<V>(task.pixels, plan.channels, energies);
                slide(energies, plan.taps, dilation, windows);
                slide(energies, M * (plan.groups() - 1) + plan.components(), dilation, tiles);
            });
        }
        let is_usable = plan.are_usable(task.packed);
        let is_safe = |&first: &usize| {
            is_usable && are_tiles_safe(&tiles[first..][..dilation], &windows[first..task.outputs.min(first + block)])
        };
        let mut firsts = (0..task.outputs).step_by(block);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            // Unsafe blocks are rare, so all are transformed, and those are then written over.
            if firsts.clone().any(|first| is_safe(&first)) {
                self.convolve_tiles(task, components.as_mut_ptr(), products.as_mut_ptr());
            }
            while let Some(first) = firsts.find(|first| !is_safe(first)) {
                self.convolve_directly(task, first..firsts.find(is_safe).unwrap_or(task.outputs));
            }
        }
    }

    /// # Safety
    /// As for [`Self::compute`], with `components` and `products` its last two buffers.
    unsafe fn convolve_tiles(&self, task: &Task<'_>, components: *mut f32, products: *mut f32) {
        let (plan, width, [from, to]) = (self.plan, panel_width(self.plan.isa), self.strides());
        let tiles = task.outputs / self.block() * self.dilation() + self.dilation().min(task.outputs % self.block());
        // SAFETY: the buffers hold a row of each component for each tile, and the packed filters have their matrices.
        unsafe {
            vectorised!(plan.isa, V => self.transform_inputs::<V>(task.pixels, components));
            for filters in parts(task.filters.clone(), width) {
                for component in 0..plan.components() {
                    let next = match component + 1 < plan.components() {
                        true => plan.of_component(task.packed, component + 1, filters.start),
                        false if filters.end < task.filters.end => plan.of_component(task.packed, 0, filters.end),
                        false => plan.of_component(task.packed, 0, task.filters.start),
                    };
                    let segments = &self.groups[plan.first_group(component)..];
                    let left = LeftBlock::rows(components.add(component * from), Self::row(plan.channels));
                    plan.of_component(task.packed, component, filters.start).with_next(next).multiply(
                        LeftBlock { segments, ..left },
                        [tiles, segments.len() * plan.channels, filters.len()],
                        Destination::new(products.add(component * to), Self::row(filters.len())),
                    );
                }
                vectorised!(plan.isa, V => self.transform_outputs::<V>(task, &filters, tiles, products));
            }
        }
    }

    /// Writes the components of every tile that lies within the pixels.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. The pixels must be a task's, and `to` its buffer of components.
    #[inline(always)]
    unsafe fn transform_inputs<V: Vector>(&self, pixels: &[f32], mut to: *mut f32) {
        let (channels, dilation, [stride, _]) = (self.plan.channels, self.dilation(), self.strides());
        let has_infinity = self.plan.components() > FINITE;
        for block in 0..pixels.len() / channels / self.block() - 1 {
            for phase in 0..dilation {
                let first = pixels.as_ptr().wrapping_add((block * self.block() + phase) * channels);
                for channel in (0..channels).step_by(V::LANES) {
                    // SAFETY: a tile reads from its own block and the next, and each row holds whole vectors.
                    unsafe {
                        let (mut x, lanes) = ([V::splat(0.0); ALPHA], V::LANES.min(channels - channel));
                        for (pixel, x) in x.iter_mut().enumerate() {
                            *x = V::load_first(first.add(pixel * dilation * channels + channel), lanes);
                        }
                        for (component, value) in transform_input(x).iter().enumerate() {
                            if component < FINITE || has_infinity {
                                value.store(to.add(component * stride + channel));
                            }
                        }
                    }
                }
                to = to.wrapping_add(Self::row(channels));
            }
        }
    }

    /// Turns the products of some tiles and one panel into outputs.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. The tiles and the filters must be the task's, with their products
    /// in its buffer of those.
    #[inline(always)]
    unsafe fn transform_outputs<V: Vector>(
        &self,
        task: &Task<'_>,
        filters: &Range<usize>,
        tiles: usize,
        products: *const f32,
    ) {
        let (dilation, [_, stride], has_infinity) = (self.dilation(), self.strides(), self.plan.components() > FINITE);
        let (step, mut first, mut phase) = (dilation * task.to.stride, 0, 0);
        let ahead = TILES_AHEAD.div_ceil(dilation) * M * step;
        for tile in 0..tiles {
            let (from, output) = (products.wrapping_add(tile * Self::row(filters.len())), first + phase);
            for column in (0..filters.len()).step_by(V::LANES) {
                let (to, lanes) = (task.to.at(output, filters.start + column), V::LANES.min(filters.len() - column));
                // SAFETY: the products have whole vectors, and only the task's outputs and filters are written.
                unsafe {
                    let mut sums = [V::splat(0.0); ALPHA];
                    for (component, sum) in sums.iter_mut().enumerate() {
                        if component < FINITE || has_infinity {
                            *sum = V::load(from.add(component * stride + column));
                        }
                    }
                    let [a, b, c, d] = transform_output(sums);
                    if output + (M - 1) * dilation < task.outputs {
                        for ahead in (0..M).map(|row| ahead + row * step) {
                            prefetch_for_write(to.start.wrapping_add(ahead));
                            to.post_ops.addend.inspect(|addend| prefetch_l2(addend.wrapping_add(ahead)));
                        }
                        to.post_ops.store([[a], [b], [c], [d]], to.start, step, lanes);
                    } else {
                        for (row, &sums) in [a, b, c][..(task.outputs - output).div_ceil(dilation)].iter().enumerate() {
                            to.post_ops.at(row * step, 0).store([[sums]], to.start.add(row * step), 0, lanes);
                        }
                    }
                }
            }
            (first, phase) = if phase + 1 < dilation { (first, phase + 1) } else { (first + self.block(), 0) };
        }
    }

    /// # Safety
    /// As for [`Self::compute`], and the outputs must be among the task's.
    unsafe fn convolve_directly(&self, task: &Task<'_>, outputs: Range<usize>) {
        let Winograd1dFilters { taps, channels, .. } = self.plan;
        let left = LeftBlock::rows(task.pixels[outputs.start * channels..].as_ptr(), channels);
        // SAFETY: the pixels hold every window, and the packed filters a matrix for each tap.
        unsafe {
            self.plan.of_taps(task.packed, task.filters.start).multiply(
                LeftBlock { segments: &self.taps[..], ..left },
                [outputs.len(), taps * channels, task.filters.len()],
                task.to.at(outputs.start, task.filters.start),
            );
        }
    }
}
