//! Outlining: repeated sequences of primitives become one subgraph that is called, whose code a tile holds once.
//!
//! Repeats are found by seed and extend. Equal matrix products and convolutions are the seeds, and all occurrences of
//! one are extended to the left and the right for as long as they agree. The repeats that save most are then taken
//! greedily.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::{Control, Graph, Kind, Node, Port, TensorId};
use crate::primitives::Primitive;
use crate::types::{Origin, TensorData};

/// Fewer primitives than this don't repay the copies of a call.
const MIN_NODES: usize = 4;
/// About what one primitive's code takes over all tiles, to weigh against the buffers for a call's arguments.
const CODE_BYTES: usize = 128 << 10;
/// How often the search is repeated on what is left.
const ROUNDS: usize = 3;

/// Outlines a main graph of primitives.
pub fn outline(mut graph: Graph) -> Graph {
    let sequence = Sequence::of(&graph);
    let (mut tokens, mut calls) = (sequence.tokens(), Vec::new());
    for _ in 0..ROUNDS {
        for ranges in sequence.repeats(&tokens) {
            // Equal tokens aren't enough: occurrences share a body only if their nodes are wired alike.
            #[expect(clippy::mutable_key_type, reason = "a constant's version takes no part in its hash")]
            let mut alike = FxHashMap::<_, Vec<_>>::default();
            for range in ranges.into_iter().filter(|range| tokens[range.clone()].iter().all(Option::is_some)) {
                let (wiring, arguments) = sequence.wiring(range.clone());
                alike.entry(wiring).or_default().push((range, arguments));
            }
            alike.retain(|_, occurrences| sequence.is_worthwhile(occurrences));
            for (wiring, occurrences) in alike {
                occurrences.iter().for_each(|(range, _)| tokens[range.clone()].fill(None));
                calls.extend(sequence.calls(&format!("outlined_{}", calls.len()), &wiring, occurrences));
            }
        }
    }
    log::debug!(target: "popart::transform", "outlining made {} calls", calls.len());
    let mut nodes: Vec<_> = graph.nodes.iter().cloned().map(Some).collect();
    for (range, call) in calls {
        sequence.positions[range.clone()].iter().for_each(|&position| nodes[position] = None);
        // The call takes the last position, where the constants and variables in between are defined already.
        nodes[sequence.positions[range.end - 1]] = Some(call);
    }
    graph.edit_nodes(|_| nodes.into_iter().flatten().collect());
    graph
}

/// A graph's nodes, but for constants and variables. Occurrences are ranges of these.
struct Sequence<'a> {
    graph: &'a Graph,
    positions: Vec<usize>,
    /// For each tensor, the index of the node that defines it and of the last that reads it.
    defined: Vec<Option<usize>>,
    last_read: Vec<usize>,
}

/// Where an input of a node comes from.
#[derive(PartialEq, Eq, Hash)]
enum Wire {
    /// The node at this distance from the occurrence's start.
    Node(usize),
    Argument(usize),
    Scalar(TensorData),
}

/// A range of the sequence, and the tensors that are its arguments.
type Occurrence = (Range<usize>, Vec<TensorId>);

impl<'a> Sequence<'a> {
    fn of(graph: &'a Graph) -> Self {
        let is_kept = |&position: &usize| !matches!(graph.nodes[position].kind, Kind::Constant(_) | Kind::Variable(_));
        let positions: Vec<_> = (0..graph.nodes.len()).filter(is_kept).collect();
        let (mut defined, mut last_read) = (vec![None; graph.tensor_count()], vec![0; graph.tensor_count()]);
        for (index, &position) in positions.iter().enumerate() {
            graph.nodes[position].inputs.iter().for_each(|input| last_read[input.index()] = index);
            graph.nodes[position].outputs.iter().for_each(|output| defined[output.index()] = Some(index));
        }
        graph.outputs.iter().for_each(|port| last_read[port.tensor.index()] = usize::MAX);
        Self { graph, positions, defined, last_read }
    }

