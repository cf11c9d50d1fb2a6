//! One step of some hidden units: the state's product with their weights, and then the cell.

use std::ops::Range;

use super::spec::{Cell, Pass, RecurrenceSpec};
use crate::matmul::macrokernel::Panels;
use crate::matmul::microkernel::{Destination, LeftBlock, PostOps};
use crate::matmul::panels::{MAX_NR, PackedLayout};
use crate::threads::Disjoint;
use crate::vector::math::{sigmoid, tanh};
use crate::vector::{MAX_LANES, Vector, prefetch_for_write, prefetch_l1, prefetch_l2, vectorised};

/// The most units whose gates are computed at a time.
const BLOCK_UNITS: usize = 2 * MAX_NR;

/// All that a run reads and writes, in the shapes that its spec gives.
pub struct Sequences<'a> {
    pub spec: RecurrenceSpec,
    pub layout: PackedLayout,
    pub x: &'a [f32],
    pub weights: &'a [f32],
    pub biases: &'a [f32],
    pub first: &'a [f32],
    pub lengths: Option<&'a [i64]>,
    pub result: Disjoint<'a, f32>,
    /// What the state adds to the gates: a row for each direction and sequence.
    pub sums: Disjoint<'a, f32>,
    pub sums_stride: usize,
}

/// Where one sequence's operands start, at one step of one direction.
struct Row {
    x: *const f32,
    bias: *const f32,
    sums: *mut f32,
    /// `h` and `c`, before the step and after it.
    before: [*const f32; 2],
    after: [*mut f32; 2],
    /// The first of the gates that are kept, if they are, and the distance between them.
    kept: Option<(*mut f32, usize)>,
    is_within: bool,
}

