//! A file's graph with its names resolved and its attributes read, so that tracing it again costs little.

use std::cell::Cell;
use std::sync::Arc;

use crate::ir::Tensor;
use crate::trace::{TensorSpec, attempt, marked, or_fail, with_origin};
use crate::types::{ErrorKind, Marks, Origin, Result, ensure};

/// The number of a value. Those of all a model's graphs are counted together.
pub type Slot = usize;

/// What a node does, once its attributes have been read.
pub type Handler = Box<dyn Fn(Node<'_>) -> Result<Vec<Tensor>> + Send + Sync>;

/// A graph, or the body of a function at one of its calls.
#[derive(Default)]
pub struct Body {
    pub inputs: Vec<Slot>,
    pub instructions: Vec<Instruction>,
    pub outputs: Vec<Slot>,
    /// What a subgraph says of its inputs and outputs.
    pub declared_inputs: Vec<TensorSpec>,
    pub declared_outputs: Vec<TensorSpec>,
}

/// A node, ready to be recorded.
pub struct Instruction {
    pub origin: Origin,
    /// These hold for the nodes of its subgraphs too, unless those have their own.
    pub marks: Marks,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub action: Handler,
}

/// The values of one trace.
pub struct Frame {
    slots: Vec<Cell<Option<Tensor>>>,
    /// Whether control flow is being unrolled while tracing, because its shapes aren't static.
    is_unrolling: Cell<bool>,
}

impl Frame {
    pub fn new(slots: usize) -> Self {
        Self { slots: vec![Cell::new(None); slots], is_unrolling: Cell::new(false) }
    }

    pub fn get(&self, slot: Slot) -> Option<Tensor> {
        self.slots[slot].get()
    }

    pub fn set(&self, slot: Slot, tensor: Tensor) {
        self.slots[slot].set(Some(tensor));
    }

    /// Records a body, and gives its outputs.
    pub fn run(&self, body: &Body, inputs: &[Tensor]) -> Vec<Tensor> {
        body.inputs.iter().zip(inputs).for_each(|(&slot, &tensor)| self.set(slot, tensor));
        for instruction in &body.instructions {
            with_origin(instruction.origin.clone(), || marked(instruction.marks, || or_fail(self.record(instruction))));
        }
        body.outputs.iter().filter_map(|&slot| self.get(slot)).collect()
    }

    fn record(&self, Instruction { action, inputs, outputs: slots, .. }: &Instruction) -> Result<()> {
        let outputs = action(Node { frame: self, inputs, outputs: slots, adapt: |input| input })?;
        let wanted = slots.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        ensure!(wanted <= outputs.len(), "it gives {} outputs, but the node has {wanted}", outputs.len());
        slots.iter().zip(outputs).for_each(|(slot, tensor)| slot.iter().for_each(|&it| self.set(it, tensor)));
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
    pub fn with_inputs(self, adapt: fn(Tensor) -> Tensor, action: &Handler) -> Result<Vec<Tensor>> {
        action(Self { adapt, ..self })
    }

    /// Records one of its graphs, which must take as many inputs as are given.
    pub fn run(&self, body: &Arc<Body>, inputs: &[Tensor]) -> Vec<Tensor> {
        debug_assert_eq!(body.inputs.len(), inputs.len());
        self.frame.run(body, inputs)
    }

    /// Records control flow for the device. If its shapes aren't static, `unroll` records the path that the data take.
    pub fn on_device_or(
        &self,
        on_device: impl FnOnce() -> Result<Vec<Tensor>>,
        unroll: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        // Trying both ways at every level would take time exponential in the depth.
        if self.frame.is_unrolling.get() {
            return unroll();
        }
        attempt(on_device).flatten().or_else(|error| {
            if error.kind() == ErrorKind::Cancelled {
                return Err(error);
            }
            self.frame.is_unrolling.set(true);
            let outputs = attempt(unroll).flatten();
            self.frame.is_unrolling.set(false);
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
