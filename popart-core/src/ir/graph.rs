//! Reading and editing graphs, and the set of them that makes a model.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Graph, GraphId, Kind, Node, Port, TensorId, Variable};
use crate::types::{Error, Origin, Result, TensorInfo, ensure, near_miss};

impl Graph {
    /// An empty graph that belongs to no [`Ir`].
    pub fn new(id: impl Into<GraphId>) -> Self {
        Self { id: id.into(), ..Self::default() }
    }

    /// Its name.
    pub fn id(&self) -> &GraphId {
        &self.id
    }

    /// What messages call it: `the main graph` or `subgraph 'g1'`.
    pub fn graph_string(&self) -> String {
        if self.scope().is_empty() { "the main graph".into() } else { format!("subgraph '{}'", self.id) }
    }

    /// The prefix that sets its tensors' names apart from other graphs'.
    pub fn scope(&self) -> &str {
        self.id.as_str()
    }

    /// `name` in this graph's scope.
    pub fn add_scope(&self, name: &str) -> String {
        if self.scope().is_empty() { name.into() } else { format!("{}/{name}", self.id) }
    }

    /// `name` without this graph's scope, which it must start with.
    pub fn remove_scope<'a>(&self, name: &'a str) -> Result<&'a str> {
        let outside = || Error::new(format!("'{name}' does not start with the scope of {}", self.graph_string()));
        name.strip_prefix(&self.add_scope("")).ok_or_else(outside)
    }

    /// Whether a gradient may flow through a call of this graph. At first it may.
    pub fn can_be_recursively_autodiffed(&self) -> bool {
        !self.refuses_gradients
    }

    /// Allows or forbids that.
    pub fn set_can_be_recursively_autodiffed(&mut self, value: bool) {
        self.refuses_gradients = !value;
    }

    /// How many tensors there are.
    pub fn tensor_count(&self) -> usize {
        self.tensors.len()
    }

    /// The type and shape of the tensor of this name.
    pub fn tensor_info(&self, name: &str) -> Result<&TensorInfo> {
        Ok(self.info(self.find(name)?))
    }

    /// The names of the weights, buffers and other variables, in the order declared.
    pub fn variable_names(&self) -> Vec<&str> {
        self.variables().map(|(variable, _)| &*variable.name).collect()
    }

    /// The name of each op in order, as files spell it: `Add`, `RemoteLoad`.
    pub fn op_names(&self) -> Vec<&str> {
        let name = |node: &Node| if let Kind::Op(call) = &node.kind { Some(call.schema.name) } else { None };
        self.nodes.iter().filter_map(name).collect()
    }

    pub(crate) fn info(&self, tensor: TensorId) -> &TensorInfo {
        &self.tensors[tensor.index()].0
    }

    pub(crate) fn infos(&self, tensors: &[TensorId]) -> Vec<TensorInfo> {
        tensors.iter().map(|&tensor| self.info(tensor).clone()).collect()
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = TensorId> {
        (0..self.tensors.len() as u32).map(TensorId)
    }

    pub(crate) fn all_infos(&self) -> impl Iterator<Item = &TensorInfo> {
        self.tensors.iter().map(|(info, _)| info)
    }

    pub(crate) fn all_infos_mut(&mut self) -> impl Iterator<Item = &mut TensorInfo> {
        self.tensors.iter_mut().map(|(info, _)| info)
    }

    pub(crate) fn port_infos(&self, ports: &[Port]) -> Vec<TensorInfo> {
        ports.iter().map(|port| self.info(port.tensor).clone()).collect()
    }

    /// The position of the node that defines a tensor.
    pub(crate) fn position(&self, tensor: TensorId) -> Option<usize> {
        self.tensors[tensor.index()].1.map(|position| position as usize)
    }

    pub(crate) fn producer(&self, tensor: TensorId) -> Option<&Node> {
        self.position(tensor).map(|position| &self.nodes[position])
    }

    /// Whether a tensor takes work, unlike an input, a constant or a variable.
    pub(crate) fn is_computed(&self, tensor: TensorId) -> bool {
        self.producer(tensor).is_some_and(|node| !matches!(node.kind, Kind::Constant(_) | Kind::Variable(_)))
    }

    pub(crate) fn find(&self, name: &str) -> Result<TensorId> {
        self.names.get(name).copied().ok_or_else(|| {
            Error::new(format!("{} has no tensor '{name}'{}", self.graph_string(), near_miss(name, self.names.keys())))
        })
    }

    /// Each variable, and the tensor that holds its value from before the run.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&Arc<Variable>, TensorId)> {
        self.nodes.iter().filter_map(|node| match &node.kind {
            Kind::Variable(variable) => Some((variable, node.outputs[0])),
            _ => None,
        })
    }

    /// Its variables alone.
    pub(crate) fn declarations(&self) -> Vec<Arc<Variable>> {
        self.variables().map(|(variable, _)| variable.clone()).collect()
    }

    /// For each tensor, the first of its names in alphabetical order.
    pub(crate) fn labels(&self) -> Vec<Option<&Arc<str>>> {
        let mut labels = vec![None; self.tensors.len()];
        for (name, tensor) in &self.names {
            let label = &mut labels[tensor.index()];
            *label = Some(label.map_or(name, |other| name.min(other)));
        }
        labels
    }

    /// The nodes of its subgraphs, and then its own.
    pub(crate) fn all_nodes(&self) -> impl Iterator<Item = &Node> {
        self.subgraphs().into_iter().flat_map(|subgraph| &subgraph.nodes).chain(&self.nodes)
    }

    /// Every subgraph under this one, once, each after those that it runs.
    pub(crate) fn subgraphs(&self) -> Vec<&Arc<Self>> {
        fn visit<'a>(graph: &'a Graph, seen: &mut FxHashSet<*const Graph>, found: &mut Vec<&'a Arc<Graph>>) {
            for node in &graph.nodes {
                let Kind::Control(control) = &node.kind else { continue };
                for subgraph in control.graphs() {
                    if seen.insert(Arc::as_ptr(subgraph)) {
                        visit(subgraph, seen, found);
                        found.push(subgraph);
                    }
                }
            }
        }
        let mut found = Vec::new();
        visit(self, &mut FxHashSet::default(), &mut found);
        found
    }

    /// Makes room for about as many more nodes and tensors as another graph has.
    pub(crate) fn reserve_for(&mut self, other: &Self) {
        self.nodes.reserve(other.nodes.len());
        self.tensors.reserve(other.tensors.len());
    }

    /// Adds a tensor that no node defines.
    pub(crate) fn add_tensor(&mut self, info: TensorInfo) -> TensorId {
        self.tensors.push((info, None));
        TensorId(self.tensors.len() as u32 - 1)
    }

    pub(crate) fn add_name(&mut self, name: Arc<str>, tensor: TensorId) -> Result<()> {
        let named = *self.names.entry(name.clone()).or_insert(tensor);
        ensure!(named == tensor, "{} has a tensor '{name}' already", self.graph_string());
        Ok(())
    }

    /// Appends a node, with a new tensor for each of `outputs`.
    pub(crate) fn push(&mut self, kind: Kind, inputs: &[TensorId], outputs: Vec<TensorInfo>, origin: Origin) -> &Node {
        let (first, position) = (self.tensors.len() as u32, self.nodes.len());
        self.tensors.extend(outputs.into_iter().map(|info| (info, Some(position as u32))));
        let outputs = (first..self.tensors.len() as u32).map(TensorId).collect();
        self.has_side_effect |= kind.has_side_effect();
        if let Kind::Control(control) = &kind {
            self.depth = control.graphs().iter().fold(self.depth, |depth, graph| depth.max(graph.depth + 1));
        }
        self.nodes.push(Node { kind, inputs: inputs.into(), outputs, origin });
        &self.nodes[position]
    }

    /// Replaces the nodes by others over the same tensors. A tensor that none of them defines loses its names.
    pub(crate) fn edit_nodes(&mut self, edit: impl FnOnce(Vec<Node>) -> Vec<Node>) {
        self.nodes = edit(std::mem::take(&mut self.nodes));
        self.tensors.iter_mut().for_each(|(_, position)| *position = None);
        for (position, node) in self.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|tensor| self.tensors[tensor.index()].1 = Some(position as u32));
        }
        let inputs: FxHashSet<_> = self.inputs.iter().map(|port| port.tensor).collect();
        self.names.retain(|_, tensor| self.tensors[tensor.index()].1.is_some() || inputs.contains(tensor));
    }

    /// Keeps the nodes for whose positions `keep` holds.
    pub(crate) fn retain(&mut self, keep: impl Fn(usize) -> bool) {
        if !(0..self.nodes.len()).all(&keep) {
            self.edit_nodes(|mut nodes| {
                let mut positions = 0..;
                nodes.retain(|_| positions.next().is_some_and(&keep));
                nodes
            });
        }
    }
}

