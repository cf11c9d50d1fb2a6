//! Batched matrix multiplication (GEMM).
//!
//! The blocking follows Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008), and the
//! names follow Van Zee and van de Geijn, "BLIS: A Framework for Rapidly Instantiating BLAS Functionality" (2015).
//! Unlike there, only the right operand is packed into panels: the microkernel broadcasts from the left operand's rows.
//! `rows`, `depth` and `columns` are BLAS's M, K and N.
//!
//! From the inside out:
//!
//! - `microkernel` keeps an MR × NR tile of sums in registers. `gemv` and `dot` stand in for it on thin matrices.
//! - `panels` is the packed layout of the right operand, and `macrokernel` runs the microkernel over it.
//! - `packing` decides what to pack, and packs a block of each operand. `prepack` packs weights once.
//!   `pairs` is the packing for `bf16` instructions.
//! - `gemm` cuts the work into tasks for threads and blocks for the caches.
//! - `narrow` does without all that on tiny matrices, and `scalar` has the loops for `f64` and integers.
//! - `quantized` multiplies by weights of 8 bits or fewer.
//!
//! Convolution and attention are built from the same parts.

mod dot;
mod epilogue;
pub(crate) mod gemm;
mod gemv;
pub(crate) mod macrokernel;
pub(crate) mod matrix;
pub(crate) mod microkernel;
mod narrow;
pub(crate) mod packing;
mod pairs;
pub(crate) mod panels;
mod prepack;
pub mod quantized;
pub(crate) mod rounding;
mod scalar;
mod spec;
#[cfg(test)]
pub(crate) mod tests;

pub use epilogue::{Epilogue, OutputBlock};
pub use prepack::PackRight;
pub use spec::{MatMulSpec, Operand};

use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::{MAX_LANES, lanes};
use crate::{DataType, Isa, ThreadPool};
use gemm::{Gemm, GemmOperands, GemmSpec, LeftSource, RightOperand};
use matrix::Matrix;
use packing::{Packer, RightSource};
use panels::PackedLayout;

/// A planned batch of GEMMs.
#[derive(Clone, Debug)]
pub struct MatMul {
    /// The spec, with batch dimensions merged into rows. A prepacked right operand is described as bytes.
    spec: MatMulSpec,
    method: Method,
}

#[derive(Clone, Debug)]
enum Method {
    Blocked(Gemm),
    Narrow,
    /// For sums that aren't `f32`.
    Scalar,
}

impl MatMul {
    /// Plans a product for a pool of `threads` threads. Panics if the types don't go together.
    pub fn new(spec: &MatMulSpec, isa: Isa, threads: usize) -> Self {
        let spec = spec.clone().with_batch_as_rows();
        if !spec.has_f32_sums() {
            assert!(spec.result.is_number() && [spec.left.data_type, spec.right.data_type] == [spec.result; 2]);
            return Self { spec, method: Method::Scalar };
        }
        if narrow::suits(&spec, isa) && (spec.right.column_stride == 1 || spec.columns == 1) {
            return Self { spec, method: Method::Narrow };
        }
        let size = [spec.rows, spec.depth, spec.columns];
        let packer = Packer::choose(isa, &spec.right, size, spec.bf16_products, spec.multiplies_bf16());
        Self::blocked(spec, packer, threads)
    }

    /// Plans a product whose right operand is what [`PackRight`] makes for the same `spec` and `isa`.
    pub fn prepacked(spec: &MatMulSpec, isa: Isa, threads: usize) -> Self {
        let pack = PackRight::new(spec, isa);
        if narrow::suits(spec, isa) {
            // Its only panel is a matrix whose rows are a vector apart.
            let batch_strides = pack.batch_strides(spec).iter().map(|bytes| bytes / size_of::<f32>()).collect();
            let right = Operand { data_type: DataType::F32, batch_strides, row_stride: lanes(isa), column_stride: 1 };
            return Self::new(&MatMulSpec { right, ..spec.clone() }, isa, threads);
        }
        // Taking each packed matrix for one row of bytes lets the usual batch offsets and extent check apply to it.
        let right = Operand {
            data_type: DataType::U8,
            batch_strides: pack.batch_strides(spec),
            row_stride: 0,
            column_stride: 1,
        };
        let spec = MatMulSpec { right, ..spec.clone() }.with_batch_as_rows();
        Self::blocked(spec, Packer::prepacked(isa, pack.layout.format), threads)
    }

