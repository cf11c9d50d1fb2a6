//! Separable resampling: one axis or two neighbouring ones are each multiplied by a sparse matrix.

use std::ops::Range;

use bytemuck::Pod;

use crate::partition::{even_part, parts};
use crate::real::{Real, with_real};
use crate::scratch::{bytes_for, elements, elements_mut};
use crate::size::product;
use crate::taps::{MIN_TASK_ELEMENTS, gather};
use crate::threads::Disjoint;
use crate::vector::barrier;
use crate::{DataType, Isa, ThreadPool, multiversion};

/// How many lines of single elements share one walk through a table.
const LINES: usize = 8;

/// What each element of a resampled axis reads: a sparse matrix in compressed rows (CSR).
#[derive(Clone, Debug)]
pub struct Table {
    from: usize,
    /// Where each element's taps start, and where the last one's end.
    starts: Vec<usize>,
    places: Vec<usize>,
    weights: Vec<f64>,
}

impl Table {
    fn new(from: usize) -> Self {
        Self { from, starts: vec![0], places: Vec::new(), weights: Vec::new() }
    }

    /// An empty table over an axis of length `from`, if there is the memory for `to` elements of so many taps each.
    pub fn with_room(from: usize, to: usize, taps: usize) -> Option<Self> {
        let (mut table, all) = (Self::new(from), product([to, taps]));
        table.starts.try_reserve(to).and(table.places.try_reserve(all)).and(table.weights.try_reserve(all)).ok()?;
        Some(table)
    }

    /// Adds an element. Neighbouring taps at one place become one, and those of no weight are dropped.
    pub fn push(&mut self, taps: impl IntoIterator<Item = (usize, f64)>) {
        let start = self.places.len();
        for (place, weight) in taps.into_iter().filter(|(_, weight)| *weight != 0.0) {
            assert!(place < self.from, "a tap is beyond its axis");
            match (self.places[start..].last(), self.weights.last_mut()) {
                (Some(&last), Some(sum)) if last == place => *sum += weight,
                _ => {
                    self.places.push(place);
                    self.weights.push(weight);
                }
            }
        }
        self.starts.push(self.places.len());
    }

    /// The length of the axis before it is resampled, and after.
    pub fn lengths(&self) -> [usize; 2] {
        [self.from, self.starts.len() - 1]
    }

    /// The places and the weights of an element's taps.
    #[inline(always)]
    pub fn taps(&self, element: usize) -> impl ExactSizeIterator<Item = (usize, f64)> + Clone {
        let range = self.starts[element]..self.starts[element + 1];
        self.places[range.clone()].iter().copied().zip(self.weights[range].iter().copied())
    }

    /// Whether each element is a copy of one.
    pub fn only_copies(&self) -> bool {
        self.starts.iter().enumerate().all(|(at, &start)| at == start) && self.weights.iter().all(|&it| it == 1.0)
    }

    /// The table of the adjoint, which gives the gradient.
    pub fn transposed(&self) -> Self {
        let [from, to] = self.lengths();
        let taps = |element| self.taps(element).map(move |(place, weight)| (place, element, weight));
        let mut all: Vec<_> = (0..to).flat_map(taps).collect();
        all.sort_by_key(|tap| tap.0);
        let (mut table, mut rest) = (Self::new(to), all.into_iter().peekable());
        for place in 0..from {
            table.push(std::iter::from_fn(|| rest.next_if(|tap| tap.0 == place).map(|tap| (tap.1, tap.2))));
        }
        table
    }

    /// The part of the axis that some elements read.
    fn reach(&self, elements: &Range<usize>) -> Range<usize> {
        let places = self.places[self.starts[elements.start]..self.starts[elements.end]].iter();
        places.clone().min().zip(places.max()).map_or(0..0, |(&first, &last)| first..last + 1)
    }
}

