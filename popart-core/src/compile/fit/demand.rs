//! What each block asks of a chip: bytes, which are counted in the step's graph, and cycles, which trials tell.

use std::collections::BTreeSet;

use super::plan::{Plan, Subject, label, label_of};
use crate::compile::SessionOptions;
use crate::ir::{Graph, Kind, TensorId, VariableKind};
use crate::primitives::Primitive;
use crate::profile::Profile;
use crate::training::{UPDATE, is_optimizer_state};

#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    /// The bytes of its weights and other variables, but for those that the user keeps in remote memory.
    pub weights: f64,
    /// The bytes of their gradients, or of the sums of those.
    pub gradients: f64,
    pub optimizer_state: f64,
    /// The bytes of its activations that the backward pass reads.
    pub saved: f64,
    /// The cycles of one batch on the tiles, without recomputation.
    pub forward: f64,
    pub backward: f64,
    /// The cycles of its weights' update.
    pub update: f64,
}

/// The bytes of each block, from a labelled step of primitives. Until a trial, cycles are guessed: eight for each
/// byte that a tile writes.
pub(super) fn count(subject: &Subject<'_>, step: &Graph, tiles: usize) -> Vec<Demand> {
    let mut demands = vec![Demand::default(); subject.blocks.list.len()];
    let mut is_saved = vec![false; step.tensor_count()];
    for node in step.nodes.iter().filter(|node| node.origin.marks.backward) {
        node.inputs.iter().for_each(|&input| is_saved[viewed(step, input).index()] = true);
    }
    for node in &step.nodes {
        let Some((block, _)) = label_of(&node.origin) else { continue };
        let (demand, marks) = (&mut demands[block], node.origin.marks);
        for &output in &node.outputs {
            let bytes = step.info(output).bytes() as f64;
            let cycles = 8.0 * bytes / tiles as f64;
            match &node.kind {
                Kind::Variable(_) if marks.remote => {}
                Kind::Variable(it) if it.init.home.is_some() => {}
                Kind::Variable(it) if is_optimizer_state(it) => demand.optimizer_state += bytes,
                Kind::Variable(it) if it.kind == VariableKind::Optimizer => demand.gradients += bytes,
                Kind::Variable(_) => demand.weights += bytes,
                Kind::Constant(_) => {}
                _ if marks.backward => demand.backward += cycles,
                _ if node.origin.op == UPDATE => {}
                _ => {
                    demand.forward += cycles;
                    demand.saved += if is_saved[output.index()] { bytes } else { 0.0 };
                }
            }
        }
    }
    demands
}

/// The tensor whose bytes a view has.
fn viewed(graph: &Graph, mut tensor: TensorId) -> TensorId {
    use Primitive::{Broadcast, Reshape, Transpose};
    while let Some(node) = graph.producer(tensor)
        && matches!(node.kind, Kind::Primitive(Reshape(_) | Transpose(_) | Broadcast(_)))
    {
        tensor = node.inputs[0];
    }
    tensor
}

/// Replaces the blocks' cycles by those in a trial of `plan`, whose program takes this many batches.
pub(super) fn time(demands: &mut [Demand], plan: &Plan, profile: &Profile, batches: usize) {
    demands.iter_mut().for_each(|it| (it.forward, it.backward, it.update) = (0.0, 0.0, 0.0));
    for op in &profile.ops {
        // A pipeline's first stage waits for the inputs, and its last for the outputs, unless IO tiles carry those.
        let port = [("input", 0), ("output", demands.len().saturating_sub(1))].into_iter().find(|it| it.0 == op.name);
        let block = label(&op.layer).map(|(block, _)| block).or(port.map(|(_, block)| block));
        let Some(demand) = block.and_then(|block| demands.get_mut(block)) else { continue };
        let host = if profile.machine.io_tiles == 0 { op.cycles.host } else { 0 };
        let cycles = (op.cycles.compute + op.cycles.exchange + op.cycles.sync + host) as f64;
        match (op.backward, &*op.name) {
            (true, _) => demand.backward += cycles / batches as f64,
            (_, UPDATE) => demand.update += cycles,
            _ => demand.forward += cycles / batches as f64,
        }
    }
    for (demand, _) in demands.iter_mut().zip(&plan.blocks).filter(|(_, block)| block.recomputes) {
        demand.backward = (demand.backward - demand.forward).max(0.0);
    }
}

/// The blocks and lines that have products, unless the user has given one of that line's its share of memory.
pub(super) fn open_products(step: &Graph, options: &SessionOptions) -> BTreeSet<(usize, usize)> {
    let (mut open, mut closed) = (BTreeSet::new(), BTreeSet::new());
    for node in step.all_nodes() {
        let options = match node.kind {
            Kind::Primitive(Primitive::MatMul) => &options.matmul_options,
            Kind::Primitive(
                Primitive::Conv { .. } | Primitive::ConvTranspose { .. } | Primitive::ConvWeights { .. },
            ) => &options.convolution_options,
            _ => continue,
        };
        let Some((block, line)) = label_of(&node.origin) else { continue };
        if options.contains_key("availableMemoryProportion") {
            closed.insert(line);
        } else if node.origin.marks.memory_proportion.is_none() {
            open.insert((block, line));
        }
    }
    open.retain(|(_, line)| !closed.contains(line));
    open
}