    fn blocked(spec: MatMulSpec, packer: Packer, threads: usize) -> Self {
        let gemm = GemmSpec {
            batches: spec.batches(),
            rows: spec.rows,
            depth: spec.depth,
            columns: spec.columns,
            depth_unit: MAX_LANES,
            packer: packer.with_left(&spec.left, spec.bf16_products),
            result: spec.result,
        };
        Self { spec, method: Method::Blocked(Gemm::new(gemm, threads)) }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        if let Method::Blocked(gemm) = &self.method { gemm.scratch_bytes() } else { 0 }
    }

    /// Computes the product. Each operand's slice starts at its first element, and `scratch` on a cache line.
    pub fn run(&self, pool: &ThreadPool, left: &[u8], right: &[u8], result: &mut [u8], scratch: &mut [u8]) {
        self.run_with(pool, left, right, result, scratch, &Epilogue::default());
    }

    /// Computes the product and its epilogue, which must be empty unless sums are `f32`.
    pub fn run_with(
        &self,
        pool: &ThreadPool,
        left: &[u8],
        right: &[u8],
        result: &mut [u8],
        scratch: &mut [u8],
        epilogue: &Epilogue<'_>,
    ) {
        let spec = &self.spec;
        let bytes = product([spec.batches(), spec.rows, spec.columns, spec.result.size()]);
        assert_eq!(result.len(), bytes, "the result has the wrong size");
        assert!(epilogue.addend.is_none() || spec.result == DataType::F32, "an addend needs an f32 result");
        if result.is_empty() {
            return;
        }
        let (&MatMulSpec { rows, depth, columns, .. }, batches) = (spec, spec.batches());
        spec.left.check(left, &spec.batch, [rows, depth]);
        if let Method::Blocked(Gemm { spec: GemmSpec { packer, .. }, .. }) = self.method
            && let Packer { isa, format, right: RightSource::Prepacked, .. } = packer
        {
            assert!(depth == 0 || right.as_ptr().cast::<f32>().is_aligned(), "a packed operand is misaligned");
            spec.right.check(right, &spec.batch, [1, PackedLayout { isa, format, depth, columns }.bytes()]);
        } else {
            spec.right.check(right, &spec.batch, [depth, columns]);
        }
        assert!(result.as_ptr().addr().is_multiple_of(spec.result.size()), "the result is misaligned");
        epilogue.check(batches * rows, columns);
        let gemm = match &self.method {
            Method::Blocked(gemm) => gemm,
            Method::Narrow => {
                assert!(narrow::suits(spec, pool.isa()), "the pool has narrower vectors than the plan");
                // SAFETY: every extent was checked.
                return unsafe { narrow::run(spec, pool, [left, right], result, epilogue) };
            }
            Method::Scalar => {
                assert!(epilogue.bias.is_none() && epilogue.clamp.is_none() && epilogue.then.is_none());
                // SAFETY: every extent was checked.
                return unsafe { scalar::run(spec, pool, left, right, result) };
            }
        };

        let (result, scratch) = (Disjoint::new(result), &mut scratch[..gemm.scratch_bytes()]);
        pool.run_with_scratch(gemm.task_count(), scratch, gemm.worker_bytes(), |task, scratch| {
            let task = gemm.task(task);
            let operands = GemmOperands {
                left: LeftSource::Matrix(Matrix::of(&spec.left, left, spec.left.offset(&spec.batch, task.batch))),
                right: RightOperand::Matrix(Matrix::of(&spec.right, right, spec.right.offset(&spec.batch, task.batch))),
                result: result.start(),
                row_length: columns,
                corner: [task.batch * rows, 0],
                epilogue,
            };
            // SAFETY: every extent was checked, and tasks don't overlap.
            unsafe { gemm.run(&task, &operands, scratch) };
        });
    }
}