    fn node(&self, index: usize) -> &'a Node {
        &self.graph.nodes[self.positions[index]]
    }

    /// Equal numbers for primitives that compute alike, and `None` for what can't be outlined.
    fn tokens(&self) -> Vec<Option<usize>> {
        let mut numbers = FxHashMap::default();
        let token = |node: &'a Node| {
            let (Kind::Primitive(primitive), next) = (&node.kind, numbers.len()) else { return None };
            Some(*numbers.entry((primitive, self.graph.infos(&node.inputs), node.origin.marks)).or_insert(next))
        };
        (0..self.positions.len()).map(|index| self.node(index)).map(token).collect()
    }

    /// Sets of ranges with the same tokens, those that would save most first.
    fn repeats(&self, tokens: &[Option<usize>]) -> Vec<Vec<Range<usize>>> {
        let mut products = FxHashMap::<_, Vec<_>>::default();
        for (index, token) in tokens.iter().enumerate().filter(|(_, token)| token.is_some()) {
            use Primitive::{Conv, ConvTranspose, ConvWeights, MatMul};
            if let Kind::Primitive(MatMul | Conv { .. } | ConvTranspose { .. } | ConvWeights { .. }) =
                self.node(index).kind
            {
                products.entry(token).or_default().push(index);
            }
        }
        let mut products: Vec<_> = products.into_values().filter(|indices| indices.len() > 1).collect();
        products.sort_unstable();
        let (mut repeats, mut extended_with) = (Vec::new(), vec![0; tokens.len()]);
        for indices in products {
            // Within a repeat that has as many occurrences, extending would only find that repeat again.
            if extended_with[indices[0]] != indices.len() {
                let ranges = repeats.push_mut(self.extend(tokens, &indices));
                extended_with[ranges[0].clone()].fill(indices.len());
            }
        }
        repeats.sort_by_key(|ranges| std::cmp::Reverse((ranges.len() - 1) * ranges[0].len()));
        repeats
    }

    fn extend(&self, tokens: &[Option<usize>], indices: &[usize]) -> Vec<Range<usize>> {
        // Occurrences must not overlap.
        let max_length = indices.array_windows().map(|[one, next]| next - one).min().unwrap_or(1);
        let chip = self.node(indices[0]).origin.marks.ipu;
        let agree = |offset: isize| {
            let token = |index: &usize| *tokens.get(index.checked_add_signed(offset)?)?;
            let first = token(&indices[0]);
            first.is_some()
                && self.node(indices[0].wrapping_add_signed(offset)).origin.marks.ipu == chip
                && indices.iter().all(|index| token(index) == first)
        };
        let left = (1..max_length).take_while(|&distance| agree(-(distance as isize))).count();
        let right = (1..max_length - left).take_while(|&distance| agree(distance as isize)).count();
        indices.iter().map(|index| index - left..index + right + 1).collect()
    }

    /// The wire for each input of each node in a range, and the tensors that are its arguments.
    fn wiring(&self, range: Range<usize>) -> (Vec<Wire>, Vec<TensorId>) {
        let (mut arguments, mut numbers) = (Vec::new(), FxHashMap::default());
        let kind = |input| self.graph.producer(input).map(|node| &node.kind);
        let wire = |&input: &TensorId| match (self.defined[input.index()], kind(input)) {
            (Some(index), _) if index >= range.start => Wire::Node(index - range.start),
            (_, Some(Kind::Constant(data))) if data.info().elements() == 1 => Wire::Scalar(data.clone()),
            _ => Wire::Argument(*numbers.entry(input).or_insert_with(|| {
                arguments.push(input);
                arguments.len() - 1
            })),
        };
        (range.clone().flat_map(|index| &self.node(index).inputs).map(wire).collect(), arguments)
    }

    fn is_worthwhile(&self, occurrences: &[Occurrence]) -> bool {
        let (range, arguments) = &occurrences[0];
        let argument_bytes: usize = arguments.iter().map(|&argument| self.graph.info(argument).bytes()).sum();
        range.len() >= MIN_NODES && (occurrences.len() - 1) * range.len() * CODE_BYTES > argument_bytes
    }

    /// The node that replaces each occurrence.
    fn calls(&self, name: &str, wiring: &[Wire], occurrences: Vec<Occurrence>) -> Vec<(Range<usize>, Node)> {
        let result = |range: &Range<usize>, offset: usize| self.node(range.start + offset).outputs[0];
        // The body returns each value that any occurrence needs afterwards.
        let escapes = |&offset: &usize| {
            occurrences.iter().any(|(range, _)| self.last_read[result(range, offset).index()] >= range.end)
        };
        let results: Vec<_> = (0..occurrences[0].0.len()).filter(escapes).collect();
        let body = Arc::new(self.body(name, wiring, &occurrences[0], &results));
        let call = |(range, arguments): &Occurrence| Node {
            kind: Kind::Control(Control::Call(body.clone())),
            inputs: arguments.iter().copied().collect(),
            outputs: results.iter().map(|&offset| result(range, offset)).collect(),
            origin: Origin { op: "call", ..self.node(range.start).origin.clone() },
        };
        occurrences.iter().map(|occurrence| (occurrence.0.clone(), call(occurrence))).collect()
    }

    fn body(&self, name: &str, wiring: &[Wire], (range, arguments): &Occurrence, results: &[usize]) -> Graph {
        let mut body = Graph::new(name);
        let port = |tensor| Port { name: "".into(), tensor };
        let formals: Vec<_> =
            arguments.iter().map(|&argument| body.add_tensor(self.graph.info(argument).clone())).collect();
        let (mut wiring, mut values) = (wiring.iter(), Vec::new());
        for node in range.clone().map(|index| self.node(index)) {
            let mut push = |kind, inputs: &[_], infos| body.push(kind, inputs, infos, node.origin.clone()).outputs[0];
            let connect = |wire: &Wire| match wire {
                Wire::Node(offset) => values[*offset],
                Wire::Argument(number) => formals[*number],
                Wire::Scalar(data) => push(Kind::Constant(data.clone()), &[], vec![data.info().clone()]),
            };
            let inputs: Vec<_> = wiring.by_ref().take(node.inputs.len()).map(connect).collect();
            values.push(push(node.kind.clone(), &inputs, self.graph.infos(&node.outputs)));
        }
        body.inputs = formals.into_iter().map(port).collect();
        body.outputs = results.iter().map(|&offset| port(values[offset])).collect();
        body
    }
}
