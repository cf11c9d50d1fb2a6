//! Loops over rows of `f32` of any length. Each is given some vector, as proof that there is the instruction set.

use super::traits::{MAX_LANES, Vector, lane_buffer};

/// The vector at `start` of a row, with lanes beyond its end taken from `fill`.
#[inline(always)]
fn load_or<V: Vector>(row: &[f32], start: usize, fill: V) -> V {
    const NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    const { assert!(V::LANES <= NUMBERS.len()) };
    let rest = &row[start..];
    // SAFETY: there is a vector, so there is its instruction set, and only lanes within each slice are read.
    unsafe {
        if rest.len() >= V::LANES {
            return V::load(rest.as_ptr());
        }
        let loaded = V::load_first(rest.as_ptr(), rest.len());
        V::load(NUMBERS.as_ptr()).if_less(fill.constant(rest.len() as f32), loaded, fill)
    }
}

/// The lanes, and then zeros.
#[inline(always)]
pub fn lanes_of<V: Vector>(vector: V) -> [f32; MAX_LANES] {
    let mut lanes = lane_buffer::<V>();
    // SAFETY: the buffer holds a vector.
    unsafe { vector.store(lanes.as_mut_ptr()) };
    lanes
}

/// The first lane.
#[inline(always)]
pub fn first<V: Vector>(vector: V) -> f32 {
    lanes_of(vector)[0]
}

/// Combines a `term` of each element, and gives the result in every lane. The term of `fill` must change nothing.
#[inline(always)]
pub fn fold<V: Vector>(row: &[f32], fill: V, term: impl Fn(V) -> V, combine: impl Fn(V, V) -> V) -> V {
    // Four accumulators hide the latency of `combine`.
    let mut sums = [term(fill); 4];
    let groups = row.chunks_exact(sums.len() * V::LANES);
    let rest = groups.remainder();
    for group in groups {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = combine(*sum, term(load_or(group, index * V::LANES, fill)));
        }
    }
    let mut sum = combine(combine(sums[0], sums[1]), combine(sums[2], sums[3]));
    for start in (0..rest.len()).step_by(V::LANES) {
        sum = combine(sum, term(load_or(rest, start, fill)));
    }
    sum.fold(combine)
}

/// Writes a function of each vector of `from`, or of `to` itself, to `to`. The last vector is filled up from `fill`.
#[inline(always)]
pub fn map<V: Vector>(from: Option<&[f32]>, to: &mut [f32], fill: V, mut function: impl FnMut(V) -> V) {
    assert!(from.is_none_or(|from| from.len() == to.len()));
    let whole = to.len() - to.len() % V::LANES;
    // SAFETY: there is a vector, so there is its instruction set, and only lanes within the rows are used.
    unsafe {
        for start in (0..whole).step_by(V::LANES) {
            function(V::load(from.unwrap_or(to).as_ptr().add(start))).store(to.as_mut_ptr().add(start));
        }
        if whole < to.len() {
            function(load_or(from.unwrap_or(to), whole, fill))
                .store_first(to.as_mut_ptr().add(whole), to.len() - whole);
        }
    }
}

/// Calls `visit(start, lanes)` for each vector of a row. Whole ones get a constant, so that they need no masks.
#[inline(always)]
pub fn for_vectors<V: Vector>(length: usize, mut visit: impl FnMut(usize, usize)) {
    for vector in 0..length / V::LANES {
        visit(vector * V::LANES, V::LANES);
    }
    if !length.is_multiple_of(V::LANES) {
        visit(length - length % V::LANES, length % V::LANES);
    }
}
