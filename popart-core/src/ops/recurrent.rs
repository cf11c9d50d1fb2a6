//! Recurrent layers, with PyTorch's layouts and order of gates.
//!
//! Each takes `x` of `[time, batch, inputs]`, and gives every step's hidden state and then the last state. A state that is
//! left out starts at zero. Past its entry in `lengths`, a sequence keeps its state and gives zeros. A length that is
//! negative or beyond `time` is an error of the run.

use super::loops::{looped, row, unrolled};
use super::prelude::*;
use crate::trace::has_excess_precision;

/// The most steps that are unrolled, which makes them faster and their gradient smaller than a loop's.
const MAX_UNROLLED: usize = 128;

/// A layer of `tanh(x @ w_ihᵀ + h @ w_hhᵀ + bias)`. It gives each step's `h`, and the last.
///
/// PyTorch's two biases only ever appear as a sum here, so `bias` is `b_ih + b_hh`.
#[custom_op(signature = <T: Float, I: Integer>(
    x: T[time, batch, inputs], w_ih: T[hidden, inputs], w_hh: T[hidden, hidden], bias: Option<T[hidden]>,
    h: Option<T[batch, hidden]>, lengths: Option<I[batch]>,
) -> (T[time, batch, hidden], T[batch, hidden]))]
pub struct Rnn {
    /// Whether it runs from the last step to the first.
    #[default(false)]
    reverse: bool,
}

impl Expand for Rnn {
    fn expand(&self, (x, w_ih, w_hh, bias, h, lengths): Self::Inputs) -> Self::Outputs {
        let cell = |x, [h]: [Tensor; 1]| [tanh(x + projected(h, w_hh, None))];
        let (all, [h]) = recur(projected(x, w_ih, bias), [h], w_hh.dim(1), lengths, self.reverse, cell);
        (all, h)
    }
}

/// A layer of gated recurrent units, whose gates are reset, update and new. It gives each step's `h`, and the last.
///
/// Unlike [`rnn`](fn@rnn) and [`lstm`](fn@lstm) it needs both biases, since the reset gate scales part of `b_hh`.
#[custom_op(signature = <T: Float, I: Integer>(
    x: T[time, batch, inputs], w_ih: T[gates, inputs], w_hh: T[gates, hidden], b_ih: Option<T[gates]>,
    b_hh: Option<T[gates]>, h: Option<T[batch, hidden]>, lengths: Option<I[batch]>,
) -> (T[time, batch, hidden], T[batch, hidden]))]
pub struct Gru {
    /// Whether it runs from the last step to the first.
    #[default(false)]
    reverse: bool,
}

impl Expand for Gru {
    fn expand(&self, (x, w_ih, w_hh, b_ih, b_hh, h, lengths): Self::Inputs) -> Self::Outputs {
        let hidden = w_hh.dim(1);
        let cell = |x, [h]: [Tensor; 1]| {
            let ([x_reset, x_update, x_new], [reset, update, new]) =
                (gates(x, hidden), gates(projected(h, w_hh, b_hh), hidden));
            let (update, new) = (sigmoid(x_update + update), tanh(x_new + sigmoid(x_reset + reset) * new));
            [(1 - update) * new + update * h]
        };
        let (all, [h]) = recur(projected(x, w_ih, b_ih), [h], hidden, lengths, self.reverse, cell);
        (all, h)
    }
}

/// A layer of long short-term memory, whose gates are input, forget, cell and output. It gives each step's `h`, and the
/// last `h` and `c`.
///
/// PyTorch's two biases only ever appear as a sum here, so `bias` is `b_ih + b_hh`.
#[custom_op(signature = <T: Float, I: Integer>(
    x: T[time, batch, inputs], w_ih: T[gates, inputs], w_hh: T[gates, hidden], bias: Option<T[gates]>,
    h: Option<T[batch, hidden]>, c: Option<T[batch, hidden]>, lengths: Option<I[batch]>,
) -> (T[time, batch, hidden], T[batch, hidden], T[batch, hidden]))]
pub struct Lstm {
    /// Whether it runs from the last step to the first.
    #[default(false)]
    reverse: bool,
}

