//! Convolution as a sum of GEMMs, one for each tap, over just the positions at which that reads the input.
//!
//! This is the accumulating kn2row of Anderson et al., "Low-memory GEMM-based convolution algorithms for deep neural
//! networks" (2017). It neither writes the padding nor multiplies it, and with a large dilation that is most of a window.

use std::ops::Range;

use super::images::{ConvOperands, Images};
use super::implicit_gemm::GemmFilters;
use super::padded::Padded;
use crate::ThreadPool;
use crate::conv::geometry::SlidingAxis;
use crate::matmul::macrokernel::Panels;
use crate::matmul::microkernel::{Destination, LeftBlock, MR, PostOps};
use crate::matmul::panels::panel_width;
use crate::partition::{even_part, overlap};

/// The most positions in a task, whose sums stay in L2 beside a tap's panel.
const TASK_POSITIONS: usize = 512;
/// Starting a tile and adding it to the output takes about as long as multiplying this many channels.
const TILE_COST: f64 = 32.0;
/// A padded copy may be this many times as large as the input and the output together.
const MAX_GROWTH: f64 = 4.0;

#[derive(Clone, Debug)]
pub struct ShiftedGemm {
    images: Images,
    /// The input with no padding, which is copied only to be rounded.
    source: Padded,
    taps: GemmFilters,
}

impl ShiftedGemm {
    /// Whether it beats an implicit GEMM, in time or by far in memory.
    pub fn pays(images: &Images, groups: usize) -> bool {
        let volume =
            |size: fn(SlidingAxis) -> usize| images.axes().map(|axis| size(axis) as f64).iter().product::<f64>();
        let (positions, channels) = (volume(|axis| axis.positions), (images.channels / groups) as f64);
        // The positions at which taps read the input, where a few cost as much as `least` do.
        let reads = |axis: SlidingAxis, least: usize| {
            let counts = (0..axis.window.size).map(|tap| axis.positions_of(tap).len());
            counts.filter(|&count| count > 0).map(|count| count.max(least) as f64).sum::<f64>()
        };
        let products = reads(images.deep, 1) * reads(images.down, 1) * reads(images.across, 2 * MR);
        products * (channels + TILE_COST) < 0.8 * positions * images.taps() as f64 * channels
            || volume(|axis| axis.covered())
                > MAX_GROWTH * (volume(|axis| axis.length) + positions + images.taps() as f64)
    }

    pub fn new(images: Images, taps: GemmFilters) -> Self {
        Self { images, source: Padded::new(images.pointwise(), taps.groups, taps.conversion()), taps }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.source.scratch_bytes()
    }

    pub fn run(&self, pool: &ThreadPool, operands: &ConvOperands<'_>, mut scratch: &mut [u8]) {
        let (&ConvOperands { input, filters, ref output, epilogue }, layout) = (operands, self.taps.group());
        let filters = &filters[..self.taps.bytes() / size_of::<f32>()];
        let input = self.source.of(pool, input, 0.0, &mut scratch);
        let (all, panels, width) = (self.images.positions(), layout.panel_count(), panel_width(layout.isa));
        let size = even_part(all, TASK_POSITIONS, 1);
        let (parts, row_length) = (all.div_ceil(size), self.taps.groups * layout.columns);
        pool.run(self.taps.groups * panels * parts, |task, _| {
            let (group, first, part) = (task / parts / panels, task / parts % panels * width, task % parts);
            let (positions, columns) = (part * size..all.min((part + 1) * size), width.min(layout.columns - first));
            let right = Panels::packed(layout, filters.as_ptr().wrapping_byte_add(group * layout.bytes()).cast());
            let column = group * layout.columns + first;
            let to = Destination { start: output.start(), stride: row_length, post_ops: epilogue.post_ops() };
            // SAFETY: every size was checked, and tasks don't overlap.
            unsafe {
                let channels = &input[self.source.group(group)..];
                self.convolve(channels, right.at(0, first), positions.clone(), columns, to.at(0, column));
                epilogue.call_hook(
                    output.start().cast(),
                    size_of::<f32>(),
                    row_length,
                    [positions, column..column + columns],
                );
            }
        });
    }

    /// Computes one panel's columns of some positions.
    ///
    /// # Safety
    /// `input` must be the source from a group's channels on, and `right` a panel of that group's filters. `to` must have
    /// a row for every position, and nothing else may use these columns of these ones.
    unsafe fn convolve(&self, input: &[f32], right: Panels, positions: Range<usize>, columns: usize, to: Destination) {
        let (images @ Images { deep, down, across, .. }, depth) = (&self.images, self.taps.tap_depth());
        let unclamped = Destination { post_ops: PostOps { clamp: None, ..to.post_ops }, ..to };
        // A product of no depth applies just the post-ops.
        let (nothing, whole) = (LeftBlock::rows(input.as_ptr(), 0), [positions.len(), 0, columns]);
        // SAFETY: each product is of pixels in the input and a tap's rows of the panel, into the caller's positions.
        unsafe {
            right.multiply(nothing, whole, unclamped.at(positions.start, 0));
            for tap in 0..self.taps.count {
                let (tap_row, tap_x) = (tap / across.window.size, tap % across.window.size);
                let [zs, ys] =
                    [deep.positions_of(tap_row / down.window.size), down.positions_of(tap_row % down.window.size)];
                for span in images.row_spans(positions.clone()) {
                    let (image, z) = (span.image / deep.positions, span.image % deep.positions);
                    let xs = overlap(&span.xs, &across.positions_of(tap_x));
                    if xs.is_empty() || !zs.contains(&z) || !ys.contains(&span.y) {
                        continue;
                    }
                    let plane = image * deep.length + deep.element(z, tap_row / down.window.size) as usize;
                    let row = plane * down.length + down.element(span.y, tap_row % down.window.size) as usize;
                    let start = input[self.source.window(row, across.element(xs.start, tap_x) as usize)..].as_ptr();
                    let left = LeftBlock::rows(start, self.source.window(0, 1).wrapping_mul(across.window.stride));
                    let to = unclamped.at(span.first + xs.start - span.xs.start, 0).accumulating();
                    right.at(tap * depth, 0).multiply(left, [xs.len(), depth, columns], to);
                }
            }
            if to.post_ops.clamp.is_some() {
                right.multiply(nothing, whole, to.at(positions.start, 0).accumulating());
            }
        }
    }
}
