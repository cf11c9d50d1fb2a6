//! Finding the loads of the weights that live in remote buffers, so that gradients reach them.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{AttributeValue, Graph, Kind, Node, OpCall, Port, Variable};
use crate::ops::{RemoteLoad, RemoteLoadInplace, RemoteLoadWeight, RemoteStore};
use crate::trace::Op;
use crate::types::{DataType, Error, Result, TensorInfo};

/// A buffer's name, and an entry of it unless only the run knows which.
type BufferEntry = (String, Option<usize>);

/// What a node loads from, or else stores to.
fn place(graph: &Graph, node: &Node, is_store: bool) -> Option<BufferEntry> {
    let Kind::Op(call) = &node.kind else { return None };
    let is = |schema| std::ptr::eq(call.schema, schema);
    let is_load = is(RemoteLoad::schema()) || is(RemoteLoadInplace::schema());
    if !(if is_store { is(RemoteStore::schema()) } else { is_load }) {
        return None;
    }
    let entry = match graph.producer(node.inputs[1]).map(|maker| &maker.kind) {
        Some(Kind::Constant(data)) => data.to_i64s().ok().and_then(|it| usize::try_from(*it.first()?).ok()),
        _ => None,
    };
    Some((String::from_attribute(call.attributes.get("buffer")?).ok()?, entry))
}

fn places(model: &Graph, is_store: bool) -> FxHashSet<BufferEntry> {
    let graphs = model.subgraphs().into_iter().map(|graph| &**graph).chain([model]);
    graphs.flat_map(|graph| graph.nodes.iter().filter_map(move |node| place(graph, node, is_store))).collect()
}

/// Keeps of the remote weights in `trained` those that the model loads and never stores to. If there are any, it gets a
/// last input, an `f32`, with respect to which a gradient fills their [gradient buffers](crate::ops::gradients_of).
pub(super) fn connect(model: &mut Graph, trained: &mut Vec<Arc<Variable>>) -> Result<bool> {
    let [loads, stores] = [false, true].map(|is_store| places(model, is_store));
    let of = |it: &Variable| {
        it.init.home.as_ref().map(|(buffer, entry)| [None, Some(*entry)].map(|at| (buffer.name().to_owned(), at)))
    };
    let meets =
        |all: &FxHashSet<BufferEntry>, places: &[BufferEntry; 2]| places.iter().any(|place| all.contains(place));
    trained.retain(|it| of(it).is_none_or(|places| meets(&loads, &places) && !meets(&stores, &places)));
    let weights: FxHashSet<_> = trained.iter().filter_map(|it| of(it)).flatten().collect();
    let is_unclear = |name: &&String| [&weights, &loads].iter().all(|all| all.contains(&((*name).clone(), None)));
    if let Some(name) = stores.iter().map(|(name, _)| name).find(is_unclear) {
        return Err(Error::new(format!(
            "remote buffer '{name}' has weights that are loaded at computed offsets, and the model stores to it too; \
             give the weights a buffer of their own, or `freeze` them"
        )));
    }
    let has_weights = !weights.is_empty();
    if has_weights {
        Connector { weights, done: FxHashMap::default() }.connect(model);
    }
    Ok(has_weights)
}

struct Connector {
    weights: FxHashSet<BufferEntry>,
    /// Each subgraph, what it has become, and whether it loads a weight.
    done: FxHashMap<*const Graph, (Arc<Graph>, Arc<Graph>, bool)>,
}

impl Connector {
    /// Gives a graph the input, and says whether anything reads it.
    fn connect(&mut self, graph: &mut Graph) -> bool {
        let source = graph.add_tensor(TensorInfo::new(DataType::F32, []));
        graph.inputs.push(Port { name: "".into(), tensor: source });
        graph.captures += 1;
        let mut is_read = false;
        for position in 0..graph.nodes.len() {
            let Some(kind) = self.reading_source(graph, &graph.nodes[position]) else { continue };
            let node = &mut graph.nodes[position];
            (node.kind, is_read) = (kind, true);
            node.inputs.push(source);
        }
        graph.has_side_effect = graph.nodes.iter().any(|node| node.kind.has_side_effect());
        is_read
    }

    /// What a node becomes, if it loads a weight or runs a subgraph that does.
    fn reading_source(&mut self, graph: &Graph, node: &Node) -> Option<Kind> {
        match &node.kind {
            Kind::Op(call) if self.weights.contains(&place(graph, node, false)?) => {
                let present = [true; 3][..].into();
                Some(Kind::Op(OpCall { schema: RemoteLoadWeight::schema(), present, ..call.clone() }))
            }
            Kind::Control(control) => {
                let mut is_read = false;
                let control = control.map(|old| {
                    if !self.done.contains_key(&Arc::as_ptr(old)) {
                        let mut new = Graph::clone(old);
                        let reads = self.connect(&mut new);
                        self.done.insert(Arc::as_ptr(old), (old.clone(), Arc::new(new), reads));
                    }
                    let (_, new, reads) = &self.done[&Arc::as_ptr(old)];
                    is_read |= reads;
                    new.clone()
                });
                is_read.then_some(Kind::Control(control))
            }
            _ => None,
        }
    }
}
