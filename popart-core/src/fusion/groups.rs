//! Deciding which nodes share a task, and the order of the tasks.
//!
//! A group stays open until something outside it needs one of its values, and is scheduled then. A map joins the open groups of
//! the operands that it reads in order. So no open group depends on another, and there can be no cycle.

use popart_kernels::map::Formula;

use super::graph::{FusionGraph, Node, NodeId};
use crate::passes::BuiltIn;
use crate::primitives::Primitive;

/// The least elements that a reduction must read at a time to make computing them on the way worth while.
const MIN_CONTIGUOUS: usize = 64;

/// How many times each node is read by a task or is a result. Nodes that nothing needs have no uses and make none.
pub fn count_uses(graph: &FusionGraph<'_>) -> Vec<usize> {
    let mut uses = vec![0; graph.nodes.len()];
    graph.results.iter().for_each(|(_, result)| uses[result.0] += 1);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if uses[index] > 0 && node.is_computed() {
            node.operands.iter().for_each(|operand| uses[operand.node.0] += 1);
        }
    }
    uses
}

/// The nodes of each task, in order: one node, or maps with at most one root, or maps and then their reduction.
pub fn schedule(graph: &FusionGraph<'_>, uses: &[usize]) -> Vec<Vec<NodeId>> {
    let nodes = graph.nodes.len();
    let mut scheduler =
        Scheduler { graph, uses, leaders: vec![None; nodes], open: vec![Group::default(); nodes], tasks: Vec::new() };
    let mut last_root = None;
    for id in (0..nodes).map(NodeId).filter(|&id| uses[id.0] > 0 && graph[id].is_computed()) {
        // An open root keeps its operands alive, so it doesn't wait beyond the next one unless those are small.
        if graph[id].is_root()
            && let Some(last) = last_root.replace(id)
            && !is_cheap_to_delay(graph, last)
        {
            scheduler.close(last);
        }
        scheduler.add(id);
    }
    (0..nodes).for_each(|leader| scheduler.close_group(leader));
    scheduler.tasks
}

/// Whether waiting for a root's users, which keeps its operands alive instead of its result, takes no more memory.
fn is_cheap_to_delay(graph: &FusionGraph<'_>, root: NodeId) -> bool {
    let operands = graph[root].operands.iter().map(|operand| &graph[operand.node]).filter(|node| node.is_computed());
    operands.map(|node| node.info.bytes()).sum::<usize>() <= graph[root].info.bytes()
}

#[derive(Clone, Default)]
struct Group {
    members: Vec<NodeId>,
    has_root: bool,
    /// How many operands its maps read from outside it.
    inputs: usize,
    /// How many uses its values have outside it.
    outside_uses: usize,
}

struct Scheduler<'a> {
    graph: &'a FusionGraph<'a>,
    uses: &'a [usize],
    /// For each node in an open group, that group's latest member.
    leaders: Vec<Option<usize>>,
    /// The open groups, each under its latest member.
    open: Vec<Group>,
    tasks: Vec<Vec<NodeId>>,
}

impl Scheduler<'_> {
    fn add(&mut self, id: NodeId) {
        let (graph, node) = (self.graph, &self.graph[id]);
        let can_fuse = node.function().is_some() || self.can_absorb_producers(node);
        node.operands.iter().filter(|x| !(can_fuse && graph.is_whole(x))).for_each(|operand| self.close(operand.node));

        let inputs = if can_fuse { node.operands.len() } else { 0 };
        let mut group = Group { members: vec![id], has_root: node.is_root(), inputs, outside_uses: self.uses[id.0] };
        // The latest groups are joined first. One that doesn't fit is closed, and its values are read from memory.
        let mut leaders: Vec<_> = node.operands.iter().filter_map(|operand| self.leaders[operand.node.0]).collect();
        leaders.sort_unstable();
        leaders.dedup();
        for leader in leaders.into_iter().rev() {
            let links = node.operands.iter().filter(|operand| self.leaders[operand.node.0] == Some(leader)).count();
            let rewrite = if self.open[leader].has_root { BuiltIn::FuseEpilogues } else { BuiltIn::FuseElementwise };
            if graph.is_on(rewrite) && group.has_room_for(&self.open[leader]) {
                group.absorb(std::mem::take(&mut self.open[leader]), links);
            } else {
                self.close_group(leader);
            }
        }
        group.members.iter().for_each(|member| self.leaders[member.0] = Some(id.0));
        self.open[id.0] = group;
        if node.function().is_none() && !node.is_root() {
            self.close(id);
        }
    }

    /// Whether a node is a reduction of maps that nothing else needs.
    fn can_absorb_producers(&self, node: &Node) -> bool {
        let Some(Primitive::Reduce { axes, .. }) = node.primitive() else { return false };
        let shape = node.operands[0].layout.shape();
        let long_axes = || (0..shape.len()).rev().filter(|&axis| shape[axis] != 1);
        let is_innermost_reduced = long_axes().next().is_some_and(|axis| axes.contains(&axis));
        let contiguous =
            long_axes().take_while(|axis| axes.contains(axis) == is_innermost_reduced).map(|axis| shape[axis]);
        let group = self.leaders[node.operands[0].node.0].map(|leader| &self.open[leader]);
        contiguous.product::<usize>() >= MIN_CONTIGUOUS
            && group.is_some_and(|group| !group.has_root && group.outside_uses == 1)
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
        size <= Formula::MAX_FUSED_OPS && !(self.has_root && other.has_root)
    }

    /// Takes in a group that the latest member reads `links` times.
    fn absorb(&mut self, other: Self, links: usize) {
        self.members.extend(other.members);
        self.has_root |= other.has_root;
        self.inputs = self.inputs + other.inputs - links;
        self.outside_uses = self.outside_uses + other.outside_uses - links;
    }
}
