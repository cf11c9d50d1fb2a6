//! Subgraphs, and loops and branches on the device.
//!
//! A body is graph code, free to use tensors and variables from around it. Those become further inputs of its graph,
//! and the variables that it assigns become further outputs, so that a finished subgraph depends on nothing else.

use std::num::NonZeroU32;
use std::panic::Location;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::apply::record_at;
use super::recorder::{self, Frame, Outer};
use super::{contain, fail, intercept, or_fail};
use crate::ir::{Control, Graph, GraphId, Kind, Port, Scalar, Tensor, TensorId, Tensors};
use crate::types::{Error, Marks, Result, TensorInfo, ensure, lock};

/// A graph that is recorded once, and can be run from many places.
#[derive(Clone, Debug)]
pub struct Subgraph {
    graph: Arc<Graph>,
    links: Links,
    /// Whether it was recorded for training mode, and would differ in evaluation mode.
    uses_mode: bool,
    /// The copies of the graph for calls that have marks for its products.
    marked: Arc<Mutex<FxHashMap<Marks, Arc<Graph>>>>,
}

impl Subgraph {
    /// Records `body` on inputs of these types and shapes.
    #[track_caller]
    pub fn new(name: &str, inputs: &[TensorInfo], body: impl FnOnce(&[Tensor]) -> Vec<Tensor>) -> Self {
        let mode_uses = || recorder::with(|recorder| recorder.mode_uses).unwrap_or(0);
        let before = mode_uses();
        let closed = contain(|| Body::record(name, inputs, &[], |inputs| body(&inputs)).and_then(|body| close([body])));
        let ([graph], links) = closed.flatten().unwrap_or_else(|| ([Arc::new(Graph::new(name))], Links::default()));
        Self { graph, links, uses_mode: mode_uses() > before, marked: Arc::default() }
    }

    /// Its graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The types and shapes of what a call gives.
    pub(crate) fn result_infos(&self) -> Vec<TensorInfo> {
        self.graph.port_infos(&self.graph.outputs[..self.links.results])
    }

    /// Allows or forbids gradients through the calls that are made from now on.
    pub fn set_can_be_recursively_autodiffed(&mut self, value: bool) {
        Arc::make_mut(&mut self.graph).set_can_be_recursively_autodiffed(value);
        self.marked = Arc::default();
    }

    /// Runs it once.
    #[track_caller]
    pub fn call(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        self.run(Control::Call, inputs)
    }

    /// Runs it `count` times. Its outputs are the next round's first inputs, and the other inputs stay as they are.
    #[track_caller]
    pub fn repeat(&self, count: usize, inputs: &[Tensor]) -> Vec<Tensor> {
        self.run(|body| Control::Repeat(count, body), inputs)
    }

    #[track_caller]
    fn run(&self, control: impl FnOnce(Arc<Graph>) -> Control, inputs: &[Tensor]) -> Vec<Tensor> {
        recorder::activate_for(inputs.iter().copied());
        let is_stale = recorder::with(|recorder| {
            recorder.mode_uses += usize::from(self.uses_mode);
            self.uses_mode && recorder.scope.marks.evaluates
        });
        if is_stale.unwrap_or(false) {
            fail(Error::new(
                "this subgraph was recorded for training mode, so `#[evaluate]` can't change it: make another inside the block",
            ));
        }
        self.links.run(control(self.graph_here()), &[], inputs)
    }

    /// Its graph, whose products have the marks that hold at this call unless they have their own.
    fn graph_here(&self) -> Arc<Graph> {
        let around = recorder::with(|recorder| recorder.origin("", Location::caller()).marks).unwrap_or_default();
        let marks =
            Marks { partials: around.partials, memory_proportion: around.memory_proportion, ..Marks::default() };
        if marks == Marks::default() {
            return self.graph.clone();
        }
        let copy = || marked_copy(&self.graph, marks, &mut FxHashMap::default());
        lock(&self.marked).entry(marks).or_insert_with(copy).clone()
    }
}

/// A graph as if it had been recorded inside these marks. A subgraph that is shared stays so.
fn marked_copy(graph: &Arc<Graph>, marks: Marks, copies: &mut FxHashMap<*const Graph, Arc<Graph>>) -> Arc<Graph> {
    if let Some(copy) = copies.get(&Arc::as_ptr(graph)) {
        return copy.clone();
    }
    let mut copy = Graph::clone(graph);
    for node in &mut copy.nodes {
        node.origin.marks = node.origin.marks.within(marks);
        if let Kind::Control(control) = &mut node.kind {
            *control = control.map(|inner| marked_copy(inner, marks, copies));
        }
    }
    copies.entry(Arc::as_ptr(graph)).or_insert(Arc::new(copy)).clone()
}

