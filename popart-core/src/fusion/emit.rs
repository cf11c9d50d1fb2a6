//! Writing a fusion graph into a program.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::graph::{FusionGraph, NodeId, Op};
use super::groups::{count_uses, schedule};
use super::tasks::{Fused, fuse, main_member};
use crate::lowering::BasicBlock;
use crate::program::{Action, BufferId, Derivation, Program, Storage};
use crate::types::{Origin, Source};

impl FusionGraph<'_> {
    /// Adds the tasks, and binds the tensors that are needed after the block.
    pub fn emit(&self, block: &mut BasicBlock<'_>) {
        let mut emitter = Emitter { graph: self, uses: count_uses(self), buffers: vec![None; self.nodes.len()] };
        let mut is_credited = vec![false; self.nodes.len()];
        for members in schedule(self, &emitter.uses) {
            let inner_uses = |id| members.iter().flat_map(|&it| &self[it].operands).filter(|x| x.node == id).count();
            let outputs = members.iter().copied().filter(|&id| emitter.uses[id.0] > inner_uses(id)).collect();
            let Fused { computation, reads, writes } = fuse(self, &members, outputs, &emitter.uses);
            let [reads, writes] =
                [reads, writes].map(|ids| ids.into_iter().map(|id| emitter.buffer(id, block.program)).collect());
            let origin = &self[main_member(self, &members)].origin;
            let task = block.program.run(Action::Compute(Arc::new(computation)), reads, writes, origin);
            block.program[task].fused = emitter.origins(members, &mut is_credited);
        }
        for &(tensor, id) in &self.results {
            let buffer = emitter.buffer(id, block.program);
            block.bind(tensor, buffer);
        }
    }
}

struct Emitter<'a> {
    graph: &'a FusionGraph<'a>,
    uses: Vec<usize>,
    /// For each node, once a task has named it.
    buffers: Vec<Option<BufferId>>,
}

impl Emitter<'_> {
    fn buffer(&mut self, id: NodeId, program: &mut Program) -> BufferId {
        let node = &self.graph[id];
        let storage = match (self.buffers[id.0], &node.op) {
            (Some(buffer), _) | (_, &(Op::Given(buffer) | Op::Constant(_, Some(buffer)))) => return buffer,
            (_, Op::Constant(data, None)) => Storage::Constant(data.clone()),
            _ if node.is_computed() => Storage::Temporary,
            _ => Storage::Derived(self.derivation(id, program)),
        };
        *self.buffers[id.0].insert(program.buffer(node.info.clone(), storage, &node.origin).buffer)
    }

    /// The program that makes a node from the weights that it depends on.
    fn derivation(&mut self, target: NodeId, outer: &mut Program) -> Derivation {
        let graph = self.graph;
        // Nothing in it may depend on where the weights are used, or programs wouldn't share what it makes.
        let origin = Origin::new("", Source::Text("weights".into()));
        let (mut program, mut sources) = (Program::default(), Vec::new());
        let (mut buffers, mut computed, mut pending) = (BTreeMap::new(), BTreeSet::new(), vec![target]);
        while let Some(id) = pending.pop() {
            if buffers.contains_key(&id) {
                continue;
            }
            let storage = if let Op::Compute(_) = graph[id].op {
                computed.insert(id);
                if id == target { Storage::Output(0) } else { Storage::Temporary }
            } else {
                sources.push(self.buffer(id, outer));
                Storage::Input(sources.len() - 1)
            };
            buffers.insert(id, program.buffer(graph[id].info.clone(), storage, &origin).buffer);
            pending.extend(graph[id].operands.iter().map(|operand| operand.node));
        }
        for id in computed {
            let Fused { computation, reads, .. } = fuse(graph, &[id], vec![id], &self.uses);
            let reads = reads.iter().map(|read| buffers[read]).collect();
            program.run(Action::Compute(Arc::new(computation)), reads, vec![buffers[&id]], &origin);
        }
        Derivation { sources, program: Arc::new(program) }
    }

    /// The ops that a task's members serve, with those that rewrites have replaced by them, if there are several.
    fn origins(&self, mut nodes: Vec<NodeId>, is_credited: &mut [bool]) -> Vec<Origin> {
        let (graph, mut next) = (self.graph, 0);
        while let Some(&id) = nodes.get(next) {
            let earlier =
                graph[id].operands.iter().map(|operand| operand.node).chain(graph[id].replaces.iter().copied());
            let replaced = earlier.filter(|it| self.uses[it.0] == 0 && graph[*it].is_computed());
            nodes.extend(replaced.filter(|it| !std::mem::replace(&mut is_credited[it.0], true)));
            next += 1;
        }
        nodes.sort_unstable();
        let mut seen = FxHashSet::default();
        let origins = nodes.into_iter().map(|id| &graph[id].origin).filter(|origin| seen.insert(*origin));
        let origins: Vec<_> = origins.cloned().collect();
        if origins.len() > 1 { origins } else { Vec::new() }
    }
}
