//! The loop at the heart of `rnn`, `gru` and `lstm`, and of ONNX's ops of those names, and its gradient.

use super::loops::{row, sweep};
use super::prelude::*;
use crate::ir::{Attribute, AttributeValue};
use crate::primitives::{Cell, Layer, Pass};
use crate::trace::{is_training_step, layer_kernels};
use crate::types::Result;

/// A recurrent layer's state after each step, in one direction or in two.
///
/// `x` is what the input adds to the gates, `weights` are the state's, and `biases` the input's and the state's. A state
/// has the part `h` and perhaps `c`. At its entry in `lengths` and after it, a sequence keeps its state.
///
/// It becomes the recurrence primitive if the device has that, and otherwise a loop.
#[custom_op(signature = <T: Float>(
    x: T[time, batch, directions, width], weights: T[directions, width, hidden], biases: T[directions, 2, width],
    first: T[parts, directions, batch, hidden], lengths: Option<i64[batch]>,
) -> T[parts, time, batch, directions, hidden])]
pub struct Recurrence {
    pub cell: Cell,
    pub onnx_order: bool,
    pub reverse: bool,
}

impl AttributeValue for Cell {
    fn to_attribute(&self) -> Option<Attribute> {
        format!("{self:?}").to_attribute()
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        let name = String::from_attribute(attribute)?;
        let cell = Self::ALL.into_iter().find(|cell| format!("{cell:?}") == name);
        cell.ok_or_else(|| Error::new(format!("expected one of {:?}, but found {name:?}", Self::ALL)))
    }
}

impl Expand for Recurrence {
    fn expand(&self, inputs @ (x, _, _, first, lengths): Self::Inputs) -> Tensor {
        if has_kernel(x) {
            let is_training = self.cell.is_trainable() && is_training_step();
            let all = self.by_kernel(if is_training { Pass::Training } else { Pass::Forward }, inputs);
            return converted(sliced(all, 0, 0, first.dim(0)), x.data_type());
        }
        let states = self.directions(inputs).map(|it| {
            recur(it.x, it.first, lengths, it.is_reversed, |x, state| it.advance(&it.gates(x, state[0]), state))
        });
        joined(states, 3)
    }
}

fn has_kernel(x: Tensor) -> bool {
    layer_kernels().recurrence && x.data_type() != DataType::F64 && x.info().elements() > 0
}

/// Backpropagation through time. Only the state's gradient needs a loop, and the weights' is one product after that.
impl Grad for Recurrence {
    fn grad(
        &self,
        inputs @ (x, weights, biases, first, lengths): Self::Inputs,
        states: Tensor,
        gradient: Tensor,
    ) -> Self::Inputs {
        let Self { cell, onnx_order, reverse } = *self;
        let directions = Vec::from_iter(self.directions(inputs).enumerate().map(|(number, direction)| {
            let before = earlier_states(direction.first, picked(states, 3, number), direction.is_reversed);
            (direction.gates(direction.x, before[0]), before, direction)
        }));
        let looped = Vec::from_iter(directions.iter().enumerate().map(|(number, (gates, before, direction))| {
            direction.through_time(gates, before, picked(gradient, 3, number), lengths)
        }));
        let [dx, sums, d_first] =
            [(0, 2), (1, 2), (2, 1)].map(|(at, axis)| joined(looped.iter().map(|it| it[at]), axis));
        let (dx, sums, d_first) = ThroughTime { cell, onnx_order, reverse }
            .apply((dx, sums, d_first, x, weights, biases, first, gradient, lengths));

        let d_weights = directions.iter().enumerate().map(|(number, (gates, before, direction))| {
            direction.weights_gradient(picked(sums, 2, number), gates[0], before[0], lengths)
        });
        let d_biases = joined([dx, sums].map(|it| squeezed(summed(it, &[0, 1]), &[0, 1])), 1);
        (dx, joined(d_weights, 0), d_biases, d_first, None)
    }
}

/// The gradients of what the input and the state add to the gates of a [`Recurrence`], and of its first state.
///
/// Its first three inputs are those already, from a loop. A device with the recurrence primitive finds them again from the
/// others, so that the loop is pruned, unless a further gradient flows through it.
#[custom_op(signature = <T: Float>(
    dx: T[..s], sums: T[..s], d_first: T[..t], x, weights, biases, first, gradient, lengths: Option<_>,
) -> (T[..s], T[..s], T[..t]))]
pub struct ThroughTime {
    cell: Cell,
    onnx_order: bool,
    reverse: bool,
}

