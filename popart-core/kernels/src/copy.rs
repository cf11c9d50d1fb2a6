//! Copies between views: transposes, slices, broadcasts, padding and concatenation.
//!
//! Axes are merged where they can be. A transpose is cache-blocked, and elements of four bytes are transposed in
//! registers.

use crate::threads::Disjoint;
use crate::vector::{MAX_LANES, Vector, vectorised};
use crate::{Axis, Isa, Layout, ThreadPool};

/// The fewest bytes that are worth handing to another thread.
pub(crate) const MIN_TASK_BYTES: usize = 128 << 10;
/// The most columns in a block that is transposed, so that the lines that it reads stay in cache.
const TRANSPOSED_COLUMNS: usize = 128;

/// Evaluates an expression with `T` naming the unsigned integer of this many bytes.
macro_rules! with_size {
    ($size:expr, $T:ident => $body:expr) => {
        $crate::copy::with_size!(@ $size, $T, $body, 1 u8, 2 u16, 4 u32, 8 u64)
    };
    (@ $size:expr, $T:ident, $body:expr, $($bytes:literal $type:ty),*) => {
        match $size {
            $($bytes => {
                type $T = $type;
                $body
            })*
            other => panic!("no element has {other} bytes"),
        }
    };
}

pub(crate) use with_size;

/// A planned copy from one view to another of the same shape.
#[derive(Clone, Debug)]
pub struct StridedCopy {
    size: usize,
    from: Matrices,
    to: Matrices,
    /// The rows and columns of a block.
    block: [usize; 2],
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
        let [from, to] =
            [(from, 0), (to, 1)].map(|(view, side)| Matrices::new(view, axes.iter().map(|pair| pair[side])));
        let max_columns = if in_order.is_some() { TRANSPOSED_COLUMNS } else { MIN_TASK_BYTES / size };
        let columns = to.columns.length.clamp(1, max_columns);
        let rows = to.rows.length.clamp(1, (MIN_TASK_BYTES / size / columns).next_power_of_two());
        Self { size, from, to, block: [rows, columns] }
    }

    /// Copies the elements. Panics if a buffer is too short for its view.
    pub fn run(&self, pool: &ThreadPool, from: &[u8], to: &mut [u8]) {
        assert!(self.from.extent <= from.len() / self.size && self.to.extent <= to.len() / self.size);
        let ([height, width], rows, columns) = (self.block, self.to.rows.length, self.to.columns.length);
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
        let blocks = self.to.batch.count() * down * across;
        let (per_task, to) = ((MIN_TASK_BYTES / (height * width * self.size)).max(1), Disjoint::new(to));
        pool.run(blocks.div_ceil(per_task), |task, _| {
            for block in task * per_task..blocks.min((task + 1) * per_task) {
                let (matrix, row, column) =
                    (block / (down * across), block / across % down * height, block % across * width);
                // SAFETY: the block is within both views, and no other has its elements of the destination.
                unsafe {
                    let from = from.as_ptr().add(self.from.offset_of(matrix, row, column) * self.size);
                    let to = to.start().add(self.to.offset_of(matrix, row, column) * self.size);
                    self.copy_block(pool.isa(), from, to, [height.min(rows - row), width.min(columns - column)]);
                }
            }
        });
    }

    /// # Safety
    /// `from` and `to` must be the corners of a block of this size in each view, and nothing else may use that of `to`.
    unsafe fn copy_block(&self, isa: Isa, from: *const u8, to: *mut u8, [rows, columns]: [usize; 2]) {
        let (read, written) = (&self.from, &self.to);
        let is_transposed = read.rows.stride == 1 && written.columns.stride == 1 && rows.min(columns) >= 4;
        // SAFETY: the caller says that the block is there.
        unsafe {
            if is_transposed && self.size == size_of::<f32>() {
                let (from, to) = ((from.cast(), read.columns.stride), (to.cast(), written.rows.stride));
                return vectorised!(isa, V => transpose_block::<V>(from, to, rows, columns));
            }
            // Rows as short as a pixel's colours are not worth a loop each.
            let by_columns = columns < 4 && rows > columns;
            let [read, written] = [read, written].map(|side| [side.rows.stride, side.columns.stride]);
            let (outer, inner, size) = (usize::from(by_columns), usize::from(!by_columns), [rows, columns]);
            with_size!(self.size, T => for line in 0..size[outer] as isize {
                let from = (from.cast::<T>().offset(line * read[outer]), read[inner]);
                copy_row(from, (to.cast::<T>().offset(line * written[outer]), written[inner]), size[inner]);
            });
        }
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

/// Copies `count` elements, each side's by its own stride.
///
/// # Safety
/// Both sides must have those elements, and must not overlap.
#[inline(always)]
unsafe fn copy_row<T: Copy>((from, read): (*const T, isize), (to, written): (*mut T, isize), count: usize) {
    // SAFETY: the caller says that the elements are there.
    unsafe {
        match (read, written) {
            (1, 1) => to.cast::<u8>().copy_from_nonoverlapping(from.cast(), count * size_of::<T>()),
            (0, 1) => {
                let element = from.read_unaligned();
                (0..count).for_each(|index| to.add(index).write_unaligned(element));
            }
            _ => {
                for index in 0..count as isize {
                    to.offset(index * written).write_unaligned(from.offset(index * read).read_unaligned());
                }
            }
        }
    }
}

/// Copies contiguous columns to contiguous rows. Each side comes with the stride between those.
///
/// # Safety
/// The processor must have `V`'s instruction set. Both sides must have `rows` by `columns` elements, and must not
/// overlap.
#[inline(always)]
unsafe fn transpose_block<V: Vector>(
    (from, read): (*const f32, isize),
    (to, written): (*mut f32, isize),
    rows: usize,
    columns: usize,
) {
    for row in (0..rows).step_by(V::LANES) {
        for column in (0..columns).step_by(V::LANES) {
            let (height, width) = (V::LANES.min(rows - row), V::LANES.min(columns - column));
            // SAFETY: only lanes within the block are read and written.
            unsafe {
                let mut square = [V::splat(0.0); MAX_LANES];
                for (lane, vector) in square[..V::LANES].iter_mut().enumerate() {
                    // Lanes beyond the last column read it again, and are never stored.
                    *vector =
                        V::load_first(from.offset((column + lane.min(width - 1)) as isize * read).add(row), height);
                }
                V::transpose(&mut square);
                for (lane, vector) in square[..height].iter().enumerate() {
                    vector.store_first(to.offset((row + lane) as isize * written).add(column), width);
                }
            }
        }
    }
}

/// Copies `count` elements of a merged view, from number `first` on, to contiguous memory.
///
/// # Safety
/// `from` must hold the view, which must have those elements, and `to` must hold `count` elements of `size` bytes.
pub(crate) unsafe fn gather(size: usize, from: *const u8, view: &Layout, first: usize, count: usize, to: *mut u8) {
    with_size!(size, T => {
        let (mut to, stride) = (to.cast::<T>(), view.inner().stride);
        view.for_each_segment(first, count, |place, count| {
            // SAFETY: the caller says that the elements are there.
            unsafe { copy_row((from.cast::<T>().add(place), stride), (to, 1), count) };
            to = to.wrapping_add(count);
        });
    });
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
        for _ in 0..400 {
            let (shape, size) = (any_shape(&mut rng), [1, 2, 4, 4, 4, 8][rng.usize(..6)]);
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
