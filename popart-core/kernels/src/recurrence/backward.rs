//! One step of backpropagation through time, for some hidden units.
//!
//! The last row of the result carries the gradient of the state from step to step, and so ends as that of the first state.

use std::ops::Range;

use super::spec::{Cell, RecurrenceSpec};
use super::step::Sequences;
use crate::matmul::macrokernel::Panels;
use crate::matmul::microkernel::{Destination, LeftBlock};
use crate::matmul::panels::panel_width;
use crate::vector::math::tanh;
use crate::vector::rows::for_vectors;
use crate::vector::{Vector, prefetch_l2, vectorised};

impl Sequences<'_> {
    /// Completes the gradient of the state that follows so many `steps`, and from that finds those of the last one's gates.
    ///
    /// # Safety
    /// The operands must have the spec's extents, and `units` must be whole panels. Nothing else may use those units of
    /// these rows, and all units of these rows must have finished with one step more.
    pub unsafe fn retreat(&self, direction: usize, steps: usize, rows: Range<usize>, units: Range<usize>) {
        let RecurrenceSpec { layer, time, batch, directions, hidden } = self.spec;
        let (width, start) = (layer.cell.slots() * hidden, self.result.start());
        let carried = |row: usize| start.wrapping_add(((time * batch + row) * directions + direction) * width);
        // SAFETY: the caller has these units of these rows to itself, and the later step's gradients are finished.
        unsafe {
            if steps == time {
                for (row, slot) in rows.clone().flat_map(|row| (0..layer.cell.slots()).map(move |slot| (row, slot))) {
                    carried(row).add(slot * hidden + units.start).write_bytes(0, units.len());
                }
            } else {
                let later = start.add(self.place(0, [direction, steps, rows.start]) * width);
                let packed = self.weights.as_ptr().byte_add(direction * self.layout.bytes());
                let to = Destination::new(carried(rows.start), directions * width);
                let (left, panels) = (LeftBlock::rows(later, to.stride), Panels::packed(self.layout, packed.cast()));
                // Every other step goes through the weights backwards, and so starts on those that are still in cache.
                let (panel, count) = (panel_width(self.layout.isa), units.len().div_ceil(panel_width(self.layout.isa)));
                for number in (0..count).map(|number| if steps.is_multiple_of(2) { number } else { count - 1 - number })
                {
                    let start = units.start + number * panel;
                    let size = [rows.len(), self.layout.depth, panel.min(units.end - start)];
                    panels.at(0, start).multiply(left, size, to.at(0, start).accumulating());
                }
            }
            if let Some(step) = steps.checked_sub(1) {
                vectorised!(self.layout.isa, V => for row in rows {
                    self.through_cell::<V>([direction, step, row], carried(row), &units);
                });
            }
        }
    }

    /// Finds the gradients of one sequence's gates, and leaves in `carried` what bypasses the weights.
    ///
    /// # Safety
    /// As for [`Self::retreat`], and the processor must have `V`'s instruction set.
    #[inline(always)]
    unsafe fn through_cell<V: Vector>(
        &self,
        at @ [direction, step, row]: [usize; 3],
        carried: *mut f32,
        units: &Range<usize>,
    ) {
        let (RecurrenceSpec { layer, directions, hidden, .. }, places) = (self.spec, self.spec.layer.places());
        let (cell, is_within, next_row) = (layer.cell, self.is_within(at), directions * hidden);
        let part_of = |all: &[f32], part: usize, at| all.as_ptr().wrapping_add(self.place(part, at) * hidden);
        // In this pass `x` has the states and the kept gates, and `biases` the states' gradient.
        let [h, c, given_h, given_c] =
            [(self.x, 0), (self.x, 1), (self.biases, 0), (self.biases, 1)].map(|(all, part)| part_of(all, part, at));
        let gates = [0, 1, 2, 3].map(|gate| part_of(self.x, cell.parts() + gate, at));
        let last = cell.parts() - 1;
        let before = if step == 0 {
            self.first(last, direction, row)
        } else {
            part_of(self.x, last, [direction, step - 1, row])
        };
        let slots = self.result.start().wrapping_add(self.place(0, at) * cell.slots() * hidden);
        // SAFETY: only these units are touched, of the parts, gates and slots that the cell has.
        unsafe {
            let (zero, one) = (V::splat(0.0), V::splat(1.0));
            for_vectors::<V>(
                units.len(),
                #[inline(always)]
                |offset, lanes| {
                    let own =
                        Units { unit: units.start + offset, lanes, next_row, next_slots: next_row * cell.slots() };
                    let slot = |gate: usize| slots.add(places[gate] * hidden);
                    let dh = own.load::<V>(carried) + own.load(given_h);
                    let dc =
                        if cell == Cell::Lstm { own.load::<V>(carried.add(hidden)) + own.load(given_c) } else { zero };
                    let [dh, dc] = match cell {
                        _ if !is_within => {
                            (0..cell.slots()).for_each(
                                #[inline(always)]
                                |slot| own.store(zero, slots.add(slot * hidden)),
                            );
                            [dh, dc]
                        }
                        Cell::Lstm => {
                            let [input, forget, new, output] = own.load_all::<V>(gates);
                            let squashed = tanh(own.load::<V>(c));
                            let dc = dc + dh * output * (one - squashed * squashed);
                            own.store(dc * new * (input * (one - input)), slot(0));
                            own.store(dc * own.load(before) * (forget * (one - forget)), slot(1));
                            own.store(dc * input * (one - new * new), slot(2));
                            own.store(dh * squashed * (output * (one - output)), slot(3));
                            [zero, dc * forget]
                        }
                        Cell::Gru | Cell::GruResetFirst => {
                            let [reset, update, new, scaled] = own.load_all::<V>(gates);
                            let d_new = dh * (one - update) * (one - new * new);
                            let d_reset = d_new * scaled * (reset * (one - reset));
                            let d_update = dh * (own.load::<V>(before) - new) * (update * (one - update));
                            for (gate, [of_state, of_input]) in
                                [[d_reset; 2], [d_update; 2], [d_new * reset, d_new]].into_iter().enumerate()
                            {
                                own.store(of_state, slot(gate));
                                own.store(of_input, slot(gate).add(3 * hidden));
                            }
                            [dh * update, zero]
                        }
                        Cell::Tanh | Cell::Relu => {
                            let h = own.load::<V>(h);
                            own.store(
                                if cell == Cell::Tanh { dh * (one - h * h) } else { zero.if_less(h, dh, zero) },
                                slots,
                            );
                            [zero, zero]
                        }
                    };
                    own.store(dh, carried);
                    if cell == Cell::Lstm {
                        own.store(dc, carried.add(hidden));
                    }
                },
            );
        }
    }
}

