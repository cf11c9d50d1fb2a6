//! Turns a primitive into supersteps: which tile runs which vertex on which elements.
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

use super::planner::ProductPlan;
use crate::primitives::{Function, Primitive};
use crate::tiles::machine::Work;

impl Scheduler<'_> {
    /// Schedules a primitive, and maps its result and the operands that it reads. A product comes with its plan.
    pub fn run(&mut self, primitive: &Primitive, plan: Option<&ProductPlan>) -> Work {
        use Primitive::*;
        match primitive {
            _ if self.result.info.elements() == 0 => {}
            _ if let Some(plan) = plan => self.product(plan),
            Concat { axis } => self.concat(*axis),
            _ if self.reads[0].info.elements() == 0 => self.fill("Fill", &[]),
            Map(function) => self.map_primitive(*function),
            // It costs what any pass over `bool`s does.
            Assert(_) => self.map_primitive(Function::Not),
            Broadcast(_) => self.fill("Broadcast", &[SOURCE]),
            RandomBits(_) => self.fill("Random", &[]),
            Transpose(order) => self.transpose(order),
            Slice(axes) => self.slice(axes),
            Pad(axes) => self.pad(axes),
            DynamicSlice { .. } => self.dynamic_slice(),
            DynamicUpdate { axis } => self.dynamic_update(*axis),
            Unfold { window } => self.unfold(window),
            Fold { window, .. } => self.fold(window),
            Unpool { window } => self.unpool(window),
            Gather { .. } => self.gather(),
            Scatter { reduction, .. } => self.scatter(*reduction),
            Reduce { reduction, axes } => self.reduce(*reduction, SOURCE, axes, RESULT),
            ArgReduce { axis, .. } => self.arg_reduce(*axis),
            Scan { scan, axis } => self.scan(scan.reduction, *axis),
            Sort { axis, .. } => self.sort(*axis),
            Softmax { axis, log } => self.softmax(*axis, *log),
            Normalize { centre, .. } => self.normalize(*centre),
            Pool { window, reduction } => self.pool(window, *reduction),
            // Only a product of nothing has no plan.
            MatMul | Conv { .. } | ConvTranspose { .. } | ConvWeights { .. } => self.fill("Fill", &[]),
            Reshape(_) | Attention { .. } | Recurrence(_) => unreachable!("it is a view, or has been expanded"),
        }
        self.take_work()
    }
}
