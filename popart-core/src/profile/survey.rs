//! Sorting a graph's results, weights and work into layers.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::layers::{Layer, ModelSummary, Variable};
use super::multiply_adds::{multiply_adds, within};
use crate::ir::{self, Graph, Kind, VariableKind};
use crate::types::Result;

/// Layers that nest deeper count as part of the one at this depth.
const MAX_DEPTH: usize = 32;
/// The number of the layer that is the whole model.
const MODEL: usize = 0;

impl ModelSummary {
    /// The summary of a model's graph, which was traced in this mode.
    pub(crate) fn new(
        name: &str,
        graph: &Graph,
        training: bool,
        trains: &dyn Fn(&ir::Variable) -> bool,
    ) -> Result<Self> {
        let total = Layer { name: name.into(), outputs: graph.port_infos(&graph.outputs), ..Layer::default() };
        let mut tree = Tree { layers: vec![total], paths: vec![vec![MODEL]], ..Tree::default() };
        tree.find_outputs(graph, &None);
        let variables = tree.place_variables(graph, trains);
        let (counts, guesses_control_flow) = multiply_adds(graph, training)?;
        for (layer, count) in counts {
            tree.credit(&layer, |layer| layer.multiply_adds = layer.multiply_adds.saturating_add(count));
        }

        let mut layers: Vec<_> = tree.paths.into_iter().zip(tree.layers).collect();
        layers.sort_by(|a, b| a.0.cmp(&b.0));
        let mut layers: Vec<_> = layers.into_iter().map(|(_, layer)| layer).collect();
        let inputs = graph.inputs.iter().map(|port| (port.name.to_string(), graph.info(port.tensor).clone())).collect();
        Ok(Self { inputs, total: layers.remove(MODEL), layers, variables, guesses_control_flow })
    }
}

/// The layers, numbered in order of first use.
#[derive(Default)]
struct Tree {
    layers: Vec<Layer>,
    /// For each, the numbers of those around it from the outermost, and then its own.
    paths: Vec<Vec<usize>>,
    numbers: FxHashMap<String, usize>,
    seen: FxHashSet<*const Graph>,
}

impl Tree {
    /// A layer's number. It is added if it is new, as are those around it.
    fn number(&mut self, name: &Option<Arc<str>>) -> usize {
        let Some(name) = name else { return MODEL };
        let ends = name.match_indices('.').map(|(at, _)| at).chain([name.len()]).take(MAX_DEPTH);
        ends.fold(MODEL, |outer, end| {
            *self.numbers.entry(name[..end].into()).or_insert_with(|| {
                self.paths.push([&self.paths[outer][..], &[self.layers.len()]].concat());
                self.layers.push(Layer { name: name[..end].into(), ..Layer::default() });
                self.layers.len() - 1
            })
        })
    }

    /// Changes a layer, and all those around it.
    fn credit(&mut self, name: &Option<Arc<str>>, change: impl Fn(&mut Layer)) {
        let number = self.number(name);
        self.paths[number].iter().for_each(|&number| change(&mut self.layers[number]));
    }

    /// A tensor is an output of each layer that it leaves on its way to a reader.
    fn find_outputs(&mut self, graph: &Graph, caller: &Option<Arc<str>>) {
        let (mut makers, mut reads) = (vec![MODEL; graph.tensor_count()], Vec::new());
        for node in graph.nodes.iter().filter(|node| !matches!(node.kind, Kind::Constant(_) | Kind::Variable(_))) {
            let name = within(&node.origin.layer, caller);
            let layer = self.number(name);
            node.outputs.iter().for_each(|tensor| makers[tensor.index()] = layer);
            reads.extend(node.inputs.iter().map(|&tensor| (tensor, layer)));
            let Kind::Control(control) = &node.kind else { continue };
            for body in control.graphs() {
                if self.seen.insert(Arc::as_ptr(body)) {
                    self.find_outputs(body, name);
                }
            }
        }
        let caller = self.number(caller);
        reads.extend(graph.outputs.iter().map(|port| (port.tensor, caller)));
        let mut exits = BTreeSet::new();
        for (tensor, reader) in reads {
            let left = self.paths[makers[tensor.index()]].iter().filter(|layer| !self.paths[reader].contains(layer));
            exits.extend(left.map(|&layer| (tensor, layer)));
        }
        exits.into_iter().for_each(|(tensor, layer)| self.layers[layer].outputs.push(graph.info(tensor).clone()));
    }

    /// Graph code's variables are where they are declared. A file declares all of its own at once, so they go to their readers.
    fn place_variables(&mut self, graph: &Graph, trains: &dyn Fn(&ir::Variable) -> bool) -> Vec<Variable> {
        let (readers, mut variables) = (first_readers(graph), Vec::<Variable>::new());
        for (variable, tensor) in graph.variables().filter(|(it, _)| it.kind != VariableKind::Random) {
            let ((name, info), origin) = (variable.as_declared(), &variable.origin);
            let is_quantized = variable.init.part_of.is_some();
            // Scales follow their codes.
            if let Some(whole) = variables.last_mut().filter(|last| is_quantized && last.name == **name) {
                whole.bytes += variable.info.bytes();
                continue;
            }
            let layer = if origin.source.location().is_some() {
                &origin.layer
            } else {
                within(readers[tensor.index()], &origin.layer)
            };
            let kind = if is_quantized { VariableKind::Weight } else { variable.kind };
            let weights = if kind == VariableKind::Weight { info.elements() } else { 0 };
            let is_frozen = kind == VariableKind::Weight && (is_quantized || !trains(variable));
            self.credit(layer, |layer| {
                layer.weights = layer.weights.saturating_add(weights);
                layer.frozen = layer.frozen.saturating_add(if is_frozen { weights } else { 0 });
            });
            let (name, layer) = (name.to_string(), layer.as_deref().unwrap_or_default().into());
            variables.push(Variable { name, layer, kind, info: info.clone(), bytes: variable.info.bytes(), is_frozen });
        }
        variables
    }
}

/// For each tensor, the layer of its first reader. One that only prepares a weight for a layer further in stands for that.
fn first_readers(graph: &Graph) -> Vec<&Option<Arc<str>>> {
    let mut follows_inputs = vec![true; graph.tensor_count()];
    for node in &graph.nodes {
        let follows = node.inputs.iter().any(|tensor| follows_inputs[tensor.index()]);
        node.outputs.iter().for_each(|tensor| follows_inputs[tensor.index()] = follows);
    }
    let mut readers = vec![&None; graph.tensor_count()];
    for node in graph.nodes.iter().rev() {
        let prepared = node.outputs.first().filter(|it| !follows_inputs[it.index()]);
        let layer = prepared.map_or(&node.origin.layer, |tensor| within(readers[tensor.index()], &node.origin.layer));
        node.inputs.iter().for_each(|tensor| readers[tensor.index()] = layer);
    }
    readers
}
