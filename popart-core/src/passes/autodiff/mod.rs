//! Reverse-mode differentiation.
//!
//! The graph is replayed with every op expanded that says nothing of its own gradient. At each `grad`, the nodes so far
//! are walked backwards, and their rules record ordinary ops, which a later `grad` can go through in turn.

mod control;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Kind, Node, OpCall, Tensor};
use crate::ops::basis::converted;
use crate::ops::gradients::primitive_gradient;
use crate::primitives::{Function, Primitive, Reduction, broadcast_shapes};
use crate::trace::{self, Expansion, Settings, or_fail, primitive};
use crate::types::{DataType, Dims, Marks, Origin, Result, TensorInfo, bail, ensure};

/// Replaces each `grad` by the ops that compute it.
pub fn differentiate(graph: Graph, training: bool) -> Result<Graph> {
    let graphs = || graph.subgraphs().into_iter().map(|subgraph| &**subgraph).chain([&graph]);
    let is_gradient = |node: &&Node| matches!(node.kind, Kind::Gradient);
    let sources = |graph: &Graph| -> Vec<*const Node> {
        let tensors = graph.nodes.iter().filter(is_gradient).flat_map(|node| &node.inputs[1..]);
        tensors.filter_map(|&tensor| graph.producer(tensor)).map(std::ptr::from_ref).collect()
    };
    if !graphs().any(|graph| graph.nodes.iter().any(|node| is_gradient(&node))) {
        return Ok(graph);
    }
    let sources: FxHashSet<_> = graphs().flat_map(sources).collect();
    let settings = Settings { training: Some(training), expansion: Expansion::WithoutGradient, ..Settings::default() };
    trace::rebuild(&graph, settings, &mut |node, inputs| match &node.kind {
        Kind::Gradient => {
            let gradients = backpropagate(&[(inputs[0], filled(1.0, &inputs[0].info()))], &inputs[1..]);
            Some(gradients.into_iter().zip(&inputs[1..]).map(|(gradient, x)| or_zeros(gradient, *x)).collect())
        }
        // An expansion may hand back its input, and a gradient with respect to the two isn't the same.
        Kind::Op(_) if sources.contains(&std::ptr::from_ref(node)) => {
            Some(trace::record(node.kind.clone(), inputs).into_iter().map(distinct).collect())
        }
        _ => None,
    })
}

/// The gradient of each of `sources`, given that of some later tensors, or `None` where no path leads to it.
///
/// The graph must have been recorded with [`Expansion::WithoutGradient`].
pub fn backpropagate(seeds: &[(Tensor, Tensor)], sources: &[Tensor]) -> Vec<Option<Tensor>> {
    let sinks: Vec<_> = seeds.iter().map(|(tensor, _)| *tensor).collect();
    let asked = sources;
    let sources: Vec<_> =
        asked.iter().map(|&source| trace::local(trace::unrounded(source).unwrap_or(source))).collect();
    let nodes =
        or_fail(trace::recorded_between(&sources, &sinks, |info| info.data_type().is_float())).unwrap_or_default();
    let on_path = nodes.iter().flat_map(|(_, _, outputs)| outputs).chain(&sources);
    let mut gradients = Gradients(on_path.filter(|it| it.data_type().is_float()).map(|it| (it.key(), None)).collect());
    seeds.iter().for_each(|&(tensor, gradient)| gradients.add(trace::local(tensor), gradient));
    for (node, inputs, outputs) in nodes.iter().rev() {
        let given: Vec<_> = outputs.iter().map(|&output| gradients.of(output)).collect();
        if given.iter().all(Option::is_none) {
            continue;
        }
        let marks = Marks { backward: true, recompute: None, precision: None, ..node.origin.marks };
        trace::with_origin(Origin { marks, ..node.origin.clone() }, || {
            let wanted: Vec<_> = inputs.iter().map(|input| gradients.0.contains_key(&input.key())).collect();
            let results = or_fail(rule(node, inputs, outputs, &given, &wanted)).unwrap_or_default();
            for ((&input, result), _) in inputs.iter().zip(results).zip(wanted).filter(|(_, is_wanted)| *is_wanted) {
                let is_zero = |result: &Tensor| result.scalar().is_some_and(|scalar| scalar.to_f64() == 0.0);
                let fitted =
                    result.filter(|result| !is_zero(result)).and_then(|result| or_fail(fit(result, &input.info())));
                fitted.into_iter().for_each(|gradient| gradients.add(input, gradient));
            }
        });
    }
    sources
        .iter()
        .zip(asked)
        .map(|(&source, asked)| Some(converted(gradients.of(source)?, asked.data_type())))
        .collect()
}

