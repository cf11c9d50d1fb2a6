//! What each stage computes, and the links by which tensors reach later stages.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::flow::Flow;
use crate::ir::{Attribute, Kind, OpCall, Port, TensorId};
use crate::types::{Error, Result, ensure};

/// A tensor's way from one stage to a later one: a copy to the next stage's chip, or else a stash on its own.
pub(super) struct Link {
    pub tensor: TensorId,
    pub from: usize,
    pub to: usize,
}

#[derive(Default)]
pub(super) struct Stage {
    /// The positions of its nodes.
    pub nodes: BTreeSet<usize>,
    /// The inputs that it is the first to need.
    pub loads: Vec<Port>,
    /// The outputs that it makes.
    pub stores: Vec<Port>,
    /// The variables that it reads, and that no micro-batch changes.
    pub weights: Vec<TensorId>,
    /// The indices of the carried variables that it changes.
    pub carried: Vec<usize>,
}

pub(super) struct Plan {
    pub stages: Vec<Stage>,
    pub links: Vec<Link>,
    /// The positions of the nodes that run once, after the pipeline.
    pub finish: BTreeSet<usize>,
}

pub(super) fn plan(flow: &Flow<'_>) -> Result<Plan> {
    check_transfers(flow)?;
    let mut planner = Planner {
        flow,
        carried: flow.carried.iter().enumerate().map(|(index, it)| (it.before, index)).collect(),
        homes: FxHashMap::default(),
        present: FxHashSet::default(),
        links: Vec::new(),
    };
    let stages = (0..flow.chips.len()).map(|number| planner.stage(number)).collect::<Result<_>>()?;
    Ok(Plan { stages, links: planner.links, finish: finish(flow)? })
}

struct Planner<'a> {
    flow: &'a Flow<'a>,
    /// By its value before a micro-batch, each carried variable's index.
    carried: FxHashMap<TensorId, usize>,
    /// The stage that loads each input, and that changes each carried variable.
    homes: FxHashMap<TensorId, usize>,
    /// The tensors that links have brought to stages.
    present: FxHashSet<(TensorId, usize)>,
    links: Vec<Link>,
}

impl Planner<'_> {
    /// Follows what a stage must make back to where that comes from.
    fn stage(&mut self, number: usize) -> Result<Stage> {
        let (flow, graph) = (self.flow, self.flow.graph);
        let is_ready_here = |tensor: TensorId| flow.ancestry(tensor).stage.unwrap_or(flow.chips.len() - 1) == number;
        let mut stage = Stage::default();
        stage.nodes.extend((0..flow.end).filter(|&position| flow.stages[position] == Some(number)));
        stage.stores.extend(flow.outputs().filter(|port| is_ready_here(port.tensor)).cloned());

        let mut needed: Vec<_> =
            stage.nodes.iter().flat_map(|&position| graph.nodes[position].inputs.clone()).collect();
        needed.extend(stage.stores.iter().map(|port| port.tensor));
        let changed = flow.carried.iter().filter(|it| is_ready_here(it.after) && !self.homes.contains_key(&it.before));
        needed.extend(changed.map(|it| it.before));
        let mut seen = FxHashSet::default();
        while let Some(tensor) = needed.pop() {
            if !seen.insert(tensor) {
                continue;
            }
            let position = graph.position(tensor);
            let is_repeated = position.is_none_or(|position| position < flow.end);
            ensure!(is_repeated, "a pipeline can't return what the update computes");
            let made_in = position.and_then(|position| flow.stages[position]);
            match (made_in.or(self.homes.get(&tensor).copied()), self.carried.get(&tensor), position) {
                // It is computed, loaded or carried in a known stage.
                (Some(home), ..) => self.fetch(tensor, home, number),
                (None, Some(&index), _) => {
                    self.check_carried(index, number)?;
                    self.homes.insert(tensor, number);
                    stage.carried.push(index);
                    needed.push(flow.carried[index].after);
                }
                // An input, which this stage is the first to need.
                (None, None, None) => {
                    self.homes.insert(tensor, number);
                    stage.loads.extend(graph.inputs.iter().find(|port| port.tensor == tensor).cloned());
                }
                (None, None, Some(at)) if matches!(graph.nodes[at].kind, Kind::Variable(_)) => {
                    stage.weights.push(tensor)
                }
                // A cheap node, which every stage that needs it repeats.
                (None, None, Some(at)) => {
                    stage.nodes.insert(at);
                    needed.extend(&graph.nodes[at].inputs);
                }
            }
        }
        Ok(stage)
    }

    /// Brings a tensor to a stage: from the last one before it on the same chip, or else from the one just before.
    fn fetch(&mut self, tensor: TensorId, home: usize, to: usize) {
        if to != home && self.present.insert((tensor, to)) {
            let chips = &self.flow.chips;
            let from = (home..to).rfind(|&stage| chips[stage] == chips[to]).unwrap_or(to - 1);
            self.fetch(tensor, home, from);
            self.links.push(Link { tensor, from, to });
        }
    }

    /// Refuses a variable that is written in a later stage than it is read, as the next micro-batch gets there first.
    fn check_carried(&self, index: usize, read: usize) -> Result<()> {
        let carried = &self.flow.carried[index];
        let Some(written) = self.flow.ancestry(carried.after).stage.filter(|&stage| stage > read) else {
            return Ok(());
        };
        let message = format!(
            "'{}' is read in stage {read} of the pipeline, on IPU {}, but its next value isn't known until stage \
             {written}, on IPU {}; the next micro-batch would read it too early",
            carried.variable.name, self.flow.chips[read], self.flow.chips[written]
        );
        Err(Error::new(message).at(&carried.variable.origin))
    }
}

