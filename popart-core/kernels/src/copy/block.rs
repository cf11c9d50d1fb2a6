//! Copying one matrix of elements, by the loop that suits its strides.

use crate::Isa;
use crate::vector::{MAX_LANES, Vector, barrier, vectorised};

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

/// Evaluates an expression with `$copy` naming a function like `copy_from_slice`, for slices of this many bytes.
///
/// A short slice takes two moves that may overlap, which cost far less than a call of `memcpy`.
macro_rules! with_slice_copy {
    ($bytes:expr, $copy:ident => $body:expr) => {
        $crate::copy::with_slice_copy!(@ $bytes, $copy, $body, 1..2 => 1, 2..4 => 2, 4..8 => 4, 8..16 => 8, 16..32 => 16, 32..65 => 32)
    };
    (@ $bytes:expr, $copy:ident, $body:expr, $($range:pat => $move:literal),*) => {
        match $bytes {
            $($range => {
                let $copy = $crate::copy::copy_ends::<$move>;
                $body
            })*
            _ => {
                let $copy = <[u8]>::copy_from_slice;
                $body
            }
        }
    };
}

pub(crate) use {with_size, with_slice_copy};

/// Copies the first and the last `N` bytes.
#[inline(always)]
pub(crate) fn copy_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let last = to.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    if last > 0 {
        to[last..].copy_from_slice(&from[last..][..N]);
    }
}

/// The corner of a matrix, and the strides of its rows and columns in elements.
pub type Corner<P> = (P, [isize; 2]);

/// Copies a matrix of elements of `size` bytes.
///
/// # Safety
/// Both sides must have elements of this `shape`, and must not overlap.
pub unsafe fn copy_block(
    isa: Isa,
    size: usize,
    (from, read): Corner<*const u8>,
    (to, written): Corner<*mut u8>,
    shape @ [rows, columns]: [usize; 2],
) {
    // SAFETY: there is an `Isa`, and the caller says that the elements are there.
    unsafe {
        if read[1] == 1 && written[1] == 1 {
            let (bytes, [read, written]) = (columns * size, [read[0], written[0]].map(|it| it * size as isize));
            return with_slice_copy!(bytes, copy => for row in 0..rows as isize {
                let to = std::slice::from_raw_parts_mut(to.offset(row * written), bytes);
                copy(to, std::slice::from_raw_parts(from.offset(row * read), bytes));
            });
        }
        with_size!(size, T => vectorised!(isa, V => copy_strided::<V, T>((from.cast(), read), (to.cast(), written), shape)))
    }
}

/// # Safety
/// As for [`copy_block`]. The processor must have `V`'s instruction set.
#[inline(always)]
unsafe fn copy_strided<V: Vector, T: Copy + Into<u64>>(
    (from, read): Corner<*const T>,
    (to, written): Corner<*mut T>,
    shape @ [rows, columns]: [usize; 2],
) {
    let is_transposed = read[0] == 1 && written[1] == 1;
    let least_rows = if size_of::<T>() == size_of::<f32>() { 5 } else { V::LANES };
    // SAFETY: the caller says that the elements are there.
    unsafe {
        match columns {
            2 if matches!((read, written), ([2, -1], [2, 1])) => {
                swap_pairs(from.sub(1).cast::<[T; 2]>(), to.cast(), rows)
            }
            2 if is_transposed && written[0] == 2 => interleave::<T, 2>(from, read[1], to, rows),
            3 if is_transposed && written[0] == 3 => interleave::<T, 3>(from, read[1], to, rows),
            4 if is_transposed && written[0] == 4 => interleave::<T, 4>(from, read[1], to, rows),
            4.. if is_transposed && read[1] != 0 && rows >= least_rows && size_of::<T>() <= size_of::<f32>() => {
                transpose::<V, T>((from, read[1]), (to, written[0]), shape);
            }
            _ => {
                // Short rows are not worth a loop each.
                let (outer, inner) = if columns < 8 && rows > columns { (1, 0) } else { (0, 1) };
                for line in 0..shape[outer] as isize {
                    let from = (from.offset(line * read[outer]), read[inner]);
                    copy_line(from, (to.offset(line * written[outer]), written[inner]), shape[inner]);
                }
            }
        }
    }
}