impl Expand for ThroughTime {
    fn expand(&self, (dx, sums, d_first, x, weights, biases, first, gradient, lengths): Self::Inputs) -> Self::Outputs {
        let Self { cell, onnx_order, reverse } = *self;
        if !(has_kernel(x) && cell.is_trainable()) {
            return (dx, sums, d_first);
        }
        // In training this is the forward pass's own primitive, so CSE leaves only that.
        let (layer, time) = (Recurrence { cell, onnx_order, reverse }, x.dim(0));
        let kept = layer.by_kernel(Pass::Training, (x, weights, biases, first, lengths));
        let all = converted(layer.by_kernel(Pass::Backward, (kept, weights, gradient, first, lengths)), x.data_type());
        let gates = |start| reshaped(sliced(sliced(all, 0, 0, time), 3, start, cell.gates()), &x.dims());
        let d_first = permuted(sliced(picked(all, 0, time), 2, 0, cell.parts()), &[2, 1, 0, 3]);
        (gates(cell.slots() - cell.gates()), gates(0), d_first)
    }
}

impl Grad for ThroughTime {
    fn grad(&self, _: Self::Inputs, _: Self::Outputs, (dx, sums, d_first): Self::Outputs) -> Self::Inputs {
        (dx, sums, d_first, 0.into(), 0.into(), 0.into(), 0.into(), 0.into(), None)
    }
}

impl Recurrence {
    fn layer(&self) -> Layer {
        Layer { cell: self.cell, onnx_order: self.onnx_order, reverse: self.reverse, pass: Pass::Forward }
    }

    fn by_kernel(&self, pass: Pass, (x, weights, biases, first, lengths): <Self as Op>::Inputs) -> Tensor {
        let operands: Vec<_> = [x, weights, biases, first].map(widened).into_iter().chain(lengths).collect();
        primitive(Primitive::Recurrence(Layer { pass, ..self.layer() }), &operands)
    }

    fn directions(&self, (x, weights, biases, first, _): <Self as Op>::Inputs) -> impl Iterator<Item = Direction> {
        let layer = self.layer();
        (0..weights.dim(0)).map(move |number| {
            let [input_bias, bias] = [0, 1].map(|which| picked(picked(biases, 0, number), 0, which));
            let (x, weights, first) = (picked(x, 2, number), picked(weights, 0, number), picked(first, 1, number));
            Direction { layer, is_reversed: layer.is_reversed(number), x: x + input_bias, weights, bias, first }
        })
    }
}

/// One direction of a [`Recurrence`], whose operands have lost that axis. `x` has its bias already.
struct Direction {
    layer: Layer,
    is_reversed: bool,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    first: Tensor,
}

impl Direction {
    /// The part of `x` along an axis that belongs to these gates, by their places.
    fn span(&self, x: Tensor, axis: i64, places: std::ops::Range<usize>) -> Tensor {
        let hidden = self.weights.dim(1);
        sliced(x, resolve_axis(x, axis), places.start * hidden, places.len() * hidden)
    }

    /// The gates after their activations, for one step or for many at once. They are in PyTorch's order, and a GRU's are
    /// followed by what its reset gate scales.
    fn gates(&self, x: Tensor, h: Tensor) -> Vec<Tensor> {
        let gate =
            |all, number: usize| self.span(all, -1, self.layer.places()[number]..self.layer.places()[number] + 1);
        let feedback = |h, places: std::ops::Range<usize>| {
            projected(h, self.span(self.weights, 0, places.clone()), Some(self.span(self.bias, 0, places)))
        };
        match self.layer.cell {
            Cell::Tanh => vec![tanh(x + feedback(h, 0..1))],
            Cell::Relu => vec![relu(x + feedback(h, 0..1))],
            Cell::Gru => {
                let sums = feedback(h, 0..3);
                let [reset, update] = [0, 1].map(|number| sigmoid(gate(x, number) + gate(sums, number)));
                vec![reset, update, tanh(gate(x, 2) + reset * gate(sums, 2)), gate(sums, 2)]
            }
            Cell::GruResetFirst => {
                let sums = feedback(h, 0..2);
                let [reset, update] = [0, 1].map(|number| sigmoid(gate(x, number) + gate(sums, number)));
                vec![reset, update, tanh(gate(x, 2) + feedback(reset * h, 2..3)), h]
            }
            Cell::Lstm => {
                let sums = x + feedback(h, 0..4);
                vec![sigmoid(gate(sums, 0)), sigmoid(gate(sums, 1)), tanh(gate(sums, 2)), sigmoid(gate(sums, 3))]
            }
        }
    }