/// The nodes after the pipeline, and those before its end that they need. Of the micro-batches, they see only the totals
/// and the variables.
fn finish(flow: &Flow<'_>) -> Result<BTreeSet<usize>> {
    let graph = flow.graph;
    let left: FxHashSet<_> = flow.carried.iter().map(|it| it.after).collect();
    let totals: FxHashSet<_> = flow.carried.iter().filter(|it| it.is_total).map(|it| &it.variable.name).collect();
    let is_kept =
        |&position: &usize| !matches!(&graph.nodes[position].kind, Kind::Assign(it) if totals.contains(&it.name));
    let (mut nodes, mut pending) = (BTreeSet::new(), Vec::from_iter((flow.end..graph.nodes.len()).filter(is_kept)));
    while let Some(position) = pending.pop() {
        let node = &graph.nodes[position];
        if nodes.insert(position) {
            for &input in node.inputs.iter().filter(|input| !left.contains(input)) {
                if flow.ancestry(input).varies {
                    let message = "in a pipeline, the update can't read a micro-batch's tensors";
                    return Err(Error::new(message).at(&node.origin));
                }
                pending.extend(graph.position(input));
            }
        }
    }
    Ok(nodes)
}

/// Stages work on different micro-batches, so two of them would use a stream or a remote buffer out of order.
fn check_transfers(flow: &Flow<'_>) -> Result<()> {
    let mut users = FxHashMap::default();
    for (node, &stage) in flow.graph.nodes.iter().zip(&flow.stages) {
        let inner = if let Kind::Control(control) = &node.kind { control.graphs() } else { &[] };
        let graphs = inner.iter().flat_map(|graph| graph.subgraphs().into_iter().chain([graph]));
        for node in graphs.flat_map(|graph| &graph.nodes).chain([node]) {
            let Kind::Op(call) = &node.kind else { continue };
            let Some((name, only_reads)) = channel(call) else { continue };
            let (first, all_read) = users.entry(name).or_insert((stage, true));
            *all_read &= only_reads;
            if *first != stage && !*all_read {
                let message =
                    format!("two stages of a pipeline can't share '{name}', as they would use it out of order");
                return Err(Error::new(message).at(&node.origin));
            }
            *first = first.filter(|_| *first == stage);
        }
    }
    Ok(())
}

/// The name of the stream or the remote buffer that an op uses, and whether the op leaves that as it was.
fn channel(call: &OpCall) -> Option<(&str, bool)> {
    let name = call.attributes.get("stream").or(call.attributes.get("buffer")).filter(|_| call.schema.side_effect)?;
    let Attribute::String(name) = name else { return None };
    Some((name, call.schema.name.starts_with("RemoteLoad")))
}
