//! Reverse-mode automatic differentiation.
//!
//! The graph is replayed with every op expanded that has neither a gradient rule nor a kernel of its own. At each `grad`,
//! the nodes so far are walked backwards, and their rules record ordinary ops, which a later `grad` can go through in turn.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Control, Graph, Kind, Node, OpCall, Tensor, Way};
use crate::ops::basis::{converted, filled};
use crate::ops::gradients::{gradient_info, has_gradient, primitive_gradient};
use crate::primitives::{Function, Primitive, Reduction, broadcast_shapes};
use crate::trace::{self, Expansion, Settings, or_fail, primitive};
use crate::types::{DataType, Dims, Error, Marks, Origin, Result, TensorInfo, bail, ensure};

/// Replaces each `grad` by the ops that compute it.
pub fn differentiate(graph: Graph, training: bool) -> Result<Graph> {
    let graphs = graph.subgraphs().into_iter().map(|subgraph| &**subgraph).chain([&graph]);
    // The nodes whose results a `grad` is taken with respect to.
    let (mut sources, mut has_grad) = (FxHashSet::default(), false);
    for graph in graphs {
        for node in graph.nodes.iter().filter(|node| matches!(node.kind, Kind::Gradient)) {
            has_grad = true;
            sources.extend(node.inputs[1..].iter().filter_map(|&it| graph.producer(it)).map(std::ptr::from_ref));
        }
    }
    if !has_grad {
        return Ok(graph);
    }
    let settings = Settings { training: Some(training), expansion: Expansion::WithoutGradient, ..Settings::default() };
    trace::rebuild(&graph, settings, &mut |node, inputs| match &node.kind {
        Kind::Gradient => {
            let gradients = backpropagate(&[(inputs[0], filled(&inputs[0].info(), 1.0))], &inputs[1..]);
            Some(or_zeros(&gradients, &inputs[1..]))
        }
        // An expansion may return its input unchanged, but the two must have separate gradients.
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
        or_fail(trace::recorded_between(&sources, &sinks, |info| has_gradient(info.data_type()))).unwrap_or_default();
    let on_path = nodes.iter().flat_map(|(_, _, outputs)| outputs).chain(&sources);
    let mut gradients =
        Gradients(on_path.filter(|it| has_gradient(it.data_type())).map(|it| (it.key(), None)).collect());
    seeds.iter().for_each(|&(tensor, gradient)| gradients.add(trace::local(tensor), gradient));
    for (node, inputs, outputs) in nodes.iter().rev() {
        let given: Vec<_> = outputs.iter().map(|&output| gradients.of(output)).collect();
        if given.iter().all(Option::is_none) {
            continue;
        }
        let marks = Marks { backward: true, recompute: None, precision: None, ..node.origin.marks };
        trace::with_origin(Origin { marks, ..node.origin.clone() }, || {
            let wanted: Vec<_> = inputs.iter().map(|input| gradients.0.contains_key(&input.key())).collect();
            let context = RuleContext { inputs, given: &given, wanted: &wanted };
            let results = or_fail(rule(node, outputs, context)).unwrap_or_default();
            for ((&input, result), _) in inputs.iter().zip(results).zip(wanted).filter(|(_, is_wanted)| *is_wanted) {
                let is_zero = |result: &Tensor| result.scalar().is_some_and(|scalar| scalar.to_f64() == 0.0);
                let fitted = result
                    .filter(|result| !is_zero(result))
                    .and_then(|result| or_fail(fit(result, &gradient_info(input))));
                fitted.into_iter().for_each(|gradient| gradients.add(input, gradient));
            }
        });
    }
    let in_type_asked =
        |(&source, asked): (_, &Tensor)| Some(converted(gradients.of(source)?, gradient_info(*asked).data_type()));
    sources.iter().zip(asked).map(in_type_asked).collect()
}

/// What a gradient rule is given.
#[derive(Clone, Copy)]
struct RuleContext<'a> {
    inputs: &'a [Tensor],
    /// The gradient of each output, if it has one.
    given: &'a [Option<Tensor>],
    /// Whether each input needs a gradient.
    wanted: &'a [bool],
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
fn rule(node: &Node, outputs: &[Tensor], context: RuleContext<'_>) -> Result<Vec<Option<Tensor>>> {
    let RuleContext { inputs, given, .. } = context;
    match &node.kind {
        Kind::Primitive(it) => Ok(primitive_gradient(it, inputs, outputs[0], or_zeros(given, outputs)[0])),
        Kind::Control(control) => control_rule(control, context),
        Kind::Op(call) if call.schema.no_grad => Ok(Vec::new()),
        Kind::Op(call) if call.schema.grad.is_none() && call.schema.has(Way::Expand) => {
            ensure!(
                !call.schema.side_effect,
                "it has a side effect, so its expansion can't run again: implement `Grad`"
            );
            let expected = outputs.iter().map(|output| output.info()).collect();
            Ok(spread(pull_back(|inputs| trace::expand(call, inputs, Some(expected)), context), context.wanted))
        }
        Kind::Op(call) => op_rule(call, inputs, outputs, or_zeros(given, outputs)),
        _ => Ok(Vec::new()),
    }
}

fn op_rule(call: &OpCall, inputs: &[Tensor], outputs: &[Tensor], given: Vec<Tensor>) -> Result<Vec<Option<Tensor>>> {
    let Some(hook) = call.schema.grad else {
        let name = call.schema.name;
        bail!(
            "a gradient must flow through {name}, which has none: implement `Grad` or `Expand` for it, or declare it `no_grad`"
        );
    };
    let results = hook(&call.attributes, call.spread(inputs.iter().copied()), outputs.to_vec(), given)?;
    let (given, needed) = (results.len(), call.present.len());
    ensure!(given >= needed, "its gradient rule gives {given} tensors for {needed} inputs");
    Ok(select(&results, &call.present))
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
    if both.len() != input.rank() {
        gradient = primitive(Primitive::Reshape(input.shape().into()), &[gradient]);
    }
    Ok(gradient)
}

/// The gradients of a control node's inputs, given those of its outputs. The backward pass runs a body again from its
/// inputs, so no body keeps its activations.
fn control_rule(control: &Control, context: RuleContext<'_>) -> Result<Vec<Option<Tensor>>> {
    let RuleContext { inputs, given, wanted } = context;
    for graph in control.graphs() {
        ensure!(graph.can_be_recursively_autodiffed(), "{} is marked as unsafe to differentiate", graph.graph_string());
    }
    Ok(match control {
        Control::Call(graph) => {
            let infos: Vec<_> = inputs.iter().map(|input| input.info()).collect();
            let backward = trace::Subgraph::new(&format!("{}_grad", graph.id()), &infos, |inputs| {
                pull_back(|inputs| run_again(graph, inputs), RuleContext { inputs, ..context })
            });
            spread(backward.call(inputs), wanted)
        }
        Control::If(branches) => {
            let context = RuleContext { inputs: &inputs[1..], given, wanted: &wanted[1..] };
            let branch = |index: usize| move || pull_back(|inputs| run_again(&branches[index], inputs), context);
            spread(trace::cond(inputs[0], branch(0), branch(1)), wanted)
        }
        Control::Repeat(0, _) => given.to_vec(),
        Control::Repeat(count, body) => through_rounds(*count, body, context),
        Control::While(_) => {
            bail!("no gradient flows through it, since its rounds aren't counted; use `repeat` with `cond`")
        }
    })
}

/// Records a body again, and gives the gradients of its wanted inputs.
fn pull_back(body: impl FnOnce(&[Tensor]) -> Vec<Tensor>, context: RuleContext<'_>) -> Vec<Tensor> {
    let RuleContext { inputs, given, wanted } = context;
    let inputs: Vec<_> = inputs.iter().copied().map(distinct).collect();
    let outputs = body(&inputs);
    let seeds: Vec<_> =
        outputs.into_iter().zip(given).filter_map(|(output, gradient)| Some((output, (*gradient)?))).collect();
    let sources = select(&inputs, wanted);
    or_zeros(&backpropagate(&seeds, &sources), &sources)
}

/// Side effects happened in the forward pass. One that has a result can't be left out, and is an error.
fn run_again(body: &Graph, inputs: &[Tensor]) -> Vec<Tensor> {
    trace::replay(body, inputs, &mut |node, _| match &node.kind {
        Kind::Op(call) if call.schema.side_effect && node.outputs.is_empty() => Some(Vec::new()),
        Kind::Op(call) if call.schema.side_effect => {
            Some(vec![trace::fail(Error::new("it has a side effect, so no gradient can flow through its subgraph"))])
        }
        _ => None,
    })
}

/// Backpropagation through time: runs the loop again, keeping what each round starts with, and then pulls the
/// gradients back round by round.
fn through_rounds(count: usize, body: &Graph, context: RuleContext<'_>) -> Vec<Option<Tensor>> {
    let RuleContext { inputs, given, wanted } = context;
    let (first, fixed) = inputs.split_at(body.outputs.len());
    let position = |round: usize| Tensor::from(round).typed(Some(DataType::I64));
    let with_rounds = |rounds: usize, tensor: Tensor| [&[rounds], &tensor.dims()[..]].concat();
    let empty = first.iter().map(|&it| filled(&it.info().with_shape(with_rounds(count, it)), 0.0));
    let (_, kept) = trace::repeat(
        count,
        (position(0), first.iter().copied().chain(empty).collect::<Vec<_>>()),
        |(round, state)| {
            let (carried, histories) = state.split_at(first.len());
            let keep = |(&history, &value): (&Tensor, &Tensor)| {
                let row = primitive(Primitive::Reshape(Dims::from_vec(with_rounds(1, value))), &[value]);
                primitive(Primitive::DynamicUpdate { axis: 0 }, &[history, row, round])
            };
            let histories: Vec<_> = histories.iter().zip(carried).map(keep).collect();
            (add(round, 1.into()), [run_again(body, &[carried, fixed].concat()), histories].concat())
        },
    );

    // A carried float may pass a gradient on to another, even if its own first value needs none.
    let passes_on = first.iter().map(|tensor| has_gradient(tensor.data_type()));
    let tracked: Vec<_> = passes_on.chain(wanted[first.len()..].iter().copied()).collect();
    let last = or_zeros(given, inputs);
    let (_, gradients) = trace::repeat(count, (position(count - 1), select(&last, &tracked)), |(round, gradients)| {
        let recall = |(&history, value): (&Tensor, &Tensor)| {
            let row = primitive(Primitive::DynamicSlice { axis: 0, size: 1 }, &[history, round]);
            primitive(Primitive::Reshape(value.dims()), &[row])
        };
        let arguments: Vec<_> =
            kept[first.len()..].iter().zip(first).map(recall).chain(fixed.iter().copied()).collect();
        let gradients = spread(gradients, &tracked);
        let context = RuleContext { inputs: &arguments, given: &gradients[..first.len()], wanted: &tracked };
        let mut earlier = spread(pull_back(|inputs| run_again(body, inputs), context), &tracked);
        // A carried value's gradient is replaced in each round, but a loop invariant's accumulates.
        for (sum, so_far) in earlier.iter_mut().zip(&gradients).skip(first.len()) {
            *sum = sum.zip(*so_far).map(|(part, so_far)| add(so_far, part));
        }
        (primitive(Primitive::Map(Function::Sub), &[round, 1.into()]), earlier.into_iter().flatten().collect())
    });
    spread(gradients, &tracked)
}

fn select<T: Copy>(items: &[T], chosen: &[bool]) -> Vec<T> {
    items.iter().zip(chosen).filter(|(_, is_chosen)| **is_chosen).map(|(item, _)| *item).collect()
}

/// Undoes [`select`].
fn spread(tensors: Vec<Tensor>, chosen: &[bool]) -> Vec<Option<Tensor>> {
    let mut tensors = tensors.into_iter();
    chosen.iter().map(|&is_chosen| if is_chosen { tensors.next() } else { None }).collect()
}

fn add(a: Tensor, b: Tensor) -> Tensor {
    primitive(Primitive::Map(Function::Add), &[a, b])
}

/// A gradient for each of `tensors`, with zeros for those that have none.
fn or_zeros(gradients: &[Option<Tensor>], tensors: &[Tensor]) -> Vec<Tensor> {
    let given = |index| gradients.get(index).copied().flatten();
    tensors
        .iter()
        .enumerate()
        .map(|(index, it)| given(index).unwrap_or_else(|| filled(&gradient_info(*it), 0.0)))
        .collect()
}

/// An identity op, which gives the same value a gradient of its own.
fn distinct(tensor: Tensor) -> Tensor {
    primitive(Primitive::Reshape(tensor.dims()), &[tensor])
}