/// Resamples the rows of `[planes, rows, columns, inner]`, and maybe its columns.
///
/// Both are done to a few rows at a time, so what lies between the two passes stays in cache.
#[derive(Clone, Debug)]
pub struct Resampling {
    data_type: DataType,
    rows: Table,
    columns: Option<Table>,
    inner: usize,
    only_copies: bool,
    /// A task is a band of the rows of one plane, or all the rows of several.
    band: usize,
    task_planes: usize,
    worker_bytes: usize,
}

impl Resampling {
    /// Plans it for `f32` or `f64`, or for any type if the tables only copy. Without `columns`, there is one column.
    pub fn new(data_type: DataType, rows: Table, columns: Option<Table>, inner: usize) -> Self {
        let only_copies = rows.only_copies() && columns.as_ref().is_none_or(Table::only_copies);
        let mut plan = Self { data_type, rows, columns, inner, only_copies, band: 0, task_planes: 1, worker_bytes: 0 };
        let ([from, to], [from_width, to_width]) = (plan.rows.lengths(), plan.widths());
        // Neighbouring bands both filter the rows that they share, so a band reads enough for that to be little.
        let least = if plan.columns_go_first() { 2 * LINES * to / from.max(1) } else { 1 };
        let least = if plan.columns.is_some() { least.max(LINES) } else { least };
        plan.band = even_part(to, (MIN_TASK_ELEMENTS / from_width.max(to_width).max(1)).max(least), 1);
        if plan.band >= to {
            plan.task_planes = MIN_TASK_ELEMENTS.div_ceil(product([from.max(to), from_width.max(to_width)]).max(1));
        }
        let between = match plan.columns {
            None => 0,
            _ if !plan.columns_go_first() => product([plan.band, from_width]),
            _ => product([parts(0..to, plan.band).map(|band| plan.reach(&band).len()).max().unwrap_or(0), to_width]),
        };
        Self { worker_bytes: bytes_for::<u8>(product([plan.task_planes, between, data_type.size()])), ..plan }
    }

    /// The tables of the rows and of the columns.
    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        [&self.rows].into_iter().chain(&self.columns)
    }

    /// Its adjoint, for elements of this type.
    pub fn transposed(&self, data_type: DataType) -> Self {
        Self::new(data_type, self.rows.transposed(), self.columns.as_ref().map(Table::transposed), self.inner)
    }

    /// The scratch space that each thread needs.
    pub fn worker_bytes(&self) -> usize {
        self.worker_bytes
    }

    /// The elements in a row of the input, and of the result.
    fn widths(&self) -> [usize; 2] {
        self.columns.as_ref().map_or([1, 1], Table::lengths).map(|columns| product([columns, self.inner]))
    }

    /// The pass over columns is the slower, so it is done where there are fewer rows.
    fn columns_go_first(&self) -> bool {
        self.columns.is_some() && self.rows.lengths().is_sorted()
    }

    /// The rows of the input that a band reads.
    fn reach(&self, band: &Range<usize>) -> Range<usize> {
        let [from, to] = self.rows.lengths();
        if band.len() == to { 0..from } else { self.rows.reach(band) }
    }

    /// Fills as many planes as `result` has.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8], scratch: &mut [u8]) {
        if input.is_empty() || result.is_empty() {
            return result.fill(0);
        }
        let ([from, to], [from_width, to_width], size) = (self.rows.lengths(), self.widths(), self.data_type.size());
        let (planes, bands) = (result.len() / (to * to_width * size), to.div_ceil(self.band));
        let (tasks, result) = (planes.div_ceil(self.task_planes) * bands, Disjoint::new(result));
        pool.run_with_scratch(tasks, scratch, self.worker_bytes, |task, between| {
            let (first, start) = (task / bands * self.task_planes, task % bands * self.band);
            let (count, band) = (self.task_planes.min(planes - first), start..to.min(start + self.band));
            let reach = if self.columns_go_first() { self.reach(&band) } else { 0..from };
            let input = &input[(first * from + reach.start) * from_width * size..];
            let input = &input[..count * reach.len() * from_width * size];
            // SAFETY: a task has either whole planes or a band of one, and no other task has those.
            let result =
                unsafe { result.slice((first * to + start) * to_width * size, count * band.len() * to_width * size) };
            let down = |inner| Pass { table: &self.rows, reads: reach.clone(), writes: band.clone(), inner };
            let Some(table) = &self.columns else { return self.pass(pool.isa(), down(self.inner), input, result) };
            let across = Pass { table, reads: 0..table.lengths()[0], writes: 0..table.lengths()[1], inner: self.inner };
            let (passes, elements) = match self.columns_go_first() {
                true => ([across, down(to_width)], reach.len() * to_width),
                false => ([down(from_width), across], band.len() * from_width),
            };
            let ([first, second], between) = (passes, &mut between[..count * elements * size]);
            self.pass(pool.isa(), first, input, between);
            self.pass(pool.isa(), second, between, result);
        });
    }

    fn pass(&self, isa: Isa, pass: Pass<'_>, input: &[u8], result: &mut [u8]) {
        match self.data_type.size() {
            _ if input.is_empty() => result.fill(0),
            _ if !self.only_copies => with_real!(self.data_type, T => {
                multiversion(isa, #[inline(always)] || pass.filter::<T>(elements(input), elements_mut(result)));
            }),
            1 => pass.copy::<u8>(input, result),
            2 => pass.copy::<u16>(elements(input), elements_mut(result)),
            4 => pass.copy::<u32>(elements(input), elements_mut(result)),
            _ => pass.copy::<u64>(elements(input), elements_mut(result)),
        }
    }
}

