//! Each stage as a subgraph, whose code exists once however many rounds call it.
//!
//! Rounds pass on a state. It has an item for each link, then one for each carried variable, and then each stage's count
//! of micro-batches.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::flow::Flow;
use super::order::{GRADIENT_SUM, Work};
use super::stages::{Link, Plan};
use crate::ir::{self, Graph, Kind, Port, Tensor, TensorId, Variable};
use crate::ops::basis::{filled, map, scalar};
use crate::ops::{host_load, host_store};
use crate::primitives::Function;
use crate::trace::{self, Subgraph};
use crate::types::{DataType, Marks, Origin, Source, TensorInfo};

/// The prefix of the name of an input's stream.
pub const INPUT_STREAM: &str = "popart.input/";
/// The same for an output.
pub const OUTPUT_STREAM: &str = "popart.output/";

/// The values that some of the graph's tensors have in the new graph.
type Known = FxHashMap<TensorId, Tensor>;

/// A subgraph, and the items of the state that it takes and gives.
pub(super) struct Routine {
    body: Subgraph,
    marks: Marks,
    takes: Vec<usize>,
    gives: Vec<usize>,
}

impl Routine {
    pub fn run(&self, state: &mut [Tensor]) {
        let arguments: Vec<_> = self.takes.iter().map(|&item| state[item]).collect();
        let results = trace::with_origin(own_origin("call", self.marks), || self.body.call(&arguments));
        self.gives.iter().zip(results).for_each(|(&item, result)| state[item] = result);
    }

    /// Copies items to a chip, which is where a call puts its arguments.
    fn copy(items: Vec<usize>, infos: &[TensorInfo], chip: u16) -> Self {
        let body = Subgraph::new("copy", infos, <[_]>::to_vec);
        Self { body, marks: on(chip), takes: items.clone(), gives: items }
    }
}

pub(super) struct Routines<'a> {
    flow: &'a Flow<'a>,
    plan: &'a Plan,
    micro_batches: usize,
    variables: Known,
    /// The copies of weights on other chips.
    copies: FxHashMap<(TensorId, u16), Tensor>,
}

impl<'a> Routines<'a> {
    /// Declares the graph's variables, but for the totals.
    pub fn new(flow: &'a Flow<'a>, plan: &'a Plan, micro_batches: usize) -> Self {
        let totals: BTreeSet<_> = flow.carried.iter().filter(|it| it.is_total).map(|it| it.before).collect();
        let declare = |it: &Variable| trace::variable(it.kind, &it.name, it.info.clone(), it.init.clone());
        let variables = flow.graph.variables().filter(|(_, id)| !totals.contains(id));
        let variables = variables.map(|(it, id)| (id, trace::with_origin(it.origin.clone(), || declare(it))));
        Self { flow, plan, micro_batches, variables: variables.collect(), copies: FxHashMap::default() }
    }

    /// A link between chips has nothing until its first stage has run.
    pub fn first_state(&self) -> Vec<Tensor> {
        let (flow, plan) = (self.flow, self.plan);
        let mut state = vec![Tensor::from(0); self.counter(plan.stages.len())];
        for (item, link) in plan.links.iter().enumerate().filter(|(_, link)| self.depth(link).is_some()) {
            let origin = Origin { marks: on(flow.chips[link.from]), ..self.origin("stash", link.tensor) };
            state[item] = trace::with_origin(origin, || filled(&self.info(item), 0.0));
        }
        for (number, stage) in plan.stages.iter().enumerate() {
            for &index in &stage.carried {
                let before = flow.carried[index].before;
                let origin = Origin { marks: on(flow.chips[number]), ..self.origin(GRADIENT_SUM, before) };
                let zeros = || trace::with_origin(origin, || filled(flow.graph.info(before), 0.0));
                state[plan.links.len() + index] = self.variables.get(&before).copied().unwrap_or_else(zeros);
            }
            let origin = own_origin("counter", on(flow.chips[number]));
            state[self.counter(number)] = trace::with_origin(origin, || scalar(DataType::U32, 0.0));
        }
        state
    }

