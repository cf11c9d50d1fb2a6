//! Combining the rows of contiguous matrices, by the loop that suits their shape.

use std::hint::{black_box, select_unpredictable};

use crate::number::Sum;
use crate::vector::{MAX_LANES, barrier};

/// A line this long hardly notices the folding of its last vector.
const MIN_LONG_LINE: usize = 256;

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
        (5..MIN_LONG_LINE, 1) => fold_lines(sums, data, rows, identity, combine),
        (MIN_LONG_LINE.., 1) => {
            for (sum, column) in matrices {
                sum[0] = combine(sum[0], fold_line(column, identity, combine));
            }
        }
        (_, ..MAX_LANES) if rows * width >= 2 * MAX_LANES => {
            let stretches = Stretches::new(data, rows * width, MAX_LANES - MAX_LANES % width, identity);
            for (matrix, sums) in sums.chunks_exact_mut(width).enumerate() {
                fold_narrow(sums, &black_box(stretches.folded(matrix, combine))[..stretches.step], combine);
            }
        }
        (_, ..MAX_LANES) => {
            for (sums, matrix) in matrices {
                fold_narrow(sums, matrix, combine);
            }
        }
        _ => {
            for (sums, matrix) in matrices {
                fold_wide(sums, matrix, combine);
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

/// Makes a vector of each line, and then folds many of those together.
#[inline(always)]
fn fold_lines<T: Sum>(sums: &mut [T], data: &[T], length: usize, identity: T, combine: impl Fn(T, T) -> T + Copy) {
    const LINES: usize = 2 * MAX_LANES;
    let mut vectors = [[identity; MAX_LANES]; LINES];
    let lines = Stretches::new(data, length, MAX_LANES, identity);
    for (batch, sums) in sums.chunks_mut(LINES).enumerate() {
        for (line, vector) in (batch * LINES..).zip(&mut vectors[..sums.len()]) {
            *vector = lines.folded(line, combine);
            barrier();
        }
        let mut quarters = [identity; 4 * LINES];
        fold_short::<T, 4>(&mut quarters, vectors[..sums.len()].as_flattened(), combine);
        fold_short::<T, 4>(sums, &quarters, combine);
    }
}

/// Consecutive stretches of one length, each of which is folded into the first `step` lanes of a vector.
struct Stretches<'a, T> {
    data: &'a [T],
    length: usize,
    step: usize,
    /// How many elements follow the whole steps, and which lanes those fill.
    rest: usize,
    is_rest: [bool; MAX_LANES],
    identity: T,
}

impl<'a, T: Sum> Stretches<'a, T> {
    #[inline(always)]
    fn new(data: &'a [T], length: usize, step: usize, identity: T) -> Self {
        let rest = length % step;
        Self { data, length, step, rest, is_rest: std::array::from_fn(|lane| lane < rest), identity }
    }

    #[inline(always)]
    fn folded(&self, stretch: usize, combine: impl Fn(T, T) -> T + Copy) -> [T; MAX_LANES] {
        let (mut at, end) = (stretch * self.length, (stretch + 1) * self.length - self.rest);
        let mut totals = self.load(end);
        for (total, is_rest) in totals.iter_mut().zip(self.is_rest) {
            *total = select_unpredictable(is_rest, *total, self.identity);
        }
        while at < end {
            (totals, at) = (combined(totals, self.load(at), combine), at + self.step);
            barrier();
        }
        totals
    }

    /// A whole vector, which may reach into the next stretch.
    #[inline(always)]
    fn load(&self, start: usize) -> [T; MAX_LANES] {
        let padding;
        *match self.data[start..].first_chunk() {
            Some(vector) => vector,
            None => {
                padding = padded(&self.data[start..], self.identity);
                &padding
            }
        }
    }
}

#[inline(never)]
fn padded<T: Sum>(elements: &[T], padding: T) -> [T; MAX_LANES] {
    std::array::from_fn(|lane| elements.get(lane).copied().unwrap_or(padding))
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

/// One vector of columns after another, with its sums in a register. The last overlaps the one before.
#[inline(always)]
fn fold_wide<T: Sum>(sums: &mut [T], matrix: &[T], combine: impl Fn(T, T) -> T + Copy) {
    let (width, last) = (sums.len(), sums.len() - MAX_LANES);
    let vector = |of: &[T], start: usize| -> [T; MAX_LANES] { of[start..].as_chunks().0[0] };
    let last_sums = vector(sums, last);
    for start in (0..width).step_by(MAX_LANES).map(|start| start.min(last)) {
        let (mut totals, mut place) = (if start == last { last_sums } else { vector(sums, start) }, start);
        while place < matrix.len() {
            (totals, place) = (combined(totals, vector(matrix, place), combine), place + width);
            barrier();
        }
        sums[start..][..MAX_LANES].copy_from_slice(&totals);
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
        // Otherwise the compiler takes the vectors apart within the loop, ready for what follows.
        for part in black_box(partials).as_chunks().0 {
            sums = combined(sums, *part, combine);
        }
    }
    for vector in rest.as_chunks().0 {
        sums = combined(sums, *vector, combine);
        barrier();
    }
    let sums: [T; 4] = halved(&halved::<T, 8>(&black_box(sums), combine), combine);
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
