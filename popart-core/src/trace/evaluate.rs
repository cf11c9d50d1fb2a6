//! Computing the values that decide shapes, while a graph is traced.
//!
//! The nodes that such a value needs are lowered and run like any other graph, with plain kernels.
//!
//! Where such a value depends on an input or a variable, the graph is right only while the value stays the same. A
//! [`Guard`] records that, and the session checks it before it runs the program again.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::rebuild;
use super::recorder::{self, Expansion, Outer, Settings};
use super::values::{Known, Values};
use crate::ir::{Graph, Guard, Kind, Node, Port, Tensor, TensorId, Variable, Way};
use crate::lowering::{Plain, lower};
use crate::runtime::{Executable, kernels};
use crate::types::{Error, ErrorKind, Result, TensorData, bail, ensure};

impl Values {
    /// The outputs of a graph that has no variables.
    fn run(&self, graph: &Graph, inputs: &[TensorData]) -> Result<Vec<TensorData>> {
        if graph.nodes.is_empty() {
            return Ok(Vec::new());
        }
        let training = recorder::with(|recorder| recorder.settings.training).unwrap_or_default();
        let settings = Settings { training, expansion: Expansion::Preferring(Way::ON_HOST), ..Settings::default() };
        let graph = rebuild(graph, settings, &mut |_, _| None)?;
        let mut nodes = graph.subgraphs().into_iter().flat_map(|subgraph| &subgraph.nodes).chain(&graph.nodes);
        let needs_session = |node: &&Node| match &node.kind {
            Kind::Op(call) => call.way.is_none() || call.schema.side_effect,
            kind => matches!(kind, Kind::Mode | Kind::Gradient),
        };
        if let Some(node) = nodes.find(needs_session) {
            return Err(Error::new("its result decides a shape, but isn't known until the graph runs").at(&node.origin));
        }
        let (program, pool) = (Arc::new(lower(&graph, &mut Plain, Way::ON_HOST, 1)?), kernels::this_thread());
        let executable = Executable::new(program, &mut |_, it| kernels::plain(it, &pool), &|_, _| true)?;
        executable.call(inputs, &pool, &self.cancelled)
    }

    /// The value of a [source](BackwardSlice::sources) in a main graph.
    fn source(&self, source: &Leaf) -> Result<TensorData> {
        match source {
            Leaf::Constant(data) => Ok(data.clone()),
            Leaf::Variable(variable) => self.variable(variable),
            Leaf::Input(name) => self.inputs.get(name).cloned().ok_or_else(|| {
                Error::of(ErrorKind::NeedsValues, format!("a shape depends on the value of input '{name}'"))
            }),
        }
    }
}

/// A backward slice: the nodes that one tensor needs, as a graph of their own.
struct BackwardSlice {
    graph: Graph,
    /// What its inputs stand for: tensors that are known already, and those that take no computing.
    inputs: Vec<TensorId>,
    sources: Vec<(TensorId, Leaf)>,
    /// What its outputs stand for. That is all that it computes, so that no later slice computes it again.
    outputs: Vec<TensorId>,
}

enum Leaf {
    Constant(TensorData),
    Variable(Arc<Variable>),
    Input(Arc<str>),
}

impl BackwardSlice {
    fn new(whole: &Graph, tensor: TensorId, is_known: impl Fn(TensorId) -> bool) -> Self {
        let mut slice = Self { graph: Graph::new(""), inputs: Vec::new(), sources: Vec::new(), outputs: Vec::new() };
        let (mut positions, mut seen, mut pending) = (Vec::new(), FxHashSet::default(), vec![tensor]);
        let mut renamed = FxHashMap::default();
        while let Some(id) = pending.pop() {
            let source = match whole.producer(id) {
                _ if !seen.insert(id) => continue,
                _ if is_known(id) => None,
                Some(Node { kind: Kind::Constant(data), .. }) => Some(Leaf::Constant(data.clone())),
                Some(Node { kind: Kind::Variable(variable), .. }) => Some(Leaf::Variable(variable.clone())),
                Some(node) => {
                    positions.extend(whole.position(id));
                    pending.extend(&node.inputs);
                    continue;
                }
                None => {
                    let port = whole.inputs.iter().find(|port| port.tensor == id);
                    Some(Leaf::Input(port.map(|port| port.name.clone()).unwrap_or_default()))
                }
            };
            let tensor = *renamed.entry(id).or_insert(slice.graph.add_tensor(whole.info(id).clone()));
            slice.graph.inputs.push(Port { name: id.index().to_string().into(), tensor });
            slice.inputs.push(id);
            slice.sources.extend(source.map(|source| (id, source)));
        }
        positions.sort_unstable();
        positions.dedup();
        for Node { kind, inputs, outputs, origin } in positions.into_iter().map(|position| &whole.nodes[position]) {
            let inputs: Vec<_> = inputs.iter().map(|input| renamed[input]).collect();
            let results = slice.graph.push(kind.clone(), &inputs, whole.infos(outputs), origin.clone()).outputs.clone();
            renamed.extend(outputs.iter().copied().zip(results.iter().copied()));
            slice.graph.outputs.extend(results.into_iter().map(|tensor| Port { name: Arc::default(), tensor }));
            slice.outputs.extend(outputs);
        }
        slice
    }
}

