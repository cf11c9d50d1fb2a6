//! A traced graph as a pure function, and the two programs that a check runs.

use std::slice::from_ref;
use std::sync::Arc;

use crate::devices::{Device, DeviceOptions};
use crate::ir::{self, Graph, Kind, VariableKind};
use crate::ops::basis::converted;
use crate::passes::{differentiate, expand};
use crate::primitives::{self, Primitive};
use crate::session::InferenceSession;
use crate::trace::{self, Expansion, LayerKernels, Model, Settings, Values};
use crate::types::{DataType, Result, TensorData, ensure, near_miss};

const CAST: Primitive = Primitive::Map(primitives::Function::Cast(DataType::F64));

/// A graph whose variables have become inputs and are never assigned, so that every run draws the same random numbers.
/// It gives only its float outputs.
pub struct Function {
    graph: Graph,
    /// A value for each input.
    pub arguments: Vec<Argument>,
}

pub struct Argument {
    pub name: Arc<str>,
    pub value: TensorData,
    /// Whether it is a float input or weight.
    pub is_checked: bool,
}

impl Function {
    pub fn new(traced: &Graph, values: &Values) -> Result<Self> {
        let argument = |name: &Arc<str>, value: TensorData, has_gradient: bool| Argument {
            name: name.clone(),
            is_checked: has_gradient && value.data_type().is_float(),
            value,
        };
        let mut arguments: Vec<_> =
            traced.inputs.iter().map(|it| argument(&it.name, values.inputs[&it.name].clone(), true)).collect();
        let names = traced.variable_names();
        for name in values.variables.keys() {
            ensure!(names.contains(&&**name), "the model has no weight '{name}'{}", near_miss(name, &names));
        }
        for (variable, _) in traced.variables() {
            let ir::Variable { name, info, kind, .. } = &**variable;
            let value =
                values.variables.get(name).map_or_else(|| variable.initial_value(values.seed), |it| it.get())?;
            ensure!(value.info() == info, "'{name}' must be {info}, but is {}", value.info());
            arguments.push(argument(name, value, *kind == VariableKind::Weight));
        }
        let graph = trace::trace(Settings::default(), || {
            let mut inputs = declare(&arguments);
            let mut variables = inputs.split_off(traced.inputs.len()).into_iter();
            let outputs = trace::replay(traced, &inputs, &mut |node, _| match node.kind {
                Kind::Variable(_) => Some(variables.next().into_iter().collect()),
                Kind::Assign(_) => Some(Vec::new()),
                _ => None,
            });
            let floats = outputs.into_iter().filter(|output| output.data_type().is_float());
            floats.for_each(|output| trace::output("", output));
        })?;
        let has_both = !graph.outputs.is_empty() && arguments.iter().any(|argument| argument.is_checked);
        ensure!(has_both, "there is no gradient to check: that takes a float input or weight, and a float output");
        Ok(Self { graph, arguments })
    }

    /// How many elements each output has.
    pub fn output_sizes(&self) -> Vec<usize> {
        self.graph.port_infos(&self.graph.outputs).iter().map(|info| info.elements()).collect()
    }

    /// The gradient of each checked argument, given that of each output.
    pub fn gradients(&self, seeds: &[Vec<f64>], device: &Device) -> Result<Vec<TensorData>> {
        let graph = trace::trace(Settings::default(), || {
            let inputs = declare(&self.arguments);
            let outputs = trace::replay(&self.graph, &inputs, &mut |_, _| None);
            let term = |(output, seed): (ir::Tensor, &Vec<f64>)| {
                let seed = crate::ops::basis::constant_from_fn(output.info(), |index| seed[index]);
                converted(crate::ops::sum(output * seed), DataType::F32)
            };
            // The gradient of the outputs' dot product with the seeds is the vector–Jacobian product.
            let objective =
                outputs.into_iter().zip(seeds).map(term).fold(0.0.into(), |sum: ir::Tensor, term| sum + term);
            let checked = inputs.iter().zip(&self.arguments).filter(|(_, argument)| argument.is_checked);
            let gradients = trace::gradient(objective, &Vec::from_iter(checked.map(|(input, _)| *input)));
            gradients.into_iter().for_each(|gradient| trace::output("", gradient));
        })?;
        let arguments: Vec<_> = self.arguments.iter().map(|argument| &argument.value).collect();
        let expansion = Expansion::Preferring(device.backend(DeviceOptions::default())?.capabilities().ways);
        InferenceSession::new(Model::of(in_training(graph, expansion)?), device)?.call(arguments)
    }

    /// The narrowest float that it uses.
    pub fn precision(&self) -> DataType {
        let graphs = || self.graph.subgraphs().into_iter().map(|graph| &**graph).chain([&self.graph]);
        let uses =
            |data_type: &DataType| graphs().flat_map(Graph::all_infos).any(|info| info.data_type() == *data_type);
        [DataType::BF16, DataType::F16, DataType::F32].into_iter().find(uses).unwrap_or(DataType::F64)
    }

    /// A session that computes it with every float as `f64` if it can, the arguments as that takes them, and the
    /// narrowest float that it uses.
    pub fn precise_session(&self, device: &Device) -> Result<(InferenceSession, Vec<TensorData>, DataType)> {
        let graph = in_training(self.graph.clone(), Expansion::All)?;
        let arguments: Vec<_> = self.arguments.iter().map(|argument| argument.value.clone()).collect();
        let wide = || -> Result<_> {
            let graph = widened(&graph)?;
            trace::verify(&graph)?;
            let widen =
                |it: &TensorData| if it.data_type().is_float() { CAST.evaluate(from_ref(it)) } else { Ok(it.clone()) };
            let (mut session, arguments) = (
                InferenceSession::new(Model::of(graph), device)?,
                arguments.iter().map(widen).collect::<Result<Vec<_>>>()?,
            );
            // An op's `Compute` may refuse a type that its signature allows.
            session.call::<Vec<TensorData>>(&arguments[..])?;
            Ok((session, arguments, DataType::F64))
        };
        wide().or_else(|_| Ok((InferenceSession::new(Model::of(graph), device)?, arguments, self.precision())))
    }
}

/// Inputs are named by position, since a weight may have an input's name.
fn declare(arguments: &[Argument]) -> Vec<ir::Tensor> {
    let input = |(index, argument): (usize, &Argument)| trace::input(&index.to_string(), argument.value.info().clone());
    arguments.iter().enumerate().map(input).collect()
}

/// Differentiates and expands in training mode, which a session for inference wouldn't.
fn in_training(graph: Graph, expansion: Expansion) -> Result<Graph> {
    expand(&differentiate(graph, true)?, true, expansion, LayerKernels::default())
}

/// The graph with `f64` for every float. It fails the verifier if an op or a bit cast needs the type that it had.
fn widened(graph: &Graph) -> Result<Graph> {
    let mut wide = graph.clone();
    for info in wide.all_infos_mut().filter(|info| info.data_type().is_float()) {
        *info = info.with_data_type(DataType::F64);
    }
    for node in &mut wide.nodes {
        node.kind = match &node.kind {
            Kind::Constant(data) if data.data_type().is_float() => Kind::Constant(CAST.evaluate(from_ref(data))?),
            Kind::Primitive(Primitive::Map(primitives::Function::Cast(to))) if to.is_float() => Kind::Primitive(CAST),
            Kind::Control(control) => {
                let mut graphs = control.graphs().iter().map(|graph| widened(graph)).collect::<Result<Vec<_>>>()?;
                Kind::Control(control.map(|_| Arc::new(graphs.remove(0))))
            }
            _ => continue,
        };
    }
    Ok(wide)
}
