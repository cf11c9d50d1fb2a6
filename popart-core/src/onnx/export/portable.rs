//! Rewrites a graph in terms of what ONNX has, and of what runtimes have for each type.

use std::f64::consts::PI;

use super::{standard, windows};
use crate::ir::{Attribute, Control, Graph, Kind, OpCall, Tensor, Way};
use crate::ops::basis::*;
use crate::ops::dot_product::ScaledDotProduct;
use crate::ops::loops::associative_scan;
use crate::passes::{Simplification, Switches, differentiate, prune, simplify};
use crate::primitives::{Function, PadAxis, Primitive, Reduction, Scan};
use crate::trace::{Op, Settings, constant, expand, or_fail, primitive, rebuild, replay};
use crate::types::{DataType, Result, TensorData, TensorInfo};

/// A graph with the same results, of standard ops and of primitives that are each one ONNX op or a few.
///
/// It isn't simplified, which would give each size a graph of its own.
pub fn rewrite(graph: Graph) -> Result<Graph> {
    let graph = settled(prune(differentiate(graph, false)?), |kind, inputs| match kind {
        Kind::Primitive(primitive) => Some(vec![replace(primitive, inputs)?]),
        _ => expansion(kind, inputs, false),
    })?;
    // This leaves a cast of the kind that it replaces, so it is done once.
    let mut has_casts = false;
    let graph = rebuild(&prune(graph), settings(), &mut |node, inputs| match node.kind {
        Kind::Primitive(Primitive::Map(Function::Cast(to))) if to.is_integer() && inputs[0].data_type().is_float() => {
            has_casts = true;
            Some(vec![saturated(inputs[0], to)])
        }
        _ => None,
    })?;
    if has_casts { settled(graph, |kind, inputs| expansion(kind, inputs, false)) } else { Ok(graph) }
}

/// The same for a graph whose shapes are fixed, simplified.
pub fn rewrite_fixed(graph: Graph) -> Result<Graph> {
    let expanded = settled(differentiate(graph, false)?, |kind, inputs| expansion(kind, inputs, true))?;
    rewrite(simplify(expanded, Simplification { on: Switches::ALL, derives: false })?)
}

fn settings() -> Settings {
    Settings { training: Some(false), ..Settings::default() }
}

/// Replaces nodes until there are none to replace. What replaces one may need replacing in turn, but is always simpler.
fn settled(mut graph: Graph, rule: impl Fn(&Kind, &[Tensor]) -> Option<Vec<Tensor>>) -> Result<Graph> {
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        graph =
            rebuild(&graph, settings(), &mut |node, inputs| rule(&node.kind, inputs).inspect(|_| has_changed = true))?;
    }
    Ok(graph)
}

/// What a call of a subgraph is made of, or an op that isn't standard.
fn expansion(kind: &Kind, inputs: &[Tensor], is_fixed: bool) -> Option<Vec<Tensor>> {
    let call = match kind {
        Kind::Control(Control::Call(callee)) => return Some(replay(callee, inputs, &mut |_, _| None)),
        Kind::Op(call) if call.schema.has(Way::Expand) && call.way.is_none_or(|way| way == Way::Expand) => call,
        _ => return None,
    };
    let operands: Vec<_> = inputs.iter().map(|input| input.info()).collect();
    let expected = call.schema.infer.and_then(|rule| rule(&call.attributes, &call.spread(operands.clone())).ok());
    let has_elements = |infos: &[TensorInfo]| infos.iter().all(|it| it.elements() > 0);
    let is_awkward = match is_fixed {
        // Runtimes refuse some of their ops on empty tensors, which an open graph has only at some sizes.
        true => !has_elements(&operands) || standard::reflects_twice(call, &operands),
        // They differ on what an op makes out of nothing, such as a mean. This makes the file refuse those sizes.
        false => !has_elements(&operands) && expected.iter().flatten().any(|it| it.elements() > 0),
    };
    if standard::form(call, &operands).is_some() && !is_awkward {
        return None;
    }
    Some(match with_offset(call).filter(|_| !is_fixed) {
        Some(call) => expand(&call, &[inputs, &[scalar(DataType::I64, 0.0)]].concat(), expected),
        None => expand(call, inputs, expected),
    })
}

/// Causal attention that has no offset, given room for one. With that its mask is made by ops, whatever its size.
fn with_offset(call: &OpCall) -> Option<OpCall> {
    if !std::ptr::eq(call.schema, ScaledDotProduct::schema())
        || call.attributes.get("causal") != Some(&Attribute::Int(1))
    {
        return None;
    }
    let mut call = call.clone();
    call.present.resize(*call.schema.inputs.end(), false);
    (!std::mem::replace(call.present.last_mut()?, true)).then_some(call)
}

