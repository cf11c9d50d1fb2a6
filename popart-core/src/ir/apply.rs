//! Recording a node: giving host scalars their types, inferring shapes, and expanding.

use std::panic::Location;
use std::sync::Arc;

use super::recorder::{self, Expansion};
use super::scopes::fail_as;
use super::{
    Attributes, Control, Kind, OpCall, Schema, Slots, Tensor, contain, excess_precision, expansion, fail, with_origin,
};
use crate::primitives::Primitive;
use crate::types::{DataType, Error, Result, TensorData, TensorInfo, bail, catch_panic, ensure};

/// Records an op. Its attributes must be complete. After an error there are no outputs.
#[track_caller]
pub fn apply(schema: &'static Schema, attributes: Attributes, inputs: Vec<Option<Tensor>>) -> Vec<Tensor> {
    let call =
        OpCall { schema, attributes: Arc::new(attributes), present: inputs.iter().map(Option::is_some).collect() };
    record(Kind::Op(call), &inputs.into_iter().flatten().collect::<Vec<_>>())
}

/// Records a primitive.
#[track_caller]
pub fn primitive(primitive: Primitive, inputs: &[Tensor]) -> Tensor {
    Slots::from_list(record(Kind::Primitive(primitive), inputs))
}

/// A tensor that always has this value.
#[track_caller]
pub fn constant(data: impl Into<TensorData>) -> Tensor {
    Slots::from_list(record(Kind::Constant(data.into()), &[]))
}

/// A `bool` that is true in training mode, for `cond` or `select`. The branch that isn't taken costs nothing.
#[track_caller]
pub fn training() -> Tensor {
    match recorder::with(|recorder| recorder.settings.training) {
        Ok(Some(is_training)) => is_training.into(),
        _ => Slots::from_list(record(Kind::Mode, &[])),
    }
}

/// The gradient of the sum of `y` with respect to each of `xs`.
#[track_caller]
pub fn gradient(y: Tensor, xs: &[Tensor]) -> Vec<Tensor> {
    let mut gradients = record(Kind::Gradient, &[&[y], xs].concat());
    gradients.resize(xs.len(), Tensor::POISONED);
    gradients
}

/// Records a node, or its expansion if the settings say so. After an error there are no outputs.
#[track_caller]
pub fn record(kind: Kind, inputs: &[Tensor]) -> Vec<Tensor> {
    record_at(Location::caller(), kind, inputs, None)
}

/// As [`record`]. Knowing the outputs' types saves inferring them.
pub(super) fn record_at(
    location: &'static Location<'static>,
    kind: Kind,
    inputs: &[Tensor],
    outputs: Option<Vec<TensorInfo>>,
) -> Vec<Tensor> {
    let op = match &kind {
        Kind::Op(call) => call.schema.function,
        Kind::Gradient => "grad",
        Kind::Control(Control::Call(_)) => "call",
        Kind::Control(Control::Repeat(..)) => "repeat",
        Kind::Control(Control::While(_)) => "while_loop",
        Kind::Control(Control::If(_)) => "cond",
        _ => "",
    };
    recorder::activate_for(inputs.iter().copied());
    let attempt = || {
        let (origin, mut mode, may_widen) = recorder::with(|recorder| {
            (recorder.origin(op, location), recorder.settings.expansion, recorder.settings.excess_precision)
        })?;
        let widens = may_widen && excess_precision::applies(&kind, inputs, &origin);
        if widens && mode == Expansion::None {
            // Its primitives can tell moving halves from computing with them.
            mode = Expansion::WithoutGradient;
        }
        let (given, is_inline) = (inputs, matches!(&kind, Kind::Op(call) if call.schema.inline));
        let (inputs, outputs) = match (outputs, &kind) {
            (Some(outputs), _) => (inputs.iter().map(|input| input.typed(None)).collect(), Some(outputs)),
            // Its expansion is its only shape rule, and gives the scalars their types.
            (None, Kind::Op(call)) if is_inline && call.schema.infer.is_none() => (inputs.to_vec(), None),
            (None, _) => infer_with_scalars(&kind, inputs).map(|(inputs, outputs)| (inputs, Some(outputs)))?,
        };
        match &kind {
            Kind::Op(call) if expands(call.schema, mode) => {
                Ok(contain(|| with_origin(origin, || expand(call, &inputs, outputs))).unwrap_or_default())
            }
            _ if widens => excess_precision::record(kind, given, &outputs.unwrap_or_default(), origin),
            _ => recorder::with(|recorder| recorder.push(kind, &inputs, outputs.unwrap_or_default(), origin))?,
        }
    };
    attempt().map_err(|error| fail_as(op, location, error)).unwrap_or_default()
}

fn expands(schema: &Schema, mode: Expansion) -> bool {
    let has_own_gradient = schema.grad.is_some() || schema.no_grad;
    let is_wanted = mode == Expansion::All || (mode == Expansion::WithoutGradient && !has_own_gradient);
    schema.inline || (is_wanted && schema.expand.is_some())
}

/// Records an op's expansion, which must give `expected` if that is known.
pub(super) fn expand(call: &OpCall, inputs: &[Tensor], expected: Option<Vec<TensorInfo>>) -> Vec<Tensor> {
    let run = || {
        let Some(hook) = call.schema.expand else { bail!("it has neither a shape rule nor an expansion") };
        check_arity(call)?;
        let outputs = hook(&call.attributes, call.spread(inputs.iter().copied()))?;
        let Some(expected) = expected else { return Ok(outputs) };
        let data_type = |index: usize| expected.get(index).map(TensorInfo::data_type);
        let outputs: Vec<_> =
            outputs.iter().enumerate().map(|(index, output)| output.typed(data_type(index))).collect();
        let found: Vec<_> = outputs.iter().map(|output| output.info()).collect();
        ensure!(found == expected, "its expansion gives {found:?}, but its shape rule says {expected:?}");
        Ok(outputs)
    };
    run().unwrap_or_else(|error| vec![fail(error)])
}