impl Sequences<'_> {
    /// Takes some units of some sequences through one phase of a direction's step of this number.
    ///
    /// # Safety
    /// The operands must have the spec's extents, and `units` must be whole panels. Nothing else may use those units of
    /// these rows, and all units of these rows must have finished the phase before.
    pub unsafe fn step(&self, direction: usize, step: usize, phase: usize, rows: Range<usize>, units: Range<usize>) {
        let (RecurrenceSpec { layer, directions, hidden, .. }, isa) = (self.spec, self.layout.isa);
        let (first, count) = (self.row(direction, step, rows.start), layer.cell.gates());
        let is_needed = rows.clone().any(|row| self.is_within([direction, step, row]));
        let state = LeftBlock::rows(first.before[0], if step == 0 { hidden } else { directions * hidden });
        let (left, gates) = match (layer.cell, phase) {
            (Cell::GruResetFirst, 0) => (state, 0..2),
            (Cell::GruResetFirst, _) => {
                (LeftBlock::rows(first.sums.wrapping_add(layer.places()[0] * hidden), self.sums_stride), 2..3)
            }
            _ => (state, 0..count),
        };
        // Other cores have just written parts of it.
        (0..hidden).step_by(MAX_LANES).for_each(|unit| prefetch_l1(left.start.wrapping_add(unit)));
        // Every other step goes through the weights backwards, and so starts on those that are surely still in cache.
        let order = |range: Range<usize>| {
            range.clone().map(move |at| if step.is_multiple_of(2) { at } else { range.end - 1 - (at - range.start) })
        };
        for block in order(0..units.len().div_ceil(BLOCK_UNITS)) {
            let start = units.start + block * BLOCK_UNITS;
            let units = start..units.end.min(start + BLOCK_UNITS);
            for gate in order(gates.clone()).filter(|_| is_needed) {
                // What the cell will read and write arrives while the product is taken.
                for row in 0..rows.len() {
                    let (x, at) =
                        (first.x.wrapping_add((row * directions * count + gate) * hidden), row * directions * hidden);
                    let mut unit = units.start;
                    while unit < units.end {
                        prefetch_l2(x.wrapping_add(unit));
                        if gate < layer.cell.parts() {
                            prefetch_for_write(first.after[gate].wrapping_add(at + unit));
                        }
                        if let Some((kept, stride)) = first.kept.filter(|_| count > 1) {
                            prefetch_l2(kept.wrapping_add(gate * stride + at + unit));
                        }
                        unit += MAX_LANES;
                    }
                }
                let packed = self.weights.as_ptr().wrapping_byte_add((direction * count + gate) * self.layout.bytes());
                let post_ops = PostOps { bias: Some(first.bias.wrapping_add(count * hidden)), ..PostOps::default() };
                let to =
                    Destination { start: first.sums, stride: self.sums_stride, post_ops }.at(0, gate * hidden + start);
                let panels = Panels::packed(self.layout, packed.cast()).at(0, start);
                // SAFETY: these are whole panels of a gate, and the caller has their sums to itself.
                unsafe { panels.multiply(left, [rows.len(), hidden, units.len()], to) };
            }
            // SAFETY: the caller has these units to itself.
            unsafe {
                vectorised!(isa, V => for number in rows.clone() { self.finish::<V>(&self.row(direction, step, number), phase, units.clone()) })
            };
        }
    }

    /// The time that a direction reaches at its step of this number.
    #[inline(always)]
    pub fn time_of(&self, direction: usize, step: usize) -> usize {
        if self.spec.layer.is_reversed(direction) { self.spec.time - 1 - step } else { step }
    }

    /// The number of a row of `[parts, time, batch, directions]`.
    #[inline(always)]
    pub fn place(&self, part: usize, [direction, step, row]: [usize; 3]) -> usize {
        let RecurrenceSpec { time, batch, directions, .. } = self.spec;
        ((part * time + self.time_of(direction, step)) * batch + row) * directions + direction
    }

    /// A part of a sequence's first state.
    #[inline(always)]
    pub fn first(&self, part: usize, direction: usize, row: usize) -> *const f32 {
        let RecurrenceSpec { batch, directions, hidden, .. } = self.spec;
        self.first.as_ptr().wrapping_add(((part * directions + direction) * batch + row) * hidden)
    }

    #[inline(always)]
    pub fn is_within(&self, [direction, step, row]: [usize; 3]) -> bool {
        self.lengths.is_none_or(|lengths| (self.time_of(direction, step) as i64) < lengths[row])
    }

    #[inline(always)]
    fn row(&self, direction: usize, step: usize, row: usize) -> Row {
        let RecurrenceSpec { layer, time, batch, directions, hidden } = self.spec;
        let (width, place) = (layer.cell.gates() * hidden, |part, step| self.place(part, [direction, step, row]));
        let state = |part, step| self.result.start().wrapping_add(place(part, step) * hidden);
        let first = |part| self.first(part, direction, row);
        Row {
            kept: (layer.pass == Pass::Training)
                .then(|| (state(layer.cell.parts(), step), time * batch * directions * hidden)),
            x: self.x.as_ptr().wrapping_add(place(0, step) * width),
            bias: self.biases.as_ptr().wrapping_add(direction * 2 * width),
            sums: self.sums.start().wrapping_add((direction * batch + row) * self.sums_stride),
            before: match step {
                0 => [first(0), first(1)],
                _ => [state(0, step - 1), state(1, step - 1)],
            },
            after: [state(0, step), state(1, step)],
            is_within: self.is_within([direction, step, row]),
        }
    }

    /// Turns some units' sums into their next state. In the first of two phases, it leaves the update gate and the reset
    /// state in place of those gates' sums.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set, and nothing else may use these units of the row.
    #[inline(always)]
    unsafe fn finish<V: Vector>(&self, row: &Row, phase: usize, units: Range<usize>) {
        let (RecurrenceSpec { layer, hidden, .. }, places) = (self.spec, self.spec.layer.places());
        for unit in units.clone().step_by(V::LANES) {
            let lanes = Lanes { row, unit, count: V::LANES.min(units.end - unit), places, hidden };
            // SAFETY: only the lanes of these units are touched, of the gates and the parts that the cell has.
            unsafe {
                let h = lanes.load::<V>(row.before[0]);
                if !row.is_within && layer.cell.kept_gates() > 0 {
                    lanes.keep([V::splat(0.0); 4]);
                }
                let next = match (layer.cell, phase) {
                    (Cell::Lstm, _) if !row.is_within => {
                        lanes.store(lanes.load::<V>(row.before[1]), row.after[1]);
                        h
                    }
                    _ if !row.is_within => h,
                    (Cell::Tanh, _) => tanh(lanes.gate(0)),
                    (Cell::Relu, _) => lanes.gate::<V>(0).max(V::splat(0.0)),
                    (Cell::Gru, _) => {
                        let (reset, update) = (sigmoid(lanes.gate::<V>(0)), sigmoid(lanes.gate(1)));
                        let new = tanh(reset.mul_add(lanes.sum(2), lanes.input(2)));
                        lanes.keep([reset, update, new, lanes.sum(2)]);
                        blend(update, h, new)
                    }
                    (Cell::GruResetFirst, 0) => {
                        lanes.store(sigmoid(lanes.gate::<V>(0)) * h, row.sums.add(places[0] * hidden));
                        lanes.store(sigmoid(lanes.gate::<V>(1)), row.sums.add(places[1] * hidden));
                        continue;
                    }
                    (Cell::GruResetFirst, _) => blend(lanes.sum(1), h, tanh(lanes.gate(2))),
                    (Cell::Lstm, _) => {
                        let (input, forget) = (sigmoid(lanes.gate::<V>(0)), sigmoid(lanes.gate::<V>(1)));
                        let (new, output) = (tanh(lanes.gate::<V>(2)), sigmoid(lanes.gate::<V>(3)));
                        let c = forget.mul_add(lanes.load(row.before[1]), input * new);
                        lanes.store(c, row.after[1]);
                        lanes.keep([input, forget, new, output]);
                        output * tanh(c)
                    }
                };
                lanes.store(next, row.after[0]);
            }
        }
    }
}

