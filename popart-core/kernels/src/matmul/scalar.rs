//! GEMM of `f64` and of integers, in loops on arrays of constant size that the compiler vectorises.
//!
//! As for `f32`, a tile of sums stays in registers while it goes down a packed panel. A few rows need no packing, and a few
//! columns are dot products.

use std::array::from_fn;
use std::ops::Range;

use super::microkernel::MR;
use super::spec::{MatMulSpec, Operand};
use crate::number::Sum;
use crate::partition::{MIN_TASK_WORK, even_part, parts};
use crate::scratch::{elements, elements_mut};
use crate::threads::Disjoint;
use crate::vector::{Vector, barrier, vectorised};
use crate::{DataType, ThreadPool};

/// The rows of a panel, which is on the stack.
const KC: usize = 128;
/// The most rows and columns in a task.
const TASK_SIZE: [usize; 2] = [32 * MR, 256];
/// The most rows or columns that count as few.
const FEW: usize = 3;

/// An element that is summed in its own type.
trait Term: Sum {
    /// Whether the order of a sum is of no account, so that the compiler vectorises it by itself.
    const IS_EXACT: bool = true;

    /// `self + left * right`, rounded once if `is_fused`.
    #[inline(always)]
    fn add_product(self, left: Self, right: Self, _is_fused: bool) -> Self {
        self.plus(left.times(right))
    }
}

impl Term for u8 {}
impl Term for u16 {}
impl Term for u32 {}
impl Term for u64 {}

impl Term for f64 {
    const IS_EXACT: bool = false;

    #[inline(always)]
    fn add_product(self, left: Self, right: Self, is_fused: bool) -> Self {
        if is_fused { left.mul_add(right, self) } else { self + left * right }
    }
}

/// Computes a product.
///
/// # Safety
/// The operands and the result must have the spec's extents, and the result must not be empty.
pub unsafe fn run(spec: &MatMulSpec, pool: &ThreadPool, left: &[u8], right: &[u8], result: &mut [u8]) {
    // Signed integers wrap as unsigned ones do. A wide tile fills AVX-512's registers. A narrow one would fill
    // AVX2's, but the compiler doesn't vectorise rows of fewer than 32 integers.
    let run = match spec.result.size() {
        _ if spec.result == DataType::F64 => run_as::<f64, 32, 8>,
        1 => run_as::<u8, 64, 64>,
        2 => run_as::<u16, 64, 64>,
        4 => run_as::<u32, 64, 32>,
        _ => run_as::<u64, 32, 32>,
    };
    // SAFETY: the caller's promise is passed on.
    unsafe { run(spec, pool, left, right, result) }
}

/// # Safety
/// As for [`run`].
unsafe fn run_as<T: Term, const WIDE: usize, const NARROW: usize>(
    spec: &MatMulSpec,
    pool: &ThreadPool,
    left: &[u8],
    right: &[u8],
    result: &mut [u8],
) {
    let (&MatMulSpec { rows, depth, columns, .. }, result) = (spec, Disjoint::new(elements_mut::<T>(result)));
    let size = [even_part(rows, TASK_SIZE[0].min(rows.div_ceil(pool.threads()).max(4 * MR)), MR), TASK_SIZE[1]];
    let [down, across] = [rows.div_ceil(size[0]), columns.div_ceil(size[1])];
    let work = rows.min(size[0]).saturating_mul(depth.max(1)).saturating_mul(columns.min(size[1]));
    let (blocks, together) = (spec.batches() * down * across, (MIN_TASK_WORK / 4).div_ceil(work));
    let has_dots = spec.left.column_stride == 1 && (spec.right.row_stride == 1 || T::IS_EXACT && columns <= FEW);
    pool.run(blocks.div_ceil(together), |task, _| {
        for block in task * together..blocks.min((task + 1) * together) {
            let (batch, [row, column]) =
                (block / (down * across), [block / across % down * size[0], block % across * size[1]]);
            let block = Block {
                left: Elements::of(&spec.left, elements(left), spec.left.offset(&spec.batch, batch)).at(row, 0),
                right: Elements::of(&spec.right, elements(right), spec.right.offset(&spec.batch, batch)).at(0, column),
                result: result.start().wrapping_add((batch * rows + row) * columns + column),
                result_row: columns,
                size: [size[0].min(rows - row), depth, size[1].min(columns - column)],
            };
            // SAFETY: the operands' extents were checked, and blocks don't overlap. The choice of loop decides the order of
            // the sums, so it goes by the whole shape.
            unsafe {
                if rows.min(columns) <= FEW && has_dots || rows.max(columns) <= FEW {
                    vectorised!(pool.isa(), V => block.by_dots::<V>())
                } else if rows <= FEW || rows * depth * columns < KC * MR {
                    vectorised!(pool.isa(), V => block.by_rows::<V>())
                } else {
                    vectorised!(pool.isa(), V => match V::LANES {
                        16.. if columns > WIDE / 2 || T::IS_EXACT => block.by_tiles::<V, WIDE>(),
                        _ => block.by_tiles::<V, NARROW>(),
                    })
                }
            }
        }
    });
}

/// Whether the instruction set surely has a fused multiply-add.
const fn is_fused<V: Vector>() -> bool {
    V::LANES >= 8 || cfg!(target_arch = "aarch64")
}

/// Where the elements of a matrix are.
#[derive(Clone, Copy)]
struct Elements<T> {
    start: *const T,
    strides: [usize; 2],
}

