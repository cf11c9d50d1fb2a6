//! Writing a flow into a program.

use super::derive::derivation;
use super::flow::{Flow, NodeId, Op};
use super::fuse::fuse;
use super::groups::{count_uses, schedule};
use crate::program::{Action, BufferId, ProgramBuilder, Storage};

/// Adds the tasks that compute `results`, and gives the buffers that hold those.
pub fn emit(flow: &Flow<'_>, results: &[NodeId], program: &mut ProgramBuilder) -> Vec<BufferId> {
    let mut buffers = vec![None; flow.nodes.len()];
    let mut buffer =
        |id: NodeId, program: &mut ProgramBuilder| *buffers[id.0].get_or_insert_with(|| new_buffer(flow, id, program));
    let uses = count_uses(flow, results);
    for members in schedule(flow, &uses) {
        let fused = fuse(flow, &members, &uses);
        let [reads, writes] =
            [fused.reads, fused.writes].map(|ids| ids.into_iter().map(|id| buffer(id, program)).collect());
        let main = members.iter().find(|&&member| flow[member].is_anchor()).unwrap_or(&members[members.len() - 1]);
        program.run(Action::Compute(fused.kernel), reads, writes, &flow[*main].origin);
    }
    results.iter().map(|&result| buffer(result, program)).collect()
}

fn new_buffer(flow: &Flow<'_>, id: NodeId, program: &mut ProgramBuilder) -> BufferId {
    let node = &flow[id];
    let storage = match &node.op {
        Op::Given(buffer, _) => return *buffer,
        _ if node.is_computed() => Storage::Temporary,
        _ => Storage::Derived(derivation(flow, id)),
    };
    program.buffer(node.info.clone(), storage, &node.origin).buffer
}
