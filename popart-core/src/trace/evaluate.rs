//! Computing the values that decide shapes, while a graph is traced.
//!
//! What follows from constants is computed here, a node at a time with plain kernels. Any other value is a session's to
//! compute, as an [`Evaluator`]. The graph is right only while that value stays the same, which a [`Guard`] records.

use std::sync::Arc;

use scoped_tls_hkt::scoped_thread_local;

use super::recorder::{self, Evaluation, Expansion, Frame, Outer, Recorder, Settings};
use super::{Values, attempt, input, output, record, replay, trace, with_origin};
use crate::ir::{BackwardSlice, Graph, Guard, Kind, Node, Port, Tensor, TensorId, Way};
use crate::lowering::{Plain, lower};
use crate::runtime::{Executable, kernels};
use crate::types::{DataType, Error, Result, TensorData, bail};

const NEEDS_RUN: &str = "its result decides a shape, but isn't known until the graph runs";

/// Computes tensors of a main graph that is being traced.
pub trait Evaluator {
    /// The value of `tensor`, which is about to be the next guard of `graph`.
    fn value(&mut self, graph: &Graph, tensor: TensorId) -> Result<TensorData>;
}

/// Makes values up, for a trace that is wanted only for its structure.
#[derive(Default)]
pub struct Guess {
    /// Whether the trace has asked for any.
    pub is_used: bool,
}

impl Evaluator for Guess {
    fn value(&mut self, graph: &Graph, tensor: TensorId) -> Result<TensorData> {
        self.is_used = true;
        // Two is the least length that is no special case, and `false` ends a loop.
        let info = graph.info(tensor);
        TensorData::from_fn(info.clone(), |_| if info.data_type() == DataType::Bool { 0.0 } else { 2.0 })
    }
}

