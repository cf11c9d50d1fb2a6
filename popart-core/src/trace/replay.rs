//! Recording a finished graph again. A pass that writes graph code is a replay that treats some nodes in its own way.

use std::panic::Location;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::apply::record_at;
use super::control::{Body, Links};
use super::recorder::{self, Settings};
use super::{add_metadata, assign, fail, input, or_fail, output, trace, training, variable, with_origin};
use crate::ir::{Graph, Kind, Node, Tensor};
use crate::types::{Error, Result, TensorInfo};

/// Is given each node, with its inputs in the new graph. It records what replaces the node and gives the outputs, or
/// gives `None` to keep the node. A node that runs subgraphs comes with those replayed already.
pub type Replacer<'a> = &'a mut dyn FnMut(&Node, &[Tensor]) -> Option<Vec<Tensor>>;

/// A new main graph with the inputs, outputs and names of `graph`.
pub fn rebuild(graph: &Graph, settings: Settings, rewrite: Replacer<'_>) -> Result<Graph> {
    trace(settings, || replay_main(graph, input, rewrite))
}

/// Records all of a main graph, with its outputs. Each input is what `input` makes of its name, type and shape.
pub fn replay_main(graph: &Graph, input: impl Fn(&str, TensorInfo) -> Tensor, rewrite: Replacer<'_>) {
    let inputs: Vec<_> = graph.inputs.iter().map(|port| input(&port.name, graph.info(port.tensor).clone())).collect();
    graph.outputs.iter().zip(replay(graph, &inputs, rewrite)).for_each(|(port, tensor)| output(&port.name, tensor));
}

/// Records the nodes of `graph` on these inputs, and gives its outputs. Its variables are declared again, and they and
/// its tensors are named under the enclosing `as "…"`s.
pub fn replay(graph: &Graph, inputs: &[Tensor], rewrite: Replacer<'_>) -> Vec<Tensor> {
    Replay { rewrite, subgraphs: FxHashMap::default() }.graph(graph, inputs)
}

struct Replay<'a> {
    rewrite: Replacer<'a>,
    /// What each subgraph has become, so that one which is shared stays so.
    subgraphs: FxHashMap<*const Graph, Arc<Graph>>,
}

impl Replay<'_> {
    fn graph(&mut self, graph: &Graph, inputs: &[Tensor]) -> Vec<Tensor> {
        let mut tensors = vec![Tensor::POISONED; graph.tensor_count()];
        graph.inputs.iter().zip(inputs).for_each(|(port, &input)| tensors[port.tensor.index()] = input);
        graph.metadata.iter().for_each(add_metadata);
        _ = recorder::with(|recorder| recorder.frame().graph.reserve_for(graph));
        let mut variables = FxHashMap::default();
        for node in &graph.nodes {
            let inputs: SmallVec<[_; 4]> = node.inputs.iter().map(|id| tensors[id.index()]).collect();
            let outputs = with_origin(node.origin.clone(), || self.node(graph, node, &inputs, &mut variables));
            node.outputs.iter().zip(outputs).for_each(|(id, output)| tensors[id.index()] = output);
        }
        or_fail(recorder::with(|recorder| {
            for (name, id) in graph.names.iter().filter(|(_, id)| tensors[id.index()].key().is_some()) {
                // A name that is taken stays with what has it.
                _ = recorder.name(tensors[id.index()], recorder.scoped(name));
            }
            for &(traced, id) in &graph.staged {
                if let Ok((0, id)) = recorder.locate(tensors[id.index()]) {
                    recorder.frames[0].graph.staged.push((traced, id));
                }
            }
        }));
        graph.outputs.iter().map(|port| tensors[port.tensor.index()]).collect()
    }

    fn node(
        &mut self,
        graph: &Graph,
        node: &Node,
        inputs: &[Tensor],
        variables: &mut FxHashMap<Arc<str>, Tensor>,
    ) -> Vec<Tensor> {
        let replayed;
        let node = match &node.kind {
            Kind::Control(control) => {
                replayed =
                    Node { kind: Kind::Control(control.map(|subgraph| self.subgraph(subgraph))), ..node.clone() };
                &replayed
            }
            _ => node,
        };
        let expected = graph.infos(&node.outputs);
        if let Some(outputs) = (self.rewrite)(node, inputs) {
            let found = || outputs.iter().map(|output| output.info());
            if !found().eq(expected.iter().cloned()) {
                fail(Error::new(format!("a rewrite gives {:?} in place of {expected:?}", Vec::from_iter(found()))));
            }
            return outputs;
        }
        match &node.kind {
            Kind::Variable(it) => {
                let tensor = variable(it.kind, &it.name, it.info.clone(), it.init.clone());
                variables.insert(it.name.clone(), tensor);
                vec![tensor]
            }
            Kind::Assign(it) => {
                assign(variables.get(&it.name).copied().unwrap_or(Tensor::POISONED), inputs[0]);
                Vec::new()
            }
            Kind::Mode => vec![training()],
            kind => record_at(Location::caller(), kind.clone(), inputs, Some(expected)),
        }
    }

    fn subgraph(&mut self, graph: &Arc<Graph>) -> Arc<Graph> {
        if let Some(replayed) = self.subgraphs.get(&Arc::as_ptr(graph)) {
            return replayed.clone();
        }
        let body =
            Body::record_as(graph.id().clone(), &graph.port_infos(&graph.inputs), |inputs| self.graph(graph, &inputs));
        let Some(body) = body else { return graph.clone() };
        if !body.frame.captured.is_empty() || !body.frame.assigned.is_empty() {
            fail(Error::new("an op that uses variables or random numbers inside a subgraph must be declared `inline`"));
        }
        let mut replayed = body.into_graph(&Links::default());
        replayed.captures = graph.captures;
        replayed.set_can_be_recursively_autodiffed(graph.can_be_recursively_autodiffed());
        self.subgraphs.entry(Arc::as_ptr(graph)).insert_entry(Arc::new(replayed)).get().clone()
    }
}