impl Expand for Lstm {
    fn expand(&self, (x, w_ih, w_hh, bias, h, c, lengths): Self::Inputs) -> Self::Outputs {
        let hidden = w_hh.dim(1);
        let cell = |x, [h, c]: [Tensor; 2]| {
            let [input, forget, candidate, output] = gates(x + projected(h, w_hh, None), hidden);
            let c = sigmoid(forget) * c + sigmoid(input) * tanh(candidate);
            [sigmoid(output) * tanh(c), c]
        };
        let (all, [h, c]) = recur(projected(x, w_ih, bias), [h, c], hidden, lengths, self.reverse, cell);
        (all, h, c)
    }
}

/// `x @ weightsᵀ + bias`.
pub(crate) fn projected(x: Tensor, weights: Tensor, bias: Option<Tensor>) -> Tensor {
    let product = matmul(x, transpose(weights));
    bias.map_or(product, |bias| product + bias)
}

/// The last axis, cut into `N` gates.
pub(crate) fn gates<const N: usize>(x: Tensor, hidden: usize) -> [Tensor; N] {
    if x.dim(-1) != N * hidden {
        fail(Error::new(format!("{N} gates of {hidden} need {} rows of weights, not {}", N * hidden, x.dim(-1))));
    }
    std::array::from_fn(|gate| sliced(x, x.rank() - 1, gate * hidden, hidden))
}

/// Lengths as `i64`s. One that isn't from 0 to `most` fails the run with `message`.
pub(crate) fn lengths_within(lengths: Tensor, most: usize, message: &'static str) -> Tensor {
    let lengths = converted(lengths, DataType::I64);
    asserted(lengths, greater_equal(lengths, 0) & less_equal(lengths, most), message)
}

/// Runs `cell` over `[time, batch, any]`, and gives the first part of every state, and the whole of the last.
pub(crate) fn recur<const N: usize>(
    x: Tensor,
    first: [Option<Tensor>; N],
    hidden: usize,
    lengths: Option<Tensor>,
    is_reversed: bool,
    cell: impl Fn(Tensor, [Tensor; N]) -> [Tensor; N],
) -> (Tensor, [Tensor; N]) {
    let (time, batch) = (x.dim(0), x.dim(1));
    let turn = |x| if is_reversed { flipped(x, &[0]) } else { x };
    let is_within = |lengths| {
        let lengths = lengths_within(lengths, time, "one of the lengths is negative, or beyond the input's time steps");
        less(iota(DataType::I64, time, 2), reshaped(lengths, &[batch, 1]))
    };
    let (x, masks) = (turn(x), lengths.map(is_within).map(turn));
    let first = first.map(|state| state.unwrap_or_else(|| filled(&x.info().with_shape([batch, hidden]), 0.0)));
    // With excess precision, the state stays in `f32` from one iteration to the next.
    let (own, kept) = (x.data_type(), |x: Tensor| if has_excess_precision() { widened(x) } else { x });
    let body = |number, state: &[Tensor]| {
        let state: [_; N] = std::array::from_fn(|part| converted(state[part], own));
        let next = cell(row(x, number), state);
        let masked = |new, old| kept(masks.map_or(new, |masks| select(row(masks, number), new, old)));
        next.iter().zip(state).map(|(&new, old)| masked(new, old)).chain([masked(next[0], 0.into())]).collect()
    };
    let first = first.map(kept);
    let outputs =
        if (1..=MAX_UNROLLED).contains(&time) { unrolled(time, &first, 1, body) } else { looped(time, &first, body) };
    (turn(converted(outputs[N], own)), std::array::from_fn(|part| converted(outputs[part], own)))
}