    /// The next state.
    fn advance(&self, gates: &[Tensor], state: &[Tensor]) -> Vec<Tensor> {
        match (gates, state) {
            (&[input, forget, new, output], &[_, c]) => {
                let c = forget * c + input * new;
                vec![output * tanh(c), c]
            }
            (&[_, update, new, _], &[h]) => vec![(1 - update) * new + update * h],
            _ => gates.to_vec(),
        }
    }

    /// Undoes a step. From the gradient of the next state, it gives that of the state, and then that of what the state adds
    /// to each gate, and last that of what the input adds to a GRU's new gate.
    fn retreat(&self, gates: &[Tensor], state: &[Tensor], gradient: &[Tensor]) -> Vec<Tensor> {
        let (through_sigmoid, through_tanh) = (|dy, y: Tensor| dy * (y * (1 - y)), |dy, y: Tensor| dy * (1 - y * y));
        let through_weights = |sums: &[Tensor], first: usize| {
            matmul(self.in_place(sums), self.span(self.weights, 0, first..first + sums.len()))
        };
        match (self.layer.cell, gates, gradient) {
            (_, &[input, forget, new, output], &[dh, dc]) => {
                let squashed = tanh(forget * state[1] + input * new);
                let dc = dc + through_tanh(dh * output, squashed);
                let sums = [
                    through_sigmoid(dc * new, input),
                    through_sigmoid(dc * state[1], forget),
                    through_tanh(dc * input, new),
                    through_sigmoid(dh * squashed, output),
                ];
                [&[through_weights(&sums, 0), dc * forget], &sums[..]].concat()
            }
            (cell, &[reset, update, new, scaled], &[dh]) => {
                let d_new = through_tanh(dh * (1 - update), new);
                let d_update = through_sigmoid(dh * (state[0] - new), update);
                if cell == Cell::Gru {
                    let sums = [through_sigmoid(d_new * scaled, reset), d_update, d_new * reset];
                    return [&[dh * update + through_weights(&sums, 0)], &sums[..], &[d_new]].concat();
                }
                let d_scaled = through_weights(&[d_new], 2);
                let sums = [through_sigmoid(d_scaled * scaled, reset), d_update];
                [&[dh * update + d_scaled * reset + through_weights(&sums, 0)], &sums[..], &[d_new]].concat()
            }
            (cell, ..) => {
                let (h, dh) = (gates[0], gradient[0]);
                let sum = if cell == Cell::Tanh { through_tanh(dh, h) } else { select(greater(h, 0), dh, 0) };
                vec![through_weights(&[sum], 0), sum]
            }
        }
    }

    /// The first few gates joined along the last axis, each in its place.
    fn in_place(&self, gates: &[Tensor]) -> Tensor {
        let order = invert_order(&self.layer.places()[..gates.len()]);
        concatenate(&Vec::from_iter(order.iter().map(|&gate| gates[gate])), gates[0].rank() - 1)
    }

    /// The results of [`ThroughTime`] by a loop, from all steps' gates and the states `before` them.
    fn through_time(
        &self,
        gates: &[Tensor],
        before: &[Tensor],
        gradient: Tensor,
        lengths: Option<Tensor>,
    ) -> [Tensor; 3] {
        let (cell, time, is_within) = (self.layer.cell, self.x.dim(0), lengths.map(|it| within(it, self.x.dim(0))));
        let given = unstacked(gradient);
        let zeros = unstacked(filled(&self.first.info(), 0.0));
        let (last, stacks) = sweep(time, !self.is_reversed, &zeros, |now, later| {
            let rows = |all: &[Tensor]| Vec::from_iter(all.iter().map(|&it| row(it, now)));
            let total: Vec<_> = later.iter().zip(rows(&given)).map(|(&later, own)| later + own).collect();
            let idle: Vec<_> = total.iter().copied().chain([0.into(); 4]).collect();
            let mut found = advanced(self.retreat(&rows(gates), &rows(before), &total), &idle, is_within, now);
            let sums = found.split_off(cell.parts());
            (found, [&[self.in_place(&sums[..cell.gates()])], &sums[cell.gates()..]].concat())
        });
        let dx = stacks.get(1).map_or(stacks[0], |&new| concatenate(&[self.span(stacks[0], 2, 0..2), new], 2));
        [dx, stacks[0], joined(last, 0)]
    }

