//! Recurrent layers.

use popart_macros::custom_op;

use super::cells::{CustomRecurrence, Function};
use super::prelude::*;
use crate::ops::recurrence::{Recurrence, joined, picked, unstacked};
use crate::primitives::Cell;
use crate::trace::Expand;

/// Declares layers, each with the inputs and attributes that they all share.
macro_rules! layers {
    ($($name:ident ($($input:ident),*) [$($own:tt)*]: $layer:ident => $outputs:expr;)*) => {
        operators! {$(
            // The first opsets made the whole sequence an output only on request. A node's outputs tell that too.
            $name 1 (x, w, r, bias: Option<Tensor>, lengths: Option<Tensor>, h: Option<Tensor> $(, $input: Option<Tensor>)*) [
                activations: Option<Vec<Function>>, activation_alpha: Option<Vec<f64>>, activation_beta: Option<Vec<f64>>,
                clip: Option<f64>, direction: Direction = Direction::Forward, hidden_size: Option<usize>,
                layout: bool = false, output_sequence: bool = false, $($own)*
            ] => {
                let parameters = [activation_alpha, activation_beta].map(Option::unwrap_or_default);
                let $layer = Layer {
                    x, w, r, bias, lengths, h, activations, parameters, clip, direction, hidden_size, is_batch_first: layout,
                };
                $outputs
            };
        )*}
    };
}

layers! {
    RNN () []: layer => layer.run(Cell::Tanh, [layer.h], None, false)?;
    GRU () [linear_before_reset: i64 = 0]: layer => {
        layer.run(if linear_before_reset != 0 { Cell::Gru } else { Cell::GruResetFirst }, [layer.h], None, false)?
    };
    LSTM (c, peepholes) [input_forget: bool = false]: layer => layer.run(Cell::Lstm, [layer.h, c], peepholes, input_forget)?;
}

choices!(Direction: Forward = "forward" | "foward", Reverse = "reverse", Both = "bidirectional");

/// A layer with the usual activations, as one op, so that an export can write it as it was. It gives every step's hidden
/// state, and the parts of the last state.
#[custom_op(signature = <T: Float, I: Integer>(
    x: T[time, batch, inputs], w: T[directions, rows, inputs], r: T[directions, rows, hidden], bias: Option<T[directions, _]>,
    lengths: Option<I[batch]>, h: Option<T[directions, batch, hidden]>, c: Option<T[directions, batch, hidden]>,
) -> (T[time, directions, batch, hidden], T[self.parts, directions, batch, hidden]))]
struct LoadedRecurrent {
    cell: Cell,
    parts: usize,
    reverse: bool,
}

impl Expand for LoadedRecurrent {
    fn expand(&self, (x, w, r, bias, lengths, h, c): Self::Inputs) -> Self::Outputs {
        let Self { cell, reverse, .. } = *self;
        let layer = Recurrent { x, w_ih: w, hidden: r.dim(2), lengths, reverse };
        let (all, last) = layer.run(&[h, c][..cell.parts()], |x, first, lengths| {
            Recurrence { cell, onnx_order: true, reverse }.apply((x, r, halves(bias, r), first, lengths))
        });
        (swapped(all, 1, 2), last)
    }
}

/// The biases of the input and of the state, as `[directions, 2, rows]`.
fn halves(bias: Option<Tensor>, r: Tensor) -> Tensor {
    let shape = [r.dim(0), 2, r.dim(1)];
    bias.map_or_else(|| filled(&r.info().with_shape(shape), 0.0), |bias| reshaped(bias, &shape))
}

/// What the nodes of all recurrent layers have.
pub struct Layer {
    pub x: Tensor,
    pub w: Tensor,
    pub r: Tensor,
    pub bias: Option<Tensor>,
    pub lengths: Option<Tensor>,
    pub h: Option<Tensor>,
    pub activations: Option<Vec<Function>>,
    /// The alphas and the betas, which the functions that need one take in turn.
    pub parameters: [Vec<f64>; 2],
    pub clip: Option<f64>,
    pub direction: Direction,
    pub hidden_size: Option<usize>,
    pub is_batch_first: bool,
}

/// The activations that a cell has unless a node lists others.
fn usual_activations(cell: Cell) -> &'static [Function] {
    match cell {
        Cell::Tanh => &[Function::Tanh],
        Cell::Relu => &[Function::Relu],
        Cell::Gru | Cell::GruResetFirst => &[Function::Sigmoid, Function::Tanh],
        Cell::Lstm => &[Function::Sigmoid, Function::Tanh, Function::Tanh],
    }
}