/// Finds a type for the host scalars among `inputs` that the shape rule accepts: a tensor's, or else their own.
pub(super) fn infer_with_scalars(kind: &Kind, inputs: &[Tensor]) -> Result<(Vec<Tensor>, Vec<TensorInfo>)> {
    let info = |input: &Tensor| match input.scalar() {
        Some(scalar) => Ok(TensorInfo::new(scalar.default_type(), [])),
        None => recorder::inspect(*input, |graph, id| graph.info(id).clone()),
    };
    let infos = inputs.iter().map(info).collect::<Result<Vec<_>>>()?;
    if inputs.iter().all(|input| input.scalar().is_none()) {
        return Ok((inputs.to_vec(), infer(kind, &infos)?));
    }
    let with_type = |data_type: Option<DataType>| {
        let typed = |(input, info): (&Tensor, &TensorInfo)| match (input.scalar(), data_type) {
            (Some(scalar), Some(data_type)) if info.data_type() != DataType::Bool => {
                Ok(scalar.to_data(data_type)?.info().clone())
            }
            _ => Ok(info.clone()),
        };
        let infos = inputs.iter().zip(&infos).map(typed).collect::<Result<Vec<_>>>()?;
        let outputs = infer(kind, &infos)?;
        Ok((inputs.iter().zip(infos).map(|(input, info)| input.typed(Some(info.data_type()))).collect(), outputs))
    };
    let tensor_types =
        inputs.iter().zip(&infos).filter(|(input, _)| input.scalar().is_none()).map(|(_, info)| info.data_type());
    let mut first_error: Option<Error> = None;
    for data_type in tensor_types.filter(|data_type| data_type.is_number()).map(Some).chain([None, Some(DataType::F32)])
    {
        match with_type(data_type) {
            Err(error) => first_error = first_error.or(Some(error)),
            typed => return typed,
        }
    }
    Err(first_error.expect("a type was tried"))
}

/// The shape rule of any node.
pub(super) fn infer(kind: &Kind, inputs: &[TensorInfo]) -> Result<Vec<TensorInfo>> {
    let outputs = match kind {
        Kind::Op(call) => match (check_arity(call)?, call.schema.infer) {
            ((), Some(rule)) => catch_panic(|| rule(&call.attributes, &call.spread(inputs.iter().cloned())))?,
            ((), None) => expansion(call, inputs).map(|graph| graph.port_infos(&graph.outputs))?,
        },
        Kind::Primitive(primitive) => vec![primitive.infer(inputs)?],
        Kind::Constant(data) => vec![data.info().clone()],
        Kind::Variable(variable) => vec![variable.info.clone()],
        Kind::Assign(variable) => {
            ensure!(
                inputs[0] == variable.info,
                "'{}' is {}, and can't be given {}",
                variable.name,
                variable.info,
                inputs[0]
            );
            Vec::new()
        }
        Kind::Mode => vec![TensorInfo::new(DataType::Bool, [])],
        Kind::Gradient => match inputs.iter().find(|input| !input.data_type().is_float()) {
            Some(input) => bail!("only floats have gradients, not {input}"),
            None => inputs[1..].to_vec(),
        },
        Kind::Control(control) => infer_control(control, inputs)?,
    };
    outputs.iter().try_for_each(TensorInfo::check)?;
    Ok(outputs)
}

fn check_arity(call: &OpCall) -> Result<()> {
    let (least, most, given) = (*call.schema.inputs.start(), *call.schema.inputs.end(), call.present.len());
    let allowed = || match most {
        _ if most == least => least.to_string(),
        usize::MAX => format!("at least {least}"),
        _ => format!("{least} to {most}"),
    };
    ensure!(call.schema.inputs.contains(&given), "takes {} inputs, but was given {given}", allowed());
    match call.present[..least].iter().position(|is_present| !is_present) {
        Some(index) => bail!("input {index} isn't optional"),
        None => Ok(()),
    }
}

fn infer_control(control: &Control, inputs: &[TensorInfo]) -> Result<Vec<TensorInfo>> {
    if matches!(control, Control::While(_) | Control::If(_)) {
        let Some(condition) = inputs.first() else { bail!("there is no condition") };
        let is_condition = condition.data_type() == DataType::Bool && condition.elements() == 1;
        ensure!(is_condition, "the condition must be one bool, not {condition}");
    }
    let arguments = &inputs[usize::from(matches!(control, Control::If(_)))..];
    let outputs = control.graphs()[0].port_infos(&control.graphs()[0].outputs);
    for graph in control.graphs() {
        let (takes, gives) = (graph.port_infos(&graph.inputs), graph.port_infos(&graph.outputs));
        ensure!(takes == arguments, "{} takes {takes:?}, but was given {arguments:?}", graph.graph_string());
        ensure!(gives == outputs, "one branch gives {outputs:?}, and the other {gives:?}");
    }
    let carried = &inputs[..outputs.len().min(inputs.len())];
    let is_loop = matches!(control, Control::Repeat(..) | Control::While(_));
    ensure!(!is_loop || carried == outputs, "a round starts with {carried:?}, but gives {outputs:?}");
    Ok(outputs)
}
