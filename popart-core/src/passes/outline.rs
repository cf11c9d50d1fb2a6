//! Outlining: repeated sequences of primitives become one subgraph that is called, whose code a tile holds once.
//!
//! Each kind of product marks places that may be alike. All those places are grown together, to the left and the right,
//! for as long as they agree. The repeats that save most are taken first.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::{Control, Graph, Kind, Node, Port, TensorId};
use crate::primitives::Primitive;
use crate::types::{Origin, TensorData};

/// Fewer primitives than this don't repay the copies of a call.
const SHORTEST: usize = 4;
/// About what one primitive's code takes over all tiles, to weigh against the buffers for a call's arguments.
const CODE_BYTES: usize = 128 << 10;
/// How often the search is repeated on what is left.
const ROUNDS: usize = 3;

/// Outlines a main graph of primitives.
pub fn outline(mut graph: Graph) -> Graph {
    let sequence = Sequence::of(&graph);
    let (mut tokens, mut calls) = (sequence.tokens(), Vec::new());
    for _ in 0..ROUNDS {
        for places in sequence.repeats(&tokens) {
            #[expect(clippy::mutable_key_type, reason = "a constant's version takes no part in its hash")]
            let mut alike = FxHashMap::<_, Vec<_>>::default();
            for place in places.into_iter().filter(|place| tokens[place.clone()].iter().all(Option::is_some)) {
                let (wiring, arguments) = sequence.wiring(place.clone());
                alike.entry(wiring).or_default().push((place, arguments));
            }
            for (wiring, sites) in alike.into_iter().filter(|(_, sites)| sequence.is_worthwhile(sites)) {
                sites.iter().for_each(|(place, _)| tokens[place.clone()].fill(None));
                calls.extend(sequence.calls(&format!("outlined_{}", calls.len()), &wiring, sites));
            }
        }
    }
    log::debug!(target: "popart::transform", "outlining made {} calls", calls.len());
    let mut nodes: Vec<_> = graph.nodes.iter().cloned().map(Some).collect();
    for (place, call) in calls {
        sequence.positions[place.clone()].iter().for_each(|&position| nodes[position] = None);
        nodes[sequence.positions[place.end - 1]] = Some(call);
    }
    graph.edit_nodes(|_| nodes.into_iter().flatten().collect());
    graph
}

/// A graph's nodes, but for constants and variables. A place is a range of them.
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
    /// The node at this distance from the place's start.
    Node(usize),
    Argument(usize),
    Scalar(TensorData),
}

type Site = (Range<usize>, Vec<TensorId>);

impl<'a> Sequence<'a> {
    fn of(graph: &'a Graph) -> Self {
        let is_step = |&position: &usize| !matches!(graph.nodes[position].kind, Kind::Constant(_) | Kind::Variable(_));
        let positions: Vec<_> = (0..graph.nodes.len()).filter(is_step).collect();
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

    /// Sets of places with the same tokens, those that would save most first.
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
        let (mut repeats, mut grown_with) = (Vec::new(), vec![0; tokens.len()]);
        for indices in products {
            // Within a repeat that has as many places, growing would only find that repeat again.
            if grown_with[indices[0]] != indices.len() {
                let places = repeats.push_mut(self.grow(tokens, &indices));
                grown_with[places[0].clone()].fill(indices.len());
            }
        }
        repeats.sort_by_key(|places| std::cmp::Reverse((places.len() - 1) * places[0].len()));
        repeats
    }

    fn grow(&self, tokens: &[Option<usize>], indices: &[usize]) -> Vec<Range<usize>> {
        let room = indices.array_windows().map(|[one, next]| next - one).min().unwrap_or(1);
        let chip = self.node(indices[0]).origin.marks.ipu;
        let agree = |offset: isize| {
            let token = |index: &usize| *tokens.get(index.checked_add_signed(offset)?)?;
            let first = token(&indices[0]);
            first.is_some()
                && self.node(indices[0].wrapping_add_signed(offset)).origin.marks.ipu == chip
                && indices.iter().all(|index| token(index) == first)
        };
        let left = (1..room).take_while(|&distance| agree(-(distance as isize))).count();
        let right = (1..room - left).take_while(|&distance| agree(distance as isize)).count();
        indices.iter().map(|index| index - left..index + right + 1).collect()
    }

    /// The wire for each input of each node at a place, and the tensors that are its arguments.
    fn wiring(&self, place: Range<usize>) -> (Vec<Wire>, Vec<TensorId>) {
        let (mut arguments, mut numbers) = (Vec::new(), FxHashMap::default());
        let kind = |input| self.graph.producer(input).map(|node| &node.kind);
        let wire = |&input: &TensorId| match (self.defined[input.index()], kind(input)) {
            (Some(index), _) if index >= place.start => Wire::Node(index - place.start),
            (_, Some(Kind::Constant(data))) if data.info().elements() == 1 => Wire::Scalar(data.clone()),
            _ => Wire::Argument(*numbers.entry(input).or_insert_with(|| {
                arguments.push(input);
                arguments.len() - 1
            })),
        };
        (place.clone().flat_map(|index| &self.node(index).inputs).map(wire).collect(), arguments)
    }

    fn is_worthwhile(&self, sites: &[Site]) -> bool {
        let (place, arguments) = &sites[0];
        let argument_bytes: usize = arguments.iter().map(|&argument| self.graph.info(argument).bytes()).sum();
        place.len() >= SHORTEST && (sites.len() - 1) * place.len() * CODE_BYTES > argument_bytes
    }

    /// The node that replaces each site.
    fn calls(&self, name: &str, wiring: &[Wire], sites: Vec<Site>) -> Vec<(Range<usize>, Node)> {
        let result = |place: &Range<usize>, offset: usize| self.node(place.start + offset).outputs[0];
        let escapes =
            |&offset: &usize| sites.iter().any(|(place, _)| self.last_read[result(place, offset).index()] >= place.end);
        let results: Vec<_> = (0..sites[0].0.len()).filter(escapes).collect();
        let body = Arc::new(self.body(name, wiring, &sites[0], &results));
        let call = |(place, arguments): &Site| Node {
            kind: Kind::Control(Control::Call(body.clone())),
            inputs: arguments.iter().copied().collect(),
            outputs: results.iter().map(|&offset| result(place, offset)).collect(),
            origin: Origin { op: "call", ..self.node(place.start).origin.clone() },
        };
        sites.iter().map(|site| (site.0.clone(), call(site))).collect()
    }

    fn body(&self, name: &str, wiring: &[Wire], (place, arguments): &Site, results: &[usize]) -> Graph {
        let mut body = Graph::new(name);
        let port = |tensor| Port { name: "".into(), tensor };
        let formals: Vec<_> =
            arguments.iter().map(|&argument| body.add_tensor(self.graph.info(argument).clone())).collect();
        let (mut wiring, mut values) = (wiring.iter(), Vec::new());
        for node in place.clone().map(|index| self.node(index)) {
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
