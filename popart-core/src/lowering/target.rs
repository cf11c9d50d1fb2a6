//! What a device contributes to lowering.

use std::any::Any;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::ir::{Graph, Kind, Node, TensorId};
use crate::primitives::Primitive;
use crate::program::{Action, BufferId, Computation, Program, Storage, Value};
use crate::types::Result;

/// A way of turning primitives into tasks.
pub trait Target {
    /// Adds the tasks for a basic block, and binds at least the tensors that are needed after it.
    fn lower(&mut self, block: &mut BasicBlock<'_>) -> Result<()>;

    /// Whether a subgraph that is called is lowered once, and not at each call.
    fn shares_code(&self) -> bool {
        false
    }

    /// What the device keeps beside the program, for the ops that know how to add to that.
    fn side_tables(&mut self) -> Option<&mut dyn Any> {
        None
    }
}

/// Primitives with no control flow or side effect between them, which a target may reorder and fuse.
pub struct BasicBlock<'a> {
    /// The graph that they are part of.
    pub graph: &'a Graph,
    /// The primitives, in order. What they read from outside the block is bound already.
    pub nodes: &'a [&'a Node],
    /// The program so far.
    pub program: &'a mut Program,
    pub(super) values: &'a mut [Option<Value>],
    pub(super) last_reads: &'a [usize],
    pub(super) end: usize,
    pub(super) assigned: &'a FxHashSet<Arc<str>>,
}

impl BasicBlock<'_> {
    /// Where a tensor is, if it is bound.
    pub fn value(&self, tensor: TensorId) -> Option<&Value> {
        self.values[tensor.index()].as_ref()
    }

    /// Says that a buffer holds a tensor. Nothing may write the buffer afterwards.
    pub fn bind(&mut self, tensor: TensorId, buffer: BufferId) {
        self.values[tensor.index()] = Some(Value { buffer, info: self.graph.info(tensor).clone() });
    }

    /// Whether something after the block reads a tensor.
    pub fn is_needed_later(&self, tensor: TensorId) -> bool {
        self.last_reads[tensor.index()] >= self.end
    }

    /// Whether a buffer is the same in every run until the user writes weights, so that others can be derived from it.
    pub fn is_fixed(&self, buffer: BufferId) -> bool {
        match &self.program[buffer].storage {
            Storage::Constant(_) => !self.program[buffer].origin.marks.from_shapes,
            Storage::Derived(_) => true,
            Storage::Variable { name, .. } => !self.assigned.contains(name),
            _ => false,
        }
    }

    /// Lowers a node, whose inputs must be bound, to a task of its own. A reshape needs none.
    pub fn lower_plainly(&mut self, node: &Node) {
        let Kind::Primitive(primitive) = &node.kind else { unreachable!("a basic block has only primitives") };
        let reads: Vec<_> =
            node.inputs.iter().map(|&input| self.value(input).expect("an input is bound").buffer).collect();
        let result = self.graph.info(node.outputs[0]);
        let buffer = match primitive {
            Primitive::Reshape(_) => reads[0],
            _ => {
                let computation = Computation::plain(primitive, &self.graph.infos(&node.inputs), result);
                let action = Action::Compute(Arc::new(computation));
                self.program.run_into(action, reads, std::slice::from_ref(result), &node.origin)[0].buffer
            }
        };
        self.bind(node.outputs[0], buffer);
    }
}

/// The target that gives each primitive a task of its own.
pub struct Plain;

impl Target for Plain {
    fn lower(&mut self, block: &mut BasicBlock<'_>) -> Result<()> {
        block.nodes.iter().for_each(|node| block.lower_plainly(node));
        Ok(())
    }
}
