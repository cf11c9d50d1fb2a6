//! Combining the rows of contiguous matrices, by the loop that suits their shape.

use crate::number::Sum;
use crate::vector::{MAX_LANES, barrier};

/// Combines each column of each matrix in `data` into a sum of its own. The matrices have `rows` rows of `width`.
#[inline(always)]
pub fn fold_columns<T: Sum>(
    sums: &mut [T],
    data: &[T],
    [rows, width]: [usize; 2],
    identity: T,
    combine: impl Fn(T, T) -> T + Copy,
) {
    let matrices = sums.chunks_exact_mut(width).zip(data.chunks_exact(rows * width));
    match (rows, width) {
        (2, 1) => fold_short::<T, 2>(sums, data, combine),
        (3, 1) => fold_short::<T, 3>(sums, data, combine),
        (4, 1) => fold_short::<T, 4>(sums, data, combine),
        (MAX_LANES.., 1) => {
            for (sum, column) in matrices {
                sum[0] = combine(sum[0], fold_line(column, identity, combine));
            }
        }
        // A vector's worth of short rows is taken as one long row.
        (48.., ..MAX_LANES) => {
            for (sums, matrix) in matrices {
                let partials = &mut [identity; MAX_LANES * MAX_LANES][..MAX_LANES * width];
                for rows in matrix.chunks(partials.len()) {
                    combine_row(partials, rows, combine);
                }
                fold_narrow(sums, partials, combine);
            }
        }
        (_, ..MAX_LANES) => {
            for (sums, matrix) in matrices {
                fold_narrow(sums, matrix, combine);
            }
        }
        _ => {
            for (sums, matrix) in matrices {
                for row in matrix.chunks_exact(width) {
                    combine_row(sums, row, combine);
                }
            }
        }
    }
}

/// With the length known, the compiler shuffles the rows into the lanes of vectors.
#[inline(always)]
fn fold_short<T: Sum, const N: usize>(sums: &mut [T], data: &[T], combine: impl Fn(T, T) -> T + Copy) {
    for (sum, column) in sums.iter_mut().zip(data.as_chunks::<N>().0) {
        *sum = column.iter().copied().fold(*sum, combine);
    }
}

/// One column of a matrix after another.
#[inline(always)]
fn fold_narrow<T: Sum>(sums: &mut [T], matrix: &[T], combine: impl Fn(T, T) -> T + Copy) {
    let width = sums.len();
    for (mut place, sum) in sums.iter_mut().enumerate() {
        let mut total = *sum;
        while place < matrix.len() {
            (total, place) = (combine(total, matrix[place]), place + width);
            barrier();
        }
        *sum = total;
    }
}

/// Combines all of a line.
#[inline(always)]
pub fn fold_line<T: Sum>(line: &[T], identity: T, combine: impl Fn(T, T) -> T + Copy) -> T {
    let mut total = [identity];
    fold_narrow(&mut total, line.as_chunks::<MAX_LANES>().1, combine);
    if line.len() < MAX_LANES {
        return total[0];
    }
    // Several vectors of sums hide the latency of `combine`.
    let (mut sums, (groups, rest)) = ([identity; MAX_LANES], line.as_chunks::<{ 4 * MAX_LANES }>());
    if let [first, others @ ..] = groups {
        let mut partials = *first;
        for group in others {
            partials = combined(partials, *group, combine);
            barrier();
        }
        for part in partials.as_chunks().0 {
            sums = combined(sums, *part, combine);
        }
    }
    for vector in rest.as_chunks().0 {
        sums = combined(sums, *vector, combine);
        barrier();
    }
    let sums: [T; 4] = halved(&halved::<T, 8>(&sums, combine), combine);
    combine(total[0], combine(combine(sums[0], sums[2]), combine(sums[1], sums[3])))
}

#[inline(always)]
fn halved<T: Sum, const N: usize>(sums: &[T], combine: impl Fn(T, T) -> T) -> [T; N] {
    let halves = sums.as_chunks().0;
    combined(halves[0], halves[1], combine)
}

#[inline(always)]
fn combined<T: Sum, const N: usize>(mut a: [T; N], b: [T; N], combine: impl Fn(T, T) -> T) -> [T; N] {
    for lane in 0..N {
        a[lane] = combine(a[lane], b[lane]);
    }
    a
}

/// Combines each element of a row into a sum of its own. There may be more sums.
#[inline(always)]
fn combine_row<T: Sum>(sums: &mut [T], row: &[T], combine: impl Fn(T, T) -> T + Copy) {
    let ((sums, last_sums), (vectors, rest)) = (sums[..row.len()].as_chunks_mut::<MAX_LANES>(), row.as_chunks());
    for (sums, vector) in sums.iter_mut().zip(vectors) {
        *sums = combined(*sums, *vector, combine);
        barrier();
    }
    for (sum, &x) in last_sums.iter_mut().zip(rest) {
        *sum = combine(*sum, x);
        barrier();
    }
}
