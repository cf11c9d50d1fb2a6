//! Products of floats by weights that are quantised in blocks along their depth.
//!
//! The floats may be quantised too, to `i8` in the same blocks, as llama.cpp and onnxruntime do. Many rows that aren't go
//! through the GEMM of `f32`, which dequantises each block of weights where it would pack it.

use std::ops::Range;

use super::rows::{self, HEADER_WORDS};
use super::tiles::{self, TileArgs};
use super::weights::{STREAM_PREFETCH_WORDS, Weights};
use super::{CodeType, PackCodes};
use crate::matmul::gemm::{Gemm, GemmOperands, GemmSpec, LeftSource, RightOperand, Task};
use crate::matmul::matrix::Matrix;
use crate::matmul::microkernel::{Destination, MR};
use crate::matmul::packing::{Packer, RightSource};
use crate::matmul::panels::{Format, PackedLayout, panel_width};
use crate::matmul::{Epilogue, MatMulSpec, Operand, PackRight};
use crate::partition::{part_start, parts};
use crate::scratch::{bytes_for, elements, elements_mut, padded_stride, take};
use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::dot::with_dot;
use crate::vector::{MAX_LANES, lanes, vectorised};
use crate::{DataType, Isa, ThreadPool};

/// The fewest elements of the left operand that are worth preparing on another thread.
const MIN_TASK_ELEMENTS: usize = 1 << 13;
/// With this many rows of floats, dequantising the weights once pays.
const MIN_DEQUANTIZING_ROWS: usize = 3 * MR;

/// The product of contiguous `f32`s of `[rows, depth]` and weights of `[depth, columns]`, each `(code - zero) * scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct BlockSpec {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// How many weights of a column share a scale. It is a multiple of 8 or the whole depth. Codes fill the last block.
    pub block_size: usize,
    pub code: CodeType,
    /// `f32`, `f16` or `bf16`.
    pub scale_type: DataType,
    pub zeros: Zeros,
    /// Whether the left operand is quantised first.
    pub quantizes_left: bool,
}

/// The zero points of weights in blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zeros {
    /// All blocks have this one.
    Shared(i32),
    /// Each block has its own, as an `f32`, an `f16` or a `bf16`.
    PerBlock(DataType),
}

impl BlockSpec {
    /// The blocks in a column.
    pub fn blocks(&self) -> usize {
        self.depth.div_ceil(self.block_size)
    }

    /// How to pack scales or zero points of `[blocks, columns]`.
    pub fn packing(&self, per_block: Operand, isa: Isa) -> PackRight {
        let product = MatMulSpec::contiguous(DataType::F32, &[1, self.blocks()], &[self.blocks(), self.columns]);
        PackRight::new(&MatMulSpec { right: per_block, ..product }, isa)
    }

    fn steps(&self) -> usize {
        self.block_size.div_ceil(self.code.per_word())
    }

    /// The words in a prepared block of the left operand.
    fn left_block(&self) -> usize {
        HEADER_WORDS + self.steps() * self.code.per_word() / if self.quantizes_left { 4 } else { 1 }
    }

    fn left_row(&self) -> usize {
        if self.dequantizes() { 0 } else { padded_stride(product([self.blocks(), self.left_block()])) }
    }

    /// The unsigned code that is subtracted from all, before any zero point of a block.
    fn shared_zero(&self) -> i32 {
        self.code.bias() + if let Zeros::Shared(zero) = self.zeros { zero } else { 0 }
    }

    fn dequantizes(&self) -> bool {
        !self.quantizes_left && self.rows >= MIN_DEQUANTIZING_ROWS
    }
}

/// The operands of a [`BlockMatMul`].
#[derive(Clone, Copy)]
pub struct BlockOperands<'a> {
    /// The floats.
    pub left: &'a [u8],
    /// What [`PackCodes`] makes of `[1, blocks * block_size, columns]`.
    pub codes: &'a [u8],
    /// What [`BlockSpec::packing`] makes.
    pub scales: &'a [u8],
    /// The same, if each block has a zero point.
    pub zeros: Option<&'a [u8]>,
}

/// A planned product by weights in blocks.
#[derive(Clone, Debug)]
pub struct BlockMatMul {
    spec: BlockSpec,
    codes: PackedLayout,
    scales: PackedLayout,
    zeros: Option<PackedLayout>,
    gemm: Gemm,
}

