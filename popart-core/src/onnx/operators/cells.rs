//! The recurrent cells that only ONNX has: those with other activations, clipping, peepholes or coupled gates.

use popart_macros::custom_op;

use super::prelude::*;
use crate::ops::loops::{row, sweep};
use crate::ops::recurrence::{advanced, earlier_states, joined, projected, recur, unstacked, within};
use crate::passes::backpropagate;
use crate::primitives::Cell;
use crate::trace::{Expand, Grad};

choices!(Function:
    Relu = "Relu" | "relu", Tanh = "Tanh" | "tanh", Sigmoid = "Sigmoid" | "sigmoid", Affine = "Affine",
    LeakyRelu = "LeakyRelu", ThresholdedRelu = "ThresholdedRelu", ScaledTanh = "ScaledTanh",
    HardSigmoid = "HardSigmoid", Elu = "Elu", Softsign = "Softsign", Softplus = "Softplus",
);

impl Function {
    /// Its alpha and its beta by default, if it takes them.
    pub(super) fn defaults(self) -> [Option<f64>; 2] {
        match self {
            Self::Relu | Self::Tanh | Self::Sigmoid | Self::Softsign | Self::Softplus => [None, None],
            Self::LeakyRelu => [Some(0.01), None],
            Self::ThresholdedRelu | Self::Elu => [Some(1.0), None],
            Self::Affine => [Some(1.0), Some(0.0)],
            Self::ScaledTanh => [Some(1.0), Some(1.0)],
            Self::HardSigmoid => [Some(0.2), Some(0.5)],
        }
    }

    pub(super) fn apply(self, x: Tensor, alpha: f64, beta: f64) -> Tensor {
        match self {
            Self::Relu => relu(x),
            Self::Tanh => tanh(x),
            Self::Sigmoid => sigmoid(x),
            Self::Softsign => softsign(x),
            Self::Softplus => softplus(x),
            Self::LeakyRelu => prelu(x, alpha),
            Self::ThresholdedRelu => select(greater_equal(x, alpha), x, 0),
            Self::Elu => Elu::new().alpha(alpha).apply(x),
            Self::Affine => x * alpha + beta,
            Self::ScaledTanh => tanh(x * beta) * alpha,
            Self::HardSigmoid => clip(x * alpha + beta, 0, 1),
        }
    }
}

/// As one direction of [`Recurrence`](crate::ops::recurrence::Recurrence), whose `x` has its bias already.
#[custom_op(signature = <T: Float>(
    x: T[time, batch, width], first: T[parts, batch, hidden], weights: T[width, hidden], bias: T[width],
    peepholes: Option<T[_]>, lengths: Option<i64[batch]>,
) -> T[parts, time, batch, hidden])]
pub(super) struct CustomRecurrence {
    /// Which formulas it has, whatever their activations.
    pub cell: Cell,
    /// Each has an alpha and a beta.
    pub activations: Vec<Function>,
    pub alphas: Vec<f64>,
    pub betas: Vec<f64>,
    pub clip: Option<f64>,
    /// Whether an LSTM forgets as much as it takes in.
    pub coupled: bool,
    pub reverse: bool,
}

impl Expand for CustomRecurrence {
    fn expand(&self, (x, first, weights, bias, peepholes, lengths): Self::Inputs) -> Tensor {
        let parameters: Vec<_> = [weights, bias].into_iter().chain(peepholes).collect();
        recur(x, first, lengths, self.reverse, |x, state| self.step(x, state, &parameters))
    }
}