/// Floats as integers, which stop at the ends of their range and take NaN to 0. ONNX's cast leaves both undefined.
fn saturated(x: Tensor, to: DataType) -> Tensor {
    let x = if to.size() <= 2 { widened(x) } else { converted(x, DataType::F64) };
    let beyond = 2f64.powi(8 * to.size() as i32 - i32::from(!to.is_unsigned()));
    let (lowest, highest) = (if to.is_unsigned() { 0.0 } else { -beyond }, beyond.next_down().floor());
    let number = map(Function::Select, [map(Function::Equal, [x, x]), x, 0.0.into()]);
    let inside = converted(map(Function::Max, [map(Function::Min, [number, highest.into()]), lowest.into()]), to);
    // The largest 64-bit integer isn't a float, so what the clamp took off is added back.
    match (beyond - highest) as i32 - 1 {
        0 => inside,
        shortfall => inside + converted(map(Function::Less, [highest.into(), x]), to) * shortfall,
    }
}

fn replace(original: &Primitive, inputs: &[Tensor]) -> Option<Tensor> {
    let infos: Vec<_> = inputs.iter().map(|input| input.info()).collect();
    let result = or_fail(original.infer(&infos))?;
    if result.elements() == 0 {
        return or_fail(TensorData::zeros(result)).map(constant);
    }
    let x = inputs[0];
    let simpler = match original {
        Primitive::Map(function) => {
            function_of(*function, x, inputs[inputs.len() - 1]).or_else(|| function_of_doubles(*function, x))
        }
        // ONNX has no way to fail.
        Primitive::Assert(_) => Some(x),
        Primitive::Pad(axes) => {
            axes.iter().position(|pad| pad.between > 0).map(|axis| dilated_pad(x, inputs[1], axes, axis))
        }
        Primitive::Scan { scan, axis } if scan.reduction != Reduction::Sum => Some(scan_by_doubling(x, *scan, *axis)),
        Primitive::Normalize { epsilon, centre } if !centre || x.data_type() == DataType::F64 => {
            Some(in_full_precision(x, |x| expanded_norm(x, epsilon.get(), *centre)))
        }
        _ => windows::replace(original, inputs, &result),
    };
    simpler.or_else(|| in_common_type(original, inputs, &result))
}

fn function_of(function: Function, x: Tensor, y: Tensor) -> Option<Tensor> {
    let select = |mask, x, y| map(Function::Select, [mask, x, y]);
    let less = |x, y| map(Function::Less, [x, y]);
    let equal = |x, y| map(Function::Equal, [x, y]);
    Some(match function {
        Function::NotEqual => !equal(x, y),
        Function::Bitcast(to) if to.is_integer() && (x.data_type().is_integer() || x.data_type() == DataType::Bool) => {
            converted(x, to)
        }
        Function::Expm1 => map(Function::Tanh, [x * 0.5]) * (map(Function::Exp, [x]) + 1.0),
        Function::Log1p => in_full_precision(x, |x| {
            // Dividing by what was really added to 1 cancels the rounding of the sum.
            let (sum, log) = (x + 1.0, map(Function::Log, [x + 1.0]));
            select(equal(sum, 1.0.into()), x, select(less(x, 1.0.into()), log * x / (sum - 1.0), log))
        }),
        Function::Atan2 => {
            // 0 / 0 and inf / inf are NaN, so equal magnitudes use their signs. A zero's sign shows in its reciprocal.
            let is_diagonal = equal(map(Function::Abs, [x]), map(Function::Abs, [y]));
            let ratio = select(is_diagonal, map(Function::Sign, [x]) * map(Function::Sign, [y]), x / y);
            let (angle, is_negative) = (map(Function::Atan, [ratio]), |x: Tensor| less(x + 1.0 / x, 0.0.into()));
            select(is_negative(y), select(is_negative(x), angle - PI, angle + PI), angle)
        }
        Function::ShiftLeft | Function::ShiftRight if x.data_type() != DataType::U64 => {
            let (wide, distance) = (converted(x, DataType::U64), converted(y, DataType::U64));
            let shift = |bits| converted(map(function, [bits, distance]), x.data_type());
            let is_arithmetic = function == Function::ShiftRight && !x.data_type().is_unsigned();
            if is_arithmetic { select(less(x, 0.into()), !shift(!wide), shift(wide)) } else { shift(wide) }
        }
        _ => return None,
    })
}

