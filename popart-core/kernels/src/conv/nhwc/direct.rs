//! Convolution as a product with a row for each window, which is read where it lies in the padded image.

use std::ops::Range;

use super::images::{ConvOperands, Images};
use super::padded::Padded;
use crate::conv::ConvSpec;

use crate::matmul::blocks::{Blocks, LeftSource, Operands, Problem};
use crate::matmul::matrix::Matrix;
use crate::matmul::panels::{Format, Packing};
use crate::matmul::sides::Packer;
use crate::matmul::tile::{Left, Rows};
use crate::threads::Disjoint;
use crate::vector::MAX_LANES;
use crate::{DataType, Isa, ThreadPool};

/// The most channels for which a row of taps is made one run. Longer runs would make blocks too deep.
const JOINED_CHANNELS: usize = 32;

/// The layout of packed filters: a matrix for each group, in which each tap's rows fill whole steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Taps {
    groups: usize,
    count: usize,
    /// How one tap of one group would be packed by itself.
    tap: Packing,
}

impl Taps {
    fn tap_depth(self) -> usize {
        self.tap.depth.next_multiple_of(self.tap.format.step_rows())
    }

    fn group(self) -> Packing {
        Packing { depth: self.count * self.tap_depth(), ..self.tap }
    }

    pub fn bytes(self) -> usize {
        self.groups * self.group().bytes()
    }

    /// Packs `[taps, channels / groups, filters]`.
    pub fn pack(self, pool: &ThreadPool, filters: &[f32], packed: &mut [u8]) {
        let (Packing { depth, columns, .. }, panels) = (self.tap, self.tap.panel_count());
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
}

#[derive(Clone, Debug)]
pub struct Direct {
    images: Images,
    padded: Padded,
    pub taps: Taps,
    /// Where each run of the inner dimension lies in a window.
    runs: Vec<usize>,
    blocks: Blocks,
}

impl Direct {
    pub fn new(spec: &ConvSpec, bf16_products: bool, isa: Isa, threads: usize) -> Self {
        let (images, groups, format) = (Images::of(spec), spec.groups, Format::for_floats(isa, bf16_products));
        let tap = Packing { isa, format, depth: spec.channels / groups, columns: spec.filters / groups };
        let taps = Taps { groups, count: images.taps(), tap };
        let padded = Padded::new(images, groups, isa, bf16_products.then_some(format));
        let joins = groups == 1 && images.across.window.dilation == 1 && spec.channels <= JOINED_CHANNELS;
        let runs: Vec<_> = padded.taps().step_by(if joins { images.across.window.size } else { 1 }).collect();
        let problem = Problem {
            batches: groups,
            rows: images.positions(),
            depth: taps.group().depth,
            columns: tap.columns,
            depth_unit: if runs.len() == 1 { MAX_LANES } else { taps.group().depth / runs.len() },
            packer: Packer::prepacked(isa, format),
            result: DataType::F32,
        };
        Self { images, padded, taps, runs, blocks: Blocks::new(problem, threads) }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.padded.scratch_bytes() + self.blocks.scratch_bytes()
    }

    pub fn run(&self, pool: &ThreadPool, operands: &ConvOperands<'_>, mut scratch: &mut [u8]) {
        let &ConvOperands { input, filters: packed, ref output, epilogue } = operands;
        let Problem { batches: groups, columns, .. } = self.blocks.problem;
        assert_eq!(size_of_val(packed), self.taps.bytes());
        let input = self.padded.of(pool, input, &mut scratch);
        pool.run_with_scratch(self.blocks.task_count(), scratch, self.blocks.worker_bytes(), |task, scratch| {
            // The groups take turns, so that a thread keeps to the same pixels.
            let task = self.blocks.task(task % groups * (self.blocks.task_count() / groups) + task / groups);
            let channels = &input[self.padded.group(task.batch)..];
            let operands = Operands {
                left: LeftSource::Windows(&|rows, depth, table| self.windows(channels, rows, depth, table)),
                right: Matrix::rows(packed[task.batch * packed.len() / groups..].as_ptr(), 0),
                result: output.start().cast(),
                row_length: groups * columns,
                corner: [0, task.batch * columns],
                epilogue,
            };
            // SAFETY: every size was checked, and tasks don't overlap.
            unsafe { self.blocks.run(&task, &operands, scratch) };
        });
    }

    /// A block of the inner dimension, which is whole runs or a part of the only one, of some windows.
    fn windows(&self, input: &[f32], positions: Range<usize>, depth: Range<usize>, table: &mut [usize]) -> Left {
        let (Problem { packer, depth: whole, .. }, step) = (self.blocks.problem, self.padded.window(0, 1));
        let run = whole / self.runs.len();
        let input = &input[packer.format.steps(depth.start % run)..];
        let runs = &self.runs[depth.start / run..depth.end.div_ceil(run)];
        if self.padded.is_evenly_spaced() {
            return Left { runs, ..Left::rows(input[positions.start * step..].as_ptr(), step) };
        }
        for line in self.images.lines(positions.clone()) {
            let first = self.padded.window(line.image * self.images.down.positions + line.y, line.xs.start);
            let offsets = table[line.first - positions.start..][..line.xs.len()].iter_mut();
            offsets.enumerate().for_each(|(index, offset)| *offset = first + index * step);
        }
        Left { start: input.as_ptr(), rows: Rows::At(table.as_ptr()), runs, step: 1 }
    }
}
