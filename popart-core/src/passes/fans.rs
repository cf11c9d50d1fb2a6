//! Finding each weight's fan-in and fan-out, from the first product that applies it to data in a graph of primitives.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Control, Graph, Kind, Node, Variable, VariableKind};
use crate::primitives::Primitive;
use crate::types::Dims;

/// The fan-in and fan-out of each variable that needs them, where a use shows them.
pub fn fans(graph: &Graph) -> FxHashMap<Arc<str>, [usize; 2]> {
    let mut survey = Survey::default();
    survey.graph(graph, &vec![Fact { source: Source::Inputs, views: Vec::new() }; graph.inputs.len()]);
    survey.fans
}

/// The most changeable thing that a tensor depends on.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    #[default]
    Constants,
    Weights,
    Noise,
    Inputs,
}

/// A tensor that stands for a weight: a transpose, a part, a masked copy, a sum with an adapter.
#[derive(Clone)]
struct View<'a> {
    weight: &'a Variable,
    /// The length of the weight's own axis that each of the tensor's runs along, even if that has only a part of it.
    lengths: Dims,
}

#[derive(Clone, Default)]
struct Fact<'a> {
    source: Source,
    views: Vec<View<'a>>,
}

#[derive(Default)]
struct Survey<'a> {
    fans: FxHashMap<Arc<str>, [usize; 2]>,
    /// Each subgraph and the weights that it was given, so that calls within calls don't multiply the work.
    seen: FxHashSet<(*const Graph, Vec<(usize, &'a str)>)>,
}

impl<'a> Survey<'a> {
    /// What is known of a graph's outputs, given that of its inputs.
    fn graph(&mut self, graph: &'a Graph, inputs: &[Fact<'a>]) -> Vec<Fact<'a>> {
        let mut facts = vec![Fact::default(); graph.tensor_count()];
        graph.inputs.iter().zip(inputs).for_each(|(port, fact)| facts[port.tensor.index()] = fact.clone());
        for node in &graph.nodes {
            let inputs = Vec::from_iter(node.inputs.iter().map(|input| facts[input.index()].clone()));
            let source = inputs.iter().map(|input| input.source).max().unwrap_or_default();
            let mut outputs = match &node.kind {
                Kind::Variable(variable) => vec![declared(variable)],
                Kind::Primitive(primitive) => {
                    vec![Fact { source, views: self.primitive(graph, node, primitive, &inputs) }]
                }
                Kind::Control(control) => self.control(control, &inputs[control.own_inputs()..]),
                Kind::Op(call) if call.schema.side_effect => vec![Fact { source: Source::Inputs, views: Vec::new() }],
                _ => Vec::new(),
            };
            outputs.resize(node.outputs.len(), Fact { source, views: Vec::new() });
            node.outputs.iter().zip(outputs).for_each(|(output, fact)| facts[output.index()] = fact);
        }
        graph.outputs.iter().map(|port| facts[port.tensor.index()].clone()).collect()
    }

    fn control(&mut self, control: &'a Control, inputs: &[Fact<'a>]) -> Vec<Fact<'a>> {
        let names = |(at, fact): (usize, &Fact<'a>)| Vec::from_iter(fact.views.iter().map(|it| (at, &*it.weight.name)));
        let (weights, mut outputs) = (Vec::from_iter(inputs.iter().enumerate().flat_map(names)), Vec::new());
        for graph in control.graphs() {
            if self.seen.insert((Arc::as_ptr(graph), weights.clone())) {
                outputs = self.graph(graph, inputs);
            }
        }
        outputs
    }

    /// Notes the fans that a primitive shows, and gives the views that its result is.
    fn primitive(&mut self, graph: &Graph, node: &Node, primitive: &Primitive, inputs: &[Fact<'a>]) -> Vec<View<'a>> {
        let (result, mut views) = (graph.info(node.outputs[0]).shape(), Vec::<View<'a>>::new());
        let has_inputs = inputs.iter().any(|input| input.source == Source::Inputs);
        for (position, input) in inputs.iter().enumerate() {
            for &View { weight, ref lengths } in &input.views {
                if self.fans.contains_key(&weight.name) || views.iter().any(|view| view.weight.name == weight.name) {
                    continue;
                }
                let lengths = match (primitive, position) {
                    (Primitive::Transpose(order), _) => order.iter().map(|&axis| lengths[axis]).collect(),
                    (Primitive::Reshape(_), _) => reshaped(lengths, graph.info(node.inputs[0]).shape(), result),
                    (Primitive::Slice(_) | Primitive::DynamicSlice { .. } | Primitive::Pad(_), 0) => lengths.clone(),
                    // A choice of one matrix among several. Rows of a matrix are data.
                    (Primitive::Gather { .. }, 0) if weight.info.rank() > 2 => result.into(),
                    (Primitive::Map(_) | Primitive::Broadcast(_) | Primitive::Concat { .. }, _)
                    | (Primitive::Normalize { .. }, _)
                        if !has_inputs =>
                    {
                        raised(lengths, result.len())
                    }
                    // A product of factors is one more weight.
                    (Primitive::MatMul, _) if inputs[1 - position].source == Source::Weights => {
                        raised(lengths, result.len())
                    }
                    _ => {
                        self.fans.extend(shown(primitive, position, lengths).map(|fans| (weight.name.clone(), fans)));
                        continue;
                    }
                };
                views.push(View { weight, lengths });
            }
        }
        views
    }
}

fn declared(variable: &Variable) -> Fact<'_> {
    let source = match variable.kind {
        VariableKind::Weight | VariableKind::Buffer => Source::Weights,
        VariableKind::Random => Source::Noise,
        _ => Source::Inputs,
    };
    let is_wanted = variable.init.lacks_fans() && variable.info.rank() >= 2;
    Fact {
        source,
        views: Vec::from_iter(
            is_wanted.then(|| View { weight: variable, lengths: variable.unsharded().shape().into() }),
        ),
    }
}

/// The fans of a weight that is this operand of a primitive.
fn shown(primitive: &Primitive, position: usize, lengths: &[usize]) -> Option<[usize; 2]> {
    let taps = || lengths[2..].iter().product::<usize>();
    Some(match (primitive, position, lengths) {
        (Primitive::MatMul, 0, &[.., outputs, inputs]) | (Primitive::Recurrence(_), 1, &[.., outputs, inputs]) => {
            [inputs, outputs]
        }
        (Primitive::MatMul, 1, &[.., inputs, outputs]) => [inputs, outputs],
        (Primitive::Conv { .. }, 1, &[filters, channels, ..]) => [channels * taps(), filters * taps()],
        (Primitive::ConvTranspose { groups, .. }, 1, &[channels, filters, ..]) => {
            [channels / groups * taps(), filters * groups * taps()]
        }
        _ => return None,
    })
}

/// A view's lengths after broadcasting to more axes.
fn raised(lengths: &[usize], rank: usize) -> Dims {
    std::iter::repeat_n(1, rank - lengths.len()).chain(lengths.iter().copied()).collect()
}

/// A view's lengths after a reshape. They keep to their axes if it only adds or removes axes of length 1.
fn reshaped(lengths: &[usize], from: &[usize], to: &[usize]) -> Dims {
    let is_long = |length: &&usize| **length != 1;
    if !from.iter().filter(is_long).eq(to.iter().filter(is_long)) {
        return to.into();
    }
    let mut kept = lengths.iter().zip(from).filter(|(_, length)| is_long(length)).map(|(own, _)| *own);
    to.iter().map(|&length| if length == 1 { 1 } else { kept.next().unwrap_or(length) }).collect()
}
