//! Deciding which nodes share a task, and the order of the tasks.
//!
//! A group stays open until something outside it needs one of its values, and runs then. A map joins the open groups of
//! the operands that it reads in order. So no open group depends on another, and there can be no cycle.

use popart_kernels::map::Formula;

use super::flow::{Flow, Node, NodeId, Op};
use crate::primitives::Primitive;

/// The least elements that a reduction must read at a time to make computing them on the way worth while.
const LONG_RUN: usize = 64;

/// How many times each node is read by a task or is a result. Nodes that nothing needs have no uses and make none.
pub fn count_uses(flow: &Flow<'_>, results: &[NodeId]) -> Vec<usize> {
    let mut uses = vec![0; flow.nodes.len()];
    results.iter().for_each(|result| uses[result.0] += 1);
    for (index, node) in flow.nodes.iter().enumerate().rev() {
        if uses[index] > 0 && node.is_computed() {
            node.operands.iter().for_each(|operand| uses[operand.node.0] += 1);
        }
    }
    uses
}

/// The nodes of each task, in order: one node, or maps with at most one anchor, or maps and then their reduction.
pub fn schedule(flow: &Flow<'_>, uses: &[usize]) -> Vec<Vec<NodeId>> {
    let nodes = flow.nodes.len();
    let mut scheduler =
        Scheduler { flow, uses, leaders: vec![None; nodes], open: vec![Group::default(); nodes], tasks: Vec::new() };
    let mut last_anchor = None;
    for id in (0..nodes).map(NodeId).filter(|&id| uses[id.0] > 0 && flow[id].is_computed()) {
        if flow[id].is_anchor() {
            last_anchor
                .replace(id)
                .filter(|&last| !is_cheap_to_delay(flow, last))
                .inspect(|&last| scheduler.close(last));
        }
        scheduler.add(id);
    }
    (0..nodes).for_each(|leader| scheduler.close_group(leader));
    scheduler.tasks
}

/// Whether waiting for an anchor's users, which keeps its operands alive instead of its result, takes no more memory.
fn is_cheap_to_delay(flow: &Flow<'_>, anchor: NodeId) -> bool {
    let operands = flow[anchor].operands.iter().map(|operand| &flow[operand.node]).filter(|node| node.is_computed());
    operands.map(|node| node.info.bytes()).sum::<usize>() <= flow[anchor].info.bytes()
}

#[derive(Clone, Default)]
struct Group {
    members: Vec<NodeId>,
    has_anchor: bool,
    /// How many operands its maps read from outside it.
    inputs: usize,
    /// How many uses its values have outside it.
    outside_uses: usize,
}

struct Scheduler<'a> {
    flow: &'a Flow<'a>,
    uses: &'a [usize],
    /// For each node in an open group, that group's latest member.
    leaders: Vec<Option<usize>>,
    /// The open groups, each under its latest member.
    open: Vec<Group>,
    tasks: Vec<Vec<NodeId>>,
}

impl Scheduler<'_> {
    fn add(&mut self, id: NodeId) {
        let (flow, node) = (self.flow, &self.flow[id]);
        let can_fuse = node.function().is_some() || self.can_absorb_producers(node);
        node.operands.iter().filter(|x| !(can_fuse && flow.is_whole(x))).for_each(|operand| self.close(operand.node));

        let inputs = if can_fuse { node.operands.len() } else { 0 };
        let mut group =
            Group { members: vec![id], has_anchor: node.is_anchor(), inputs, outside_uses: self.uses[id.0] };
        let mut leaders: Vec<_> = node.operands.iter().filter_map(|operand| self.leaders[operand.node.0]).collect();
        leaders.sort_unstable();
        leaders.dedup();
        for leader in leaders.into_iter().rev() {
            let links = node.operands.iter().filter(|operand| self.leaders[operand.node.0] == Some(leader)).count();
            if group.has_room_for(&self.open[leader]) {
                group.absorb(std::mem::take(&mut self.open[leader]), links);
            } else {
                self.close_group(leader);
            }
        }
        group.members.iter().for_each(|member| self.leaders[member.0] = Some(id.0));
        self.open[id.0] = group;
        if node.function().is_none() && !node.is_anchor() {
            self.close(id);
        }
    }

    /// Whether a node is a reduction of maps that nothing else needs.
    fn can_absorb_producers(&self, node: &Node) -> bool {
        let Op::Primitive(Primitive::Reduce { axes, .. }) = &node.op else { return false };
        let shape = node.operands[0].layout.shape();
        let long_axes = || (0..shape.len()).rev().filter(|&axis| shape[axis] != 1);
        let is_innermost_reduced = long_axes().next().is_some_and(|axis| axes.contains(&axis));
        let run = long_axes().take_while(|axis| axes.contains(axis) == is_innermost_reduced).map(|axis| shape[axis]);
        let group = self.leaders[node.operands[0].node.0].map(|leader| &self.open[leader]);
        run.product::<usize>() >= LONG_RUN && group.is_some_and(|group| !group.has_anchor && group.outside_uses == 1)
    }

    fn close(&mut self, member: NodeId) {
        self.leaders[member.0].inspect(|&leader| self.close_group(leader));
    }

    fn close_group(&mut self, leader: usize) {
        let mut members = std::mem::take(&mut self.open[leader]).members;
        members.iter().for_each(|member| self.leaders[member.0] = None);
        members.sort_unstable();
        self.tasks.extend(Some(members).filter(|members| !members.is_empty()));
    }
}

impl Group {
    fn has_room_for(&self, other: &Self) -> bool {
        let size = (self.members.len() + other.members.len()).max(self.inputs + other.inputs);
        size <= Formula::MAX_FUSED_OPS && !(self.has_anchor && other.has_anchor)
    }

    /// Takes in a group that the latest member reads `links` times.
    fn absorb(&mut self, other: Self, links: usize) {
        self.members.extend(other.members);
        self.has_anchor |= other.has_anchor;
        self.inputs = self.inputs + other.inputs - links;
        self.outside_uses = self.outside_uses + other.outside_uses - links;
    }
}
