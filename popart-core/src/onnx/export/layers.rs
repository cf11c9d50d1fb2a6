//! The nodes of each [`standard`](super::standard) form.

use super::open::{Formula, Series};
use super::standard::Form;
use super::writer::{Site, Writer};
use crate::ir::{Attributes, Kind, Node, OpCall};
use crate::ops::basis::invert_order;
use crate::primitives::{Cell, Function, Layer, Pass, Primitive};
use crate::types::{DataType, Result, TensorData};

impl Writer<'_> {
    pub fn standard(&mut self, form: Form, call: &OpCall, site: &Site<'_>) -> Result<Vec<String>> {
        let mut inputs: Vec<_> = call.spread(site.inputs()).into_iter().map(Option::unwrap_or_default).collect();
        if !matches!(form, Form::Plain(..)) {
            inputs.resize(*call.schema.inputs.end(), "");
        }
        let (x, none) = (inputs[0], Attributes::new());
        let result = match form {
            Form::Plain(op, attributes) => self.op(op, &inputs, attributes),
            Form::Mean { axes, keepdims } => {
                let axes = self.counts(axes)?;
                self.op("ReduceMean", &[x, &axes], none.with("keepdims", &keepdims).with("noop_with_empty_axes", &true))
            }
            Form::Norm { op, attributes, axes } => {
                let (statistics, affine) = inputs[1..].split_at(inputs.len() - 3);
                let mut or_filled = |given: &str, value| match given {
                    "" => self.filled(site, &site.lengths(0)[axes.clone()], value),
                    _ => Ok(given.into()),
                };
                let (weight, bias) = (or_filled(affine[0], 1.0)?, or_filled(affine[1], 0.0)?);
                self.op(op, &[&[x, &weight, &bias], statistics].concat(), attributes)
            }
            Form::Pad { mode } => {
                let side = |side| {
                    site.sizes().chunks(2).cycle().take(site.operand(0).rank()).map(move |it| Formula::clone(&it[side]))
                };
                let pads = self.vector(site, &Vec::from_iter(side(0).chain(side(1))))?;
                self.op("Pad", &[x, &pads], none.with("mode", &mode))
            }
            Form::Nearest => self.nearest(site),
            Form::Resize(attributes) => self.resize(site, attributes),
            Form::Recurrent { cell, reverse } => return self.recurrent(cell, reverse, &inputs, site),
            Form::LoadedRecurrent { cell, reverse } => return self.loaded_recurrent(cell, reverse, &inputs, site),
        };
        Ok(vec![result?])
    }

    /// Writes a sum as a `Gemm`, if one of its terms is a product of matrices that nothing else needs.
    pub fn gemm(&mut self, site: &Site<'_>) -> Option<Result<String>> {
        let Site { graph, node, template, names, .. } = *site;
        let is = |node: &Node, wanted| matches!(&node.kind, Kind::Primitive(primitive) if *primitive == wanted);
        let (result, marks) = (site.result(), node.origin.marks);
        if !is(node, Primitive::Map(Function::Add)) || result.rank() != 2 || result.data_type() != DataType::F32 {
            return None;
        }
        let (product, bias) = [(0, 1), (1, 0)].into_iter().find_map(|(own, other)| {
            let (term, product) = (node.inputs[own], graph.producer(node.inputs[own])?);
            let is_whole = template.series(term) == template.series(node.outputs[0]) && site.readers[term.index()] == 1;
            (is(product, Primitive::MatMul) && is_whole && product.origin.marks == marks).then_some((product, other))
        })?;
        let [a, b] = [0, 1].map(|at| match graph.producer(product.inputs[at]) {
            Some(turn) if is(turn, Primitive::Transpose([1, 0][..].into())) => (&names[turn.inputs[0].index()], true),
            _ => (&names[product.inputs[at].index()], false),
        });
        Some(self.op(
            "Gemm",
            &[a.0, b.0, site.input(bias)],
            Attributes::new().with("transA", &a.1).with("transB", &b.1),
        ))
    }

    fn resize(&mut self, site: &Site<'_>, attributes: Attributes) -> Result<String> {
        let mut lengths = site.lengths(0);
        lengths.splice(lengths.len() - site.sizes().len().., site.sizes().iter().cloned());
        let sizes = self.vector(site, &lengths)?;
        self.op("Resize", &[site.input(0), "", "", &sizes], attributes)
    }

    /// Runtimes find the nearest element with floats, which is exact only for whole scales. Others become a `Gather`.
    fn nearest(&mut self, site: &Site<'_>) -> Result<String> {
        let [from, to] = [site.node.inputs[0], site.node.outputs[0]].map(|tensor| site.template.series(tensor));
        let scale = |(from, to): (&Series, &Series)| {
            let scale = to[0].checked_div(from[0])?;
            from.iter().zip(&**to).all(|(from, to)| from * scale == *to).then_some(scale as f32)
        };
        if let Some(scales) = from.iter().zip(to).map(scale).collect::<Option<Vec<_>>>() {
            let scales = self.constant(&TensorData::from_slice([scales.len()], &scales)?)?;
            let attributes =
                [("mode", "nearest"), ("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")];
            let attributes =
                attributes.into_iter().fold(Attributes::new(), |all, (name, it)| all.with(name, &it.to_owned()));
            return self.op("Resize", &[site.input(0), "", &scales], attributes);
        }
        let (lengths, mut x) = (site.lengths(0), site.input(0).to_owned());
        for (axis, to) in (lengths.len() - site.sizes().len()..).zip(site.sizes()) {
            let (places, from) = (self.range(site, to)?, self.vector(site, &lengths[axis..=axis])?);
            let (places, to) =
                (self.op("Mul", &[&places, &from], Attributes::new())?, self.vector(site, std::slice::from_ref(to))?);
            let places = self.op("Div", &[&places, &to], Attributes::new())?;
            x = self.op("Gather", &[&x, &places], Attributes::new().with("axis", &axis))?;
        }
        Ok(x)
    }

    /// The weights keep PyTorch's layout, so that they keep their names and train. Runtimes fold what rearranges them.
    fn recurrent(&mut self, cell: Cell, reverse: bool, inputs: &[&str], site: &Site<'_>) -> Result<Vec<String>> {
        let gates = invert_order(Layer { cell, onnx_order: true, reverse, pass: Pass::Forward }.places());
        let biases = if matches!(cell, Cell::Gru | Cell::GruResetFirst) { 2 } else { 1 };
        let (hidden, none) = (site.operand(2).shape()[1], Attributes::new);
        let (biases, (first, lengths)) =
            (&inputs[3..3 + biases], (&inputs[3 + biases..][..cell.parts()], inputs[inputs.len() - 1]));
        let rows: Vec<_> =
            gates.iter().flat_map(|gate| gate * hidden..(gate + 1) * hidden).map(|row| row as i64).collect();
        let order = self.constant(&TensorData::from_slice([1, rows.len()], &rows)?)?;
        let reordered = |writer: &mut Self, name: &str| match name {
            "" => writer.filled(site, &[1.into(), (rows.len() as i64).into()], 0.0),
            _ => writer.op("Gather", &[name, &order], none()),
        };
        let mut operands =
            vec![inputs[0].into(), reordered(self, inputs[1])?, reordered(self, inputs[2])?, String::new()];
        if biases.iter().any(|bias| !bias.is_empty()) {
            let halves = [reordered(self, biases[0])?, reordered(self, biases.get(1).unwrap_or(&""))?];
            operands[3] = self.op("Concat", &[&halves[0], &halves[1]], none().with("axis", &1))?;
        }
        operands.push(lengths.into());
        for state in first {
            operands.push(if state.is_empty() { String::new() } else { self.on_axes("Unsqueeze", state, [0])? });
        }
        let operands = Vec::from_iter(operands.iter().map(String::as_str));
        let results = self.layer(cell, if reverse { "reverse" } else { "forward" }, hidden, &operands)?;
        results.iter().zip([1, 0, 0]).map(|(result, axis)| self.on_axes("Squeeze", result, [axis])).collect()
    }

    fn loaded_recurrent(&mut self, cell: Cell, reverse: bool, inputs: &[&str], site: &Site<'_>) -> Result<Vec<String>> {
        let [directions, hidden] = [0, 2].map(|axis| site.operand(2).shape()[axis]);
        let direction = match (directions, reverse) {
            (2, _) => "bidirectional",
            (_, true) => "reverse",
            _ => "forward",
        };
        let results = self.layer(cell, direction, hidden, &inputs[..5 + cell.parts()])?;
        let parts = results[1..].iter().map(|part| self.on_axes("Unsqueeze", part, [0])).collect::<Result<Vec<_>>>()?;
        let parts = Vec::from_iter(parts.iter().map(String::as_str));
        Ok(vec![results[0].clone(), self.op("Concat", &parts, Attributes::new().with("axis", &0))?])
    }

    /// An `RNN`, a `GRU` or an `LSTM`, with ONNX's operands and results. The lengths may be of any type.
    fn layer(&mut self, cell: Cell, direction: &str, hidden: usize, operands: &[&str]) -> Result<Vec<String>> {
        let op = match cell {
            Cell::Tanh | Cell::Relu => "RNN",
            Cell::Gru | Cell::GruResetFirst => "GRU",
            Cell::Lstm => "LSTM",
        };
        let directions = if direction == "bidirectional" { 2 } else { 1 };
        let attributes = Attributes::new()
            .with("hidden_size", &hidden)
            .with("direction", &direction.to_owned())
            .with("activations", &(cell == Cell::Relu).then(|| vec!["Relu".to_owned(); directions]))
            .with("linear_before_reset", &(cell == Cell::Gru).then_some(true));
        let (lengths, first) = (operands[4], &operands[5..]);
        let narrow = if lengths.is_empty() { String::new() } else { self.cast(lengths, DataType::I32)? };
        let mut results =
            self.node("", op, &[&operands[..4], &[&narrow], first].concat(), 1 + first.len(), &attributes)?;
        for (last, first) in results[1..].iter_mut().zip(first) {
            // A sequence of no steps keeps its state, where onnxruntime gives zeros.
            if !first.is_empty() && !lengths.is_empty() {
                let has_steps = self.cast(lengths, DataType::Bool)?;
                let has_steps = self.on_axes("Unsqueeze", &has_steps, [1])?;
                *last = self.op("Where", &[&has_steps, last, first], Attributes::new())?;
            }
        }
        Ok(results)
    }
}