/// From `[lines, reads, inner]` to `[lines, writes, inner]`, where those are parts of an axis.
struct Pass<'a> {
    table: &'a Table,
    reads: Range<usize>,
    writes: Range<usize>,
    inner: usize,
}

impl Pass<'_> {
    #[inline(always)]
    fn filter<T: Real>(&self, mut input: &[T], mut result: &mut [T]) {
        let (from, to, inner) = (self.reads.len() * self.inner, self.writes.len() * self.inner, self.inner);
        let taps = |at| self.table.taps(at).map(|(place, weight)| ((place - self.reads.start) * inner, T::of(weight)));
        while inner == 1 && result.len() >= LINES * to {
            let lines: [_; LINES] = std::array::from_fn(|line| &input[line * from..][..from]);
            let mut results: [_; LINES] = std::array::from_fn(|_| &mut result.split_off_mut(..to).unwrap()[..to]);
            for (index, at) in (0..to).zip(self.writes.clone()) {
                let mut sums = [T::ZERO; LINES];
                for (offset, weight) in taps(at) {
                    barrier();
                    (0..LINES).for_each(|line| sums[line] += lines[line][offset] * weight);
                }
                (0..LINES).for_each(|line| results[line][index] = sums[line]);
            }
            input = &input[LINES * from..];
        }
        for (line, results) in input.chunks_exact(from).zip(result.chunks_exact_mut(to)) {
            for (at, sums) in self.writes.clone().zip(results.chunks_exact_mut(inner)) {
                gather(sums, line, taps(at), false);
            }
        }
    }

    fn copy<T: Pod>(&self, input: &[T], result: &mut [T]) {
        let (places, first, inner) = (&self.table.places[self.writes.clone()], self.reads.start, self.inner);
        let lines = input.chunks_exact(self.reads.len() * inner);
        // Doubling is the commonest, and shuffles whole vectors.
        let is_doubled = inner == 1 && places.len() % 2 == 0 && (0..).zip(places).all(|(at, &it)| it == first + at / 2);
        for (line, results) in lines.zip(result.chunks_exact_mut(places.len() * inner)) {
            if is_doubled {
                results.as_chunks_mut().0.iter_mut().zip(line).for_each(|(pair, &x)| *pair = [x; 2]);
                continue;
            }
            if inner == 1 {
                results.iter_mut().zip(places).for_each(|(result, place)| *result = line[place - first]);
                continue;
            }
            for (run, place) in results.chunks_exact_mut(inner).zip(places) {
                run.copy_from_slice(&line[(place - first) * inner..][..inner]);
            }
        }
    }
}