/// The gradient of any loop would keep all of its stacks for every step. This one needs only the states, and differentiates
/// one step at a time.
impl Grad for CustomRecurrence {
    fn grad(
        &self,
        (x, first, weights, bias, peepholes, lengths): Self::Inputs,
        states: Tensor,
        gradient: Tensor,
    ) -> Self::Inputs {
        let parameters: Vec<_> = [weights, bias].into_iter().chain(peepholes).collect();
        let (before, given) = (earlier_states(first, states, self.reverse), unstacked(gradient));
        let (parts, is_within) = (before.len(), lengths.map(|lengths| within(lengths, x.dim(0))));
        let zeros = |like: Tensor| filled(&like.info(), 0.0);
        let start = Vec::from_iter(unstacked(first).into_iter().chain(parameters.iter().copied()).map(zeros));
        let (last, stacks) = sweep(x.dim(0), !self.reverse, &start, |now, later| {
            // Each source needs a node of its own in the loop's body.
            let sources = before.iter().map(|&it| row(it, now)).chain(parameters.iter().copied()).chain([row(x, now)]);
            let sources: Vec<_> = sources.map(|it| primitive(Primitive::Reshape(it.dims()), &[it])).collect();
            let (state, parameters) = sources[..later.len()].split_at(parts);
            let next = advanced(self.step(sources[later.len()], state, parameters), state, is_within, now);
            let seeds = Vec::from_iter((0..parts).map(|part| (next[part], later[part] + row(given[part], now))));
            let found = backpropagate(&seeds, &sources).into_iter().zip(&sources);
            let mut found: Vec<_> =
                found.map(|(gradient, &source)| gradient.unwrap_or_else(|| zeros(source))).collect();
            let for_x = found.split_off(later.len());
            found.iter_mut().zip(later).skip(parts).for_each(|(part, &so_far)| *part += so_far);
            (found, for_x)
        });
        (
            stacks[0],
            joined(last[..parts].iter().copied(), 0),
            last[parts],
            last[parts + 1],
            last.get(parts + 2).copied(),
            None,
        )
    }
}

impl CustomRecurrence {
    /// The next state. The parameters are the weights, the bias and any peepholes.
    fn step(&self, x: Tensor, state: &[Tensor], parameters: &[Tensor]) -> Vec<Tensor> {
        let hidden = state[0].dim(1);
        let feedback = |h, first: usize, count: usize| {
            let [weights, bias] = [0, 1].map(|at| sliced(parameters[at], 0, first * hidden, count * hidden));
            projected(h, weights, Some(bias))
        };
        self.advance(x, state, parameters.get(2).copied(), feedback)
    }

    /// The next state. `feedback(h, first, count)` is what a state adds to some of the gates.
    pub(super) fn advance(
        &self,
        x: Tensor,
        state: &[Tensor],
        peepholes: Option<Tensor>,
        feedback: impl Fn(Tensor, usize, usize) -> Tensor,
    ) -> Vec<Tensor> {
        let (h, hidden) = (state[0], state[0].dim(1));
        let unclipped = |which: usize, x| self.activations[which].apply(x, self.alphas[which], self.betas[which]);
        let activate = |which, x| unclipped(which, self.clip.map_or(x, |limit| clip(x, -limit, limit)));
        match self.cell {
            Cell::Tanh | Cell::Relu => vec![activate(0, x + feedback(h, 0, 1))],
            Cell::Gru | Cell::GruResetFirst => {
                let ([x_update, x_reset, x_new], [update, reset]) =
                    (gates(x, hidden), gates(feedback(h, 0, 2), hidden));
                let (update, reset) = (activate(0, x_update + update), activate(0, x_reset + reset));
                let new = if self.cell == Cell::Gru { reset * feedback(h, 2, 1) } else { feedback(reset * h, 2, 1) };
                vec![(1 - update) * activate(1, x_new + new) + update * h]
            }
            Cell::Lstm => {
                let [input, output, forget, new] = gates(x + feedback(h, 0, 4), hidden);
                let peepholes = peepholes.map(|all| gates::<3>(all, hidden));
                let gate =
                    |x: Tensor, which: usize, c| activate(0, peepholes.map_or(x, |weights| x + weights[which] * c));
                let (input, c) = (gate(input, 0, state[1]), state[1]);
                let c = if self.coupled { 1 - input } else { gate(forget, 2, c) } * c + input * activate(1, new);
                vec![gate(output, 1, c) * unclipped(2, c), c]
            }
        }
    }
}

/// The last axis, cut into `N` gates.
fn gates<const N: usize>(x: Tensor, hidden: usize) -> [Tensor; N] {
    std::array::from_fn(|gate| sliced(x, x.rank() - 1, gate * hidden, hidden))
}
