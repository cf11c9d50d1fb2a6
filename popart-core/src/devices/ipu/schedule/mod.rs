//! Turns a compute set into supersteps: which tile runs which vertex on which elements.
//!
//! An operand that has no tile mapping yet is mapped to suit the primitive. One that has is read from where it lies,
//! and the cost model later works out the exchange.

mod builder;
mod elementwise;
mod indexing;
mod movement;
mod pooling;
mod products;
mod reductions;

pub(super) use builder::{MappedTensor, MappingPolicy, Scheduler};
use builder::{RESULT, SOURCE};

use super::arithmetic::Problem;
use super::planner::ProductPlan;
use crate::primitives::{Function, Primitive};
use crate::program::{Computation, Operation};
use crate::tiles::machine::Work;

impl Scheduler<'_> {
    /// Schedules a problem, and maps its results and the operands that it reads. A product comes with its plan.
    pub fn run(&mut self, Problem { computation, decoding, .. }: &Problem, plan: Option<&ProductPlan>) -> Work {
        match &computation.operation {
            _ if self.result.info.elements() == 0 => {}
            _ if let Some(plan) = plan => self.product(plan),
            Operation::Primitive(Primitive::Concat { axis }) => self.concat(*axis),
            _ if self.reads[0].info.elements() == 0 => self.fill("Fill"),
            Operation::Reduce { reduction, shape, axes } => {
                let source = self.before_reduction(computation, shape);
                self.reduce(*reduction, source, axes, RESULT);
            }
            Operation::Primitive(primitive) if computation.formula.terms.is_empty() => {
                self.primitive(primitive, computation)
            }
            _ => self.formula(computation),
        }
        if decoding.as_ref().is_some_and(|decoding| decoding.rescales) {
            self.map(&[Function::Mul], &[RESULT], RESULT);
        }
        self.take_work()
    }

    fn primitive(&mut self, primitive: &Primitive, computation: &Computation) {
        use Primitive::*;
        match primitive {
            // It costs what any pass over `bool`s does.
            Assert(_) => self.map(&[Function::Not], &[SOURCE], RESULT),
            RandomBits(_) => self.fill("Random"),
            Reshape(_) => self.copy_view(&computation.views[0].layout),
            Slice(axes) => self.slice(axes),
            Pad(axes) => self.pad(axes),
            DynamicSlice { .. } => self.dynamic_slice(),
            DynamicUpdate { axis } => self.dynamic_update(*axis),
            Unfold { window } => self.unfold(window),
            Fold { window, .. } => self.fold(window),
            Unpool { window } => self.unpool(window),
            Gather { .. } => self.gather(),
            Scatter { reduction, .. } => self.scatter(*reduction),
            ArgReduce { axis, .. } => self.arg_reduce(*axis),
            Scan { scan, axis } => self.scan(scan.reduction, *axis),
            Sort { axis, .. } => self.sort(*axis),
            Softmax { axis, log } => self.softmax(*axis, *log),
            Normalize { centre, .. } => self.normalize(*centre),
            Pool { window, reduction } => self.pool(window, *reduction),
            // Only a product of nothing has no plan.
            MatMul | Conv { .. } | ConvTranspose { .. } | ConvWeights { .. } => self.fill("Fill"),
            Map(_) | Reduce { .. } | Concat { .. } => unreachable!("it has been scheduled"),
            Transpose(_) | Broadcast(_) | Attention { .. } | Recurrence(_) => {
                unreachable!("it is a view, or has been expanded")
            }
        }
    }
}