    /// A stage's work, and its copies to the next chip.
    pub fn stage(&mut self, number: usize) -> [Routine; 2] {
        let (stage, chips) = (&self.plan.stages[number], &self.flow.chips);
        let weights = stage.weights.iter().map(|&weight| (weight, self.weight_on(chips[number], weight))).collect();
        let links = |chosen: &dyn Fn(&Link, bool) -> bool| -> Vec<usize> {
            let items = self.plan.links.iter().enumerate();
            items.filter(|(_, link)| chosen(link, self.depth(link).is_some())).map(|(item, _)| item).collect()
        };
        // Stashes, the counter and carried variables are both taken and given. Links between chips go one way.
        let mut kept = links(&|link, is_stash| is_stash && [link.from, link.to].contains(&number));
        kept.extend((!kept.is_empty()).then_some(self.counter(number)));
        kept.extend(stage.carried.iter().map(|index| self.plan.links.len() + index));
        let received = links(&|link, is_stash| !is_stash && link.to == number);
        let sent = links(&|link, is_stash| !is_stash && link.from == number);
        let (takes, gives) = ([&kept[..], &received].concat(), [&kept[..], &sent].concat());

        let infos = |items: &[usize]| items.iter().map(|&item| self.info(item)).collect::<Vec<_>>();
        let marks = Marks { stage: Some(number as u32), ..on(chips[number]) };
        let body = Subgraph::new(&format!("stage_{number}"), &infos(&takes), |arguments| {
            let mut state = takes.iter().copied().zip(arguments.iter().copied()).collect();
            trace::marked(marks, || {
                trace::with_origin(own_origin("counter", marks), || self.work(number, weights, &mut state))
            });
            gives.iter().map(|item| state[item]).collect()
        });
        let copies = Routine::copy(sent.clone(), &infos(&sent), chips[(number + 1).min(chips.len() - 1)]);
        [Routine { body, marks, takes, gives }, copies]
    }

    /// Assigns what the micro-batches have made of the variables, and records what follows the pipeline.
    pub fn finish(&self, state: &[Tensor]) {
        let (graph, mut known) = (self.flow.graph, self.variables.clone());
        for (carried, &last) in self.flow.carried.iter().zip(&state[self.plan.links.len()..]) {
            known.insert(carried.after, last);
            if !carried.is_total {
                trace::assign(self.variables[&carried.before], last);
            }
        }
        let named: FxHashMap<_, _> = graph.variables().map(|(variable, id)| (&variable.name, id)).collect();
        let assignments = self.plan.finish.iter().filter_map(|&position| match &graph.nodes[position] {
            ir::Node { kind: Kind::Assign(variable), inputs, .. } => Some((named[&variable.name], inputs[0])),
            _ => None,
        });
        let (variables, values): (Vec<_>, Vec<_>) = assignments.unzip();
        for (variable, value) in variables.iter().zip(replay(part(graph, &self.plan.finish), &known, &values)) {
            trace::assign(self.variables[variable], value);
        }
    }

    /// Records a stage's work on one micro-batch, which changes its items of the state.
    fn work(&self, number: usize, mut known: Known, state: &mut FxHashMap<usize, Tensor>) {
        let (graph, stage, first_variable) = (self.flow.graph, &self.plan.stages[number], self.plan.links.len());
        let (count, mut slots) = (state.get(&self.counter(number)).copied(), FxHashMap::default());
        // A stash is a ring buffer, indexed by how many micro-batches the stage has seen.
        let mut slot = |depth: usize| {
            let count = count.expect("a stage with a stash counts");
            *slots.entry(depth).or_insert_with(|| map(Function::Rem, [count, scalar(DataType::U32, depth as f64)]))
        };
        for port in &stage.loads {
            let load = || host_load(&[INPUT_STREAM, &port.name].concat(), graph.info(port.tensor).clone());
            known.insert(port.tensor, trace::with_origin(port_origin("input", port), load));
        }
        let carried = || stage.carried.iter().map(|&index| (first_variable + index, &self.flow.carried[index]));
        known.extend(carried().map(|(item, it)| (it.before, state[&item])));
        let mut results: Vec<_> = carried().map(|(item, it)| (item, it.after)).collect();

        let (mut work, links) = (Work::new(self.flow, &stage.nodes), || self.plan.links.iter().enumerate());
        let mut ring = |work: &mut Work, known: &mut Known, item, depth| {
            let ring = work.ring(self.info(item));
            known.extend(ring.into_iter().zip([state[&item], slot(depth)]));
            ring
        };
        for (item, link) in links().filter(|(_, link)| link.to == number) {
            match self.depth(link).map(|depth| ring(&mut work, &mut known, item, depth)) {
                Some(ring) => work.restore(ring, link.tensor, self.origin("restore", link.tensor)),
                None => _ = known.insert(link.tensor, state[&item]),
            }
        }
        for (item, link) in links().filter(|(_, link)| link.from == number) {
            let ring = self.depth(link).map(|depth| ring(&mut work, &mut known, item, depth));
            let stash = |ring| work.stash(ring, link.tensor, self.origin("stash", link.tensor));
            results.push((item, ring.map_or(link.tensor, stash)));
        }
        let wanted: Vec<_> = results.iter().map(|it| it.1).chain(stage.stores.iter().map(|port| port.tensor)).collect();
        let values = replay(work.in_order(), &known, &wanted);
        known.extend(wanted.into_iter().zip(values));
        state.extend(results.into_iter().map(|(item, tensor)| (item, known[&tensor])));
        state
            .extend(count.map(|count| (self.counter(number), map(Function::Add, [count, scalar(DataType::U32, 1.0)]))));
        for port in &stage.stores {
            trace::with_origin(port_origin("output", port), || {
                host_store(&[OUTPUT_STREAM, &port.name].concat(), known[&port.tensor])
            });
        }
    }