/// The functions that onnxruntime lacks in `f64`.
fn function_of_doubles(function: Function, x: Tensor) -> Option<Tensor> {
    use Function::*;
    let of = |function, x| map(function, [x]);
    let complement = || of(Sqrt, (1.0 - x) * (1.0 + x));
    Some(match function {
        _ if x.data_type() != DataType::F64 => return None,
        Tan => of(Sin, x) / of(Cos, x),
        Asin => of(Atan, x / complement()),
        Acos => map(Atan2, [complement(), x]),
        Sinh => of(Tanh, x) * of(Cosh, x),
        Cosh => (of(Exp, x) + of(Exp, -x)) * 0.5,
        Asinh => {
            let (size, inverse) = (of(Abs, x), 1.0 / of(Abs, x));
            of(Sign, x) * of(Log1p, size + size / (inverse + of(Sqrt, inverse * inverse + 1.0)))
        }
        Acosh => of(Log1p, x - 1.0 + of(Sqrt, x - 1.0) * of(Sqrt, x + 1.0)),
        Atanh => (of(Log1p, x) - of(Log1p, -x)) * 0.5,
        // These have no closed form, but are bounded, so `f32` loses only digits.
        Atan | Erf => converted(of(function, converted(x, DataType::F32)), DataType::F64),
        _ => return None,
    })
}

/// The primitive in a wider type, if runtimes commonly lack it in its own.
fn in_common_type(original: &Primitive, inputs: &[Tensor], result: &TensorInfo) -> Option<Tensor> {
    use {DataType::*, Function::*};
    let own = inputs[usize::from(*original == Primitive::Map(Select))].data_type();
    let common = match (original, own) {
        (Primitive::Map(Cast(_) | Bitcast(_) | Not | And | Or | Xor | ShiftLeft | ShiftRight), _) => return None,
        _ if !own.is_number() && own != Bool => F32,
        (Primitive::Reshape(_) | Primitive::Transpose(_) | Primitive::Slice(_) | Primitive::Concat { .. }, _) => {
            return None;
        }
        (Primitive::Gather { .. } | Primitive::RandomBits(_) | Primitive::Scatter { reduction: None, .. }, _) => {
            return None;
        }
        (Primitive::DynamicSlice { .. } | Primitive::DynamicUpdate { .. }, _) => return None,
        (Primitive::Map(Add | Sub | Mul | Div | Rem | Max | Min | Equal | Less | LessEqual | Abs | Sign), U64) => {
            return None;
        }
        (_, BF16) | (Primitive::Scatter { .. }, F16) => F32,
        (_, Bool | U8 | I8 | U16 | I16) => I32,
        (_, U32 | U64) => I64,
        _ => return None,
    };
    let is_position = |index| match original {
        Primitive::Map(Select) => index == 0,
        Primitive::Gather { .. } | Primitive::Scatter { .. } | Primitive::DynamicSlice { .. } => index == 1,
        Primitive::DynamicUpdate { .. } => index == 2,
        _ => false,
    };
    let widen = |(index, &input)| if is_position(index) { input } else { converted(input, common) };
    let inputs: Vec<_> = inputs.iter().enumerate().map(widen).collect();
    Some(converted(primitive(original.clone(), &inputs), result.data_type()))
}

/// Padding, with what goes between the elements of one axis put there first.
fn dilated_pad(x: Tensor, value: Tensor, axes: &[PadAxis], axis: usize) -> Tensor {
    let (length, gap) = (x.dims()[axis], axes[axis].between);
    let after = |other| PadAxis { after: if other == axis + 1 { gap } else { 0 }, ..PadAxis::default() };
    let spaced =
        reshape_axes(padded(reshape_axes(x, axis, 1, &[length, 1]), value, after), axis, 2, &[length * (gap + 1)]);
    let spaced = sliced(spaced, axis, 0, (length * (gap + 1)).saturating_sub(gap));
    padded(spaced, value, |other| if other == axis { PadAxis { between: 0, ..axes[axis] } } else { axes[other] })
}

fn scan_by_doubling(x: Tensor, Scan { reduction, reverse, exclusive }: Scan, axis: usize) -> Tensor {
    let (function, identity) = match reduction {
        Reduction::Sum => (Function::Add, 0.0),
        Reduction::Product => (Function::Mul, 1.0),
        Reduction::Max => (Function::Max, f64::NEG_INFINITY),
        Reduction::Min => (Function::Min, f64::INFINITY),
    };
    let turn = |x| if reverse { flipped(x, &[axis]) } else { x };
    let terms = shifted(turn(x), axis, exclusive.into(), identity);
    turn(associative_scan(terms, axis, |earlier, later| map(function, [earlier, later])))
}

fn expanded_norm(x: Tensor, epsilon: f64, centre: bool) -> Tensor {
    let last = [x.rank() - 1];
    let x = if centre { x - averaged(x, &last) } else { x };
    x / map(Function::Sqrt, [averaged(x * x, &last) + epsilon])
}
