//! The host's processor.
//!
//! A run of primitives becomes a `flow`, in which views cost nothing. As it is built, `recognise`, `joins` and `attention` put
//! fused kernels in place of their spelt-out forms, `windows` turns images channels-last, and `product` and
//! `convolution` pack weights. Then `groups` decides what shares a task, `fuse` and `anchored` make each task's kernel,
//! and `derive` takes out what depends only on weights.

mod anchored;
mod attention;
mod build;
mod convolution;
mod derive;
mod emit;
mod flow;
mod fuse;
mod groups;
mod joins;
mod product;
mod recognise;
#[cfg(test)]
mod tests;
mod windows;

use popart_kernels::ThreadPool;
use rustc_hash::FxHashMap;

use crate::ir::{Kind, TensorId};
use crate::lowering::{Run, Target};
use crate::program::Storage;
use crate::types::Result;
use flow::{Flow, View};

/// The target that fuses and packs.
pub struct Cpu<'a> {
    /// Like the pools that will run the program.
    pub pool: &'a ThreadPool,
    /// Whether the operands of products and convolutions of `f32` are rounded to `bf16`.
    pub bf16_products: bool,
}

impl Target for Cpu<'_> {
    fn lower(&mut self, run: &mut Run<'_>) -> Result<()> {
        let mut uses = FxHashMap::<TensorId, usize>::default();
        run.nodes.iter().flat_map(|node| &node.inputs).for_each(|&input| *uses.entry(input).or_default() += 1);

        let mut flow = Flow::new(self.pool, self.bf16_products);
        let (mut views, mut needed, mut results) = (FxHashMap::<TensorId, View>::default(), Vec::new(), Vec::new());
        for node in run.nodes {
            let (Kind::Primitive(primitive), tensor) = (&node.kind, node.outputs[0]) else { continue };
            flow.origin = node.origin.clone();
            let operand =
                |&input: &TensorId| views.entry(input).or_insert_with(|| given(&mut flow, run, input)).clone();
            let operands: Vec<_> = node.inputs.iter().map(operand).collect();
            let view = flow.push(primitive, &operands, run.graph.info(tensor));
            let is_needed = run.is_needed_later(tensor);
            let uses = uses.get(&tensor).unwrap_or(&0) + usize::from(is_needed);
            flow.nodes[view.node.0].other_uses += uses.saturating_sub(1);
            if is_needed {
                needed.push(tensor);
                results.push(flow.whole(&view).node);
            }
            views.insert(tensor, view);
        }
        let buffers = emit::emit(&flow, &results, run.program);
        needed.into_iter().zip(buffers).for_each(|(tensor, buffer)| run.bind(tensor, buffer));
        Ok(())
    }
}

fn given(flow: &mut Flow<'_>, run: &Run<'_>, tensor: TensorId) -> View {
    let buffer = run.value(tensor).expect("what a run reads from outside is bound").buffer;
    let constant = if let Storage::Constant(data) = &run.program[buffer].storage { Some(data.clone()) } else { None };
    flow.given(buffer, run.graph.info(tensor).clone(), constant, run.is_fixed(buffer))
}
