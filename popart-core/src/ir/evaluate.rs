//! An interpreter, for the values that decide shapes.
//!
//! Where such a value depends on an input or a variable, the graph is right only while the value stays the same. A
//! [`Guard`] records that, and the session checks it before it runs the program again.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustc_hash::{FxHashMap, FxHashSet};

use super::recorder::{self, Outer};
use super::{Control, Graph, Kind, Node, Tensor, TensorId, Variable, expansion};
use crate::program::check_cancelled;
use crate::types::{Error, ErrorKind, Result, Stored, TensorData, bail, ensure};

/// The values that a main graph is about to be run with.
#[derive(Clone, Default)]
pub struct Values {
    /// The inputs, by name.
    pub inputs: FxHashMap<Arc<str>, TensorData>,
    /// The variables that exist already, by name.
    pub variables: FxHashMap<Arc<str>, Stored>,
    /// What the others are initialised from.
    pub seed: u64,
    /// How many replicas will run it.
    pub replicas: usize,
    /// Tensors that depend on the inputs, and have been computed for an earlier trace that began as this one will.
    pub known: FxHashMap<TensorId, TensorData>,
    /// Stops the loops that are interpreted.
    pub cancelled: Arc<AtomicBool>,
}

impl Values {
    /// What a trace needn't compute.
    pub(super) fn head_start(&self) -> FxHashMap<TensorId, Known> {
        self.known.iter().map(|(&tensor, data)| (tensor, Known { data: data.clone(), is_constant: false })).collect()
    }

    /// A variable's value, which is its first if it doesn't exist yet.
    pub(crate) fn variable(&self, variable: &Variable) -> Result<TensorData> {
        match self.variables.get(&variable.name) {
            Some(data) if *data.info() == variable.info => data.get(),
            _ => variable.initial_value(self.seed),
        }
    }
}

/// A value that a trace relied on.
#[derive(Clone, Debug, PartialEq)]
pub struct Guard {
    /// The tensor, in the main graph.
    pub tensor: TensorId,
    /// What it held.
    pub expected: TensorData,
}

/// A value that has been computed while tracing.
#[derive(Clone)]
pub(super) struct Known {
    data: TensorData,
    is_constant: bool,
}

impl Values {
    /// The outputs of a graph that has no variables.
    pub fn evaluate(&self, graph: &Graph, inputs: &[TensorData]) -> Result<Vec<TensorData>> {
        let mut values: FxHashMap<_, _> =
            graph.inputs.iter().map(|port| port.tensor).zip(inputs.iter().cloned()).collect();
        for node in &graph.nodes {
            let inputs: Vec<_> = node.inputs.iter().map(|id| values[id].clone()).collect();
            values.extend(node.outputs.iter().copied().zip(self.evaluate_node(node, &inputs)?));
        }
        Ok(graph.outputs.iter().map(|port| values[&port.tensor].clone()).collect())
    }

    /// The outputs of a node that isn't a variable.
    fn evaluate_node(&self, node: &Node, inputs: &[TensorData]) -> Result<Vec<TensorData>> {
        let holds = |condition: &TensorData| condition.bytes()[0] != 0;
        let round = |body: &Graph, mut state: Vec<TensorData>| {
            check_cancelled(&self.cancelled)?;
            state.splice(..body.outputs.len(), self.evaluate(body, &state)?);
            Ok::<_, Error>(state)
        };
        let mut outputs = match &node.kind {
            Kind::Constant(data) => vec![data.clone()],
            Kind::Primitive(primitive) => vec![primitive.evaluate(inputs).map_err(|error| error.at(&node.origin))?],
            Kind::Op(call) if call.schema.expand.is_some() => {
                let infos: Vec<_> = inputs.iter().map(|input| input.info().clone()).collect();
                let outputs = expansion(call, &infos).and_then(|graph| self.evaluate(&graph, inputs));
                outputs.map_err(|error| Error::of(error.kind(), error.message()).at(&node.origin))?
            }
            Kind::Control(Control::Call(graph)) => self.evaluate(graph, inputs)?,
            Kind::Control(Control::If(branches)) => {
                self.evaluate(&branches[usize::from(!holds(&inputs[0]))], &inputs[1..])?
            }
            Kind::Control(Control::Repeat(count, body)) => {
                (0..*count).try_fold(inputs.to_vec(), |state, _| round(body, state))?
            }
            Kind::Control(Control::While(body)) => {
                let mut state = inputs.to_vec();
                while holds(&state[0]) {
                    state = round(body, state)?;
                }
                state
            }
            _ => {
                return Err(
                    Error::new("its result decides a shape, but isn't known until the graph runs").at(&node.origin)
                );
            }
        };
        outputs.truncate(node.outputs.len());
        Ok(outputs)
    }
}

