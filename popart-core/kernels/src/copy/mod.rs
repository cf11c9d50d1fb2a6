//! Copies between views: transposes, slices, broadcasts, padding and concatenation.
//!
//! Axes are merged where they can be. What is left is cut into blocks that fit the cache, each of which is a matrix.

mod block;

use block::copy_block;
pub(crate) use block::{copy_ends, with_size, with_slice_copy};

use bytemuck::Pod;

use crate::size::product;
use crate::threads::Disjoint;
use crate::{Axis, Isa, Layout, ThreadPool};

/// The fewest bytes that are worth handing to another thread.
pub(crate) const MIN_TASK_BYTES: usize = 128 << 10;
/// The most elements in a block.
const BLOCK_ELEMENTS: usize = 16 << 10;
/// The most columns in a tall block that is transposed, so that the lines that it reads stay in cache.
const TRANSPOSED_COLUMNS: usize = 128;
/// A matrix of fewer elements takes less time to copy than to find, unless a side is this long.
const MIN_MATRIX: usize = 256;
const MIN_SIDE: usize = 32;
/// A transposed matrix with this many rows is kept, since it would lose its vectors if they ran along another axis.
const MIN_TRANSPOSED_ROWS: usize = 8;
/// Contiguous rows of this many elements are copied about as fast as one long one.
const MIN_LONG_ROW: usize = 64;

/// A planned copy from one view to another of the same shape.
#[derive(Clone, Debug)]
pub struct StridedCopy {
    size: usize,
    from: Matrices,
    to: Matrices,
    /// The rows and columns of a block.
    block: [usize; 2],
    /// How many neighbouring matrices are interleaved in memory. Their blocks are copied in turn.
    interleaved: usize,
}

/// A view as a batch of matrices.
#[derive(Clone, Debug)]
struct Matrices {
    batch: Layout,
    rows: Axis,
    columns: Axis,
    extent: usize,
}

impl Matrices {
    fn new(view: &Layout, axes: impl Iterator<Item = Axis>) -> Self {
        let mut batch = Layout { offset: view.offset, axes: axes.collect() };
        let mut last = || batch.axes.pop().unwrap_or(Axis { length: 1, stride: 0 });
        let (columns, rows) = (last(), last());
        Self { batch, rows, columns, extent: view.extent() }
    }

    fn offset_of(&self, matrix: usize, row: usize, column: usize) -> usize {
        self.batch
            .offset_of(matrix)
            .wrapping_add_signed(row as isize * self.rows.stride + column as isize * self.columns.stride)
    }

    fn strides(&self) -> [isize; 2] {
        [self.rows.stride, self.columns.stride]
    }
}

