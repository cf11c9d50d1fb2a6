//! Kernels that finish their results while those are still in registers or in cache.

use std::sync::Arc;

use popart_kernels::lines::Lines;
use popart_kernels::map::Map;
use popart_kernels::matmul::Epilogue;
use popart_kernels::{Layout, ThreadPool};

use super::flow::{Anchor, Flow, Node, NodeId, Op, View};
use super::fuse::{Fused, Maps};
use crate::primitives::Function;
use crate::primitives::kernels::{lines, sources};
use crate::program::{Kernel, Operands};
use crate::types::{DataType, Result};

/// An anchor and its epilogue. Its reads are the anchor's, the bias, the addend and then the map's, and its writes are
/// the anchor's result and then the map's.
struct Anchored {
    anchor: Arc<dyn Anchor>,
    bias: Option<usize>,
    addend: Option<usize>,
    clamp: Option<[f32; 2]>,
    then: Option<Map>,
    first_of_map: usize,
}

impl Kernel for Anchored {
    fn run(&self, Operands { reads, shared, writes, scratch }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let (result, outputs) = writes.split_first_mut().expect("an anchor has a result");
        let [bias, addend] = [self.bias, self.addend].map(|read| read.map(|read| bytemuck::cast_slice(reads[read])));
        let epilogue = Epilogue { bias, addend, clamp: self.clamp, then: None };
        match &self.then {
            None => self.anchor.run(pool, reads, result, scratch, &epilogue),
            Some(map) => {
                let shared = shared[self.first_of_map..].iter().map(|write| write.map(|write| write - 1));
                let bound =
                    map.bind(sources(&reads[self.first_of_map..], shared), outputs.iter_mut().map(|x| &mut **x));
                bound.after(|then| {
                    self.anchor.run(pool, reads, result, scratch, &Epilogue { then: Some(then), ..epilogue })
                });
            }
        }
        Ok(())
    }

    fn scratch_bytes(&self) -> usize {
        self.anchor.scratch_bytes()
    }

    fn shares(&self, read: usize, write: usize) -> bool {
        let ports = read.checked_sub(self.first_of_map).zip(write.checked_sub(1));
        ports.zip(self.then.as_ref()).is_some_and(|((input, output), map)| map.may_share(input, output))
    }
}

impl Anchor for Lines {
    fn run(&self, pool: &ThreadPool, reads: &[&[u8]], result: &mut [u8], scratch: &mut [u8], epilogue: &Epilogue<'_>) {
        self.run(pool, reads[0], result, scratch, epilogue.then);
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes()
    }

    fn finishes_in_registers(&self) -> bool {
        false
    }
}

/// The kernel of an anchor and the maps that are grouped with it, of which `outputs` are needed elsewhere.
pub fn fuse(flow: &Flow<'_>, anchor: NodeId, members: &[NodeId], outputs: Vec<NodeId>, uses: &[usize]) -> Fused {
    let node = &flow[anchor];
    let mut reads: Vec<_> = node.operands.iter().map(|operand| operand.node).collect();
    let mut kernel =
        Anchored { anchor: anchor_of(flow, node), bias: None, addend: None, clamp: None, then: None, first_of_map: 0 };
    let mut maps: Vec<_> = members.iter().copied().filter(|&member| member != anchor).collect();

    let mut head = anchor;
    let in_registers = kernel.anchor.finishes_in_registers() && node.info.data_type() == DataType::F32;
    while in_registers
        && uses[head.0] == 1
        && let Some(place) = maps.iter().position(|&map| flow[map].operands.iter().any(|x| x.node == head))
        && let Some(other) = flow[maps[place]].operands.iter().find(|x| !members.contains(&x.node))
        && kernel.take(flow, node, flow[maps[place]].function(), other, &mut reads)
    {
        head = maps.remove(place);
    }
    kernel.first_of_map = reads.len();
    if maps.is_empty() {
        return Fused { kernel: Arc::new(kernel), reads, writes: vec![head] };
    }

    let mut then = Maps::new(flow, node.info.elements());
    then.start_from(head);
    then.apply(&maps);
    let writes = place_outputs(flow, head, outputs, &mut then);
    reads.extend(then.reads);
    Fused { kernel: Arc::new(Anchored { then: Some(Map::new(then.formula)), ..kernel }), reads, writes }
}

fn anchor_of(flow: &Flow<'_>, node: &Node) -> Arc<dyn Anchor> {
    match &node.op {
        Op::Product(product) => product.clone(),
        Op::Convolution(convolution) => convolution.clone(),
        Op::Primitive(primitive) => Arc::new(lines(primitive, &node.info, flow.pool.isa())),
        Op::Given(..) | Op::Kernel { .. } => unreachable!("the node is no anchor"),
    }
}

/// Says where the map writes each output, and gives the task's writes.
///
/// An output replaces the anchor's result, unless that is needed too, or the map may be updating a variable in place.
fn place_outputs(flow: &Flow<'_>, head: NodeId, mut outputs: Vec<NodeId>, then: &mut Maps<'_>) -> Vec<NodeId> {
    let extent = |id: NodeId| (flow[id].info.elements(), flow[id].info.data_type().size());
    let is_like = |id: NodeId| extent(id) == extent(head);
    let updates =
        then.reads.iter().any(|&read| is_like(read) && !flow[read].is_computed() && flow[read].derivation.is_none());
    let place =
        outputs.iter().position(|&id| id == head).or_else(|| outputs.iter().position(|&id| is_like(id) && !updates));
    let first = place.map_or(head, |place| outputs.remove(place));
    if let Some(value) = then.value(first).filter(|_| first != head) {
        then.formula.output_to_root(value);
    }
    outputs.iter().for_each(|&id| then.output(id));
    outputs.insert(0, first);
    outputs
}

impl Anchored {
    /// Has the anchor apply a function of its result so far and `other`, if it can.
    fn take(
        &mut self,
        flow: &Flow<'_>,
        anchor: &Node,
        function: Option<Function>,
        other: &View,
        reads: &mut Vec<NodeId>,
    ) -> bool {
        let columns = &anchor.info.shape()[anchor.info.rank() - 1..];
        let is_bias = || other.layout.merged() == Layout::contiguous(columns).broadcast(anchor.info.shape()).merged();
        let mut read = || {
            reads.push(other.node);
            Some(reads.len() - 1)
        };
        let limit = flow.number(other).filter(|limit| !limit.is_nan()).map(|limit| limit as f32);
        match (function, self.clamp, limit) {
            (Some(Function::Add), None, _)
                if self.bias.is_none() && flow[other.node].info.elements() == columns[0] && is_bias() =>
            {
                self.bias = read();
            }
            (Some(Function::Add), None, _) if self.addend.is_none() && flow.is_whole(other) => self.addend = read(),
            (Some(Function::Max), None, Some(low)) => self.clamp = Some([low, f32::INFINITY]),
            (Some(Function::Min), None, Some(high)) => self.clamp = Some([f32::NEG_INFINITY, high]),
            (Some(Function::Min), Some([low, f32::INFINITY]), Some(high)) if low <= high => {
                self.clamp = Some([low, high])
            }
            _ => return false,
        }
        true
    }
}
