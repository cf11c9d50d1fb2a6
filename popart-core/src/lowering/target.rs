//! What a device contributes to lowering.

use std::sync::Arc;

use popart_kernels::ThreadPool;
use rustc_hash::FxHashSet;

use crate::ir::{Graph, Kind, Node, TensorId};
use crate::primitives::{Primitive, kernels};
use crate::program::{BufferId, Program, ProgramBuilder, Storage, Value};
use crate::types::Result;

/// A device's way of computing primitives.
pub trait Target {
    /// Adds the tasks for a run of primitives, and binds at least the tensors that are needed after it.
    fn lower(&mut self, run: &mut Run<'_>) -> Result<()>;

    /// Whether a subgraph that is called is lowered once, and not at each call.
    fn shares_code(&self) -> bool {
        false
    }

    /// How many tiles each chip computes on, if the device has tiles.
    fn tiles(&self) -> Option<usize> {
        None
    }

    /// Completes the program, once it has all its tasks.
    fn finish(&mut self, _program: &mut Program) -> Result<()> {
        Ok(())
    }
}

/// Primitives with no control flow or side effect between them, which a target may reorder and fuse.
pub struct Run<'a> {
    /// The graph that they are part of.
    pub graph: &'a Graph,
    /// The primitives, in order. What they read from outside the run is bound already.
    pub nodes: &'a [&'a Node],
    /// The program so far.
    pub program: &'a mut ProgramBuilder,
    pub(super) values: &'a mut [Option<Value>],
    pub(super) last_reads: &'a [usize],
    pub(super) end: usize,
    pub(super) assigned: &'a FxHashSet<Arc<str>>,
}

impl Run<'_> {
    /// Where a tensor is, if it is bound.
    pub fn value(&self, tensor: TensorId) -> Option<&Value> {
        self.values[tensor.index()].as_ref()
    }

    /// Says that a buffer holds a tensor. Nothing may write the buffer afterwards.
    pub fn bind(&mut self, tensor: TensorId, buffer: BufferId) {
        self.values[tensor.index()] = Some(Value { buffer, info: self.graph.info(tensor).clone() });
    }

    /// Whether something after the run reads a tensor.
    pub fn is_needed_later(&self, tensor: TensorId) -> bool {
        self.last_reads[tensor.index()] >= self.end
    }

    /// Whether a buffer is the same in every run until the user writes weights, so that others can be derived from it.
    pub fn is_fixed(&self, buffer: BufferId) -> bool {
        match &self.program[buffer].storage {
            Storage::Constant(_) | Storage::Derived(_) => true,
            Storage::Variable { name, .. } => !self.assigned.contains(name),
            _ => false,
        }
    }

    /// Lowers a node, whose inputs must be bound, to its plain kernel. A reshape needs none.
    pub fn lower_plainly(&mut self, node: &Node, pool: &ThreadPool) {
        let Kind::Primitive(primitive) = &node.kind else { unreachable!("a run has only primitives") };
        let reads: Vec<_> =
            node.inputs.iter().map(|&input| self.value(input).expect("an input is bound").buffer).collect();
        let result = self.graph.info(node.outputs[0]);
        let buffer = match primitive {
            Primitive::Reshape(_) => reads[0],
            _ => {
                let kernel = kernels::plain(primitive, &self.graph.infos(&node.inputs), result, pool);
                self.program.compute(kernel, reads, result.clone(), &node.origin).buffer
            }
        };
        self.bind(node.outputs[0], buffer);
    }
}

/// The target that gives each primitive its plain kernel, for threads like these.
pub struct Plain<'a>(pub &'a ThreadPool);

impl Target for Plain<'_> {
    fn lower(&mut self, run: &mut Run<'_>) -> Result<()> {
        run.nodes.iter().for_each(|node| run.lower_plainly(node, self.0));
        Ok(())
    }
}