scoped_thread_local!(static mut EVALUATOR: for<'a> &'a mut (dyn Evaluator + 'a));

/// Runs a trace whose [`Evaluation`] needs an evaluator.
pub fn with_evaluator<T>(evaluator: &mut dyn Evaluator, trace: impl FnOnce() -> T) -> T {
    EVALUATOR.set(evaluator, trace)
}

impl Tensor {
    /// Its value, if that follows from constants alone.
    pub fn constant_value(self) -> Option<TensorData> {
        let is_constant =
            |recorder: &mut Recorder| recorder.locate(self).is_ok_and(|(at, id)| recorder.is_constant(at, id));
        (self.scalar().is_some() || recorder::with(is_constant).ok()?).then(|| self.value().ok())?
    }

    /// Its value, computed now. If that depends on inputs or weights, the trace is kept only while it stays the same.
    pub(crate) fn value(self) -> Result<TensorData> {
        if let Some(scalar) = self.scalar() {
            return scalar.to_data(scalar.default_type());
        }
        let (depth, id) = recorder::with(|recorder| recorder.locate(self))??;
        if let Some(data) = in_frame(depth, |frame| frame.known.get(&id).cloned())? {
            return Ok(data);
        }
        let data = if depth > 0 { hoisted(depth, id)? } else { computed(id)? };
        in_frame(depth, |frame| frame.known.insert(id, data.clone()))?;
        Ok(data)
    }
}

/// The value of a tensor of the main graph, which becomes a guard unless it is constant.
fn computed(tensor: TensorId) -> Result<TensorData> {
    let (is_guard, evaluation) =
        recorder::with(|recorder| (!recorder.is_constant(0, tensor), recorder.settings.evaluation))?;
    let data = if is_guard && evaluation != Evaluation::Plain { ask_evaluator(tensor)? } else { interpret(tensor)? };
    in_frame(0, |main| main.graph.guards.extend(is_guard.then(|| Guard { tensor, expected: data.clone() })))?;
    Ok(data)
}

/// The value of a tensor of a subgraph. What leads to it is recorded again in the graph around that, and computed there.
fn hoisted(depth: usize, tensor: TensorId) -> Result<TensorData> {
    let (graph, captured) = in_frame(depth, |frame| {
        let slice = BackwardSlice::new(&frame.graph, tensor, |_| false);
        let captured: Option<Vec<_>> = slice.inputs.iter().map(|&input| frame.outer(input)).collect();
        (slice.extract(&frame.graph, &[tensor]), captured)
    })?;
    let Some(captured) = captured else { bail!("a shape depends on a value that changes inside a subgraph") };
    if let Some(node) = graph.nodes.iter().find(|node| node.kind.has_side_effect()) {
        return Err(Error::new(NEEDS_RUN).at(&node.origin));
    }
    let inner = recorder::with(|recorder| recorder.frames.split_off(depth))?;
    let value = attempt(|| replay(&graph, &captured, &mut |_, _| None)[0].value());
    recorder::with(|recorder| recorder.frames.extend(inner))?;
    value?
}

fn in_frame<T>(depth: usize, work: impl FnOnce(&mut Frame) -> T) -> Result<T> {
    recorder::with(|recorder| work(&mut recorder.frames[depth]))
}

fn ask_evaluator(tensor: TensorId) -> Result<TensorData> {
    // The evaluator records graphs of its own, so the recorder can't stay borrowed.
    let graph = in_frame(0, |main| std::mem::take(&mut main.graph))?;
    let value = EVALUATOR.with(|evaluator| evaluator.value(&graph, tensor));
    in_frame(0, |main| main.graph = graph)?;
    value
}

/// Computes a tensor of the main graph, and keeps all that leads to it for the next.
fn interpret(tensor: TensorId) -> Result<TensorData> {
    let slice = in_frame(0, |main| BackwardSlice::new(&main.graph, tensor, |id| main.known.contains_key(&id)))?;
    let values = recorder::with(|recorder| recorder.settings.values.clone())?.unwrap_or_default();
    in_frame(0, |Frame { graph, known, .. }| {
        for Port { name, tensor } in graph.inputs.iter().filter(|port| slice.inputs.contains(&port.tensor)) {
            known.insert(*tensor, values.inputs.get(name).ok_or_else(|| Error::needs_input(name))?.clone());
        }
        Result::<_>::Ok(())
    })??;
    for position in slice.nodes {
        let (node, operands) = in_frame(0, |Frame { graph, known, .. }| {
            let node = graph.nodes[position].clone();
            let operands: Vec<_> = node.inputs.iter().map(|input| known[input].clone()).collect();
            (node, operands)
        })?;
        let results = match &node.kind {
            Kind::Constant(data) => vec![data.clone()],
            Kind::Variable(variable) => vec![values.variable(variable)?],
            Kind::Primitive(primitive) => vec![primitive.evaluate(&operands).map_err(|error| error.at(&node.origin))?],
            _ => run(&node, &operands, &values)?,
        };
        in_frame(0, |frame| frame.known.extend(node.outputs.into_iter().zip(results)))?;
    }
    in_frame(0, |frame| frame.known[&tensor].clone())
}

/// The outputs of an op or of control flow, which is lowered and run like any graph.
fn run(node: &Node, operands: &[TensorData], values: &Values) -> Result<Vec<TensorData>> {
    let training = recorder::with(|recorder| recorder.settings.training)?;
    let settings = Settings { training, expansion: Expansion::Preferring(Way::ON_HOST), ..Settings::default() };
    let alone = trace(Settings::default(), || {
        let inputs: Vec<_> =
            (0..).zip(operands).map(|(at, data)| input(&format!("{at}"), data.info().clone())).collect();
        with_origin(node.origin.clone(), || record(node.kind.clone(), &inputs))
            .into_iter()
            .for_each(|it| output("", it));
    })?;
    let graph = super::rebuild(&alone, settings, &mut |_, _| None)?;
    check_needs_no_host(&graph)?;
    let (program, pool) = (Arc::new(lower(&graph, &mut Plain, Way::ON_HOST, 1)?), kernels::this_thread());
    let executable = Executable::new(program, &mut |_, it| kernels::plain(it, &pool), &|_, _| true)?;
    executable.call(operands, &pool, &values.cancelled)
}

/// Fails unless an expanded graph can run ahead of the rest: with no side effect, no request and no gradient.
pub fn check_needs_no_host(graph: &Graph) -> Result<()> {
    let needs_whole_run = |node: &&Node| match &node.kind {
        Kind::Op(call) => call.way.is_none() || call.schema.side_effect,
        kind => matches!(kind, Kind::Mode | Kind::Gradient),
    };
    match graph.all_nodes().find(needs_whole_run) {
        Some(node) => Err(Error::new(NEEDS_RUN).at(&node.origin)),
        None => Ok(()),
    }
}

impl Frame {
    /// The tensor outside that an input stands for.
    fn outer(&self, input: TensorId) -> Option<Tensor> {
        match self.stand_ins.iter().find(|(_, id)| **id == input)? {
            (Outer::Tensor(frame, id), _) => Some(frame.tensor(*id)),
            (Outer::Variable(_), _) => None,
        }
    }
}

impl Recorder {
    /// Whether a tensor follows from constants alone. Each is looked at once, however often this is asked.
    fn is_constant(&mut self, depth: usize, tensor: TensorId) -> bool {
        for id in (self.frames[depth].is_constant.len() as u32..=tensor.0).map(TensorId) {
            let frame = &self.frames[depth];
            let is_constant = match frame.graph.producer(id) {
                Some(Node { kind: Kind::Variable(_), .. }) => false,
                Some(node) => node.inputs.iter().all(|input| frame.is_constant[input.index()]),
                None => {
                    let outer = frame.outer(id).and_then(|outer| self.locate(outer).ok());
                    outer.is_some_and(|(depth, id)| self.is_constant(depth, id))
                }
            };
            self.frames[depth].is_constant.push(is_constant);
        }
        self.frames[depth].is_constant[tensor.index()]
    }
}
