//! Recurrent layers, with PyTorch's layouts and order of gates.
//!
//! Each takes `x` of `[time, batch, inputs]`, and gives every step's hidden state and then the last state. A state that is
//! left out starts at zero. Past its entry in `lengths`, a sequence keeps its state and gives zeros. A length that is
//! negative or beyond `time` is an error of the run.

use super::prelude::*;
use super::recurrence::{Recurrence, joined, picked, projected, within};
use crate::primitives::Cell;

/// A layer of `tanh(x @ w_ihᵀ + h @ w_hhᵀ + bias)`. It gives each step's `h`, and the last.
///
/// PyTorch's two biases only ever appear as a sum here, so `bias` is `b_ih + b_hh`.
#[custom_op(signature = <T: Float, I: Integer>(
    x: T[time, batch, inputs], w_ih: T[hidden, inputs], w_hh: T[hidden, hidden], bias: Option<T[hidden]>,
    h: Option<T[batch, hidden]>, lengths: Option<I[batch]>,
) -> (T[time, batch, hidden], T[batch, hidden]))]
pub struct Rnn {
    /// `"tanh"`, or `"relu"` in its place.
    #[default("tanh")]
    nonlinearity: String,
    /// Whether it runs from the last step to the first.
    #[default(false)]
    reverse: bool,
}

impl Expand for Rnn {
    fn expand(&self, (x, w_ih, w_hh, bias, h, lengths): Self::Inputs) -> Self::Outputs {
        let cell = match &*self.nonlinearity {
            "tanh" => Cell::Tanh,
            "relu" => Cell::Relu,
            other => {
                let failed = fail(Error::new(format!(r#"`nonlinearity` is {other:?}, but must be "tanh" or "relu""#)));
                return (failed, failed);
            }
        };
        let (all, [h]) = one_way(cell, self.reverse, [x, w_ih, w_hh], [bias, None], [h], lengths);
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
        let (all, [h]) = one_way(Cell::Gru, self.reverse, [x, w_ih, w_hh], [b_ih, b_hh], [h], lengths);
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
        let (all, [h, c]) = one_way(Cell::Lstm, self.reverse, [x, w_ih, w_hh], [bias, None], [h, c], lengths);
        (all, h, c)
    }
}

/// A layer of one direction, on operands that have no axis for that.
fn one_way<const N: usize>(
    cell: Cell,
    reverse: bool,
    [x, w_ih, w_hh]: [Tensor; 3],
    biases: [Option<Tensor>; 2],
    first: [Option<Tensor>; N],
    lengths: Option<Tensor>,
) -> (Tensor, [Tensor; N]) {
    let (count, rows, hidden) = (cell.gates(), w_hh.dim(0), w_hh.dim(1));
    if rows != count * hidden {
        let failed =
            fail(Error::new(format!("{count} gates of {hidden} need {} rows of weights, not {rows}", count * hidden)));
        return (failed, [failed; N]);
    }
    let lift = |x| reshape_axes(x, 0, 0, &[1]);
    let biases = joined(biases.map(|bias| bias.unwrap_or_else(|| filled(&x.info().with_shape([rows]), 0.0))), 0);
    let layer = Recurrent { x, w_ih: lift(w_ih), hidden, lengths, reverse };
    let (all, last) = layer.run(&first.map(|part| part.map(lift)), |x, first, lengths| {
        Recurrence { cell, onnx_order: false, reverse }.apply((x, lift(w_hh), lift(biases), first, lengths))
    });
    (squeezed(all, &[2]), std::array::from_fn(|part| squeezed(picked(last, 0, part), &[0])))
}

/// What comes before and after the loop, in a layer of one direction or two.
pub(crate) struct Recurrent {
    /// `[time, batch, inputs]`.
    pub x: Tensor,
    /// `[directions, gates * hidden, inputs]`.
    pub w_ih: Tensor,
    pub hidden: usize,
    pub lengths: Option<Tensor>,
    /// Whether the first direction runs from the last step to the first, as the second does.
    pub reverse: bool,
}

impl Recurrent {
    /// Each step's `h` as `[time, batch, directions, hidden]`, and the last state, as `[parts, directions, batch, hidden]`.
    ///
    /// `recur(x, first, lengths)` gives what a [`Recurrence`] does for those operands.
    pub(crate) fn run(
        &self,
        first: &[Option<Tensor>],
        recur: impl FnOnce(Tensor, Tensor, Option<Tensor>) -> Tensor,
    ) -> (Tensor, Tensor) {
        let [directions, width] = [0, 1].map(|at| self.w_ih.dim(at));
        // One product serves every step of every direction.
        let x = projected(self.x, reshape_axes(self.w_ih, 0, 2, &[directions * width]), None);
        self.run_with(first, |first, lengths| recur(reshape_axes(x, 2, 1, &[directions, width]), first, lengths))
    }

    /// As [`run`](Self::run), for a `recur(first, lengths)` that multiplies the input by its weights itself.
    pub(crate) fn run_with(
        &self,
        first: &[Option<Tensor>],
        recur: impl FnOnce(Tensor, Option<Tensor>) -> Tensor,
    ) -> (Tensor, Tensor) {
        let ([time, batch], directions) = ([0, 1].map(|at| self.x.dim(at)), self.w_ih.dim(0));
        let message = "one of the lengths is negative, or beyond the input's time steps";
        let lengths = self.lengths.map(|lengths| lengths_within(lengths, time, message));
        let zeros = || filled(&self.x.info().with_shape([directions, batch, self.hidden]), 0.0);
        let first = joined(first.iter().map(|part| part.unwrap_or_else(zeros)), 0);
        let states = recur(first, lengths);

        let end = |direction| {
            let step = if self.reverse || direction > 0 { 0 } else { time - 1 };
            reshaped(sliced(sliced(states, 1, step, 1), 3, direction, 1), &[first.dim(0), 1, batch, self.hidden])
        };
        let last = if time == 0 { first } else { concatenate(&Vec::from_iter((0..directions).map(end)), 1) };
        let all = picked(states, 0, 0);
        let all = lengths.map_or(all, |lengths| select(reshape_axes(within(lengths, time), 2, 0, &[1]), all, 0));
        (all, last)
    }
}

/// Lengths as `i64`s. One that isn't from 0 to `most` fails the run with `message`.
pub(crate) fn lengths_within(lengths: Tensor, most: usize, message: &'static str) -> Tensor {
    let lengths = converted(lengths, DataType::I64);
    asserted(lengths, greater_equal(lengths, 0) & less_equal(lengths, most), message)
}