impl<T: Copy> Elements<T> {
    fn of(operand: &Operand, elements: &[T], offset: usize) -> Self {
        Self { start: elements.as_ptr().wrapping_add(offset), strides: [operand.row_stride, operand.column_stride] }
    }

    #[inline(always)]
    fn at(self, row: usize, column: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.strides[0] + column * self.strides[1]), ..self }
    }

    /// # Safety
    /// The matrix must have the element.
    #[inline(always)]
    unsafe fn get(self, row: usize, column: usize) -> T {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.at(row, column).start.read() }
    }
}

/// A rectangle of one product. Its methods need `V`'s instruction set and operands of its size, and that nothing else uses
/// its part of the result.
struct Block<T> {
    left: Elements<T>,
    right: Elements<T>,
    result: *mut T,
    result_row: usize,
    size: [usize; 3],
}

impl<T: Term> Block<T> {
    /// # Safety
    /// See the type. The row and the columns must be the block's.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    unsafe fn sums(&self, row: usize, columns: &Range<usize>) -> &mut [T] {
        // SAFETY: the caller's promise is passed on.
        unsafe { std::slice::from_raw_parts_mut(self.result.add(row * self.result_row + columns.start), columns.len()) }
    }

    /// # Safety
    /// See the type.
    #[inline(always)]
    unsafe fn by_dots<V: Vector>(&self) {
        const CHAINS: usize = 32;
        let ([rows, depth, columns], fused) = (self.size, is_fused::<V>());
        let is_contiguous = depth > 0 && self.left.strides[1] == 1 && self.right.strides[0] == 1;
        let whole = if is_contiguous { depth - depth % CHAINS } else { 0 };
        // SAFETY: these are the block's elements.
        unsafe {
            for row in 0..rows {
                for (column, result) in self.sums(row, &(0..columns)).iter_mut().enumerate() {
                    let (left, right, mut sum) = (self.left.at(row, 0), self.right.at(0, column), T::default());
                    if is_contiguous && T::IS_EXACT {
                        let [left, right] = [left, right].map(|it| std::slice::from_raw_parts(it.start, depth));
                        *result = left.iter().zip(right).fold(sum, |sum, (&a, &b)| sum.add_product(a, b, false));
                        continue;
                    }
                    if whole > 0 {
                        let mut chains = [T::default(); CHAINS];
                        for start in (0..whole).step_by(CHAINS) {
                            for (at, sum) in (start..).zip(&mut chains) {
                                *sum = sum.add_product(left.start.add(at).read(), right.start.add(at).read(), fused);
                            }
                        }
                        sum = chains.into_iter().fold(sum, T::plus);
                    }
                    for at in whole..depth {
                        sum = sum.add_product(left.get(0, at), right.get(at, 0), fused);
                    }
                    *result = sum;
                }
            }
        }
    }

    /// # Safety
    /// See the type.
    #[inline(always)]
    unsafe fn by_rows<V: Vector>(&self) {
        let [rows, depth, columns] = self.size;
        // SAFETY: these are the block's elements.
        unsafe {
            for row in 0..rows {
                let sums = self.sums(row, &(0..columns));
                sums.fill(T::default());
                for step in 0..depth {
                    let (factor, right) = (self.left.get(row, step), self.right.at(step, 0));
                    for (column, sum) in sums.iter_mut().enumerate() {
                        *sum = sum.add_product(factor, right.get(0, column), is_fused::<V>());
                    }
                }
            }
        }
    }

    /// # Safety
    /// See the type.
    #[inline(always)]
    unsafe fn by_tiles<V: Vector, const WIDTH: usize>(&self) {
        let ([rows, depth, columns], mut panel) = (self.size, [[T::default(); WIDTH]; KC]);
        for steps in parts(0..depth, KC) {
            for columns in parts(0..columns, WIDTH) {
                // SAFETY: these are the block's elements.
                unsafe {
                    for (step, row) in steps.clone().zip(&mut panel) {
                        let right = self.right.at(step, columns.start);
                        row[..columns.len()].iter_mut().enumerate().for_each(|(at, to)| *to = right.get(0, at));
                    }
                    for rows in parts(0..rows, MR) {
                        // A short tile repeats its last row.
                        let left: [_; MR] =
                            from_fn(|row| self.left.at((rows.start + row).min(rows.end - 1), steps.start));
                        let tile = tile::<V, T, WIDTH>(left, &panel[..steps.len()]);
                        for (row, terms) in rows.zip(&tile) {
                            for (sum, &term) in self.sums(row, &columns).iter_mut().zip(terms) {
                                *sum = if steps.start == 0 { term } else { sum.plus(term) };
                            }
                        }
                    }
                }
            }
        }
    }
}

/// The products of some rows with a panel.
///
/// # Safety
/// Each row must have an element for each row of the panel.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Constant ranges unroll.
unsafe fn tile<V: Vector, T: Term, const WIDTH: usize>(
    left: [Elements<T>; MR],
    panel: &[[T; WIDTH]],
) -> [[T; WIDTH]; MR] {
    let mut sums = [[T::default(); WIDTH]; MR];
    for (step, right) in panel.iter().enumerate() {
        barrier();
        for row in 0..MR {
            // SAFETY: the caller guarantees this element.
            let factor = unsafe { left[row].get(0, step) };
            for column in 0..WIDTH {
                sums[row][column] = sums[row][column].add_product(factor, right[column], is_fused::<V>());
            }
        }
    }
    sums
}
