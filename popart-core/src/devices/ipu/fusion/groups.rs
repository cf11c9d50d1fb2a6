//! Deciding which maps share a vertex, and the order of the compute sets.
//!
//! A group stays open, and takes in the maps that read it, until another compute set runs. It waits only for those that
//! are small beside it, such as the ones that make its scalars, so it keeps no operand alive across anything large.

use std::collections::BTreeMap;

use super::dataflow::{Dataflow, Op};
use super::inlining::{Body, bodies};

/// An open group waits for work on this many times fewer elements.
const SMALL: usize = 16;

/// The nodes of one compute set.
pub struct Group {
    /// In order. They are maps and at most one draw of random bits, or another node after those inlined into it.
    pub nodes: Vec<usize>,
    /// Those that get memory.
    pub outputs: Vec<usize>,
}

/// The compute sets of a block, in order.
pub fn groups(flow: &Dataflow<'_>) -> Vec<Group> {
    let bodies = bodies(flow);
    let running = || bodies.iter().enumerate().filter_map(|(id, body)| Some((id, body.as_ref()?)));
    let mut last_readers = Vec::from_iter(flow.nodes.iter().map(|node| if node.is_result { usize::MAX } else { 0 }));
    for (id, body) in running() {
        body.reads(flow).for_each(|view| last_readers[view.node] = last_readers[view.node].max(id));
    }
    let leaders = vec![None; flow.nodes.len()];
    let mut grouper = Grouper { flow, last_readers, leaders, open: BTreeMap::new(), groups: Vec::new() };
    running().for_each(|(id, body)| grouper.add(id, body));
    Vec::from_iter(grouper.open.keys().copied()).into_iter().for_each(|leader| grouper.emit(leader));
    grouper.groups
}

struct OpenGroup {
    body: Body,
    /// Its nodes, but for those that are inlined.
    members: Vec<usize>,
}

struct Grouper<'a> {
    flow: &'a Dataflow<'a>,
    last_readers: Vec<usize>,
    /// For each member of an open group, that group's latest member.
    leaders: Vec<Option<usize>>,
    /// Each under its latest member. None reads another, so they can run in any order.
    open: BTreeMap<usize, OpenGroup>,
    groups: Vec<Group>,
}

impl Grouper<'_> {
    fn add(&mut self, id: usize, body: &Body) {
        let (flow, node) = (self.flow, &self.flow.nodes[id]);
        let is_map = node.function().is_some();
        for view in body.reads(flow) {
            if !(is_map && view.is_whole && node.is_beside(&flow.nodes[view.node])) {
                self.leaders[view.node].inspect(|&leader| self.close(leader));
            }
        }
        let mut group = OpenGroup { body: body.clone(), members: vec![id] };
        for view in body.reads(flow) {
            let Some(leader) = self.leaders[view.node].filter(|leader| self.open.contains_key(leader)) else {
                continue;
            };
            let joined = group.body.with(&self.open[&leader].body);
            if joined.fits(flow) {
                group.body = joined;
                group.members.extend(self.open.remove(&leader).into_iter().flat_map(|other| other.members));
            } else {
                self.close(leader);
            }
        }
        group.members.iter().for_each(|&member| self.leaders[member] = Some(id));
        self.open.insert(id, group);
        if !(flow.fusion.maps && (is_map || node.is_random())) {
            self.close(id);
        }
    }

    /// Runs a group, after the earlier ones that can't wait for it.
    fn close(&mut self, leader: usize) {
        let (flow, node) = (self.flow, &self.flow.nodes[leader]);
        let size = node.operands.iter().map(|view| view.layout.count()).fold(node.info.elements(), usize::max);
        let waits = |elements: usize| size < elements && size <= (elements / SMALL).max(1);
        let earlier = self.open.range(..leader).map(|(&other, _)| other);
        let due = Vec::from_iter(earlier.filter(|&other| !waits(flow.nodes[other].info.elements())));
        due.into_iter().chain([leader]).for_each(|leader| self.emit(leader));
    }

    fn emit(&mut self, leader: usize) {
        let OpenGroup { body, mut members } = self.open.remove(&leader).expect("the group is open");
        members.iter().for_each(|&member| self.leaders[member] = None);
        let is_map = matches!(self.flow.nodes[leader].op, Op::Map(_));
        members.retain(|&member| self.last_readers[member] > leader || !is_map);
        members.sort_unstable();
        if !members.is_empty() {
            self.groups.push(Group { nodes: body.nodes.into_vec(), outputs: members });
        }
    }
}