impl Graph {
    /// Computes a tensor of a main graph. `memo` keeps what has been computed from the same `values`.
    pub(crate) fn value_of(
        &self,
        tensor: TensorId,
        values: &Values,
        memo: &mut FxHashMap<TensorId, TensorData>,
    ) -> Result<TensorData> {
        let slice = BackwardSlice::new(self, tensor, |id| memo.contains_key(&id));
        for (id, source) in &slice.sources {
            memo.insert(*id, values.source(source)?);
        }
        let inputs: Vec<_> = slice.inputs.iter().map(|id| memo[id].clone()).collect();
        memo.extend(slice.outputs.into_iter().zip(values.run(&slice.graph, &inputs)?));
        Ok(memo[&tensor].clone())
    }
}

impl Tensor {
    /// Its value, if that follows from constants alone.
    pub fn constant_value(self) -> Option<TensorData> {
        value(self, false).ok()
    }

    /// Its value, computed now. If that depends on inputs or weights, the trace is kept only while it stays the same.
    pub(crate) fn value(self) -> Result<TensorData> {
        value(self, true)
    }
}

/// The value of a tensor that is being traced. Unless `may_guard`, it must follow from constants alone.
fn value(tensor: Tensor, may_guard: bool) -> Result<TensorData> {
    match tensor.scalar() {
        Some(scalar) => scalar.to_data(scalar.default_type()),
        None => Ok(guarded(tensor, may_guard)?.data),
    }
}

fn guarded(tensor: Tensor, may_guard: bool) -> Result<Known> {
    let (depth, id) = recorder::with(|recorder| recorder.locate(tensor))??;
    let known = compute(depth, id, may_guard)?;
    ensure!(known.is_constant || may_guard, "the value isn't constant");
    // In a subgraph, what it captured has been guarded instead.
    if !known.is_constant && depth == 0 {
        recorder::with(|recorder| {
            recorder.frames[0].graph.guards.push(Guard { tensor: id, expected: known.data.clone() })
        })?;
    }
    Ok(known)
}

fn compute(depth: usize, tensor: TensorId, may_guard: bool) -> Result<Known> {
    let known = |id: TensorId| recorder::with(|recorder| recorder.frames[depth].known[&id].clone());
    let learn =
        |id: TensorId, value: Known| recorder::with(|recorder| _ = recorder.frames[depth].known.insert(id, value));
    let (slice, values) = recorder::with(|recorder| {
        let frame = &recorder.frames[depth];
        (BackwardSlice::new(&frame.graph, tensor, |id| frame.known.contains_key(&id)), recorder.settings.values.clone())
    })?;
    let values = values.unwrap_or_default();
    for (id, source) in &slice.sources {
        let value = match source {
            Leaf::Constant(data) => Known { data: data.clone(), is_constant: true },
            Leaf::Input(_) if depth > 0 => captured(depth, *id, may_guard)?,
            _ if may_guard => Known { data: values.source(source)?, is_constant: false },
            _ => bail!("the value isn't constant"),
        };
        learn(*id, value)?;
    }
    let inputs = slice.inputs.iter().map(|&id| known(id)).collect::<Result<Vec<_>>>()?;
    ensure!(may_guard || inputs.iter().all(|input| input.is_constant), "the value isn't constant");
    let varies = slice.graph.dependents(|input| !inputs[input].is_constant);
    let results = values.run(&slice.graph, &Vec::from_iter(inputs.into_iter().map(|input| input.data)))?;
    for ((&id, port), data) in slice.outputs.iter().zip(&slice.graph.outputs).zip(results) {
        learn(id, Known { data, is_constant: !varies[port.tensor.index()] })?;
    }
    known(tensor)
}

/// The value of a subgraph's input, which is known only if it stands for a tensor outside.
fn captured(depth: usize, input: TensorId, may_guard: bool) -> Result<Known> {
    let outer = recorder::with(|recorder| {
        recorder.frames[depth].stand_ins.iter().find(|(_, id)| **id == input).map(|(outer, _)| *outer)
    })?;
    match outer {
        Some(Outer::Tensor(frame, id)) => guarded(frame.tensor(id), may_guard),
        _ => bail!("a shape depends on a value that changes inside a subgraph"),
    }
}
