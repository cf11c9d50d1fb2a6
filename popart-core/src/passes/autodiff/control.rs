//! Gradients through subgraphs. The backward pass runs a body again from its inputs, so no body keeps its activations.

use super::{add, backpropagate, distinct, filled, or_zeros};
use crate::ir::{Control, Graph, Kind, Tensor};
use crate::primitives::{Function, Primitive};
use crate::trace::{self, Subgraph, cond, primitive, repeat};
use crate::types::{DataType, Dims, Error, Result, bail, ensure};

/// The gradients of a control node's inputs, given those of its outputs.
pub(super) fn gradient(
    control: &Control,
    inputs: &[Tensor],
    given: &[Option<Tensor>],
    wanted: &[bool],
) -> Result<Vec<Option<Tensor>>> {
    for graph in control.graphs() {
        ensure!(graph.can_be_recursively_autodiffed(), "{} is marked as unsafe to differentiate", graph.graph_string());
    }
    Ok(match control {
        Control::Call(graph) => {
            let infos: Vec<_> = inputs.iter().map(|input| input.info()).collect();
            let backward = Subgraph::new(&format!("{}_grad", graph.id()), &infos, |inputs| {
                pull_back(graph, inputs, given, wanted)
            });
            spread(backward.call(inputs), wanted)
        }
        Control::If(branches) => {
            let branch = |index: usize| move || pull_back(&branches[index], &inputs[1..], given, &wanted[1..]);
            spread(cond(inputs[0], branch(0), branch(1)), wanted)
        }
        Control::Repeat(0, _) => given.to_vec(),
        Control::Repeat(count, body) => through_rounds(*count, body, inputs, given, wanted),
        Control::While(_) => {
            bail!("no gradient flows through it, since its rounds aren't counted; use `repeat` with `cond`")
        }
    })
}

/// Records a body again, and gives the gradients of its wanted inputs.
fn pull_back(body: &Graph, inputs: &[Tensor], given: &[Option<Tensor>], wanted: &[bool]) -> Vec<Tensor> {
    let inputs: Vec<_> = inputs.iter().copied().map(distinct).collect();
    let outputs = run_again(body, &inputs);
    let seeds: Vec<_> =
        outputs.into_iter().zip(given).filter_map(|(output, gradient)| Some((output, (*gradient)?))).collect();
    let sources = select(&inputs, wanted);
    backpropagate(&seeds, &sources)
        .into_iter()
        .zip(sources)
        .map(|(gradient, source)| or_zeros(gradient, source))
        .collect()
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

/// Runs the loop again, keeping what each round starts with, and then pulls the gradients back round by round.
fn through_rounds(
    count: usize,
    body: &Graph,
    inputs: &[Tensor],
    given: &[Option<Tensor>],
    wanted: &[bool],
) -> Vec<Option<Tensor>> {
    let (first, fixed) = inputs.split_at(body.outputs.len());
    let position = |round: usize| Tensor::from(round).typed(Some(DataType::I64));
    let with_rounds = |rounds: usize, tensor: Tensor| [&[rounds], &tensor.dims()[..]].concat();
    let empty = first.iter().map(|&it| filled(0.0, &it.info().with_shape(with_rounds(count, it))));
    let (_, kept) =
        repeat(count, (position(0), first.iter().copied().chain(empty).collect::<Vec<_>>()), |(round, state)| {
            let (carried, histories) = state.split_at(first.len());
            let keep = |(&history, &value): (&Tensor, &Tensor)| {
                let row = primitive(Primitive::Reshape(Dims::from_vec(with_rounds(1, value))), &[value]);
                primitive(Primitive::DynamicUpdate { axis: 0 }, &[history, row, round])
            };
            let histories: Vec<_> = histories.iter().zip(carried).map(keep).collect();
            (add(round, 1.into()), [run_again(body, &[carried, fixed].concat()), histories].concat())
        });

    // A carried float may pass a gradient on to another, even if its own first value needs none.
    let is_float = first.iter().map(|tensor| tensor.data_type().is_float());
    let tracked: Vec<_> = is_float.chain(wanted[first.len()..].iter().copied()).collect();
    let last: Vec<_> =
        inputs.iter().enumerate().map(|(at, &input)| or_zeros(given.get(at).copied().flatten(), input)).collect();
    let (_, gradients) = repeat(count, (position(count - 1), select(&last, &tracked)), |(round, gradients)| {
        let recall = |(&history, value): (&Tensor, &Tensor)| {
            let row = primitive(Primitive::DynamicSlice { axis: 0, size: 1 }, &[history, round]);
            primitive(Primitive::Reshape(value.dims()), &[row])
        };
        let arguments: Vec<_> =
            kept[first.len()..].iter().zip(first).map(recall).chain(fixed.iter().copied()).collect();
        let gradients = spread(gradients, &tracked);
        let mut earlier = spread(pull_back(body, &arguments, &gradients[..first.len()], &tracked), &tracked);
        for (sum, so_far) in earlier.iter_mut().zip(&gradients).skip(first.len()) {
            *sum = sum.zip(*so_far).map(|(part, so_far)| add(so_far, part));
        }
        (primitive(Primitive::Map(Function::Sub), &[round, 1.into()]), earlier.into_iter().flatten().collect())
    });
    spread(gradients, &tracked)
}

fn select(tensors: &[Tensor], chosen: &[bool]) -> Vec<Tensor> {
    tensors.iter().zip(chosen).filter(|(_, is_chosen)| **is_chosen).map(|(tensor, _)| *tensor).collect()
}

/// Undoes [`select`].
fn spread(tensors: Vec<Tensor>, chosen: &[bool]) -> Vec<Option<Tensor>> {
    let mut tensors = tensors.into_iter();
    chosen.iter().map(|&is_chosen| if is_chosen { tensors.next() } else { None }).collect()
}
