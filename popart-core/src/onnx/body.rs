//! A file's graph with its names resolved and its attributes read, so that tracing it again costs little.

use std::cell::Cell;
use std::sync::Arc;

use crate::ir::{Parameter, Tensor, attempt, marked, or_fail, with_origin};
use crate::types::{ErrorKind, Marks, Origin, Result, ensure};

/// The number of a value. Those of all a model's graphs are counted together.
pub type Slot = usize;

/// What a node does, once its attributes have been read.
pub type Action = Box<dyn Fn(Node<'_>) -> Result<Vec<Tensor>> + Send + Sync>;

/// A graph, or the body of a function at one of its calls.
#[derive(Default)]
pub struct Block {
    pub inputs: Vec<Slot>,
    pub steps: Vec<Step>,
    pub outputs: Vec<Slot>,
    /// What a subgraph says of its inputs and outputs.
    pub declared_inputs: Vec<Parameter>,
    pub declared_outputs: Vec<Parameter>,
}

/// A node.
pub struct Step {
    pub origin: Origin,
    /// These hold for the nodes of its subgraphs too, unless those have their own.
    pub marks: Marks,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub action: Action,
}

/// The values of one trace.
pub struct Frame {
    slots: Vec<Cell<Option<Tensor>>>,
    /// Whether control flow is being followed while tracing, because the device couldn't take it.
    is_following: Cell<bool>,
}

impl Frame {
    pub fn new(slots: usize) -> Self {
        Self { slots: vec![Cell::new(None); slots], is_following: Cell::new(false) }
    }

    pub fn get(&self, slot: Slot) -> Option<Tensor> {
        self.slots[slot].get()
    }

    pub fn set(&self, slot: Slot, tensor: Tensor) {
        self.slots[slot].set(Some(tensor));
    }

    /// Records a block, and gives its outputs.
    pub fn run(&self, block: &Block, inputs: &[Tensor]) -> Vec<Tensor> {
        block.inputs.iter().zip(inputs).for_each(|(&slot, &tensor)| self.set(slot, tensor));
        for step in &block.steps {
            with_origin(step.origin.clone(), || marked(step.marks, || or_fail(self.step(step))));
        }
        block.outputs.iter().filter_map(|&slot| self.get(slot)).collect()
    }

    fn step(&self, step: &Step) -> Result<()> {
        let outputs =
            (step.action)(Node { frame: self, inputs: &step.inputs, outputs: &step.outputs, adapt: |input| input })?;
        let wanted = step.outputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        ensure!(wanted <= outputs.len(), "it gives {} outputs, but the node has {wanted}", outputs.len());
        step.outputs.iter().zip(outputs).for_each(|(slot, tensor)| slot.iter().for_each(|&it| self.set(it, tensor)));
        Ok(())
    }
}

/// A node that is being traced. It yields the inputs that haven't been taken yet.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    frame: &'a Frame,
    inputs: &'a [Option<Slot>],
    outputs: &'a [Option<Slot>],
    adapt: fn(Tensor) -> Tensor,
}

impl Node<'_> {
    /// How many outputs it lists.
    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// Whether it has this output.
    pub fn wants(&self, output: usize) -> bool {
        self.outputs.get(output).is_some_and(Option::is_some)
    }

    /// Records an action on a function of each input.
    pub fn with_inputs(self, adapt: fn(Tensor) -> Tensor, action: &Action) -> Result<Vec<Tensor>> {
        action(Self { adapt, ..self })
    }

    /// Records one of its graphs, which must take as many inputs as are given.
    pub fn run(&self, block: &Arc<Block>, inputs: &[Tensor]) -> Vec<Tensor> {
        debug_assert_eq!(block.inputs.len(), inputs.len());
        self.frame.run(block, inputs)
    }

    /// Records control flow for the device. If its shapes aren't static, `follow` records the path that the data take.
    pub fn on_device_or(
        &self,
        on_device: impl FnOnce() -> Result<Vec<Tensor>>,
        follow: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        // Trying both ways at every level would take time exponential in the depth.
        if self.frame.is_following.get() {
            return follow();
        }
        attempt(on_device).flatten().or_else(|error| {
            if error.kind() == ErrorKind::Cancelled {
                return Err(error);
            }
            self.frame.is_following.set(true);
            let outputs = attempt(follow).flatten();
            self.frame.is_following.set(false);
            outputs
        })
    }
}

impl Iterator for Node<'_> {
    type Item = Option<Tensor>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.inputs.split_off_first()?.and_then(|slot| self.frame.get(slot)).map(self.adapt))
    }
}
