//! The ONNX ops for each primitive that [`portable`](super::portable) leaves.

use super::writer::Writer;
use crate::ir::Attributes;
use crate::onnx::data_types::Code;
use crate::primitives::{Function, Primitive, Reduction, SliceAxis, Window, WindowAxis};
use crate::types::{DataType, Result, TensorData, TensorInfo, bail};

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
    pub fn primitive(
        &mut self,
        primitive: &Primitive,
        inputs: &[&str],
        operands: &[TensorInfo],
        result: &TensorInfo,
    ) -> Result<String> {
        let (x, shape, none) = (inputs[0], operands[0].shape(), Attributes::new());
        let along = |axis: &usize| Attributes::new().with("axis", axis);
        match primitive {
            Primitive::Map(function) => self.map(*function, inputs, operands[0].data_type()),
            Primitive::Reshape(shape) => self.shaped("Reshape", x, shape),
            Primitive::Broadcast(shape) => self.shaped("Expand", x, shape),
            Primitive::Transpose(order) => self.op("Transpose", &[x], none.with("perm", &order.to_vec())),
            Primitive::Slice(axes) => self.slice(x, axes),
            Primitive::Concat { axis } => self.op("Concat", inputs, along(axis)),
            Primitive::Pad(axes) => {
                let pads = self.counts(axes.iter().map(|pad| pad.before).chain(axes.iter().map(|pad| pad.after)))?;
                let value = self.shaped("Reshape", inputs[1], &[])?;
                self.op("Pad", &[x, &pads, &value], none)
            }
            Primitive::Gather { .. } if matches!(operands[1].shape(), [1, _, 1]) => {
                let indices = self.indices(inputs[1], &operands[1], "Reshape", &result.shape()[1..2])?;
                self.op("Gather", &[x, &indices], along(&1))
            }
            Primitive::Gather { .. } => {
                let indices = self.indices(inputs[1], &operands[1], "Expand", result.shape())?;
                self.op("GatherElements", &[x, &indices], along(&1))
            }
            Primitive::Scatter { reduction, .. } => {
                let indices = self.indices(inputs[1], &operands[1], "Expand", operands[2].shape())?;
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
            Primitive::Scan { reduction: Reduction::Sum, axis } => {
                let axis = self.constant(&TensorData::from_slice([], &[*axis as i64])?)?;
                self.op("CumSum", &[x, &axis], none)
            }
            Primitive::Sort { axis, descending } => {
                let count = self.counts([shape[*axis]])?;
                Ok(self.node("", "TopK", &[x, &count], 2, &along(axis).with("largest", descending))?.swap_remove(1))
            }
            Primitive::Softmax { axis, log } => self.op(if *log { "LogSoftmax" } else { "Softmax" }, &[x], along(axis)),
            Primitive::Normalize { epsilon, centre: true } => {
                let ones = self.filled(result.with_shape(&shape[shape.len() - 1..]), 1.0)?;
                self.op("LayerNormalization", &[x, &ones], none.with("epsilon", &epsilon.get()))
            }
            Primitive::MatMul => self.op("MatMul", inputs, none),
            Primitive::Conv { window, groups } => self.op("Conv", inputs, sliding(window).with("group", groups)),
            Primitive::ConvTranspose { window, groups, spatial } => {
                let unreached = |(axis, &length): (&WindowAxis, &usize)| {
                    (length + (axis.before + axis.after) as usize - (axis.size - 1) * axis.dilation - 1) % axis.stride
                };
                let extra: Vec<_> = window.iter().zip(spatial).map(unreached).collect();
                self.op("ConvTranspose", inputs, sliding(window).with("group", groups).with("output_padding", &extra))
            }
            Primitive::Pool { window, reduction: Reduction::Max } => self.op("MaxPool", &[x], sliding(window)),
            Primitive::Pool { window, .. } => {
                let mean = self.op("AveragePool", &[x], sliding(window).with("count_include_pad", &true))?;
                let taps = self.filled(result.with_shape([]), window.iter().map(|axis| axis.size as f64).product())?;
                self.op("Mul", &[&mean, &taps], none)
            }
            Primitive::RandomBits(shape) => {
                let range = none.with("shape", &shape.to_vec()).with("high", &2f64.powi(32));
                let uniform = self.op("RandomUniform", &[], range.with("dtype", &Code(DataType::F64)))?;
                self.map(Function::Cast(DataType::U32), &[&uniform], DataType::F64)
            }
            _ => bail!("{primitive:?} has no ONNX form"),
        }
    }

    fn map(&mut self, function: Function, inputs: &[&str], from: DataType) -> Result<String> {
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

    fn slice(&mut self, x: &str, axes: &[SliceAxis]) -> Result<String> {
        // An end of -1 would count from the back.
        let end = |axis: &SliceAxis| axis.start.checked_add_signed(axis.length as isize * axis.step);
        let starts = self.counts(axes.iter().map(|axis| axis.start))?;
        let ends = self.integers(axes.iter().map(|axis| end(axis).map_or(i64::MIN, |end| end as i64)))?;
        let (all, steps) = (self.counts(0..axes.len())?, self.integers(axes.iter().map(|axis| axis.step as i64))?);
        self.op("Slice", &[x, &starts, &ends, &all, &steps], Attributes::new())
    }

    /// Indices in a type that ONNX allows, reshaped or expanded.
    fn indices(&mut self, indices: &str, info: &TensorInfo, op: &str, shape: &[usize]) -> Result<String> {
        let indices = match info.data_type() {
            DataType::I32 | DataType::I64 => indices.into(),
            other => self.map(Function::Cast(DataType::I64), &[indices], other)?,
        };
        self.shaped(op, &indices, shape)
    }

    pub fn shaped(&mut self, op: &str, x: &str, shape: &[usize]) -> Result<String> {
        let shape = self.counts(shape.iter().copied())?;
        self.op(op, &[x, &shape], Attributes::new())
    }

    fn filled(&mut self, info: TensorInfo, value: f64) -> Result<String> {
        self.constant(&TensorData::from_fn(info, |_| value)?)
    }

    fn counts(&mut self, counts: impl IntoIterator<Item = usize>) -> Result<String> {
        self.integers(counts.into_iter().map(|count| count as i64))
    }

    fn integers(&mut self, integers: impl Iterator<Item = i64>) -> Result<String> {
        let integers: Vec<_> = integers.collect();
        self.constant(&TensorData::from_slice([integers.len()], &integers)?)
    }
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

fn sliding(window: &Window) -> Attributes {
    let each = |field: fn(&WindowAxis) -> usize| window.iter().map(field).collect::<Vec<_>>();
    let pads: Vec<_> = window.iter().map(|axis| axis.before).chain(window.iter().map(|axis| axis.after)).collect();
    let attributes = Attributes::new().with("kernel_shape", &each(|axis| axis.size)).with("pads", &pads);
    attributes.with("strides", &each(|axis| axis.stride)).with("dilations", &each(|axis| axis.dilation))
}
