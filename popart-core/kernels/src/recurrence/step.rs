//! One step of some hidden units: the state's product with their weights, and then the cell.

use std::ops::Range;

use super::spec::{Cell, RecurrenceSpec};
use crate::matmul::macrokernel::Panels;
use crate::matmul::microkernel::{Destination, LeftBlock, PostOps};
use crate::matmul::panels::{MAX_NR, PackedLayout};
use crate::threads::Disjoint;
use crate::vector::math::{sigmoid, tanh};
use crate::vector::{MAX_LANES, Vector, prefetch_for_write, prefetch_l1, vectorised};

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
    pub states: Disjoint<'a, f32>,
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
        let (row, count) = (|row| self.row(direction, step, row), layer.cell.gates());
        let (first, is_needed) = (row(rows.start), rows.clone().any(|number| row(number).is_within));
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
            for unit in units.clone().step_by(MAX_LANES) {
                gates.clone().for_each(|gate| prefetch_l1(first.x.wrapping_add(gate * hidden + unit)));
                first.after[..layer.cell.parts()].iter().for_each(|part| prefetch_for_write(part.wrapping_add(unit)));
            }
            for gate in order(gates.clone()).filter(|_| is_needed) {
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
                vectorised!(isa, V => for number in rows.clone() { self.finish::<V>(&row(number), phase, units.clone()) })
            };
        }
    }

    #[inline(always)]
    fn row(&self, direction: usize, step: usize, row: usize) -> Row {
        let RecurrenceSpec { layer, time, batch, directions, hidden } = self.spec;
        let (width, time_of) =
            (layer.cell.gates() * hidden, |step| if layer.is_reversed(direction) { time - 1 - step } else { step });
        let place = |part: usize, step| ((part * time + time_of(step)) * batch + row) * directions + direction;
        let state = |part, step| self.states.start().wrapping_add(place(part, step) * hidden);
        let first =
            |part: usize| self.first.as_ptr().wrapping_add(((part * directions + direction) * batch + row) * hidden);
        Row {
            x: self.x.as_ptr().wrapping_add(place(0, step) * width),
            bias: self.biases.as_ptr().wrapping_add(direction * 2 * width),
            sums: self.sums.start().wrapping_add((direction * batch + row) * self.sums_stride),
            before: [0, 1].map(|part| if step == 0 { first(part) } else { state(part, step - 1).cast_const() }),
            after: [state(0, step), state(1, step)],
            is_within: self.lengths.is_none_or(|lengths| (time_of(step) as i64) < lengths[row]),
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
                let next = match (layer.cell, phase) {
                    (Cell::Lstm, _) if !row.is_within => {
                        lanes.store(lanes.load::<V>(row.before[1]), row.after[1]);
                        h
                    }
                    _ if !row.is_within => h,
                    (Cell::Tanh, _) => tanh(lanes.gate(0)),
                    (Cell::Relu, _) => lanes.gate::<V>(0).max(V::splat(0.0)),
                    (Cell::Gru, _) => {
                        let new = tanh(sigmoid(lanes.gate::<V>(0)).mul_add(lanes.sum(2), lanes.input(2)));
                        blend(sigmoid(lanes.gate(1)), h, new)
                    }
                    (Cell::GruResetFirst, 0) => {
                        lanes.store(sigmoid(lanes.gate::<V>(0)) * h, row.sums.add(places[0] * hidden));
                        lanes.store(sigmoid(lanes.gate::<V>(1)), row.sums.add(places[1] * hidden));
                        continue;
                    }
                    (Cell::GruResetFirst, _) => blend(lanes.sum(1), h, tanh(lanes.gate(2))),
                    (Cell::Lstm, _) => {
                        let added = sigmoid(lanes.gate::<V>(0)) * tanh(lanes.gate(2));
                        let c = sigmoid(lanes.gate::<V>(1)).mul_add(lanes.load(row.before[1]), added);
                        lanes.store(c, row.after[1]);
                        sigmoid(lanes.gate::<V>(3)) * tanh(c)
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