/// A main graph and its subgraphs.
#[derive(Clone, Debug, Default)]
pub struct Ir {
    main: Graph,
    /// Those that were made by name. The ones that run are held by the nodes that run them.
    pub(crate) created: Vec<Graph>,
}

impl Ir {
    /// An empty main graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// The graph that a session runs.
    pub fn main_graph(&self) -> &Graph {
        &self.main
    }

    /// The same, to be changed.
    pub fn main_graph_mut(&mut self) -> &mut Graph {
        &mut self.main
    }

    /// Adds an empty graph, whose id must be new.
    pub fn create_graph(&mut self, id: impl Into<GraphId>) -> Result<&mut Graph> {
        let graph = Graph::new(id);
        ensure!(self.graph(graph.id()).is_err(), "{} is in the Ir already", graph.graph_string());
        Ok(self.created.push_mut(graph))
    }

    /// Every graph, the main one first.
    pub fn graphs(&self) -> Vec<&Graph> {
        let running = self.main.subgraphs().into_iter().map(|graph| &**graph);
        [&self.main].into_iter().chain(&self.created).chain(running).collect()
    }

    /// The graph with this id.
    pub fn graph(&self, id: impl Into<GraphId>) -> Result<&Graph> {
        let id = id.into();
        let found = self.graphs().into_iter().find(|graph| graph.id == id);
        found.ok_or_else(|| Error::new(format!("the Ir has no graph '{id}'")))
    }
}

impl From<Graph> for Ir {
    fn from(main: Graph) -> Self {
        Self { main, created: Vec::new() }
    }
}

impl fmt::Display for Ir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        [&self.main].into_iter().chain(&self.created).try_for_each(|graph| graph.fmt(f))
    }
}
