//! One task's columns of some matrices.

use std::ops::Range;

use crate::threads::Disjoint;

/// The most columns in a tile.
pub const WIDTH: usize = 1024;

/// Some columns of some matrices of an operand, and the same of a result.
pub struct Tile<'a, T, R> {
    input: &'a [T],
    result: &'a Disjoint<'a, R>,
    /// The rows of a matrix of the operand.
    pub length: usize,
    result_rows: usize,
    stride: usize,
    /// Those that are left, of which the first is the current one.
    matrices: Range<usize>,
    first_column: usize,
    pub width: usize,
}

impl<'a, T, R> Tile<'a, T, R> {
    /// # Safety
    /// Nothing else may use these columns of these matrices of the result.
    pub unsafe fn new(
        input: &'a [T],
        result: &'a Disjoint<'a, R>,
        [length, result_rows, stride]: [usize; 3],
        matrices: Range<usize>,
        columns: Range<usize>,
    ) -> Self {
        Self { input, result, length, result_rows, stride, matrices, first_column: columns.start, width: columns.len() }
    }

    /// Makes each matrix the current one in turn.
    #[inline(always)]
    pub fn for_each_matrix(&mut self, mut visit: impl FnMut(&mut Self)) {
        while !self.matrices.is_empty() {
            visit(self);
            self.matrices.start += 1;
        }
    }

    /// A row of the current matrix of the operand.
    #[inline(always)]
    pub fn from(&self, row: usize) -> &'a [T] {
        &self.input[(self.matrices.start * self.length + row) * self.stride + self.first_column..][..self.width]
    }

    /// The same of the result.
    #[inline(always)]
    pub fn to(&mut self, row: usize) -> &mut [R] {
        assert!(row < self.result_rows && !self.matrices.is_empty());
        // SAFETY: these are the tile's own elements, and it lends one row at a time.
        unsafe {
            self.result
                .slice((self.matrices.start * self.result_rows + row) * self.stride + self.first_column, self.width)
        }
    }
}