impl Layer {
    /// The activations of each direction, one after another, and an alpha and a beta for each.
    fn activations(&self, cell: Cell, directions: usize) -> Result<(Vec<Function>, [Vec<f64>; 2])> {
        let (usual, count) = (usual_activations(cell), usual_activations(cell).len() * directions);
        let mut listed = self.activations.clone().unwrap_or_else(|| usual.repeat(directions));
        // The plain layer's default has two, whatever the direction.
        let is_enough = listed.len() == count || (usual.len(), listed.len()) == (1, 2);
        ensure!(is_enough, "there are {} activations, and not {count}", listed.len());
        listed.truncate(count);
        let parameters = [0, 1].map(|which| {
            let mut given = self.parameters[which].iter().copied();
            listed
                .iter()
                .map(|it| it.defaults()[which].map_or(0.0, |default| given.next().unwrap_or(default)))
                .collect()
        });
        Ok((listed, parameters))
    }

    /// Checks the shapes, and gives the cell of each direction.
    pub fn cells(
        &self,
        cell: Cell,
        first: &[Option<Tensor>],
        peepholes: Option<Tensor>,
        coupled: bool,
    ) -> Result<Vec<CustomRecurrence>> {
        let ([_, _, inputs], [_, _, hidden]) = (lengths("X", self.x)?, lengths("R", self.r)?);
        let (directions, rows) = (if self.direction == Direction::Both { 2 } else { 1 }, cell.gates() * hidden);
        let batch = self.x.dim((!self.is_batch_first).into());
        ensure!(self.hidden_size.is_none_or(|size| size == hidden), "`hidden_size` doesn't fit `R`, {}", self.r.info());
        expect_shape("W", Some(self.w), &[directions, rows, inputs])?;
        expect_shape("R", Some(self.r), &[directions, rows, hidden])?;
        expect_shape("B", self.bias, &[directions, 2 * rows])?;
        expect_shape("P", peepholes, &[directions, 3 * hidden])?;
        let state = if self.is_batch_first { [batch, directions, hidden] } else { [directions, batch, hidden] };
        first.iter().try_for_each(|&part| expect_shape("the first state", part, &state))?;

        let (activations, [alphas, betas]) = self.activations(cell, directions)?;
        let cell = if cell == Cell::Tanh && activations[0] == Function::Relu { Cell::Relu } else { cell };
        let count = usual_activations(cell).len();
        let one_way = |direction: usize| {
            let own = direction * count..(direction + 1) * count;
            let [alphas, betas] = [&alphas, &betas].map(|all| all[own.clone()].to_vec());
            let reverse = self.direction == Direction::Reverse || direction > 0;
            let activations = activations[own].to_vec();
            CustomRecurrence { cell, activations, alphas, betas, clip: self.clip, coupled, reverse }
        };
        Ok((0..directions).map(one_way).collect())
    }

    /// Every step's hidden state, and then each part of the last state.
    fn run<const N: usize>(
        &self,
        cell: Cell,
        first: [Option<Tensor>; N],
        peepholes: Option<Tensor>,
        coupled: bool,
    ) -> Result<Vec<Tensor>> {
        let cells = self.cells(cell, &first, peepholes, coupled)?;
        let (cell, reverse, hidden) = (cells[0].cell, cells[0].reverse, self.r.dim(2));
        let has_usual_activations = cells.iter().all(|it| it.activations == usual_activations(cell));
        let is_usual = has_usual_activations && self.clip.is_none() && peepholes.is_none() && !coupled;
        let turn = |x| if self.is_batch_first { swapped(x, 0, 1) } else { x };
        let (x, first) = (turn(self.x), first.map(|part| part.map(turn)));
        let outputs = |all, last| [all].into_iter().chain(unstacked(last).into_iter().map(turn)).collect();
        if is_usual {
            let inputs = (x, self.w, self.r, self.bias, self.lengths, first[0], first.get(1).copied().flatten());
            let (all, last) = LoadedRecurrent { cell, parts: N, reverse }.apply(inputs);
            return Ok(outputs(if self.is_batch_first { permuted(all, &[2, 0, 1, 3]) } else { all }, last));
        }
        let layer = Recurrent { x, w_ih: self.w, hidden, lengths: self.lengths, reverse };
        let (all, last) = layer.run(&first, |x, first, lengths| {
            let biases = halves(self.bias, self.r);
            let one_way = |(direction, cell): (usize, CustomRecurrence)| {
                let part = |x, axis| picked(x, axis, direction);
                let [w_bias, r_bias] = [0, 1].map(|which| picked(part(biases, 0), 0, which));
                let inputs = (
                    part(x, 2) + w_bias,
                    part(first, 1),
                    part(self.r, 0),
                    r_bias,
                    peepholes.map(|it| part(it, 0)),
                    lengths,
                );
                cell.apply(inputs)
            };
            joined(cells.into_iter().enumerate().map(one_way), 3)
        });
        Ok(outputs(permuted(all, if self.is_batch_first { &[1, 0, 2, 3] } else { &[0, 2, 1, 3] }), last))
    }
}