/// The nodes that `tensor` needs, in order, and the tensors among their inputs that no node defines, leaving out
/// whatever `is_known`.
fn cone(graph: &Graph, tensor: TensorId, is_known: impl Fn(TensorId) -> bool) -> (Vec<Node>, Vec<TensorId>) {
    let (mut positions, mut leaves, mut seen, mut pending) =
        (Vec::new(), Vec::new(), FxHashSet::default(), vec![tensor]);
    while let Some(tensor) = pending.pop() {
        if !is_known(tensor) && seen.insert(tensor) {
            match graph.position(tensor) {
                Some(position) => pending.extend(&graph.nodes[*positions.push_mut(position)].inputs),
                None => leaves.push(tensor),
            }
        }
    }
    positions.sort_unstable();
    positions.dedup();
    (positions.into_iter().map(|position| graph.nodes[position].clone()).collect(), leaves)
}

impl Graph {
    /// Computes a tensor of a main graph. `memo` keeps what has been computed from the same `values`.
    pub(crate) fn value_of(
        &self,
        tensor: TensorId,
        values: &Values,
        memo: &mut FxHashMap<TensorId, TensorData>,
    ) -> Result<TensorData> {
        let (nodes, leaves) = cone(self, tensor, |id| memo.contains_key(&id));
        for leaf in leaves {
            memo.insert(leaf, input_value(self, leaf, values)?);
        }
        for node in nodes {
            let outputs = match &node.kind {
                Kind::Variable(variable) => vec![values.variable(variable)?],
                _ => values.evaluate_node(&node, &node.inputs.iter().map(|id| memo[id].clone()).collect::<Vec<_>>())?,
            };
            memo.extend(node.outputs.iter().copied().zip(outputs));
        }
        Ok(memo[&tensor].clone())
    }
}

fn input_value(graph: &Graph, tensor: TensorId, values: &Values) -> Result<TensorData> {
    let name = graph.inputs.iter().find(|port| port.tensor == tensor).map_or("", |port| &port.name);
    values
        .inputs
        .get(name)
        .cloned()
        .ok_or_else(|| Error::of(ErrorKind::NeedsValues, format!("a shape depends on the value of input '{name}'")))
}

/// The value of a tensor that is being traced. Unless `may_guard`, it must follow from constants alone.
pub(super) fn value(tensor: Tensor, may_guard: bool) -> Result<TensorData> {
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
    let ((nodes, leaves), values) = recorder::with(|recorder| {
        let frame = &recorder.frames[depth];
        (cone(&frame.graph, tensor, |id| frame.known.contains_key(&id)), recorder.settings.values.clone())
    })?;
    let has_variables = nodes.iter().any(|node| matches!(node.kind, Kind::Variable(_)));
    ensure!(may_guard || !(has_variables || (depth == 0 && !leaves.is_empty())), "the value isn't constant");
    let values = values.unwrap_or_default();
    for leaf in leaves {
        learn(leaf, leaf_value(depth, leaf, &values, may_guard)?)?;
    }
    for node in nodes {
        let inputs = node.inputs.iter().map(|&id| known(id)).collect::<Result<Vec<_>>>()?;
        let mut is_constant = inputs.iter().all(|input| input.is_constant);
        ensure!(is_constant || may_guard, "the value isn't constant");
        let outputs = match &node.kind {
            Kind::Variable(variable) => {
                is_constant = false;
                vec![values.variable(variable)?]
            }
            _ => values.evaluate_node(&node, &inputs.into_iter().map(|input| input.data).collect::<Vec<_>>())?,
        };
        node.outputs.iter().zip(outputs).try_for_each(|(&id, data)| learn(id, Known { data, is_constant }))?;
    }
    known(tensor)
}

fn leaf_value(depth: usize, leaf: TensorId, values: &Values, may_guard: bool) -> Result<Known> {
    if depth == 0 {
        let data = recorder::with(|recorder| input_value(&recorder.frames[0].graph, leaf, values))??;
        return Ok(Known { data, is_constant: false });
    }
    let outer = recorder::with(|recorder| {
        recorder.frames[depth].stand_ins.iter().find(|(_, id)| **id == leaf).map(|(outer, _)| *outer)
    })?;
    match outer {
        Some(Outer::Tensor(frame, id)) => guarded(frame.tensor(id), may_guard),
        _ => bail!("a shape depends on a value that changes inside a subgraph"),
    }
}
