//! The ops that ONNX has too. They are written as they are, and not as their expansions, so that runtimes can fuse them.

use crate::ir::{AttributeValue, Attributes, OpCall, Schema};
use crate::ops::running_norm::RunningNorm;
use crate::ops::windows::window;
use crate::ops::{Interpolation, Pad, Relu, Resize};
use crate::primitives::{Cell, Window, WindowAxis};
use crate::trace::Op;
use crate::types::{DataType, Result, TensorInfo, ensure};

/// How an op is written.
pub enum Form {
    /// As one node of this type, on the same inputs.
    Plain(&'static str, Attributes),
    Mean {
        axes: Vec<usize>,
        keepdims: bool,
    },
    /// Its weight and its bias, which may be absent, come last, and are second and third in the file.
    Norm {
        op: &'static str,
        attributes: Attributes,
        axes: std::ops::Range<usize>,
    },
    Pad {
        mode: String,
    },
    Nearest,
    Resize(Attributes),
    /// A layer in PyTorch's layout.
    Recurrent {
        cell: Cell,
        reverse: bool,
    },
    /// One in ONNX's own, from a loaded file.
    LoadedRecurrent {
        cell: Cell,
        reverse: bool,
    },
}

/// The attribute that becomes an input in the file.
pub fn sized_attribute(schema: &Schema) -> Option<&'static str> {
    [(Resize::schema(), "size"), (Pad::schema(), "widths")].iter().find(|it| std::ptr::eq(it.0, schema)).map(|it| it.1)
}

/// The form of an op on these operands, if runtimes commonly have one. No length that may be open decides that.
pub fn form(call: &OpCall, operands: &[TensorInfo]) -> Option<Form> {
    let (x, none) = (operands.first().filter(|_| call.schema.domain == Relu::schema().domain)?, Attributes::new());
    let call = Call(call);
    let (name, rank) = (call.0.schema.name, x.rank());
    let axis = |axis: i64| axis.rem_euclid(rank.max(1) as i64) as usize;
    let plain = |op, attributes| Some(Form::Plain(op, attributes));
    let epsilon = || Some(Attributes::new().with("epsilon", &call.get::<f64>("eps")?));
    let has_indices = || x.data_type().is_number() && matches!(operands[1].data_type(), DataType::I32 | DataType::I64);
    match name {
        "Embedding" if has_indices() => plain("Gather", none),
        "Take" if has_indices() => plain("Gather", none.with("axis", &call.get::<i64>("axis")?)),
        _ if !matches!(x.data_type(), DataType::F32 | DataType::F16) => None,
        "Relu" | "Selu" | "Softplus" | "Softsign" | "Mish" => plain(name, none),
        "Hardswish" => plain("HardSwish", none),
        "Hardsigmoid" => plain("HardSigmoid", none.with("alpha", &(1.0 / 6.0))),
        "LeakyRelu" => plain(name, none.with("alpha", &call.get::<f64>("negative_slope")?)),
        "Elu" | "Gelu" => plain(name, Attributes::clone(&call.0.attributes)),
        "Einsum" if have_one_ellipsis(&call.get::<String>("equation")?, operands) => {
            plain(name, Attributes::clone(&call.0.attributes))
        }
        "Celu" if x.data_type() == DataType::F32 => plain(name, Attributes::clone(&call.0.attributes)),
        "Clip" if operands[1..].iter().all(|bound| bound.rank() == 0) => plain(name, none),
        "Mean" if rank > 0 => {
            let axes =
                call.get::<Vec<i64>>("axis").map_or((0..rank).collect(), |it| it.into_iter().map(axis).collect());
            Some(Form::Mean { axes, keepdims: call.get("keepdims")? })
        }
        "LayerNorm" => {
            let axes = axis(call.get("axis")?)..rank;
            let attributes = epsilon()?.with("axis", &(axes.start as i64 - rank as i64));
            let fit = operands[1..].iter().all(|it| *it.shape() == x.shape()[axes.clone()]);
            fit.then_some(Form::Norm { op: "LayerNormalization", attributes, axes })
        }
        "InstanceNorm" if rank > 2 => {
            Some(Form::Norm { op: "InstanceNormalization", attributes: epsilon()?, axes: 1..2 })
        }
        _ if name == RunningNorm::schema().name => {
            Some(Form::Norm { op: "BatchNormalization", attributes: epsilon()?, axes: 1..2 })
        }
        "Conv1d" | "Conv2d" | "Conv3d" => plain("Conv", call.convolution(&operands[1])?),
        "ConvTranspose1d" | "ConvTranspose2d" | "ConvTranspose3d" => {
            let [stride, more] = ["stride", "output_padding"].map(|name| call.per_axis(name, rank - 2));
            let attributes = call.convolution(&operands[1])?.with("output_padding", &more);
            more?
                .iter()
                .zip(stride?)
                .all(|(more, stride)| *more < stride)
                .then_some(Form::Plain("ConvTranspose", attributes))
        }
        "MaxPool1d" | "MaxPool2d" | "MaxPool3d" => plain("MaxPool", call.pool(rank - 2)?),
        "AvgPool1d" | "AvgPool2d" | "AvgPool3d" => plain(
            "AveragePool",
            call.pool(rank - 2)?.with("count_include_pad", &call.get::<bool>("count_include_pad")?),
        ),
        "Pad" => call
            .get("mode")
            .filter(|mode: &String| ["edge", "reflect", "wrap"].contains(&&**mode))
            .map(|mode| Form::Pad { mode }),
        "Resize" => call.resize(rank),
        "Rnn" => Some(Form::Recurrent { cell: Cell::Tanh, reverse: call.get("reverse")? }),
        "Gru" => Some(Form::Recurrent { cell: Cell::Gru, reverse: call.get("reverse")? }),
        "Lstm" => Some(Form::Recurrent { cell: Cell::Lstm, reverse: call.get("reverse")? }),
        "LoadedRecurrent" => Some(Form::LoadedRecurrent { cell: call.get("cell")?, reverse: call.get("reverse")? }),
        _ => None,
    }
}