impl BlockMatMul {
    /// Plans a product for a pool of `threads` threads. Panics if it is empty, or its blocks don't fill words.
    pub fn new(spec: &BlockSpec, isa: Isa, threads: usize) -> Self {
        let &BlockSpec { rows, depth, columns, block_size, .. } = spec;
        assert!(rows > 0 && depth > 0 && (block_size.is_multiple_of(8) || block_size == depth), "the blocks don't fit");
        let source = crate::Layout::contiguous(&[1, product([spec.blocks(), block_size]), columns]);
        let codes = PackCodes::new(spec.code, &source, isa).layout;
        let per_block = |data_type| PackedLayout { format: Format::of(data_type), depth: spec.blocks(), ..codes };
        let zeros = if let Zeros::PerBlock(data_type) = spec.zeros { Some(per_block(data_type)) } else { None };
        let gemm = if spec.dequantizes() {
            let packer = Packer { right: RightSource::PerBlock, ..Packer::prepacked(isa, Format::F32) };
            Gemm::new(
                GemmSpec { batches: 1, rows, depth, columns, depth_unit: MAX_LANES, packer, result: DataType::F32 },
                threads,
            )
        } else {
            Gemm::of_words(1, rows, PackedLayout { depth: spec.left_row(), ..codes }, threads)
        };
        Self { spec: *spec, codes, scales: per_block(spec.scale_type), zeros, gemm }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        bytes_for::<f32>(product([self.spec.rows, self.spec.left_row()])).saturating_add(self.gemm.scratch_bytes())
    }

    /// Computes the product, as `f32`, and its epilogue.
    pub fn run(
        &self,
        pool: &ThreadPool,
        operands: BlockOperands<'_>,
        result: &mut [u8],
        mut scratch: &mut [u8],
        epilogue: &Epilogue<'_>,
    ) {
        let (BlockSpec { rows, depth, columns, .. }, result) = (self.spec, elements_mut::<f32>(result));
        let BlockOperands { left, codes, scales, zeros } = operands;
        assert_eq!(result.len(), product([rows, columns]), "the result has the wrong size");
        assert_eq!(zeros.is_some(), self.zeros.is_some(), "there must be one zero point, or one for each block");
        for (packed, layout) in [(codes, self.codes), (scales, self.scales)].into_iter().chain(zeros.zip(self.zeros)) {
            assert!(size_of_val(elements::<f32>(packed)) >= layout.bytes(), "a packed operand is too short");
        }
        epilogue.check(rows, columns);

        let (left, result) = (&elements::<f32>(left)[..product([rows, depth])], Disjoint::new(result));
        if self.spec.dequantizes() {
            let scratch = &mut scratch[..self.gemm.scratch_bytes()];
            return pool.run_with_scratch(
                self.gemm.task_count(),
                scratch,
                self.gemm.worker_bytes(),
                |task, scratch| {
                    let operands = GemmOperands {
                        left: LeftSource::Matrix(Matrix::rows(left.as_ptr(), depth)),
                        // SAFETY: the packed operands were checked, and a task's block is within them.
                        right: RightOperand::Encoded(&|block, to| unsafe { self.dequantize(operands, block, to) }),
                        result: result.start().cast(),
                        row_length: columns,
                        corner: [0, 0],
                        epilogue,
                    };
                    // SAFETY: every size was checked, and tasks don't overlap.
                    unsafe { self.gemm.run(&self.gemm.task(task), &operands, scratch) };
                },
            );
        }
        let prepared = take(&mut scratch, rows * self.spec.left_row());
        self.prepare(pool, left, prepared);
        let prepared = &*prepared;
        self.gemm.for_each_task(pool, scratch, |task| {
            let to = Destination { start: result.start(), stride: columns, post_ops: epilogue.post_ops() };
            // SAFETY: every size was checked, and tasks don't overlap.
            unsafe {
                self.multiply(&task, prepared, operands, to);
                epilogue.call_hook(result.start().cast(), size_of::<f32>(), columns, [task.rows, task.columns]);
            }
        });
    }

