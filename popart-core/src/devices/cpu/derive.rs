//! Buffers that depend only on weights, and so are made once.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use popart_kernels::ThreadPool;
use popart_kernels::memory::Operands;

use super::flow::{Flow, NodeId, Op};
use super::fuse::unanchored;
use crate::program::{Derivation, Kernel, run_kernel};
use crate::types::{DataType, Result, TensorData, TensorInfo, Unpack};

/// Kernels that run one after another, of which only the last one's result is kept.
struct Recipe(Vec<Stage>);

struct Stage {
    kernel: Arc<dyn Kernel>,
    /// Numbers of the recipe's sources and, after those, of its earlier stages.
    reads: Vec<usize>,
    info: TensorInfo,
}

/// How a node that isn't computed by a task is made from the given ones.
pub fn derivation(flow: &Flow<'_>, id: NodeId) -> Derivation {
    let (mut ancestors, mut pending) = (BTreeSet::new(), vec![id]);
    let mut in_order = Vec::new();
    while let Some(next) = pending.pop() {
        if ancestors.insert(next) {
            in_order.push(next);
            pending.extend(flow[next].operands.iter().map(|operand| operand.node));
        }
    }
    let given = |id: &NodeId| if let Op::Given(buffer, _) = flow[*id].op { Some(buffer) } else { None };
    let sources: Vec<_> = in_order.iter().filter_map(given).collect();
    in_order.retain(|id| given(id).is_some());
    in_order.extend(ancestors.into_iter().filter(|id| given(id).is_none()));
    let number = |id: NodeId| in_order.iter().position(|&other| other == id).expect("an operand is an ancestor");

    let mut key = String::new();
    let stage = |&id: &NodeId| {
        let node = &flow[id];
        _ = match &node.op {
            Op::Kernel { key: name, .. } => {
                write!(key, "{name} of {:?};", node.operands.iter().map(|x| number(x.node)).collect::<Vec<_>>())
            }
            Op::Primitive(primitive) => {
                let operands: Vec<_> =
                    node.operands.iter().map(|x| (number(x.node), flow.data_type(x), &x.layout)).collect();
                write!(key, "{primitive:?} of {operands:?};")
            }
            _ => unreachable!("the node isn't derived"),
        };
        let fused = unanchored(flow, &[id], vec![id]);
        Stage { kernel: fused.kernel, reads: fused.reads.into_iter().map(number).collect(), info: node.info.clone() }
    };
    let recipe = Recipe(in_order[sources.len()..].iter().map(stage).collect());
    Derivation { key, sources, kernel: Arc::new(recipe) }
}

impl Stage {
    fn reads<'a>(&self, sources: &[&'a [u8]], made: &'a [TensorData]) -> Vec<&'a [u8]> {
        self.reads
            .iter()
            .map(|&read| sources.get(read).copied().unwrap_or_else(|| made[read - sources.len()].bytes()))
            .collect()
    }
}

/// It runs outside any step, and so it may allocate.
impl Kernel for Recipe {
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let (last, earlier) = self.0.split_last().expect("a recipe has a stage");
        let mut made = Vec::new();
        for stage in earlier {
            made.push(run_kernel(&*stage.kernel, &stage.reads(operands.reads, &made), stage.info.clone(), pool)?);
        }
        let reads = &last.reads(operands.reads, &made);
        let mut scratch = TensorData::zeros(TensorInfo::new(DataType::U8, [last.kernel.scratch_bytes()]))?;
        let (shared, writes) = (&vec![None; reads.len()], &mut [&mut *operands.writes[0]]);
        last.kernel.run(Operands { reads, shared, writes, scratch: scratch.bytes_mut()? }, pool)
    }

    fn inverse(&self) -> Option<Unpack> {
        if let [only] = &self.0[..] { only.kernel.inverse() } else { None }
    }
}
