//! Convolution as an implicit GEMM: the im2col matrix is never formed, and the microkernel reads each window in place.
//!
//! It finds them through an indirection buffer, as in Dukhan, "The Indirect Convolution Algorithm" (2019). Here the
//! images are padded first, so the buffer needs one offset for each window, and not one for each of its taps.

use std::ops::Range;

use super::images::{ConvOperands, Images};
use super::padded::Padded;
use crate::conv::ConvSpec;
use crate::matmul::gemm::{Gemm, GemmOperands, GemmSpec, LeftSource};
use crate::matmul::matrix::Matrix;
use crate::matmul::microkernel::{LeftBlock, RowOffsets};
use crate::matmul::packing::Packer;
use crate::matmul::panels::{Format, PackedLayout};
use crate::threads::Disjoint;
use crate::vector::MAX_LANES;
use crate::{DataType, Isa, ThreadPool};

/// The most channels for which a row of taps is read as one segment. Longer segments would make blocks too deep.
const MAX_JOINED_CHANNELS: usize = 32;

/// The layout of packed filters: a matrix for each group, in which each tap's rows fill whole steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmFilters {
    pub groups: usize,
    pub count: usize,
    /// How one tap of one group would be packed by itself.
    pub tap: PackedLayout,
}

impl GemmFilters {
    fn tap_depth(self) -> usize {
        self.tap.depth.next_multiple_of(self.tap.format.step_rows())
    }

    fn group(self) -> PackedLayout {
        PackedLayout { depth: self.count * self.tap_depth(), ..self.tap }
    }

    pub fn bytes(self) -> usize {
        self.groups * self.group().bytes()
    }

    /// Packs `[taps, channels / groups, filters]`.
    pub fn pack(self, pool: &ThreadPool, filters: &[f32], packed: &mut [u8]) {
        let (PackedLayout { depth, columns, .. }, panels) = (self.tap, self.tap.panel_count());
        assert_eq!(filters.len(), self.count * depth * self.groups * columns);
        let packed = Disjoint::new(packed);
        pool.run(self.groups * panels, |task, _| {
            let (group, panel) = (task / panels, task % panels);
            let (matrix, (start, length)) =
                (Matrix::rows(filters.as_ptr(), self.groups * columns), self.group().panel_bytes(panel));
            // SAFETY: the filters' size was checked, and each task has its own panel.
            unsafe {
                let to = packed.slice(group * self.group().bytes() + start, length);
                for (tap, to) in to.chunks_exact_mut(length / self.count).enumerate() {
                    self.tap.pack_panel(matrix.at(tap * depth, group * columns), panel, to);
                }
            }
        });
    }

    /// Undoes [`Self::pack`], if the format is `f32`.
    pub fn unpack(self, packed: &[f32], filters: &mut [f32]) {
        let (layout, columns) = (self.group(), self.tap.columns);
        for (group, packed) in packed.chunks(layout.bytes() / size_of::<f32>()).take(self.groups).enumerate() {
            for panel in 0..layout.panel_count() {
                let from = &packed[layout.panel_bytes(panel).0 / size_of::<f32>()..];
                layout.unpack_panel(from, panel, &mut filters[group * columns..], [self.groups * columns, 1]);
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct ImplicitGemm {
    images: Images,
    padded: Padded,
    pub taps: GemmFilters,
    /// Where each segment of the inner dimension lies in a window.
    segments: Vec<usize>,
    gemm: Gemm,
}

impl ImplicitGemm {
    pub fn new(spec: &ConvSpec, bf16_products: bool, isa: Isa, threads: usize) -> Self {
        let (images, groups, format) = (Images::of(spec), spec.groups, Format::for_floats(isa, bf16_products));
        let tap = PackedLayout { isa, format, depth: spec.channels / groups, columns: spec.filters / groups };
        let taps = GemmFilters { groups, count: images.taps(), tap };
        let padded = Padded::new(images, groups, isa, bf16_products.then_some(format));
        let joins = groups == 1 && images.across.window.dilation == 1 && spec.channels <= MAX_JOINED_CHANNELS;
        let segments: Vec<_> = padded.taps().step_by(if joins { images.across.window.size } else { 1 }).collect();
        let gemm = GemmSpec {
            batches: groups,
            rows: images.positions(),
            depth: taps.group().depth,
            columns: tap.columns,
            // The microkernel needs segments of equal length, so a block mustn't end inside one.
            depth_unit: if segments.len() == 1 { MAX_LANES } else { taps.group().depth / segments.len() },
            packer: Packer::prepacked(isa, format),
            result: DataType::F32,
        };
        Self { images, padded, taps, segments, gemm: Gemm::new(gemm, threads) }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.padded.scratch_bytes() + self.gemm.scratch_bytes()
    }

    pub fn run(&self, pool: &ThreadPool, operands: &ConvOperands<'_>, mut scratch: &mut [u8]) {
        let &ConvOperands { input, filters: packed, ref output, epilogue } = operands;
        let GemmSpec { batches: groups, columns, .. } = self.gemm.spec;
        let packed = &packed[..self.taps.bytes() / size_of::<f32>()];
        let input = self.padded.of(pool, input, &mut scratch);
        pool.run_with_scratch(self.gemm.task_count(), scratch, self.gemm.worker_bytes(), |task, scratch| {
            // The groups take turns, so that a thread keeps to the same pixels.
            let task = self.gemm.task(task % groups * (self.gemm.task_count() / groups) + task / groups);
            let channels = &input[self.padded.group(task.batch)..];
            let operands = GemmOperands {
                left: LeftSource::Windows(&|rows, depth, table| self.windows(channels, rows, depth, table)),
                right: Matrix::rows(packed[task.batch * packed.len() / groups..].as_ptr(), 0),
                result: output.start().cast(),
                row_length: groups * columns,
                corner: [0, task.batch * columns],
                epilogue,
            };
            // SAFETY: every size was checked, and tasks don't overlap.
            unsafe { self.gemm.run(&task, &operands, scratch) };
        });
    }

    /// The left block for some windows. `depth` is whole segments, or a part of the only one.
    fn windows(&self, input: &[f32], positions: Range<usize>, depth: Range<usize>, table: &mut [usize]) -> LeftBlock {
        let (GemmSpec { packer, depth: whole, .. }, step) = (self.gemm.spec, self.padded.window(0, 1));
        let segment = whole / self.segments.len();
        let input = &input[packer.format.steps(depth.start % segment)..];
        let segments = &self.segments[depth.start / segment..depth.end.div_ceil(segment)];
        if self.padded.is_evenly_spaced() {
            return LeftBlock { segments, ..LeftBlock::rows(input[positions.start * step..].as_ptr(), step) };
        }
        for span in self.images.row_spans(positions.clone()) {
            let first = self.padded.window(span.image * self.images.down.positions + span.y, span.xs.start);
            let offsets = table[span.first - positions.start..][..span.xs.len()].iter_mut();
            offsets.enumerate().for_each(|(index, offset)| *offset = first + index * step);
        }
        LeftBlock { start: input.as_ptr(), rows: RowOffsets::Indirect(table.as_ptr()), segments, step: 1 }
    }
}