impl StridedCopy {
    /// Plans a copy of elements of `size` bytes. Panics if the shapes differ or `to` has an element twice.
    pub fn new(size: usize, from: &Layout, to: &Layout) -> Self {
        assert_eq!(from.shape(), to.shape(), "a copy's views differ in shape");
        assert!(is_injective(to), "a copy would write an element twice");
        // Merge neighbouring axes that are contiguous in both views.
        let mut axes: Vec<[Axis; 2]> = Vec::new();
        for (&read, &written) in from.axes.iter().zip(&to.axes).filter(|(axis, _)| axis.length != 1) {
            match axes.last_mut() {
                Some(outer) if outer[0].continues(read) && outer[1].continues(written) => {
                    *outer = [read, written].map(|axis| Axis { length: outer[0].length * axis.length, ..axis });
                }
                _ => axes.push([read, written]),
            }
        }
        // The axis that is read in order becomes the rows, and then squares can be transposed.
        let is_strided = axes.last().is_some_and(|[read, _]| read.stride.abs() > 1);
        let in_order = axes.iter().position(|[read, _]| is_strided && read.stride == 1);
        if let Some(index) = in_order {
            let rows = axes.remove(index);
            axes.insert(axes.len() - 1, rows);
        }
        // Rather than many tiny matrices, the rows run along the nearest longer axis.
        let elements = |axes: &[[Axis; 2]]| axes.iter().map(|[read, _]| read.length).product::<usize>();
        let mut interleaved = 1;
        if let [batch @ .., [rows, _], [columns, _]] = &axes[..]
            && rows.length * columns.length < MIN_MATRIX
            && rows.length.max(columns.length) < MIN_SIDE
            && (in_order.is_none() || rows.length < MIN_TRANSPOSED_ROWS)
            && let Some(longer) = batch.iter().rposition(|[read, _]| read.length > rows.length.max(8))
        {
            interleaved = elements(&axes[longer + 1..axes.len() - 1]).max(1);
            let rows = axes.remove(longer);
            axes.insert(axes.len() - 1, rows);
        }
        let [from, to] =
            [(from, 0), (to, 1)].map(|(view, side)| Matrices::new(view, axes.iter().map(|pair| pair[side])));
        let max_columns = match in_order {
            Some(_) => TRANSPOSED_COLUMNS.max(BLOCK_ELEMENTS / to.rows.length.max(1)),
            None => MIN_TASK_BYTES / size,
        };
        let columns = to.columns.length.clamp(1, max_columns);
        let rows = to.rows.length.clamp(1, (BLOCK_ELEMENTS / columns / interleaved).next_power_of_two());
        Self { size, from, to, block: [rows, columns], interleaved }
    }

    /// Copies the elements. Panics if a buffer is too short for its view.
    pub fn run(&self, pool: &ThreadPool, from: &[u8], to: &mut [u8]) {
        assert!(self.from.extent <= from.len() / self.size && self.to.extent <= to.len() / self.size);
        let ([height, width], rows, columns) = (self.block, self.to.rows.length, self.to.columns.length);
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
        let blocks = self.to.batch.count() * down * across;
        let is_contiguous = [self.from.columns.stride, self.to.columns.stride] == [1, 1] && width >= MIN_LONG_ROW;
        let task_elements = if is_contiguous { MIN_TASK_BYTES / self.size } else { BLOCK_ELEMENTS };
        let (per_task, to) = ((task_elements / (height * width)).max(1), Disjoint::new(to));
        pool.run(blocks.div_ceil(per_task), |task, _| {
            for block in task * per_task..blocks.min((task + 1) * per_task) {
                let (place, turn) = (block / self.interleaved, block % self.interleaved);
                let matrix = place / (down * across) * self.interleaved + turn;
                let (row, column) = (place / across % down * height, place % across * width);
                // SAFETY: the block is within both views, and no other has its elements of the destination.
                unsafe {
                    let from = from.as_ptr().add(self.from.offset_of(matrix, row, column) * self.size);
                    let to = to.start().add(self.to.offset_of(matrix, row, column) * self.size);
                    let shape = [height.min(rows - row), width.min(columns - column)];
                    copy_block(pool.isa(), self.size, (from, self.from.strides()), (to, self.to.strides()), shape);
                }
            }
        });
    }
}

/// Whether no element is there twice: each stride must exceed all that the smaller ones reach.
pub(crate) fn is_injective(view: &Layout) -> bool {
    let mut axes = view.axes.clone();
    axes.sort_by_key(|axis| axis.stride.unsigned_abs());
    let step_over = |reach: usize, axis: &Axis| {
        let stride = axis.stride.unsigned_abs();
        (stride > reach).then(|| reach.saturating_add(stride.saturating_mul(axis.length - 1)))
    };
    view.count() == 0 || axes.iter().filter(|axis| axis.length > 1).try_fold(0, step_over).is_some()
}