/// `share` of `old`, and the rest of `new`.
#[inline(always)]
fn blend<V: Vector>(share: V, old: V, new: V) -> V {
    share.mul_add(old, (share.constant(1.0) - share) * new)
}

/// Up to a vector of a row's units. Its methods need `V`'s instruction set, and operands that have those units.
struct Lanes<'a> {
    row: &'a Row,
    unit: usize,
    count: usize,
    places: &'a [usize],
    hidden: usize,
}

impl Lanes<'_> {
    /// # Safety
    /// See the type.
    #[inline(always)]
    unsafe fn load<V: Vector>(&self, from: *const f32) -> V {
        // SAFETY: the caller's promise is passed on.
        unsafe { V::load_first(from.add(self.unit), self.count) }
    }

    /// # Safety
    /// See the type. Nothing else may use these units of `to`.
    #[inline(always)]
    unsafe fn store<V: Vector>(&self, vector: V, to: *mut f32) {
        // SAFETY: the caller's promise is passed on.
        unsafe { vector.store_first(to.add(self.unit), self.count) }
    }

    /// Stores the gates for the backward pass, if there is to be one.
    ///
    /// # Safety
    /// As for [`Self::store`]. The cell must keep gates.
    #[inline(always)]
    unsafe fn keep<V: Vector>(&self, gates: [V; 4]) {
        let Some((first, stride)) = self.row.kept else { return };
        for (number, gate) in gates.into_iter().enumerate() {
            // SAFETY: the result has a part for each.
            unsafe { self.store(gate, first.add(number * stride)) };
        }
    }

    /// What the input adds to a gate.
    ///
    /// # Safety
    /// See the type.
    #[inline(always)]
    unsafe fn input<V: Vector>(&self, gate: usize) -> V {
        let start = self.places[gate] * self.hidden;
        // SAFETY: the row has each gate that has a place.
        unsafe { self.load::<V>(self.row.x.add(start)) + self.load(self.row.bias.add(start)) }
    }

    /// What the state adds to a gate.
    ///
    /// # Safety
    /// See the type.
    #[inline(always)]
    unsafe fn sum<V: Vector>(&self, gate: usize) -> V {
        // SAFETY: the row has each gate that has a place.
        unsafe { self.load(self.row.sums.add(self.places[gate] * self.hidden)) }
    }

    /// # Safety
    /// See the type.
    #[inline(always)]
    unsafe fn gate<V: Vector>(&self, gate: usize) -> V {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.input::<V>(gate) + self.sum(gate) }
    }
}
