//! Stacks of recurrent layers, in one direction or both.

use super::common::{require, uniform_for};
use crate::ops::{self, concat, stack, swapaxes};
use crate::{Tensor, TensorInfo, VariableKind, graph, variable};

graph! {
    /// Layers of `tanh(x @ weight_ihᵀ + bias_ih + h @ weight_hhᵀ + bias_hh)`, or of `"relu"`. PyTorch's `RNN`.
    ///
    /// It gives each step's output and the last `h`. All else is as in [`lstm()`].
    #[track_caller]
    pub fn rnn<T: Float>(
        x: T[first, second, _],
        hidden: usize,
        num_layers: usize = 1,
        nonlinearity: &str = "tanh",
        bias: bool = true,
        batch_first: bool = false,
        dropout: f64 = 0.0,
        bidirectional: bool = false,
        h: Option<T[_, _, hidden]> = None,
        lengths: Option<Tensor> = None,
    ) -> (T[first, second, hidden * (1 + bidirectional as usize)], T[num_layers * (1 + bidirectional as usize), _, hidden]) {
        let layers = Layers { gates: 1, hidden, num_layers, bias, batch_first, dropout, bidirectional };
        let (y, [h]) = layers.run(x, [h], |x, Weights { ih, hh, biases }, [h], reverse| {
            let bias = biases.map(|(ih, hh)| ih + hh);
            let (y, h) = ops::rnn(x, ih, hh, bias, h, lengths, nonlinearity = nonlinearity, reverse = reverse);
            (y, [h])
        });
        (y, h)
    }

    /// Layers of gated recurrent units. PyTorch's `GRU`.
    ///
    /// It gives each step's output and the last `h`. All else is as in [`lstm()`].
    #[track_caller]
    pub fn gru<T: Float>(
        x: T[first, second, _],
        hidden: usize,
        num_layers: usize = 1,
        bias: bool = true,
        batch_first: bool = false,
        dropout: f64 = 0.0,
        bidirectional: bool = false,
        h: Option<T[_, _, hidden]> = None,
        lengths: Option<Tensor> = None,
    ) -> (T[first, second, hidden * (1 + bidirectional as usize)], T[num_layers * (1 + bidirectional as usize), _, hidden]) {
        let layers = Layers { gates: 3, hidden, num_layers, bias, batch_first, dropout, bidirectional };
        let (y, [h]) = layers.run(x, [h], |x, Weights { ih, hh, biases }, [h], reverse| {
            let (b_ih, b_hh) = biases.unzip();
            let (y, h) = ops::gru(x, ih, hh, b_ih, b_hh, h, lengths, reverse = reverse);
            (y, [h])
        });
        (y, h)
    }

    /// Layers of long short-term memory. PyTorch's `LSTM`. It gives each step's output, and the last `h` and `c`.
    ///
    /// `x` is `[time, batch, inputs]`, or with `batch_first` `[batch, time, inputs]`, and the output is laid out alike. States are
    /// `[num_layers * directions, batch, hidden]`, and start at zero unless they are given. The weights are `weight_ih_l0`,
    /// `weight_hh_l0`, `bias_ih_l0`, `bias_hh_l0`, `weight_ih_l0_reverse` and so on.
    ///
    /// `lengths` has an integer for each row, and does what packing does: the steps past it give zeros and change no state.
    #[track_caller]
    pub fn lstm<T: Float>(
        x: T[first, second, _],
        hidden: usize,
        num_layers: usize = 1,
        bias: bool = true,
        batch_first: bool = false,
        dropout: f64 = 0.0,
        bidirectional: bool = false,
        h: Option<T[_, _, hidden]> = None,
        c: Option<T[_, _, hidden]> = None,
        lengths: Option<Tensor> = None,
    ) -> (
        T[first, second, hidden * (1 + bidirectional as usize)],
        T[num_layers * (1 + bidirectional as usize), _, hidden],
        T[num_layers * (1 + bidirectional as usize), _, hidden],
    ) {
        let layers = Layers { gates: 4, hidden, num_layers, bias, batch_first, dropout, bidirectional };
        let (y, [h, c]) = layers.run(x, [h, c], |x, Weights { ih, hh, biases }, [h, c], reverse| {
            let (y, h, c) = ops::lstm(x, ih, hh, biases.map(|(ih, hh)| ih + hh), h, c, lengths, reverse = reverse);
            (y, [h, c])
        });
        (y, h, c)
    }

    impl Layers {
        /// The output and the last states, where `one_way(x, weights, first states, reverse)` gives those of one direction of a layer.
        fn run<const N: usize>(
            &self,
            x: Tensor,
            first: [Option<Tensor>; N],
            one_way: impl Fn(Tensor, Weights, [Option<Tensor>; N], bool) -> (Tensor, [Tensor; N]),
        ) -> (Tensor, [Tensor; N]) {
            require!(self.num_layers > 0 && self.hidden > 0, "`num_layers` and `hidden` must be at least 1");
            require!((0.0..=1.0).contains(&self.dropout), "`dropout` is {}, but must be from 0 to 1", self.dropout);
            let directions = if self.bidirectional { &[false, true][..] } else { &[false] };
            let turned = |x: Tensor| if self.batch_first { swapaxes(x, 0, 1) } else { x };
            let (mut x, mut last) = (turned(x), Vec::new());
            let shape = [self.num_layers * directions.len(), x.dim(1), self.hidden];
            for state in first.into_iter().flatten() {
                require!(state.shape() == shape, "a first state is {}, but must be {shape:?}", state.info());
            }
            for layer in 0..self.num_layers {
                let input = if layer == 0 { x } else { ops::dropout(x, self.dropout) };
                let mut outputs = Vec::new();
                for &reverse in directions {
                    let states = first.map(|state| state.map(|state: Tensor| state[last.len()]));
                    let (y, states) = one_way(input, self.weights(input, layer, reverse), states, reverse);
                    outputs.push(y);
                    last.push(states);
                }
                x = concat(outputs, axis = -1);
            }
            (turned(x), std::array::from_fn(|part| stack(Vec::from_iter(last.iter().map(|states| states[part])))))
        }
    }
}

/// What the three kinds share.
struct Layers {
    gates: usize,
    hidden: usize,
    num_layers: usize,
    bias: bool,
    batch_first: bool,
    dropout: f64,
    bidirectional: bool,
}

/// Those of one direction of a layer.
struct Weights {
    ih: Tensor,
    hh: Tensor,
    biases: Option<(Tensor, Tensor)>,
}

impl Layers {
    /// PyTorch's names end in the layer's number, which `var` can't say.
    fn weights(&self, x: Tensor, layer: usize, reverse: bool) -> Weights {
        let (rows, suffix) = (self.gates * self.hidden, if reverse { "_reverse" } else { "" });
        let declare = |name: &str, shape: &[usize]| {
            let (name, info) = (format!("{name}_l{layer}{suffix}"), TensorInfo::new(x.data_type(), shape));
            variable(VariableKind::Weight, &name, info, uniform_for(self.hidden))
        };
        Weights {
            ih: declare("weight_ih", &[rows, x.dim(-1)]),
            hh: declare("weight_hh", &[rows, self.hidden]),
            biases: self.bias.then(|| (declare("bias_ih", &[rows]), declare("bias_hh", &[rows]))),
        }
    }
}
