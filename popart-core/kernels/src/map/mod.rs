//! Fused elementwise functions.
//!
//! A [`Formula`] says what to compute, and a [`Map`] runs it with a vectorised interpreter, like NumExpr or Boncz,
//! Zukowski and Nes, "MonetDB/X100: Hyper-Pipelining Query Execution" (2005). Each instruction is a loop over a block
//! of elements, and intermediate blocks live in virtual registers that stay in L1. Common functions of `f32` share a
//! loop, in `accumulator`, and each of the others has one of the `loops` to itself. Each function rounds as it does
//! alone, so fusing changes no result.
//!
//! Elements are known only by their number in row-major order, and each input has its own [`Layout`], so the values in
//! one formula may differ in shape as long as they have as many elements.
//!
//! A map can be another kernel's epilogue. That kernel's result is then the formula's *root*.

mod accumulator;
mod casts;
mod floats;
mod formula;
mod frame;
mod integers;
mod loops;
mod minifloat;
mod plan;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;
use std::sync::OnceLock;

use smallvec::SmallVec;

pub use formula::{Formula, Value};
pub use frame::Bound;
pub(crate) use frame::Frame;

use crate::function::Function;
use crate::matmul::OutputBlock;
use crate::{DataType, Isa, Layout, ThreadPool};
use plan::{BLOCK_LENGTH, Plan};

/// A [`Formula`] that is ready to run.
#[derive(Clone, Debug)]
pub struct Map {
    plan: Plan,
}

/// Where an input's elements are.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// In a buffer of its own.
    Bytes(&'a [u8]),
    /// In this output, which [`Map::may_share`] must allow.
    Output(usize),
}

impl Map {
    /// Plans a formula. Panics if it has too many values in use at once, which [`Formula::MAX_FUSED_OPS`] rules out.
    pub fn new(formula: Formula) -> Self {
        Self { plan: Plan::new(formula) }
    }

    /// The map that casts a view to a contiguous buffer.
    pub fn cast(from: DataType, layout: &Layout, to: DataType, isa: Isa) -> Self {
        let mut formula = Formula::new(layout.count(), isa);
        let input = formula.input(from, layout);
        let output = formula.apply(Function::Cast(to), &[input]);
        formula.output(output);
        Self::new(formula)
    }

    /// Whether an output may be written over an input.
    pub fn may_share(&self, input: usize, output: usize) -> bool {
        self.plan.may_share(input, output)
    }

    /// Takes the operands, in the order of the formula's inputs and outputs. Panics if one is too short.
    pub fn bind<'a>(
        &'a self,
        inputs: impl IntoIterator<Item = Source<'a>>,
        outputs: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Bound<'a> {
        let plan = &self.plan;
        let mut bound = Bound { plan, inputs: SmallVec::new(), outputs: SmallVec::new(), borrow: PhantomData };
        for (bytes, output) in outputs.into_iter().zip(&plan.outputs) {
            assert!(bytes.len() / output.size >= plan.length, "an output is too short");
            bound.outputs.push(bytes.as_mut_ptr());
        }
        for (index, (source, input)) in inputs.into_iter().zip(&plan.inputs).enumerate() {
            bound.inputs.push(match source {
                Source::Bytes(bytes) => {
                    assert!(bytes.len() / input.port.size >= input.extent, "an input is too short for its layout");
                    bytes.as_ptr()
                }
                Source::Output(output) => {
                    assert!(plan.may_share(index, output), "an input would be written over before it is read");
                    bound.outputs[output]
                }
            });
        }
        let counts = [bound.inputs.len(), bound.outputs.len()];
        assert_eq!(counts, [plan.inputs.len(), plan.outputs.len()], "an operand is missing");
        bound
    }

    /// Runs a map of one input and one output.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], output: &mut [u8]) {
        self.bind([Source::Bytes(input)], [output]).run(pool);
    }
}

impl Bound<'_> {
    /// Computes every element. The formula must not use a root.
    pub fn run(self, pool: &ThreadPool) {
        assert!(self.plan.root_size().is_none(), "there is no root");
        let length = self.plan.length;
        // Equal tasks, and as many for each thread, unless there are too few.
        let worth = length.div_ceil(self.plan.task_length).max(1);
        let tasks = if worth > pool.threads() { worth.next_multiple_of(pool.threads()) } else { worth };
        let task_length = length.div_ceil(tasks).max(1).next_multiple_of(BLOCK_LENGTH);
        pool.run(length.div_ceil(task_length), |task, _| {
            let first = task * task_length;
            // SAFETY: tasks don't overlap, and there is no root.
            self.with_frame(|frame| unsafe { frame.run(first, task_length.min(length - first), std::ptr::null_mut()) });
        });
    }

    /// Lends `kernel` a hook that computes the elements of each [`OutputBlock`] that it is given.
    ///
    /// The hook is for one kernel, whose result is the formula's root. It panics on a block of any other result.
    pub fn after(self, kernel: impl FnOnce(&(dyn Fn(OutputBlock<'_>) + Sync))) {
        let result = OnceLock::new();
        kernel(&|block| self.run_on_block(block, &result));
    }

    /// Computes the elements of one block of the root. `result` is the address of the result that the first block was
    /// in.
    fn run_on_block(&self, block: OutputBlock<'_>, result: &OnceLock<usize>) {
        let size = self.plan.root_size().expect("the formula has no root");
        assert_eq!(block.size, size, "the block's elements are of another size");
        assert_eq!(block.result.addr(), *result.get_or_init(|| block.result.addr()), "a hook is for one kernel");
        self.with_frame(|frame| {
            frame.gap = block.gap();
            for (first, segment) in block.segments() {
                // SAFETY: segments don't overlap, and these all count from one address in elements of one size, so no
                // other has these numbers.
                unsafe { frame.run(first, segment.len() / size, segment.as_mut_ptr()) };
            }
        });
    }
}
