//! Determinants and inverses of square matrices, by LU decomposition with partial pivoting.
//!
//! Each step subtracts a weighted sum of rows from a row, and that sum stays in registers.

use crate::lines::extreme::beats;
use crate::number::Sum;
use crate::partition::{MIN_TASK_WORK, parts};
use crate::real::{Real, with_real};
use crate::scratch::{bytes_for, elements, elements_mut, take};
use crate::size::product;
use crate::taps::gather;
use crate::threads::Disjoint;
use crate::{DataType, ThreadPool, multiversion};

/// The columns that are eliminated before the rest of the matrix is brought up to date.
const PANEL: usize = 16;

/// Gaussian elimination of a batch of matrices.
#[derive(Clone, Copy, Debug)]
pub struct Elimination {
    /// `f32` or `f64`.
    pub data_type: DataType,
    /// The rows of a matrix.
    pub size: usize,
    /// Whether the inverses are wanted too.
    pub inverts: bool,
}

impl Elimination {
    /// The elements of a row that is worked on, which has the inverse's row after its own.
    fn width(&self) -> usize {
        if self.inverts { self.size.saturating_mul(2) } else { self.size }
    }

    /// The scratch space that each thread needs.
    pub fn worker_bytes(&self) -> usize {
        bytes_for::<u8>(product([self.size, self.width(), self.data_type.size()]))
            .saturating_add(bytes_for::<f64>(product([self.size, PANEL])))
    }

    /// Writes the determinants, and maybe the inverses. That of a singular matrix is finite, and means nothing.
    pub fn run(
        &self,
        pool: &ThreadPool,
        matrices: &[u8],
        [determinants, inverses]: [&mut [u8]; 2],
        scratch: &mut [u8],
    ) {
        let (size, width) = (self.size, self.width());
        let chunk = MIN_TASK_WORK.div_ceil(product([size + 16, size + 1, width + 16]));
        with_real!(self.data_type, T => {
            let (determinants, inverses) = (elements_mut::<T>(determinants), Disjoint::new(elements_mut::<T>(inverses)));
            if size == 0 {
                return determinants.fill(T::ONE);
            }
            pool.chunks_with_scratch(determinants, chunk, scratch, self.worker_bytes(), |task, results, mut scratch| {
                let (rows, panel) = (take::<T>(&mut scratch, size * width), take::<T>(&mut scratch, size * PANEL));
                multiversion(pool.isa(), #[inline(always)] || for (index, result) in (task * chunk..).zip(&mut *results) {
                    let matrix = elements::<T>(matrices)[index * size * size..].chunks_exact(size);
                    for (at, (row, given)) in rows.chunks_exact_mut(width).zip(matrix).enumerate() {
                        row[..size].copy_from_slice(given);
                        (size..width).for_each(|column| row[column] = if column == size + at { T::ONE } else { T::ZERO });
                    }
                    *result = self.decompose(rows, panel);
                    if self.inverts {
                        // SAFETY: each task has the inverses of its own matrices.
                        self.substitute(rows, unsafe { inverses.slice(index * size * size, size * size) });
                    }
                });
            });
        });
    }

    /// Makes the rows upper triangular, and gives the determinant. What it leaves below the diagonal means nothing.
    #[inline(always)]
    fn decompose<T: Real>(&self, rows: &mut [T], panel: &mut [T]) -> T {
        let (size, width, mut determinant) = (self.size, self.width(), T::ONE);
        for columns in parts(0..size, PANEL) {
            // The panel is transposed, so that the work down its columns is vectorised.
            let (first, height) = (columns.start, size - columns.start);
            let (rows, panel) = (&mut rows[first * width..], &mut panel[..columns.len() * height]);
            for (at, row) in rows.chunks_exact(width).enumerate() {
                row[columns.clone()].iter().enumerate().for_each(|(column, &x)| panel[column * height + at] = x);
            }
            for step in 0..columns.len() {
                let (mut best, mut largest) = (step, T::ZERO);
                for (at, x) in panel[step * height..][..height].iter().enumerate().skip(step) {
                    (best, largest) = if beats::<T, true>(x.abs(), largest) { (at, x.abs()) } else { (best, largest) };
                }
                if best != step {
                    (0..columns.len()).for_each(|column| panel.swap(column * height + step, column * height + best));
                    let (above, below) = rows.split_at_mut(best * width);
                    above[step * width..][columns.end..width].swap_with_slice(&mut below[columns.end..width]);
                    determinant = -determinant;
                }
                let (own, later) = panel[step * height..].split_at_mut(height);
                let (pivot, factors) = (own[step], &mut own[step + 1..]);
                determinant = determinant * pivot;
                factors.iter_mut().for_each(|factor| *factor = -*factor / divisor(pivot));
                for column in later.chunks_exact_mut(height) {
                    let (top, below) = (column[step], &mut column[step + 1..]);
                    below.iter_mut().zip(&*factors).for_each(|(x, &factor)| *x += factor * top);
                }
            }
            if columns.end == width {
                break;
            }
            for at in 0..height {
                let (above, row) = rows.split_at_mut(at * width);
                let taps =
                    (0..at.min(columns.len())).map(|step| (step * width + columns.end, panel[step * height + at]));
                gather(&mut row[columns.end..width], above, taps, true);
                (at..columns.len()).for_each(|column| row[first + column] = panel[column * height + at]);
            }
        }
        determinant
    }

    /// Back substitution, which gives the inverse.
    #[inline(always)]
    fn substitute<T: Real>(&self, rows: &[T], inverse: &mut [T]) {
        let size = self.size;
        for (at, row) in rows.chunks_exact(2 * size).enumerate().rev() {
            let (own, below) = inverse[at * size..].split_at_mut(size);
            own.copy_from_slice(&row[size..]);
            gather(own, below, row[at + 1..size].iter().enumerate().map(|(later, &x)| (later * size, -x)), true);
            own.iter_mut().for_each(|x| *x = *x / divisor(row[at]));
        }
    }
}

/// Below a pivot of zero there are only zeros, which need no eliminating.
#[inline(always)]
fn divisor<T: Real>(pivot: T) -> T {
    if pivot == T::ZERO { T::ONE } else { pivot }
}