/// ONNX needs each `...` of an equation to stand for as many axes.
fn have_one_ellipsis(equation: &str, operands: &[TensorInfo]) -> bool {
    let terms = equation.split("->").take(1).flat_map(|left| left.split(',')).zip(operands);
    let unnamed = |(term, operand): (&str, &TensorInfo)| operand.rank() - term.matches(char::is_alphabetic).count();
    let counts: Vec<_> = terms.filter(|(term, _)| term.contains("...")).map(unnamed).collect();
    counts.iter().all(|count| *count == counts[0])
}

/// Checks that one node can stand for an op on each of these lists of operands.
pub fn check_open(call: &OpCall, operands: &[Vec<TensorInfo>]) -> Result<()> {
    let stays = |input: usize, from: usize| {
        operands.iter().all(|it| it[input].shape()[from..] == operands[0][input].shape()[from..])
    };
    match form(call, &operands[0]) {
        Some(Form::Plain("Conv" | "ConvTranspose", _)) => ensure!(stays(1, 2), "the size of its filters follows it"),
        Some(Form::Recurrent { .. } | Form::LoadedRecurrent { .. }) => {
            ensure!(stays(2, 0), "the size of its state follows it")
        }
        _ => {
            ensure!(!operands.iter().all(|it| reflects_twice(call, it)), "runtimes can't reflect beyond the other end")
        }
    }
    Ok(())
}

struct Call<'a>(&'a OpCall);

impl Call<'_> {
    fn get<T: AttributeValue>(&self, name: &str) -> Option<T> {
        T::from_attribute(self.0.attributes.get(name)?).ok()
    }

    /// A list for which one number may stand.
    fn per_axis(&self, name: &str, axes: usize) -> Option<Vec<usize>> {
        Some(self.get::<Vec<usize>>(name)?.into_iter().cycle().take(axes).collect())
    }

    fn window(&self, size: &[usize]) -> Option<Window> {
        let [stride, padding, dilation] = ["stride", "padding", "dilation"].map(|name| self.get::<Vec<usize>>(name));
        Some(window(
            size.len(),
            [size, stride.as_deref().unwrap_or(size), &padding?, dilation.as_deref().unwrap_or(&[1])],
        ))
    }

    fn convolution(&self, weights: &TensorInfo) -> Option<Attributes> {
        Some(sliding(&self.window(&weights.shape()[2..])?).with("group", &self.get::<usize>("groups")?))
    }

    fn pool(&self, axes: usize) -> Option<Attributes> {
        let (window, ceil_mode) = (self.window(&self.per_axis("kernel_size", axes)?)?, self.get::<bool>("ceil_mode")?);
        // Until opset 22, a last window that starts in the padding isn't dropped.
        let starts_inside =
            |axis: &WindowAxis| axis.after as usize + axis.stride <= (axis.size - 1) * axis.dilation + 1;
        let is_plain =
            |axis: &WindowAxis| axis.before.max(axis.after) < axis.size as isize && (!ceil_mode || starts_inside(axis));
        window.iter().all(is_plain).then(|| sliding(&window).with("ceil_mode", &ceil_mode))
    }

    fn resize(&self, rank: usize) -> Option<Form> {
        let (axes, antialias) = (self.get::<Vec<usize>>("size")?.len(), self.get::<bool>("antialias")?);
        let mode = match self.get::<String>("mode")?.parse().ok()? {
            Interpolation::Nearest => return Some(Form::Nearest),
            Interpolation::Linear if (3..=5).contains(&rank) && axes <= rank - 2 => "linear",
            Interpolation::Cubic if rank == 4 && axes <= 2 => "cubic",
            _ => return None,
        };
        let coordinates = if self.get("align_corners")? { "align_corners" } else { "half_pixel" };
        let attributes = Attributes::new()
            .with("mode", &mode.to_owned())
            .with("coordinate_transformation_mode", &coordinates.to_owned())
            .with("cubic_coeff_a", &if antialias { -0.5 } else { -0.75 });
        Some(Form::Resize(attributes.with("antialias", &antialias).with("exclude_outside", &antialias)))
    }
}

/// The attributes that describe a window.
pub fn sliding(window: &Window) -> Attributes {
    let each = |field: fn(&WindowAxis) -> usize| window.iter().map(field).collect::<Vec<_>>();
    let pads: Vec<_> = window.iter().map(|axis| axis.before).chain(window.iter().map(|axis| axis.after)).collect();
    let attributes = Attributes::new().with("kernel_shape", &each(|axis| axis.size)).with("pads", &pads);
    attributes.with("strides", &each(|axis| axis.stride)).with("dilations", &each(|axis| axis.dilation))
}

/// Whether it is a `pad` that reflects more than once, which runtimes refuse.
pub fn reflects_twice(call: &OpCall, operands: &[TensorInfo]) -> bool {
    let is_beyond = |(pair, length): (&[usize; 2], &usize)| pair[0].max(pair[1]) >= *length;
    matches!(form(call, operands), Some(Form::Pad { mode }) if mode == "reflect")
        && Call(call)
            .get::<Vec<_>>("widths")
            .is_some_and(|it| it.iter().cycle().zip(operands[0].shape()).any(is_beyond))
}
