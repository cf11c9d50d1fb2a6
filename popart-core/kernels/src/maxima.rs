//! Max pooling that also tells where each maximum is.

use std::hint::select_unpredictable;

use crate::conv::geometry::SlidingAxis;
use crate::lines::extreme::beats;
use crate::number::{Sum, with_number};
use crate::scratch::{elements, elements_mut};
use crate::size::product;
use crate::threads::Disjoint;
use crate::{DataType, ThreadPool, WindowAxis, multiversion};

/// The fewest taps that are worth handing to another thread.
const MIN_TASK_TAPS: usize = 1 << 15;

/// The element types that have a kernel.
pub const TYPES: [DataType; 4] = [DataType::F32, DataType::F64, DataType::U8, DataType::I8];

/// The first maximum of each window over `[planes, spatial…]`, and its place in all of that. Padding takes no part.
#[derive(Clone, Debug)]
pub struct Maxima {
    data_type: DataType,
    /// Each with the distance between neighbours along it.
    axes: Vec<(SlidingAxis, Offset)>,
}

/// A distance in the input's elements, and in the places that they count as.
#[derive(Clone, Copy, Debug)]
struct Offset {
    element: usize,
    place: usize,
}

impl Maxima {
    /// Plans it for one of [`TYPES`] and at least one axis. Column-major places count the first spatial axis fastest.
    pub fn new(data_type: DataType, window: &[WindowAxis], spatial: &[usize], is_column_major: bool) -> Self {
        let axis = |at: usize| {
            let [before, after] = [&spatial[..at], &spatial[at + 1..]].map(|lengths| product(lengths.iter().copied()));
            let step = Offset { element: after, place: if is_column_major { before } else { after } };
            (SlidingAxis::new(window[at], spatial[at]), step)
        };
        Self { data_type, axes: (0..window.len()).map(axis).collect() }
    }

    /// Writes the maxima, and their places as `i64`. A window that is all padding has the place -1.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], [maxima, places]: [&mut [u8]; 2]) {
        let Some(((last, step), outer)) = self.axes.split_last().filter(|_| !maxima.is_empty()) else { return };
        let plane = product(self.axes.iter().map(|it| it.0.length));
        let (width, rows) = (last.positions, product(outer.iter().map(|it| it.0.positions)));
        let task_rows = MIN_TASK_TAPS.div_ceil(product(self.axes.iter().map(|it| it.0.window.size).chain([width])));
        with_number!(@ self.data_type, T, {
            let (input, maxima) = (elements::<T>(input), Disjoint::new(elements_mut::<T>(maxima)));
            pool.chunks(elements_mut::<i64>(places), task_rows * width, |task, places| {
                // SAFETY: each task has the maxima of its own places.
                let maxima = unsafe { maxima.slice(task * task_rows * width, places.len()) };
                maxima.fill(T::LOWEST);
                places.fill(-1);
                let results = maxima.chunks_exact_mut(width).zip(places.chunks_exact_mut(width));
                for (row, (maxima, places)) in (task * task_rows..).zip(results) {
                    let start = Offset { element: row / rows * plane, place: row / rows * plane };
                    for_each_line(outer, row % rows, start, &mut |Offset { element, place }| {
                        let line = &input[element..][..last.length];
                        multiversion(pool.isa(), #[inline(always)] || slide(last, line, (place, step.place), maxima, places));
                    });
                }
            });
        }, F32 f32, F64 f64, U8 u8, I8 i8);
    }
}

/// Visits in order the lines of the input that the windows at a position along these axes read.
fn for_each_line(axes: &[(SlidingAxis, Offset)], position: usize, start: Offset, visit: &mut dyn FnMut(Offset)) {
    let Some(((axis, step), outer)) = axes.split_last() else { return visit(start) };
    let own = position % axis.positions;
    for_each_line(outer, position / axis.positions, start, &mut |Offset { element, place }| {
        for at in axis.taps_at(own).map(|tap| axis.element(own, tap) as usize) {
            visit(Offset { element: element + at * step.element, place: place + at * step.place });
        }
    });
}

/// Has each tap along a line compete at all of its positions. The line's places start at `first`, and are `step` apart.
#[inline(always)]
fn slide<T: Sum>(axis: &SlidingAxis, line: &[T], (first, step): (usize, usize), maxima: &mut [T], places: &mut [i64]) {
    for tap in 0..axis.window.size {
        let (positions, stride) = (axis.positions_of(tap), axis.window.stride);
        if positions.is_empty() {
            continue;
        }
        let start = axis.element(positions.start, tap) as usize;
        let (line, results) = (&line[start..], (&mut maxima[positions.clone()], &mut places[positions]));
        // The usual strides are constants, so that their loops are vectorised.
        match stride {
            1 => compete(line, 1, (first + start * step, step), results),
            2 => compete(line, 2, (first + start * step, 2 * step), results),
            _ => compete(line, stride, (first + start * step, stride * step), results),
        }
    }
}

#[inline(always)]
fn compete<T: Sum>(line: &[T], stride: usize, (first, step): (usize, usize), (maxima, places): (&mut [T], &mut [i64])) {
    assert!((maxima.len() - 1).checked_mul(stride).is_some_and(|last| last < line.len()));
    for (at, (best, place)) in maxima.iter_mut().zip(places).enumerate() {
        // SAFETY: the last of these is within the line.
        let value = unsafe { *line.get_unchecked(at * stride) };
        let wins = beats::<T, true>(value, *best) | (*place < 0);
        *best = select_unpredictable(wins, value, *best);
        *place = select_unpredictable(wins, (first + at * step) as i64, *place);
    }
}
