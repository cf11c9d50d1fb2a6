//! Recurrent layers.

use super::prelude::*;
use crate::ops::recurrence::{Recurrence, joined, picked, projected, recur};
use crate::primitives::Cell;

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
                let activations = Activations { listed: activations, parameters, clip };
                let $layer = Layer { x, w, r, bias, lengths, h, activations, direction, hidden_size, is_batch_first: layout };
                $outputs
            };
        )*}
    };
}

layers! {
    RNN () []: layer => layer.rnn()?;
    GRU () [linear_before_reset: i64 = 0]: layer => layer.gru(linear_before_reset != 0)?;
    LSTM (c, peepholes) [input_forget: bool = false]: layer => layer.lstm(c, peepholes, input_forget)?;
}

choices!(Direction: Forward = "forward" | "foward", Reverse = "reverse", Both = "bidirectional");
choices!(Function:
    Relu = "Relu" | "relu", Tanh = "Tanh" | "tanh", Sigmoid = "Sigmoid" | "sigmoid", Affine = "Affine",
    LeakyRelu = "LeakyRelu", ThresholdedRelu = "ThresholdedRelu", ScaledTanh = "ScaledTanh",
    HardSigmoid = "HardSigmoid", Elu = "Elu", Softsign = "Softsign", Softplus = "Softplus",
);

type Activation = Box<dyn Fn(Tensor) -> Tensor>;

struct Activations {
    listed: Option<Vec<Function>>,
    /// The alphas and the betas, which the functions that need one take in turn.
    parameters: [Vec<f64>; 2],
    clip: Option<f64>,
}

impl Activations {
    /// Whether every direction has these, and nothing is clipped.
    fn are(&self, functions: &[Function], defaults: &[Function]) -> bool {
        self.clip.is_none()
            && self.listed.as_deref().unwrap_or(defaults).chunks(functions.len()).all(|it| it == functions)
    }

    /// Those of each direction, one after another.
    fn build(&self, defaults: &[Function], directions: usize) -> Result<Vec<Activation>> {
        let listed = self.listed.clone().unwrap_or_else(|| defaults.repeat(directions));
        // The plain layer's default has two, whatever the direction.
        let is_enough = listed.len() == defaults.len() * directions || (defaults.len(), listed.len()) == (1, 2);
        ensure!(is_enough, "there are {} activations, and not {}", listed.len(), defaults.len() * directions);
        let [mut alphas, mut betas] = self.parameters.each_ref().map(|values| values.iter().copied());
        let build = |function| -> Activation {
            let (mut alpha, mut beta) =
                (|default| alphas.next().unwrap_or(default), |default| betas.next().unwrap_or(default));
            match function {
                Function::Relu => Box::new(relu),
                Function::Tanh => Box::new(tanh),
                Function::Sigmoid => Box::new(sigmoid),
                Function::Softsign => Box::new(softsign),
                Function::Softplus => Box::new(softplus),
                Function::LeakyRelu => with(alpha(0.01), 0.0, |x, alpha, _| prelu(x, alpha)),
                Function::ThresholdedRelu => with(alpha(1.0), 0.0, |x, alpha, _| select(greater_equal(x, alpha), x, 0)),
                Function::Elu => with(alpha(1.0), 0.0, |x, alpha, _| Elu::new().alpha(alpha).apply(x)),
                Function::Affine => with(alpha(1.0), beta(0.0), |x, alpha, beta| x * alpha + beta),
                Function::ScaledTanh => with(alpha(1.0), beta(1.0), |x, alpha, beta| tanh(x * beta) * alpha),
                Function::HardSigmoid => with(alpha(0.2), beta(0.5), |x, alpha, beta| clip(x * alpha + beta, 0, 1)),
            }
        };
        Ok(listed.into_iter().map(build).collect())
    }

    fn clipped(&self, x: Tensor) -> Tensor {
        self.clip.map_or(x, |limit| clip(x, -limit, limit))
    }
}

fn with(alpha: f64, beta: f64, function: fn(Tensor, f64, f64) -> Tensor) -> Activation {
    Box::new(move |x| function(x, alpha, beta))
}

struct Layer {
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Option<Tensor>,
    lengths: Option<Tensor>,
    h: Option<Tensor>,
    activations: Activations,
    direction: Direction,
    hidden_size: Option<usize>,
    is_batch_first: bool,
}

/// What a step of one direction works with.
struct Step<'a> {
    direction: usize,
    hidden: usize,
    r: Tensor,
    r_bias: Tensor,
    activations: &'a [Activation],
    shared: &'a Activations,
}

impl Step<'_> {
    fn activate(&self, which: usize, x: Tensor) -> Tensor {
        self.activations[which](self.shared.clipped(x))
    }

    /// What a state adds to some of the gates.
    fn feedback(&self, h: Tensor, first: usize, count: usize) -> Tensor {
        let part = |x| sliced(x, 0, first * self.hidden, count * self.hidden);
        projected(h, part(self.r), Some(part(self.r_bias)))
    }
}

impl Layer {
    fn rnn(&self) -> Result<Vec<Tensor>> {
        let defaults = &[Function::Tanh];
        let usual = [(Function::Tanh, Cell::Tanh), (Function::Relu, Cell::Relu)];
        let usual = usual.into_iter().find(|(function, _)| self.activations.are(&[*function], defaults));
        self.run(1, defaults, usual.map(|it| it.1), [self.h], |cell, x, [h]| {
            [cell.activate(0, x + cell.feedback(h, 0, 1))]
        })
    }