/// Copies `count` elements of a merged view, from number `first` on, to contiguous memory.
///
/// # Safety
/// `from` must hold the view, which must have those elements, and `to` must hold `count` elements of `size` bytes.
pub(crate) unsafe fn gather(
    isa: Isa,
    size: usize,
    from: *const u8,
    view: &Layout,
    first: usize,
    count: usize,
    to: *mut u8,
) {
    let from_end = |back: usize| view.axes.iter().nth_back(back).copied().unwrap_or(Axis { length: 1, stride: 0 });
    let (planes, rows, columns, mut done) = (from_end(2), from_end(1), from_end(0), 0);
    while done < count {
        // The largest box that starts here: a part of a row, some whole rows, or some whole matrices.
        let (mut number, mut left, mut is_whole) = (first + done, count - done, true);
        let mut along = |axis: Axis| {
            if !is_whole {
                return 1;
            }
            let length = left.min(axis.length - number % axis.length).max(1);
            (number, left, is_whole) = (number / axis.length, left / axis.length, length == axis.length);
            length
        };
        let (width, height, depth) = (along(columns), along(rows), along(planes));
        // Each is a length, and a stride on each side. The shorter of the two is looped over here.
        let (back, down) = ((depth, planes.stride, height * width), (height, rows.stride, width));
        let ((turns, read, written), down) = if depth > height { (down, back) } else { (back, down) };
        let start = view.offset_of(first + done);
        for turn in 0..turns {
            // SAFETY: the caller says that the elements are there.
            unsafe {
                let from = (from.add(start.wrapping_add_signed(turn as isize * read) * size), [down.1, columns.stride]);
                let to = (to.add((done + turn * written) * size), [down.2 as isize, 1]);
                copy_block(isa, size, from, to, [down.0, width]);
            }
        }
        done += depth * height * width;
    }
}

/// Writes the transpose of a contiguous matrix of this shape.
pub(crate) fn transpose<T: Pod>(isa: Isa, from: &[T], to: &mut [T], [rows, columns]: [usize; 2]) {
    let (from, to) = (&from[..product([rows, columns])], &mut to[..rows * columns]);
    let (from, to) = ((from.as_ptr().cast(), [1, columns as isize]), (to.as_mut_ptr().cast(), [rows as isize, 1]));
    // SAFETY: both slices have that many elements, and one is borrowed mutably.
    unsafe { copy_block(isa, size_of::<T>(), from, to, [columns, rows]) };
}

/// Copies all of a buffer to another of the same length.
pub fn copy_bytes(pool: &ThreadPool, from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len(), "a copy's buffers differ in length");
    pool.chunks(to, MIN_TASK_BYTES, |task, to| to.copy_from_slice(&from[task * MIN_TASK_BYTES..][..to.len()]));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::tests::{any_shape, any_view, places};
    use crate::testing::{Aligned, pools};

    #[test]
    fn copies_move_each_element_and_nothing_else() {
        let (mut rng, pools) = (fastrand::Rng::with_seed(2), pools());
        for _ in 0..1000 {
            let (shape, size) = (any_shape(&mut rng), [1, 2, 4, 4, 8][rng.usize(..5)]);
            let from = any_view(&mut rng, &shape, true);
            let to = if rng.bool() { Layout::contiguous(&shape) } else { any_view(&mut rng, &shape, false) };
            let mut input = Aligned::dirty(from.extent() * size);
            rng.fill(&mut input);
            let mut expected = Aligned::dirty(to.extent() * size);
            for (read, written) in places(&from).into_iter().zip(places(&to)) {
                expected[written * size..][..size].copy_from_slice(&input[read * size..][..size]);
            }
            for pool in &pools {
                let mut output = Aligned::dirty(expected.len());
                StridedCopy::new(size, &from, &to).run(pool, &input, &mut output);
                assert!(*output == *expected, "{from:?} to {to:?} on {pool:?}");
            }
        }
    }

    #[test]
    #[should_panic(expected = "twice")]
    fn a_broadcast_view_is_not_written() {
        StridedCopy::new(4, &Layout::contiguous(&[2, 3]), &Layout::contiguous(&[3]).broadcast(&[2, 3]));
    }
}