/// A loop on the device: `body` turns `state` into the next, `count` times. It is recorded once.
#[track_caller]
pub fn repeat<S: Tensors>(count: usize, state: S, body: impl FnOnce(S) -> S) -> S {
    let (state, present) = flatten(state);
    let infos: Vec<_> = state.iter().map(|tensor| tensor.info()).collect();
    let body = |inputs| body(regroup(inputs, &present)).into_list();
    let closed = contain(|| Body::record("repeat", &infos, &infos, body).and_then(|body| close([body]))).flatten();
    // A closure would lose the caller's line.
    let Some(([body], links)) = closed else { return regroup(Vec::new(), &present) };
    regroup(links.run(Control::Repeat(count, body), &[], &state), &present)
}

/// A loop on the device: `body` turns `state` into the next for as long as `condition` gives a true `bool`.
#[track_caller]
pub fn while_loop<S: Tensors>(state: S, condition: impl Fn(S) -> Tensor, body: impl FnOnce(S) -> S) -> S {
    let (mut state, present) = flatten(state);
    state.insert(0, condition(regroup(state.clone(), &present)).typed(None));
    let infos: Vec<_> = state.iter().map(|tensor| tensor.info()).collect();
    let round = |inputs: Vec<Tensor>| {
        let next = typed_like(body(regroup(inputs[1..].to_vec(), &present)).into_list(), &infos[1..]);
        [vec![condition(regroup(next.clone(), &present))], next].concat()
    };
    let closed = contain(|| Body::record("while", &infos, &infos, round).and_then(|body| close([body]))).flatten();
    let Some(([body], links)) = closed else { return regroup(Vec::new(), &present) };
    regroup(links.run(Control::While(body), &[], &state).into_iter().skip(1).collect(), &present)
}

/// A branch on the device: only `then` runs if `condition`, one `bool`, is true, and otherwise only `otherwise`.
#[track_caller]
pub fn cond<R: Tensors>(condition: impl Into<Tensor>, then: impl FnOnce() -> R, otherwise: impl FnOnce() -> R) -> R {
    let condition = condition.into();
    if let Some(Scalar::Bool(holds)) = condition.scalar() {
        return if holds { then() } else { otherwise() };
    }
    recorder::activate_for([condition]);
    let mut present = Vec::new();
    let closed = contain(|| {
        let then = Body::record("then", &[], &[], |_| {
            let slots = then().into_slots();
            present = slots.iter().map(Option::is_some).collect();
            slots.into_iter().flatten().collect()
        })?;
        let otherwise = Body::record("else", &[], &then.frame.graph.infos(&then.results), |_| otherwise().into_list())?;
        close([then, otherwise])
    });
    let Some((branches, links)) = closed.flatten() else { return regroup(Vec::new(), &present) };
    regroup(links.run(Control::If(branches), &[condition], &[]), &present)
}

#[track_caller]
fn flatten<S: Tensors>(group: S) -> (Vec<Tensor>, Vec<bool>) {
    let slots = group.into_slots();
    recorder::activate_for(slots.iter().flatten().copied());
    (slots.iter().flatten().map(|tensor| tensor.typed(None)).collect(), slots.iter().map(Option::is_some).collect())
}

fn regroup<S: Tensors>(tensors: Vec<Tensor>, present: &[bool]) -> S {
    let mut tensors = tensors.into_iter();
    S::from_slots(
        present.iter().map(|is_present| is_present.then(|| tensors.next().unwrap_or(Tensor::POISONED))).collect(),
    )
}

fn typed_like(tensors: Vec<Tensor>, hints: &[TensorInfo]) -> Vec<Tensor> {
    let typed = |(index, tensor): (usize, &Tensor)| tensor.typed(hints.get(index).map(TensorInfo::data_type));
    tensors.iter().enumerate().map(typed).collect()
}

/// A recorded body that has no inputs or outputs yet.
pub(super) struct Body {
    pub frame: Frame,
    formals: Vec<TensorId>,
    results: Vec<TensorId>,
}

impl Body {
    /// Host scalars among the results take the types of `hints`.
    #[track_caller]
    fn record(
        name: &str,
        inputs: &[TensorInfo],
        hints: &[TensorInfo],
        body: impl FnOnce(Vec<Tensor>) -> Vec<Tensor>,
    ) -> Option<Self> {
        let id = or_fail(recorder::with(|recorder| recorder.subgraph_id(name)))?;
        Self::record_as(id, inputs, |inputs| typed_like(body(inputs), hints))
    }

