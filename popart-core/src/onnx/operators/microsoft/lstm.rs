//! The LSTM whose products are of bytes.

use super::products::dynamic_product;
use crate::onnx::operators::cells::{CustomRecurrence, Function};
use crate::onnx::operators::prelude::*;
use crate::onnx::operators::quantization::bytes;
use crate::onnx::operators::recurrent::{Direction, Layer};
use crate::ops::recurrence::{joined, picked, recur, unstacked};
use crate::primitives::Cell;
use crate::trace::fail;

operators! {
    DynamicQuantizeLSTM 1 (
        x, w: Quantized, r: Quantized, bias: Option<Tensor>, steps: Option<Tensor>, h: Option<Tensor>, c: Option<Tensor>,
        peepholes: Option<Tensor>, w_scale: Setting, w_zero, r_scale: Setting, r_zero
    ) [
        activations: Option<Vec<Function>>, activation_alpha: Option<Vec<f64>>, activation_beta: Option<Vec<f64>>,
        clip: Option<f64>, direction: Direction = Direction::Forward, hidden_size: Option<usize>, input_forget: bool = false,
    ] => {
        let (w, r) = (Weights::new("W", w, w_scale, w_zero)?, Weights::new("R", r, r_scale, r_zero)?);
        let parameters = [activation_alpha, activation_beta].map(Option::unwrap_or_default);
        let layer = Layer {
            x, w: swapped(w.codes, 1, 2), r: swapped(r.codes, 1, 2), bias, lengths: steps, h, activations, parameters, clip,
            direction, hidden_size, is_batch_first: false,
        };
        let cells = layer.cells(Cell::Lstm, &[h, c], peepholes, input_forget)?;
        let recurrent = Recurrent { x, w_ih: layer.w, hidden: layer.r.dim(2), lengths: steps, reverse: cells[0].reverse };
        let (all, last) = recurrent.run_with(&[h, c], |first, steps| {
            // Steps that no sequence reaches don't count towards the input's range.
            let x = steps.map_or(x, |steps| select(less(iota(DataType::I64, x.dim(0), 2), max(steps)), x, 0));
            let summed_bias = |direction| bias.map(|it| summed(reshaped(picked(it, 0, direction), &[2, layer.r.dim(1)]), &[0]));
            // Both products come before either loop, where a device still sees the bytes that they share.
            let inputs: Vec<_> = (0..cells.len()).map(|at| plus(w.product(at)(x), summed_bias(at))).collect();
            let one_way = |(direction, cell): (usize, &CustomRecurrence)| {
                let (feedback, peepholes) = (r.product(direction), peepholes.map(|it| picked(it, 0, direction)));
                let step = |x, state: &[Tensor]| cell.advance(x, state, peepholes, |h, _, _| feedback(h));
                recur(inputs[direction], picked(first, 1, direction), steps, cell.reverse, step)
            };
            joined(cells.iter().enumerate().map(one_way), 3)
        });
        [vec![swapped(all, 1, 2)], unstacked(last)].concat()
    };
}

/// Bytes of `[directions, inputs, gates]`, with a scale and a zero point for each direction, or for each of its gates.
struct Weights {
    codes: Tensor,
    scale: Tensor,
    zero: Tensor,
}

impl Weights {
    fn new(name: &str, Quantized(codes): Quantized, Setting(scale): Setting, zero: Tensor) -> Result<Self> {
        let [directions, _, gates] = lengths(name, bytes(codes)?)?;
        let fits = |it: Tensor| *it.dims() == [directions] || *it.dims() == [directions, gates];
        ensure!(fits(scale) && fits(zero), "the scale or the zero point of `{name}` doesn't fit {}", codes.info());
        Ok(Self { codes, scale, zero })
    }

    /// The function that quantises its operand, and multiplies it by one direction's weights.
    fn product(&self, direction: usize) -> impl Fn(Tensor) -> Tensor {
        let [codes, scale, zero] = [self.codes, self.scale, self.zero].map(|it| picked(it, 0, direction));
        move |x| dynamic_product(x, (codes, Some(zero)), scale).unwrap_or_else(fail)
    }
}
