//! GEMM of `f32` whose result is at most a vector wide and whose inner dimension is short.
//!
//! Such products come by the thousand, or have very many rows. Packing and blocking would take longer than the sums, so
//! both operands are read where they lie. Each sum is taken in the microkernel's order.

use super::epilogue::Epilogue;
use super::microkernel::PostOps;
use super::spec::MatMulSpec;
use crate::partition::MIN_TASK_WORK;
use crate::threads::Disjoint;
use crate::vector::{MAX_LANES, Vector, lanes, vectorised};
use crate::{DataType, Isa, ThreadPool};

/// The longest inner dimension.
const MAX_DEPTH: usize = 64;

/// Whether it can compute a product whose right operand has contiguous rows.
pub fn suits(spec: &MatMulSpec, isa: Isa) -> bool {
    [spec.left.data_type, spec.right.data_type, spec.result] == [DataType::F32; 3]
        && !spec.bf16_products
        && spec.columns <= lanes(isa)
        && (1..=if spec.columns == 1 { MAX_LANES } else { MAX_DEPTH }).contains(&spec.depth)
}

/// Computes a product that it suits.
///
/// # Safety
/// The operands, the result and the epilogue must have the spec's extents, and the result must not be empty.
pub unsafe fn run(
    spec: &MatMulSpec,
    pool: &ThreadPool,
    [left, right]: [&[u8]; 2],
    result: &mut [u8],
    epilogue: &Epilogue<'_>,
) {
    let (&MatMulSpec { rows, depth, columns, .. }, result) = (spec, Disjoint::new(result));
    let (all, size) = (spec.batches() * rows, (MIN_TASK_WORK / (MAX_LANES * (depth + 2))).next_multiple_of(8));
    let (inner, [left_step, right_step]) =
        (spec.batch.last().unwrap_or(&1), [&spec.left, &spec.right].map(|it| *it.batch_strides.last().unwrap_or(&0)));
    pool.run(all.div_ceil(size), |task, _| {
        let own = task * size..all.min((task + 1) * size);
        let (mut at, mut batch, mut row) = (own.start, own.start / rows, own.start % rows);
        let (mut starts, mut steps_left) = ([0; 2], 0);
        // SAFETY: the caller guarantees the extents, and each task has its own rows of the result.
        unsafe {
            vectorised!(pool.isa(), V => while at < own.end {
                // Along the last batch dimension, the next matrices are found without dividing.
                (starts, steps_left) = match steps_left {
                    0 => ([spec.left.offset(&spec.batch, batch), spec.right.offset(&spec.batch, batch)], inner - 1 - batch % inner),
                    _ => ([starts[0] + left_step, starts[1] + right_step], steps_left - 1),
                };
                let count = (rows - row).min(own.end - at);
                let mut tiles = Tiles {
                    spec,
                    left: left.as_ptr().cast::<f32>().add(starts[0] + row * spec.left.row_stride),
                    right: right.as_ptr().cast::<f32>().add(starts[1]),
                    result: result.start().cast::<f32>().add(at * columns),
                    post_ops: epilogue.post_ops().at(at * columns, 0),
                    rows: count,
                };
                tiles.take::<V, 8>();
                tiles.take::<V, 4>();
                tiles.take::<V, 2>();
                tiles.take::<V, 1>();
                (at, batch, row) = (at + count, batch + 1, 0);
            });
            epilogue.call_hook(result.start(), size_of::<f32>(), columns, [own, 0..columns]);
        }
    });
}

/// The rows of one product that are still to be computed.
struct Tiles<'a> {
    spec: &'a MatMulSpec,
    left: *const f32,
    right: *const f32,
    result: *mut f32,
    post_ops: PostOps,
    rows: usize,
}

impl Tiles<'_> {
    /// Computes as many tiles of `ROWS` rows as are left.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. All must have these rows, and nothing else may use those of the result.
    #[inline(always)]
    unsafe fn take<V: Vector, const ROWS: usize>(&mut self) {
        let MatMulSpec { depth, columns, ref left, ref right, .. } = *self.spec;
        while self.rows >= ROWS {
            // SAFETY: the caller's promise is passed on.
            unsafe {
                let mut sums = [[V::splat(0.0)]; ROWS];
                for step in 0..depth {
                    let factors = V::load_first(self.right.add(step * right.row_stride), columns);
                    for (row, [sum]) in sums.iter_mut().enumerate() {
                        let element = self.left.add(row * left.row_stride + step * left.column_stride).read();
                        *sum = V::splat(element).mul_add(factors, *sum);
                    }
                }
                self.post_ops.store(sums, self.result, columns, columns);
            }
            (self.left, self.result) =
                (self.left.wrapping_add(ROWS * left.row_stride), self.result.wrapping_add(ROWS * columns));
            (self.post_ops, self.rows) = (self.post_ops.at(ROWS * columns, 0), self.rows - ROWS);
        }
    }
}