    fn prepare(&self, pool: &ThreadPool, left: &[f32], prepared: &mut [f32]) {
        let (spec @ BlockSpec { depth, code, .. }, isa) = (self.spec, self.codes.isa);
        // The kernels make codes unsigned, and their dot product may then subtract something.
        let offset = if spec.quantizes_left { with_dot!(isa, D => D::OFFSET) } else { 0 };
        let (zero, task_rows) = (spec.shared_zero() - offset, MIN_TASK_ELEMENTS.div_ceil(depth));
        pool.chunks(prepared, task_rows * spec.left_row(), |task, prepared| {
            let rows = left[task * task_rows * depth..].chunks(depth).zip(prepared.chunks_mut(spec.left_row()));
            // SAFETY: an `Isa` is all that this needs.
            unsafe {
                vectorised!(isa, V => for (row, prepared) in rows {
                    match spec.quantizes_left {
                        true => rows::quantize::<V>(row, [spec.block_size, spec.left_block()], zero, prepared),
                        false => rows::copy(row, [spec.block_size, spec.left_block()], (code, zero), prepared),
                    }
                })
            }
        });
    }

    /// # Safety
    /// The operands and `to` must be whole, and nothing else may use the task's part of the result.
    unsafe fn multiply(&self, task: &Task, left: &[f32], operands: BlockOperands<'_>, to: Destination) {
        let &Self { ref spec, codes, .. } = self;
        let (isa, lanes, left_row) = (codes.isa, lanes(codes.isa), spec.left_row());
        // The rows are shared out evenly, so that no tile is left with too few to keep the multipliers busy.
        let tiles = task.rows.len().div_ceil(MR);
        let row = |tile| task.rows.start + part_start(task.rows.len(), tiles, tile);
        let max_vectors = tiles::max_vectors(row(1) - row(0), panel_width(isa) / lanes);
        for columns in parts(task.columns.clone(), panel_width(isa)) {
            let width = columns.len().next_multiple_of(lanes);
            let mut done = 0;
            while done < columns.len() {
                let vectors = 1 << ((width - done) / lanes).min(max_vectors).ilog2();
                let mut args = TileArgs {
                    left: left.as_ptr(),
                    left_row,
                    blocks: spec.blocks(),
                    steps: spec.steps(),
                    weights: self.panel(operands, columns.start + done),
                    // Tiles that reuse a panel fetch the next one meanwhile.
                    ahead: if tiles == 1 { STREAM_PREFETCH_WORDS } else { codes.depth * width },
                    to,
                    last_lanes: (columns.len() - done - (vectors - 1) * lanes).min(lanes),
                };
                for rows in (0..tiles).map(|tile| row(tile)..row(tile + 1)) {
                    (args.left, args.to) =
                        (left[rows.start * left_row..].as_ptr(), to.at(rows.start, columns.start + done));
                    // SAFETY: the tile is within the task.
                    unsafe {
                        tiles::kernel(isa, spec.code.per_word(), spec.quantizes_left, rows.len(), vectors)(&args)
                    };
                }
                done += vectors * lanes;
            }
        }
    }

    /// The panels that a column is in, from that column on.
    fn panel(&self, operands: BlockOperands<'_>, column: usize) -> Weights {
        let (panel, within) = (column / panel_width(self.codes.isa), column % panel_width(self.codes.isa));
        let start = |packed: &[u8], layout: PackedLayout| {
            (
                packed.as_ptr().wrapping_add(layout.panel_bytes(panel).0 + within * layout.format.step_bytes()),
                layout.format,
            )
        };
        Weights {
            width: self.codes.width_at(column - within),
            codes: start(operands.codes, self.codes).0.cast(),
            scales: start(operands.scales, self.scales),
            zeros: operands.zeros.zip(self.zeros).map(|(packed, zeros)| start(packed, zeros)),
        }
    }

    /// Writes a block of the weights as panels of `f32`.
    ///
    /// # Safety
    /// The operands must be whole, and have the block. It must start on a word and on a panel.
    unsafe fn dequantize(&self, operands: BlockOperands<'_>, [depth, columns]: [&Range<usize>; 2], to: &mut [f32]) {
        let (BlockSpec { block_size, code, .. }, zero) = (self.spec, self.spec.shared_zero() as f32);
        for column in columns.clone().step_by(panel_width(self.codes.isa)) {
            let weights = self.panel(operands, column);
            let to = &mut to[(column - columns.start) * depth.len()..];
            // SAFETY: the caller says that these rows of the panel are there.
            unsafe {
                vectorised!(self.codes.isa, V => match code.per_word() {
                    4 => weights.dequantize::<V, 4>(depth, block_size, zero, to),
                    _ => weights.dequantize::<V, 8>(depth, block_size, zero, to),
                })
            }
        }
    }
}