    /// The weights' gradient, from that of what they add to the gates, the first gate, and `h` before each step.
    fn weights_gradient(&self, sums: Tensor, reset: Tensor, h: Tensor, lengths: Option<Tensor>) -> Tensor {
        let flat = |x: Tensor| reshape_axes(x, 0, 2, &[x.dim(0) * x.dim(1)]);
        let product = |sums, h| matmul(transpose(flat(sums)), flat(h));
        if self.layer.cell != Cell::GruResetFirst {
            return product(sums, h);
        }
        // Beyond a sequence's end the input, and so the gate, may be anything.
        let scaled = lengths.map_or(reset, |lengths| select(within(lengths, h.dim(0)), reset, 0)) * h;
        concatenate(&[product(self.span(sums, 2, 0..2), h), product(self.span(sums, 2, 2..3), scaled)], 0)
    }
}

/// Runs `cell` over `x` of `[time, batch, any]` from a state of `[parts, batch, hidden]`, and gives every state as
/// `[parts, time, batch, hidden]`.
pub(crate) fn recur(
    x: Tensor,
    first: Tensor,
    lengths: Option<Tensor>,
    is_reversed: bool,
    cell: impl Fn(Tensor, &[Tensor]) -> Vec<Tensor>,
) -> Tensor {
    let is_within = lengths.map(|lengths| within(lengths, x.dim(0)));
    let (_, states) = sweep(x.dim(0), is_reversed, &unstacked(first), |now, state| {
        let next = advanced(cell(row(x, now), state), state, is_within, now);
        (next.clone(), next)
    });
    joined(states, 0)
}

/// Each of `new` for the sequences that the step at time `now` is within, and of `old` for the others.
pub(crate) fn advanced(new: Vec<Tensor>, old: &[Tensor], is_within: Option<Tensor>, now: Tensor) -> Vec<Tensor> {
    let Some(is_within) = is_within.map(|all| row(all, now)) else { return new };
    new.into_iter().zip(old).map(|(new, &old)| select(is_within, new, old)).collect()
}

/// Each part of the state before each step, given what [`recur`] gave.
pub(crate) fn earlier_states(first: Tensor, states: Tensor, is_reversed: bool) -> Vec<Tensor> {
    let earlier = |part| {
        let (first, later) = (sliced(first, 0, part, 1), picked(states, 0, part));
        let all = concatenate(&if is_reversed { [later, first] } else { [first, later] }, 0);
        sliced(all, 0, is_reversed.into(), later.dim(0))
    };
    (0..first.dim(0)).map(earlier).collect()
}

/// Whether each step is within each sequence, as `[time, batch, 1]`.
pub(crate) fn within(lengths: Tensor, time: usize) -> Tensor {
    less(iota(DataType::I64, time, 2), reshape_axes(lengths, 1, 0, &[1]))
}

/// `x @ weightsᵀ + bias`.
pub(crate) fn projected(x: Tensor, weights: Tensor, bias: Option<Tensor>) -> Tensor {
    let product = matmul(x, transpose(weights));
    bias.map_or(product, |bias| product + bias)
}

/// What lies at one position of an axis, without that axis.
pub(crate) fn picked(x: Tensor, axis: usize, position: usize) -> Tensor {
    squeezed(sliced(x, axis, position, 1), &[axis])
}

/// Tensors joined along a new axis.
pub(crate) fn joined(parts: impl IntoIterator<Item = Tensor>, axis: usize) -> Tensor {
    concatenate(&Vec::from_iter(parts.into_iter().map(|part| reshape_axes(part, axis, 0, &[1]))), axis)
}

/// Undoes [`joined`] along the first axis.
pub(crate) fn unstacked(x: Tensor) -> Vec<Tensor> {
    (0..x.dim(0)).map(|position| picked(x, 0, position)).collect()
}