/// Copies `count` elements, each side's by its own stride.
///
/// # Safety
/// Both sides must have those elements, and must not overlap.
#[inline(always)]
unsafe fn copy_line<T: Copy>((from, read): (*const T, isize), (to, written): (*mut T, isize), count: usize) {
    macro_rules! by_strides {
        ($read:expr, $written:expr) => {
            for index in 0..count as isize {
                to.offset(index * $written).write_unaligned(from.offset(index * $read).read_unaligned());
            }
        };
    }
    // SAFETY: the caller says that the elements are there.
    unsafe {
        // Where it knows the strides, the compiler shuffles whole vectors.
        match (read, written) {
            (0, 1) if count >= 32 => fill::<T, 32>(to, count, from.read_unaligned()),
            (0, 1) if count >= 8 => fill::<T, 8>(to, count, from.read_unaligned()),
            #[allow(clippy::neg_multiply)]
            (-1, 1) => by_strides!(-1, 1),
            (2, 1) => by_strides!(2, 1),
            (3, 1) => by_strides!(3, 1),
            (4, 1) => by_strides!(4, 1),
            _ => by_strides!(read, written),
        }
    }
}

/// Writes `N` elements at a time. The last group overlaps the one before.
///
/// # Safety
/// `to` must hold `count` elements, which are at least `N`.
#[inline(always)]
unsafe fn fill<T: Copy, const N: usize>(to: *mut T, count: usize, element: T) {
    for first in (0..count).step_by(N) {
        // SAFETY: the group ends within the elements.
        unsafe { to.add(first.min(count - N)).cast::<[T; N]>().write_unaligned([element; N]) };
        barrier();
    }
}

/// # Safety
/// Both sides must have `count` pairs, and must not overlap.
#[inline(always)]
unsafe fn swap_pairs<T: Copy>(from: *const [T; 2], to: *mut [T; 2], count: usize) {
    for index in 0..count {
        // SAFETY: the caller says that the elements are there.
        unsafe {
            let [first, second] = from.add(index).read_unaligned();
            to.add(index).write_unaligned([second, first]);
        }
    }
}

/// Takes an element from each of `N` contiguous columns in turn, which are `stride` apart.
///
/// # Safety
/// Both sides must have `rows` by `N` elements, and must not overlap.
#[inline(always)]
unsafe fn interleave<T: Copy, const N: usize>(from: *const T, stride: isize, to: *mut T, rows: usize) {
    for row in 0..rows {
        for column in 0..N {
            // SAFETY: the caller says that the elements are there.
            unsafe {
                to.add(row * N + column)
                    .write_unaligned(from.offset(column as isize * stride).add(row).read_unaligned())
            };
        }
    }
}

/// Copies contiguous columns to contiguous rows, a square of vectors at a time. Each side comes with the stride between
/// those. Elements that are narrower than a lane share it with those of the next columns.
///
/// # Safety
/// The processor must have `V`'s instruction set. Both sides must have `rows` by `columns` elements, and must not overlap.
/// Narrow elements need a vector's rows and a lane's columns.
#[inline(always)]
unsafe fn transpose<V: Vector, T: Copy + Into<u64>>(
    (from, read): (*const T, isize),
    (to, written): (*mut T, isize),
    [rows, columns]: [usize; 2],
) {
    let per_lane = (size_of::<f32>() / size_of::<T>()).max(1);
    let (height, width) = (V::LANES.min(rows), V::LANES.min(columns / per_lane));
    // The last squares overlap those before them.
    for row in (0..rows).step_by(height).map(|row| row.min(rows - height)) {
        for column in (0..columns).step_by(width * per_lane).map(|column| column.min(columns - width * per_lane)) {
            // SAFETY: only elements within the block are read and written.
            unsafe {
                let mut square = [V::splat(0.0); MAX_LANES];
                for (lane, vector) in square[..V::LANES].iter_mut().enumerate() {
                    // Lanes beyond the last column read it again, and are never stored.
                    let from = from.offset((column + lane.min(width - 1) * per_lane) as isize * read).add(row);
                    *vector = if per_lane == 1 { V::load_first(from.cast(), height) } else { packed(from, read) };
                }
                V::transpose(&mut square);
                for (lane, vector) in square[..V::LANES].iter().enumerate().filter(|&(lane, _)| lane < height) {
                    vector.store_first(to.offset((row + lane) as isize * written).add(column).cast(), width);
                }
            }
        }
    }
}

/// A vector whose lanes each hold an element of several columns, which are `stride` apart.
///
/// # Safety
/// The processor must have `V`'s instruction set, and each column must have an element for each lane.
#[inline(always)]
unsafe fn packed<V: Vector, T: Copy + Into<u64>>(from: *const T, stride: isize) -> V {
    let (mut words, per_lane) = ([0u32; MAX_LANES], size_of::<f32>() / size_of::<T>());
    // SAFETY: the caller says that the elements are there.
    unsafe {
        for column in 0..per_lane {
            let place = if cfg!(target_endian = "little") { column } else { per_lane - 1 - column };
            for (lane, word) in words[..V::LANES].iter_mut().enumerate() {
                let element = from.offset(column as isize * stride).add(lane).read_unaligned();
                *word |= (element.into() as u32) << (8 * size_of::<T>() * place);
            }
        }
        V::load(words.as_ptr().cast())
    }
}
