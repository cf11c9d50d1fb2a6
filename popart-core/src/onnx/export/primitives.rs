//! The ONNX ops for each primitive that [`portable`](super::portable) leaves.

use super::open::Formula;
use super::standard::sliding;
use super::writer::{Site, Writer};
use crate::ir::Attributes;
use crate::onnx::data_types::Code;
use crate::primitives::{Function, Primitive, Reduction, SliceAxis};
use crate::types::{DataType, Result, TensorData, bail};

/// The functions that are one ONNX op with no attributes.
#[rustfmt::skip]
const PLAIN_OPS: &[(Function, &str)] = {
    use Function::*;
    &[
        (Neg, "Neg"), (Abs, "Abs"), (Sign, "Sign"), (Floor, "Floor"), (Ceil, "Ceil"), (Round, "Round"), (Sqrt, "Sqrt"),
        (Exp, "Exp"), (Log, "Log"), (Erf, "Erf"), (Sigmoid, "Sigmoid"), (Gelu, "Gelu"),
        (Sin, "Sin"), (Cos, "Cos"), (Tan, "Tan"), (Asin, "Asin"), (Acos, "Acos"), (Atan, "Atan"),
        (Sinh, "Sinh"), (Cosh, "Cosh"), (Tanh, "Tanh"), (Asinh, "Asinh"), (Acosh, "Acosh"), (Atanh, "Atanh"),
        (Add, "Add"), (Sub, "Sub"), (Mul, "Mul"), (Div, "Div"), (Pow, "Pow"), (Max, "Max"), (Min, "Min"),
        (Not, "Not"), (And, "And"), (Or, "Or"), (Xor, "Xor"),
        (Equal, "Equal"), (Less, "Less"), (LessEqual, "LessOrEqual"), (Select, "Where"),
    ]
};