    /// A weight, or a copy of it if it lies on another chip.
    fn weight_on(&mut self, chip: u16, weight: TensorId) -> Tensor {
        let original = self.variables[&weight];
        let home = self.flow.graph.producer(weight).and_then(|node| node.origin.marks.ipu);
        let copy = || {
            let mut state = [original];
            Routine::copy(vec![0], &[original.info()], chip).run(&mut state);
            state[0]
        };
        if home.is_none_or(|home| home == chip) {
            original
        } else {
            *self.copies.entry((weight, chip)).or_insert_with(copy)
        }
    }

    /// How many micro-batches a link holds, if it is a stash.
    fn depth(&self, link: &Link) -> Option<usize> {
        (self.flow.chips[link.from] == self.flow.chips[link.to]).then_some(self.micro_batches.min(link.to - link.from))
    }

    fn counter(&self, stage: usize) -> usize {
        self.plan.links.len() + self.flow.carried.len() + stage
    }

    /// An item's type and shape. A stash has a column for each micro-batch, so that every tile has a share of each.
    fn info(&self, item: usize) -> TensorInfo {
        let graph = self.flow.graph;
        let Some(link) = self.plan.links.get(item) else {
            let carried = self.flow.carried.get(item - self.plan.links.len());
            return carried.map_or(TensorInfo::new(DataType::U32, []), |it| graph.info(it.before).clone());
        };
        let info = graph.info(link.tensor);
        self.depth(link).map_or(info.clone(), |depth| info.with_shape([info.elements(), depth]))
    }

    /// An op that is credited to the line that made a tensor.
    fn origin(&self, op: &'static str, tensor: TensorId) -> Origin {
        let own = own_origin(op, Marks::default());
        let Some(node) = self.flow.graph.producer(tensor) else { return own };
        Origin { source: node.origin.source.clone(), layer: node.origin.layer.clone(), ..own }
    }
}

pub(super) fn own_origin(op: &'static str, marks: Marks) -> Origin {
    Origin { marks, ..Origin::new(op, Source::Text("the pipeline".into())) }
}

fn port_origin(op: &'static str, port: &Port) -> Origin {
    Origin::new(op, Source::Text(format!("{op} '{}'", port.name).into()))
}

fn on(chip: u16) -> Marks {
    Marks { ipu: Some(chip), ..Marks::default() }
}

/// The nodes at these positions, but for those that declare and assign variables.
fn part(graph: &Graph, positions: &BTreeSet<usize>) -> Graph {
    let mut part = graph.clone();
    part.retain(|at| positions.contains(&at) && !matches!(graph.nodes[at].kind, Kind::Variable(_) | Kind::Assign(_)));
    part
}

/// Records a part of the graph on what is known, and gives the tensors that are wanted.
fn replay(mut part: Graph, known: &Known, wanted: &[TensorId]) -> Vec<Tensor> {
    let port = |&tensor: &TensorId| Port { name: "".into(), tensor };
    (part.inputs, part.outputs) = (known.keys().map(port).collect(), wanted.iter().map(port).collect());
    trace::replay(&part, &Vec::from_iter(known.values().copied()), &mut |_, _| None)
}