/// The sum so far for each tensor that lies on a path from a source.
struct Gradients(FxHashMap<Option<u64>, Option<Tensor>>);

impl Gradients {
    fn of(&self, tensor: Tensor) -> Option<Tensor> {
        *self.0.get(&tensor.key())?
    }

    fn add(&mut self, tensor: Tensor, part: Tensor) {
        if let Some(sum) = self.0.get_mut(&tensor.key()) {
            *sum = Some(sum.map_or(part, |sum| add(sum, part)));
        }
    }
}

/// The gradients of a node's inputs. Those that aren't `wanted` needn't be there.
fn rule(
    node: &Node,
    inputs: &[Tensor],
    outputs: &[Tensor],
    given: &[Option<Tensor>],
    wanted: &[bool],
) -> Result<Vec<Option<Tensor>>> {
    let complete =
        || given.iter().zip(outputs).map(|(&gradient, &output)| or_zeros(gradient, output)).collect::<Vec<_>>();
    match &node.kind {
        Kind::Primitive(primitive) => Ok(primitive_gradient(primitive, inputs, outputs[0], complete()[0])),
        Kind::Control(control) => control::gradient(control, inputs, given, wanted),
        Kind::Op(call) if !call.schema.no_grad => op_rule(call, inputs, outputs, complete()),
        _ => Ok(Vec::new()),
    }
}

fn op_rule(call: &OpCall, inputs: &[Tensor], outputs: &[Tensor], given: Vec<Tensor>) -> Result<Vec<Option<Tensor>>> {
    let Some(hook) = call.schema.grad else {
        let name = call.schema.name;
        bail!("a gradient must flow through {name}, which has none: implement `Grad` for it, or declare it `no_grad`");
    };
    let results = hook(&call.attributes, call.spread(inputs.iter().copied()), outputs.to_vec(), given)?;
    let (given, needed) = (results.len(), call.present.len());
    ensure!(given >= needed, "its gradient rule gives {given} tensors for {needed} inputs");
    Ok(results
        .into_iter()
        .zip(&call.present)
        .filter(|(_, is_present)| **is_present)
        .map(|(result, _)| result)
        .collect())
}

/// Broadcasts a gradient, and sums over the axes along which its input was broadcast.
fn fit(gradient: Tensor, input: &TensorInfo) -> Result<Tensor> {
    let mut gradient = gradient.typed(Some(input.data_type()));
    let given = gradient.info();
    let both = broadcast_shapes([given.shape(), input.shape()]).filter(|_| given.data_type() == input.data_type());
    let Some(both) = both else { bail!("its gradient rule gives {given} for an input of {input}") };
    if *both != *given.shape() {
        gradient = primitive(Primitive::Broadcast(both.clone()), &[gradient]);
    }
    let length = |axis: usize| (axis + input.rank()).checked_sub(both.len()).map_or(1, |axis| input.shape()[axis]);
    let axes: Dims = (0..both.len()).filter(|&axis| both[axis] != length(axis)).collect();
    if !axes.is_empty() {
        gradient = primitive(Primitive::Reduce { reduction: Reduction::Sum, axes }, &[gradient]);
    }
    Ok(if both.len() == input.rank() {
        gradient
    } else {
        primitive(Primitive::Reshape(input.shape().into()), &[gradient])
    })
}

fn add(a: Tensor, b: Tensor) -> Tensor {
    primitive(Primitive::Map(Function::Add), &[a, b])
}

fn filled(value: f64, info: &TensorInfo) -> Tensor {
    let scalar = if info.data_type() == DataType::Bool { (value != 0.0).into() } else { Tensor::from(value) };
    primitive(Primitive::Broadcast(info.shape().into()), &[scalar.typed(Some(info.data_type()))])
}

fn or_zeros(gradient: Option<Tensor>, of: Tensor) -> Tensor {
    gradient.unwrap_or_else(|| filled(0.0, &of.info()))
}

/// The same value as another tensor, whose gradient is counted by itself.
fn distinct(tensor: Tensor) -> Tensor {
    primitive(Primitive::Reshape(tensor.dims()), &[tensor])
}