impl Writer<'_> {
    /// Writes the nodes of a primitive, the last of which gives its result.
    pub fn primitive(&mut self, primitive: &Primitive, site: &Site<'_>) -> Result<String> {
        let inputs = &Vec::from_iter(site.inputs())[..];
        let (x, sizes, none) = (inputs[0], site.sizes(), Attributes::new());
        let along = |axis: &usize| Attributes::new().with("axis", axis);
        match primitive {
            Primitive::Map(function) => {
                self.gemm(site).unwrap_or_else(|| self.map(*function, inputs, site.operand(0).data_type()))
            }
            Primitive::Reshape(_) => match copying_shape(site) {
                Some(shape) => self.reshape(x, &shape),
                None => self.shaped("Reshape", x, site, sizes),
            },
            Primitive::Broadcast(_) => self.shaped("Expand", x, site, sizes),
            Primitive::Transpose(order) => self.op("Transpose", &[x], none.with("perm", &order.to_vec())),
            Primitive::Slice(axes) => self.slice(axes, site),
            Primitive::Concat { axis } => self.op("Concat", inputs, along(axis)),
            Primitive::Pad(_) => {
                let pads = Vec::from_iter(sizes.iter().step_by(2).chain(sizes.iter().skip(1).step_by(2)).cloned());
                let (pads, value) = (self.vector(site, &pads)?, self.reshape(inputs[1], &[])?);
                self.op("Pad", &[x, &pads, &value], none)
            }
            Primitive::DynamicSlice { axis, .. } => {
                let places = self.places(site, inputs[1], &sizes[0])?;
                self.op("Gather", &[x, &places], along(axis))
            }
            Primitive::DynamicUpdate { axis } => {
                let lengths = site.lengths(1);
                let places = self.places(site, inputs[2], &lengths[*axis])?;
                let places = self.along_first(&places, lengths.len() - axis)?;
                let places = self.shaped("Expand", &places, site, &lengths)?;
                self.op("ScatterElements", &[x, &places, inputs[1]], along(axis))
            }
            Primitive::Gather { .. } if matches!(site.operand(1).shape(), [1, _, 1]) => {
                let indices = self.indices(site).and_then(|indices| self.on_axes("Squeeze", &indices, [0, 2]))?;
                self.op("Gather", &[x, &indices], along(&1))
            }
            Primitive::Gather { .. } => {
                let mut lengths = site.lengths(0);
                lengths[1] = site.lengths(1).swap_remove(1);
                let indices = self.indices(site).and_then(|indices| self.shaped("Expand", &indices, site, &lengths))?;
                self.op("GatherElements", &[x, &indices], along(&1))
            }
            Primitive::Scatter { reduction, .. } => {
                let indices = self.indices(site).and_then(|it| self.shaped("Expand", &it, site, &site.lengths(2)))?;
                let reduction = reduction.map_or("none", |reduction| names(reduction).1).to_owned();
                self.op("ScatterElements", &[x, &indices, inputs[2]], along(&1).with("reduction", &reduction))
            }
            Primitive::Reduce { reduction, axes } => {
                let axes = self.counts(axes.iter().copied())?;
                self.op(names(*reduction).0, &[x, &axes], none.with("noop_with_empty_axes", &true))
            }
            Primitive::ArgReduce { largest, axis, last } => {
                self.op(if *largest { "ArgMax" } else { "ArgMin" }, &[x], along(axis).with("select_last_index", last))
            }
            Primitive::Scan { scan, axis } if scan.reduction == Reduction::Sum => {
                let axis = self.integer(site, &(*axis as i64).into())?;
                self.op("CumSum", &[x, &axis], none.with("reverse", &scan.reverse).with("exclusive", &scan.exclusive))
            }
            Primitive::Sort { axis, descending, count } => {
                let whole = &site.lengths(0)[*axis..=*axis];
                let count = self.vector(site, if count.is_some() { sizes } else { whole })?;
                Ok(self.node("", "TopK", &[x, &count], 2, &along(axis).with("largest", descending))?.swap_remove(1))
            }
            Primitive::Softmax { axis, log } => self.op(if *log { "LogSoftmax" } else { "Softmax" }, &[x], along(axis)),
            Primitive::Normalize { epsilon, centre: true } => {
                let ones = self.filled(site, &site.lengths(0)[site.result().rank() - 1..], 1.0)?;
                self.op("LayerNormalization", &[x, &ones], none.with("epsilon", &epsilon.get()))
            }
            Primitive::MatMul => self.op("MatMul", inputs, none),
            Primitive::Conv { window, groups } => self.op("Conv", inputs, sliding(window).with("group", groups)),
            Primitive::Pool { window, reduction: Reduction::Max } => self.op("MaxPool", &[x], sliding(window)),
            Primitive::Pool { window, .. } => {
                let mean = self.op("AveragePool", &[x], sliding(window).with("count_include_pad", &true))?;
                let taps = self.filled(site, &[], window.iter().map(|axis| axis.size as f64).product())?;
                self.op("Mul", &[&mean, &taps], none)
            }
            Primitive::RandomBits(_) => {
                let shape = self.vector(site, sizes)?;
                let zeros = self.op("ConstantOfShape", &[&shape], Attributes::new())?;
                let range = none.with("high", &2f64.powi(32)).with("dtype", &Code(DataType::F64));
                self.op("RandomUniformLike", &[&zeros], range).and_then(|uniform| self.cast(&uniform, DataType::U32))
            }
            _ => bail!("{primitive:?} has no ONNX form"),
        }
    }

    pub fn map(&mut self, function: Function, inputs: &[&str], from: DataType) -> Result<String> {
        use DataType::*;
        let none = Attributes::new();
        let (op, attributes) = match function {
            Function::Cast(to) => {
                let is_8_bit_float = matches!(to, F8E4M3FN | F8E4M3FNUZ | F8E5M2 | F8E5M2FNUZ | F8E8M0);
                let attributes = none.with("to", &Code(to)).with("saturate", &is_8_bit_float.then_some(false));
                ("Cast", attributes.with("round_mode", &(to == F8E8M0).then(|| "nearest".to_owned())))
            }
            Function::Bitcast(to) => {
                self.need_opset(26);
                ("BitCast", none.with("to", &Code(to)))
            }
            Function::Not if from != Bool => ("BitwiseNot", none),
            Function::And if from != Bool => ("BitwiseAnd", none),
            Function::Or if from != Bool => ("BitwiseOr", none),
            Function::Xor if from != Bool => ("BitwiseXor", none),
            Function::ShiftLeft => ("BitShift", none.with("direction", &"LEFT".to_owned())),
            Function::ShiftRight => ("BitShift", none.with("direction", &"RIGHT".to_owned())),
            Function::Rem => ("Mod", none.with("fmod", &true)),
            _ if let Some((_, op)) = PLAIN_OPS.iter().find(|(plain, _)| *plain == function) => (*op, none),
            _ => bail!("{function:?} has no ONNX form"),
        };
        self.op(op, inputs, attributes)
    }

    pub fn cast(&mut self, x: &str, to: DataType) -> Result<String> {
        self.map(Function::Cast(to), &[x], to)
    }

    fn slice(&mut self, axes: &[SliceAxis], site: &Site<'_>) -> Result<String> {
        let [from, to] = [site.node.inputs[0], site.node.outputs[0]].map(|tensor| site.template.series(tensor));
        let cut: Vec<_> = (0..axes.len()).filter(|&at| from[at] != to[at] || axes[at].step < 0).collect();
        let (start, length) = (|at: usize| site.sizes()[2 * at].clone(), |at: usize| site.sizes()[2 * at + 1].clone());
        // An end of -1 would count from the back, so all that go backwards do.
        let end = |&at: &usize| match start(at) + length(at) * axes[at].step as i64 {
            end if axes[at].step < 0 => end - site.lengths(0).swap_remove(at),
            end => end,
        };
        let starts = self.vector(site, &Vec::from_iter(cut.iter().map(|&at| start(at))))?;
        let ends = self.vector(site, &Vec::from_iter(cut.iter().map(end)))?;
        let steps = self.integers(cut.iter().map(|&at| axes[at].step as i64))?;
        let is_fixed =
            cut.iter().all(|&at| site.lengths(0)[at].fixed().and(start(at).fixed()).and(length(at).fixed()).is_some());
        let cut = self.counts(cut)?;
        let part = self.op("Slice", &[site.input(0), &starts, &ends, &cut, &steps], Attributes::new())?;
        // ONNX's slice stops at the end, where it has to fail.
        if is_fixed {
            Ok(part)
        } else {
            self.shaped("Reshape", &part, site, &Vec::from_iter((0..axes.len()).map(length)))
        }
    }

    /// `length` indices from `start` on.
    fn places(&mut self, site: &Site<'_>, start: &str, length: &Formula) -> Result<String> {
        let start = self.cast(start, DataType::I64).and_then(|start| self.reshape(&start, &[]))?;
        let steps = self.range(site, length)?;
        self.op("Add", &[&start, &steps], Attributes::new())
    }

    /// A vector as the first of this many axes.
    pub fn along_first(&mut self, vector: &str, axes: usize) -> Result<String> {
        if axes == 1 { Ok(vector.into()) } else { self.on_axes("Unsqueeze", vector, 1..axes) }
    }

    /// A node's second input, in a type that ONNX allows for indices.
    fn indices(&mut self, site: &Site<'_>) -> Result<String> {
        match site.operand(1).data_type() {
            DataType::I32 | DataType::I64 => Ok(site.input(1).into()),
            _ => self.cast(site.input(1), DataType::I64),
        }
    }

    pub fn reshape(&mut self, x: &str, shape: &[i64]) -> Result<String> {
        let shape = self.integers(shape.iter().copied())?;
        self.op("Reshape", &[x, &shape], Attributes::new())
    }

    /// Writes a `Squeeze` or an `Unsqueeze`.
    pub fn on_axes(&mut self, op: &str, x: &str, axes: impl IntoIterator<Item = usize>) -> Result<String> {
        let axes = self.counts(axes)?;
        self.op(op, &[x, &axes], Attributes::new())
    }

    pub fn counts(&mut self, counts: impl IntoIterator<Item = usize>) -> Result<String> {
        self.integers(counts.into_iter().map(|count| count as i64))
    }

    pub fn integers(&mut self, integers: impl IntoIterator<Item = i64>) -> Result<String> {
        let integers = Vec::from_iter(integers);
        self.constant(&TensorData::from_slice([integers.len()], &integers)?)
    }
}

/// A reshape's lengths as a constant, if each that varies stays where it is. A 0 then says so.
fn copying_shape(site: &Site<'_>) -> Option<Vec<i64>> {
    let [from, to] = [site.node.inputs[0], site.node.outputs[0]].map(|tensor| site.template.series(tensor));
    let length = |(axis, size): (usize, &Formula)| size.fixed().or((from.get(axis) == to.get(axis)).then_some(0));
    site.sizes().iter().enumerate().map(length).collect()
}

/// A reduction's op, and what scatters call it.
fn names(reduction: Reduction) -> (&'static str, &'static str) {
    match reduction {
        Reduction::Sum => ("ReduceSum", "add"),
        Reduction::Product => ("ReduceProd", "mul"),
        Reduction::Max => ("ReduceMax", "max"),
        Reduction::Min => ("ReduceMin", "min"),
    }
}
