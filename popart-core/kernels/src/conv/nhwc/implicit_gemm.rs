//! Convolution as an implicit GEMM: the im2col matrix is never formed, and the microkernel reads each window in place.
//!
//! It finds them through an indirection buffer, as in Dukhan, "The Indirect Convolution Algorithm" (2019). Here the
//! images are padded first, so the buffer needs one offset for each window, and not one for each of its taps.

use std::ops::Range;

use super::images::{ConvOperands, Images};
use super::padded::{Conversion, Padded};
use crate::conv::ConvSpec;
use crate::matmul::gemm::{Gemm, GemmOperands, GemmSpec, LeftSource, RightOperand};
use crate::matmul::matrix::Matrix;
use crate::matmul::microkernel::LeftBlock;
use crate::matmul::packing::Packer;
use crate::matmul::panels::{Format, PackedLayout};
use crate::threads::Disjoint;
use crate::vector::MAX_LANES;
use crate::{DataType, Isa, ThreadPool};

/// The layout of packed filters: a matrix for each group, in which each tap's rows fill whole steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmFilters {
    pub groups: usize,
    pub count: usize,
    /// How one tap of one group would be packed by itself.
    pub tap: PackedLayout,
}

impl GemmFilters {
    pub fn new(spec: &ConvSpec, bf16_products: bool, isa: Isa) -> Self {
        let (groups, format) = (spec.groups, Format::for_floats(isa, bf16_products));
        let tap = PackedLayout { isa, format, depth: spec.channels / groups, columns: spec.filters / groups };
        Self { groups, count: Images::of(spec).taps(), tap }
    }

    /// What the images must become to be multiplied by these.
    pub fn conversion(self) -> Conversion {
        let PackedLayout { isa, format, .. } = self.tap;
        if format == Format::F32 { Conversion::Floats } else { Conversion::Rounded(isa, format) }
    }

    pub fn tap_depth(self) -> usize {
        self.tap.depth.next_multiple_of(self.tap.format.step_rows())
    }

    pub fn group(self) -> PackedLayout {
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

    /// Undoes [`Self::pack`]. The packed elements must each be a `T`.
    pub fn unpack<T: Copy>(self, packed: &[T], filters: &mut [T]) {
        let (PackedLayout { depth, columns, .. }, row) = (self.tap, self.groups * self.tap.columns);
        for (group, packed) in packed.chunks(self.group().bytes() / size_of::<T>()).take(self.groups).enumerate() {
            for panel in 0..self.tap.panel_count() {
                let (start, length) = self.group().panel_bytes(panel);
                let taps =
                    packed[start / size_of::<T>()..].chunks(length / self.count / size_of::<T>()).take(self.count);
                for (tap, from) in taps.enumerate() {
                    self.tap.unpack_panel(from, panel, &mut filters[tap * depth * row + group * columns..], [row, 1]);
                }
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct ImplicitGemm {
    padded: Padded,
    taps: GemmFilters,
    gemm: Gemm,
}

impl ImplicitGemm {
    pub fn new(images: Images, taps: GemmFilters, threads: usize) -> Self {
        let GemmFilters { groups, tap: tap @ PackedLayout { isa, format, .. }, .. } = taps;
        let padded = Padded::new(images, groups, taps.conversion());
        let segments = &padded.segments;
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
        Self { padded, taps, gemm: Gemm::new(gemm, threads) }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.padded.scratch_bytes() + self.gemm.scratch_bytes()
    }

    pub fn run(&self, pool: &ThreadPool, operands: &ConvOperands<'_>, mut scratch: &mut [u8]) {
        let &ConvOperands { input, filters: packed, ref output, epilogue } = operands;
        let GemmSpec { batches: groups, columns, .. } = self.gemm.spec;
        let packed = &packed[..self.taps.bytes() / size_of::<f32>()];
        let input = self.padded.of(pool, input, 0.0, &mut scratch);
        pool.run_with_scratch(self.gemm.task_count(), scratch, self.gemm.worker_bytes(), |task, scratch| {
            // The groups take turns, so that a thread keeps to the same pixels.
            let task = self.gemm.task(task % groups * (self.gemm.task_count() / groups) + task / groups);
            let channels = &input[self.padded.group(task.batch)..];
            let operands = GemmOperands {
                left: LeftSource::Windows(&|rows, depth, table| self.windows(channels, rows, depth, table)),
                right: RightOperand::Matrix(Matrix::rows(packed[task.batch * packed.len() / groups..].as_ptr(), 0)),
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
        let (GemmSpec { packer, depth: whole, .. }, segments) = (self.gemm.spec, &self.padded.segments);
        let segment = whole / segments.len();
        let whole = self.padded.windows(&input[packer.format.steps(depth.start % segment)..], positions, table);
        LeftBlock { segments: &segments[depth.start / segment..depth.end.div_ceil(segment)], ..whole }
    }
}