/// Up to a vector of units. Its methods need `V`'s instruction set, and rows that have those units.
struct Units {
    unit: usize,
    lanes: usize,
    /// The distance to the next sequence's states.
    next_row: usize,
    /// That to its slots.
    next_slots: usize,
}

impl Units {
    /// # Safety
    /// See the type.
    #[inline(always)]
    unsafe fn load<V: Vector>(&self, row: *const f32) -> V {
        // Each part of each row is a short stream of its own, too many for the hardware prefetcher.
        prefetch_l2(row.wrapping_add(self.unit + 2 * self.next_row));
        // SAFETY: the caller's promise is passed on.
        unsafe { V::load_first(row.add(self.unit), self.lanes) }
    }

    /// # Safety
    /// See the type.
    #[inline(always)]
    unsafe fn load_all<V: Vector>(&self, [a, b, c, d]: [*const f32; 4]) -> [V; 4] {
        // SAFETY: the caller's promise is passed on.
        unsafe { [self.load(a), self.load(b), self.load(c), self.load(d)] }
    }

    /// # Safety
    /// See the type. Nothing else may use these units of the row.
    #[inline(always)]
    unsafe fn store<V: Vector>(&self, vector: V, row: *mut f32) {
        prefetch_l2(row.wrapping_add(self.unit + self.next_slots));
        // SAFETY: the caller's promise is passed on.
        unsafe { vector.store_first(row.add(self.unit), self.lanes) }
    }
}