    #[track_caller]
    pub fn record_as(
        id: GraphId,
        inputs: &[TensorInfo],
        body: impl FnOnce(Vec<Tensor>) -> Vec<Tensor>,
    ) -> Option<Self> {
        let formals = or_fail(recorder::with(|recorder| recorder.open_frame(id, inputs)).flatten())?;
        let results: Vec<_> = body(formals.clone()).into_iter().map(|result| result.typed(None)).collect();
        or_fail(intercept::check_results(&results))?;
        let closed = recorder::with(|recorder| {
            let mut resolve =
                |tensors: Vec<Tensor>| tensors.into_iter().map(|it| recorder.resolve(it)).collect::<Result<Vec<_>>>();
            let (formals, results) = (resolve(formals)?, resolve(results)?);
            Ok(Self { frame: recorder.frames.pop().expect("the frame is open"), formals, results })
        });
        or_fail(closed.flatten())
    }

    /// The graph, which takes the assigned variables after the formals that its results replace, and captures last.
    pub fn into_graph(mut self, links: &Links) -> Graph {
        let Frame { graph, stand_ins, assigned, .. } = &mut self.frame;
        let mut stand_in = |(outer, info): &(Outer, TensorInfo)| {
            *stand_ins.entry(*outer).or_insert_with(|| graph.add_tensor(info.clone()))
        };
        let variables: Vec<_> =
            links.assigned.iter().map(|(number, info)| stand_in(&(Outer::Variable(*number), info.clone()))).collect();
        let captures: Vec<_> = links.captured.iter().map(stand_in).collect();
        let latest =
            links.assigned.iter().zip(&variables).map(|((number, _), before)| *assigned.get(number).unwrap_or(before));
        let port = |tensor| Port { name: "".into(), tensor };
        graph.outputs = self.results.iter().copied().chain(latest).map(port).collect();
        graph.captures = captures.len();
        let (carried, others) = self.formals.split_at(links.results.min(self.formals.len()));
        graph.inputs = [carried, &variables, others, &captures].concat().into_iter().map(port).collect();
        self.frame.graph
    }
}

/// What a subgraph has to do with the graph around it.
#[derive(Clone, Debug, Default)]
pub(super) struct Links {
    /// How many of its outputs are results, and not variables.
    results: usize,
    assigned: Vec<(NonZeroU32, TensorInfo)>,
    captured: Vec<(Outer, TensorInfo)>,
}

/// Makes graphs with the same inputs of bodies that are alternatives.
#[track_caller]
fn close<const N: usize>(bodies: [Body; N]) -> Option<([Arc<Graph>; N], Links)> {
    let mut links = Links { results: bodies[0].results.len(), ..Links::default() };
    for Body { frame, .. } in &bodies {
        links.assigned.extend(frame.assigned.iter().map(|(number, id)| (*number, frame.graph.info(*id).clone())));
    }
    links.assigned.sort_by_key(|(number, _)| *number);
    links.assigned.dedup();
    let mut seen: rustc_hash::FxHashSet<_> =
        links.assigned.iter().map(|(number, _)| Outer::Variable(*number)).collect();
    for Body { frame, .. } in &bodies {
        let unseen = frame.captured.iter().filter(|outer| seen.insert(**outer));
        links.captured.extend(unseen.map(|outer| (*outer, frame.graph.info(frame.stand_ins[outer]).clone())));
    }
    if let Some(other) = bodies.iter().find(|body| body.results.len() != links.results) {
        fail(Error::new(format!("one branch gives {} tensors, and the other {}", links.results, other.results.len())));
        return None;
    }
    Some((bodies.map(|body| Arc::new(body.into_graph(&links))), links))
}

impl Links {
    /// Records the node that runs the subgraphs, and passes on what they assign.
    #[track_caller]
    fn run(&self, control: Control, condition: &[Tensor], arguments: &[Tensor]) -> Vec<Tensor> {
        let location = Location::caller();
        recorder::activate_for(arguments.iter().copied());
        let outside = recorder::with(|recorder| {
            let assigned = self.assigned.iter().map(|(number, _)| Outer::Variable(*number));
            let value = |outer| match outer {
                Outer::Tensor(frame, id) => Ok(frame.tensor(id)),
                Outer::Variable(number) => {
                    ensure!(number.get() as usize <= recorder.variables.len(), "the subgraph belongs to another graph");
                    Ok(recorder.current(number))
                }
            };
            assigned.chain(self.captured.iter().map(|(outer, _)| *outer)).map(value).collect::<Result<Vec<_>>>()
        });
        let mut results = or_fail(outside.flatten()).map_or_else(Vec::new, |outside| {
            let (variables, captures) = outside.split_at(self.assigned.len());
            let (carried, others) = arguments.split_at(self.results.min(arguments.len()));
            let graph = &control.graphs()[0];
            let inputs = typed_like([carried, variables, others, captures].concat(), &graph.port_infos(&graph.inputs));
            record_at(location, Kind::Control(control), &[condition, &inputs].concat(), None)
        });
        for ((number, _), &value) in self.assigned.iter().zip(results.iter().skip(self.results)) {
            or_fail(recorder::with(|recorder| recorder.assign(*number, value, location)).flatten());
        }
        results.resize(self.results, Tensor::POISONED);
        results
    }
}