    fn gru(&self, is_linear_first: bool) -> Result<Vec<Tensor>> {
        let (defaults, cell) =
            (&[Function::Sigmoid, Function::Tanh], if is_linear_first { Cell::Gru } else { Cell::GruResetFirst });
        self.run(3, defaults, self.activations.are(defaults, defaults).then_some(cell), [self.h], |cell, x, [h]| {
            let ([x_update, x_reset, x_new], [update, reset]) =
                (gates(x, cell.hidden), gates(cell.feedback(h, 0, 2), cell.hidden));
            let (update, reset) = (cell.activate(0, x_update + update), cell.activate(0, x_reset + reset));
            let new = if is_linear_first { reset * cell.feedback(h, 2, 1) } else { cell.feedback(reset * h, 2, 1) };
            [(1 - update) * cell.activate(1, x_new + new) + update * h]
        })
    }

    fn lstm(&self, c: Option<Tensor>, peepholes: Option<Tensor>, is_coupled: bool) -> Result<Vec<Tensor>> {
        let defaults = &[Function::Sigmoid, Function::Tanh, Function::Tanh];
        let is_usual = self.activations.are(defaults, defaults) && peepholes.is_none() && !is_coupled;
        expect_shape("P", peepholes, &[self.directions(), 3 * self.r.dim(-1)])?;
        self.run(4, defaults, is_usual.then_some(Cell::Lstm), [self.h, c], |cell, x, [h, c]| {
            let [input, output, forget, new] = gates(x + cell.feedback(h, 0, 4), cell.hidden);
            let peepholes = peepholes.map(|all| gates::<3>(picked(all, 0, cell.direction), cell.hidden));
            let gate =
                |x: Tensor, which: usize, c| cell.activate(0, peepholes.map_or(x, |weights| x + weights[which] * c));
            let input = gate(input, 0, c);
            let c = if is_coupled { 1 - input } else { gate(forget, 2, c) } * c + input * cell.activate(1, new);
            [gate(output, 1, c) * cell.activations[2](c), c]
        })
    }

    fn directions(&self) -> usize {
        if self.direction == Direction::Both { 2 } else { 1 }
    }

    /// Every step's hidden state, and then each part of the last state. Unless its cell is a `usual` one, it loops over `step`.
    fn run<const N: usize>(
        &self,
        gate_count: usize,
        defaults: &[Function],
        usual: Option<Cell>,
        first: [Option<Tensor>; N],
        step: impl Fn(&Step<'_>, Tensor, [Tensor; N]) -> [Tensor; N],
    ) -> Result<Vec<Tensor>> {
        let ([_, _, inputs], [_, _, hidden]) = (lengths("X", self.x)?, lengths("R", self.r)?);
        let (directions, rows) = (self.directions(), gate_count * hidden);
        let batch = self.x.dim((!self.is_batch_first).into());
        ensure!(self.hidden_size.is_none_or(|size| size == hidden), "`hidden_size` doesn't fit `R`, {}", self.r.info());
        expect_shape("W", Some(self.w), &[directions, rows, inputs])?;
        expect_shape("R", Some(self.r), &[directions, rows, hidden])?;
        expect_shape("B", self.bias, &[directions, 2 * rows])?;
        let state = if self.is_batch_first { [batch, directions, hidden] } else { [directions, batch, hidden] };
        first.iter().try_for_each(|&part| expect_shape("the first state", part, &state))?;

        let turn = |x| if self.is_batch_first { swapped(x, 0, 1) } else { x };
        let activations = self.activations.build(defaults, directions)?;
        let reverse = self.direction == Direction::Reverse;
        let layer = Recurrent { x: turn(self.x), w_ih: self.w, hidden, lengths: self.lengths, reverse };
        let (all, last) = layer.run(first.map(|part| part.map(turn)), |x, first, lengths| {
            let shape = [directions, 2, rows];
            let biases =
                self.bias.map_or_else(|| filled(&x.info().with_shape(shape), 0.0), |bias| reshaped(bias, &shape));
            if let Some(cell) = usual {
                return Recurrence { cell, onnx_order: true, reverse }.apply((x, self.r, biases, first, lengths));
            }
            let one_way = |direction: usize| {
                let [w_bias, r_bias] = [0, 1].map(|which| picked(picked(biases, 0, direction), 0, which));
                let (r, activations) = (picked(self.r, 0, direction), &activations[direction * defaults.len()..]);
                let cell = Step { direction, hidden, r, r_bias, activations, shared: &self.activations };
                let (x, first) = (picked(x, 2, direction) + w_bias, picked(first, 1, direction));
                recur(x, first, lengths, reverse || direction > 0, |x, state| {
                    step(&cell, x, std::array::from_fn(|part| state[part])).into()
                })
            };
            joined((0..directions).map(one_way), 3)
        });
        let all = permuted(all, if self.is_batch_first { &[1, 0, 2, 3] } else { &[0, 2, 1, 3] });
        Ok([all].into_iter().chain(last.map(turn)).collect())
    }
}

/// The last axis, cut into `N` gates.
fn gates<const N: usize>(x: Tensor, hidden: usize) -> [Tensor; N] {
    std::array::from_fn(|gate| sliced(x, x.rank() - 1, gate * hidden, hidden))
}
