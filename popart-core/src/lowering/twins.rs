//! Subgraphs that differ only in their ops' origins, as those that outlining makes do. One function serves them all.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::ir::{Control, Graph, GraphId, Kind, Node, Port, TensorId};
use crate::primitives::Primitive;
use crate::types::{Credit, Marks, Origin, TensorData, TensorInfo};

/// A number that twins have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Form(usize);

/// All of a graph that its code depends on.
#[derive(PartialEq, Eq, Hash)]
struct Structure {
    id: GraphId,
    inputs: Vec<(TensorId, TensorInfo)>,
    captures: usize,
    nodes: Vec<(Work, Wires, Marks)>,
    outputs: Vec<TensorId>,
}

/// A node's inputs and outputs.
type Wires = [SmallVec<[TensorId; 4]>; 2];

#[derive(PartialEq, Eq, Hash)]
enum Work {
    Primitive(Primitive),
    Constant(TensorData),
    Call(Form),
}

#[derive(Default)]
pub(super) struct Forms {
    /// Each holds its graph, so that no address is used twice.
    by_address: FxHashMap<*const Graph, (Form, Arc<Graph>)>,
    by_structure: FxHashMap<Structure, Form>,
}

impl Forms {
    pub fn of(&mut self, graph: &Arc<Graph>) -> Form {
        if let Some((form, _)) = self.by_address.get(&Arc::as_ptr(graph)) {
            return *form;
        }
        let structure = self.structure(graph);
        let new = Form(self.by_address.len());
        let form = structure.map_or(new, |structure| *self.by_structure.entry(structure).or_insert(new));
        self.by_address.insert(Arc::as_ptr(graph), (form, graph.clone()));
        form
    }

    /// Only a graph of primitives, scalars and calls has twins. One with no nodes has no code to share.
    fn structure(&mut self, graph: &Graph) -> Option<Structure> {
        let node = |node: &Node| {
            let work = match &node.kind {
                Kind::Primitive(primitive) => Work::Primitive(primitive.clone()),
                Kind::Constant(data) if data.info().elements() == 1 => Work::Constant(data.clone()),
                Kind::Control(Control::Call(inner)) => Work::Call(self.of(inner)),
                _ => return None,
            };
            Some((work, [node.inputs.clone(), node.outputs.clone()], node.origin.marks.for_code()))
        };
        let nodes = graph.nodes.iter().map(node).collect::<Option<Vec<_>>>().filter(|nodes| !nodes.is_empty())?;
        let inputs = graph.inputs.iter().map(|port| (port.tensor, graph.info(port.tensor).clone())).collect();
        let outputs = graph.outputs.iter().map(|Port { tensor, .. }| *tensor).collect();
        Some(Structure { id: graph.id().clone(), inputs, captures: graph.captures, nodes, outputs })
    }
}

/// What stands for the `origins` of the tasks of a graph that has been lowered, in a call of a twin or of itself.
pub(super) fn site_origins(
    origins: &FxHashSet<Origin>,
    lowered: &Arc<Graph>,
    twin: &Arc<Graph>,
    call: &Origin,
) -> FxHashMap<Origin, Origin> {
    let mut counterparts = FxHashMap::default();
    pair(lowered, twin, &mut counterparts);
    let at_site = |own: &Origin| {
        let op = counterparts.get(&own.credit()).copied().unwrap_or(own);
        let marks = Marks { backward: op.marks.backward, stage: op.marks.stage, ..own.marks };
        // A subgraph's ops belong to the layer that calls it, unless they are in a part of that.
        let is_inside = |outer: &Arc<str>| {
            op.layer.as_ref().and_then(|it| it.strip_prefix(&**outer)).is_some_and(|it| it.starts_with('.'))
        };
        let layer = call.layer.clone().filter(|outer| !is_inside(outer)).or_else(|| op.layer.clone());
        (own.clone(), Origin { marks, layer, ..op.clone() })
    };
    origins.iter().map(at_site).filter(|(own, other)| own != other).collect()
}

fn pair<'a>(lowered: &'a Arc<Graph>, twin: &'a Arc<Graph>, counterparts: &mut FxHashMap<Credit<'a>, &'a Origin>) {
    for (own, other) in lowered.nodes.iter().zip(&twin.nodes).filter(|_| !Arc::ptr_eq(lowered, twin)) {
        match (&own.kind, &other.kind) {
            (Kind::Control(Control::Call(own)), Kind::Control(Control::Call(other))) => pair(own, other, counterparts),
            _ => _ = counterparts.entry(own.origin.credit()).or_insert(&other.origin),
        }
    }
}
