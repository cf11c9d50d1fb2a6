//! Shape inference: the rule of each kind of node, the types of host scalars, and the expansions that stand in for rules.

use smallvec::SmallVec;

use super::recorder::{self, Expansion, Settings};
use super::{fail, input, output, trace, with_origin};
use crate::ir::{Control, Graph, Kind, OpCall, Tensor, Variable};
use crate::types::{DataType, Error, Origin, Result, TensorInfo, bail, catch_panic, ensure};

/// An op's expansion for these inputs, all the way down, as a graph of its own.
pub fn expansion(call: &OpCall, inputs: &[TensorInfo]) -> Result<Graph> {
    let training = recorder::with(|recorder| recorder.settings.training).unwrap_or_default();
    let origin = Origin::here(call.schema.function);
    let graph = trace(Settings { training, expansion: Expansion::All, ..Settings::default() }, || {
        let inputs: Vec<_> =
            inputs.iter().enumerate().map(|(index, info)| input(&index.to_string(), info.clone())).collect();
        with_origin(origin, || expand(call, &inputs, None).into_iter().for_each(|tensor| output("", tensor)));
    });
    // The caller knows where the op is.
    graph.map_err(|error| error.reworded(|error| error.message().to_owned()))
}

/// Records an op's expansion, which must give `expected` if that is known.
pub fn expand(call: &OpCall, inputs: &[Tensor], expected: Option<Vec<TensorInfo>>) -> Vec<Tensor> {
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
    let infos = inputs.iter().map(info).collect::<Result<SmallVec<[_; 4]>>>()?;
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
            let Variable { name, info, .. } = &**variable;
            ensure!(inputs[0] == *info, "'{name}' is {info}, and can't be given {}", inputs[0]);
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
    let arguments = &inputs[control.own_inputs()..];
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
