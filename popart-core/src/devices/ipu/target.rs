//! Lowering for the IPU: a compute set for each primitive.

use std::any::Any;
use std::sync::Arc;

use popart_kernels::ThreadPool;
use rustc_hash::{FxHashMap, FxHashSet};

use super::arithmetic::Problem;
use super::implementation::{Implementation, is_ordered};
use super::model::IpuModel;
use super::options::IpuOptions;
use super::order::{Item, ordered};
use super::placement::Placement;
use super::rounding_key;
use crate::ir::{Kind, Node, TensorId};
use crate::lowering::{BasicBlock, Target};
use crate::primitives::Primitive;
use crate::program::{Action, BufferId, Program, TaskId, Value};
use crate::runtime::Executable;
use crate::tiles::machine::TileTables;
use crate::types::{Origin, Result};

pub(super) struct IpuTarget<'a> {
    options: &'a IpuOptions,
    /// Each distinct problem is planned once.
    implementations: FxHashMap<Problem, Arc<Implementation>>,
    /// The implementation of each compute set.
    chosen: FxHashMap<TaskId, Arc<Implementation>>,
    placement: Placement,
    /// The copies that the present block has made of buffers on other chips.
    copies: FxHashMap<(BufferId, usize), BufferId>,
    /// The present block's transposes that products read through, each with its source.
    views: FxHashMap<TensorId, TensorId>,
    /// The kernels' copy of the rounding key, once one needs it.
    key: Option<BufferId>,
}

impl Target for IpuTarget<'_> {
    fn lower(&mut self, block: &mut BasicBlock<'_>) -> Result<()> {
        self.copies.clear();
        self.views = transposed_views(block);
        for item in ordered(block.graph, block.nodes) {
            match item {
                Item::Compute(node) if self.views.contains_key(&node.outputs[0]) => {}
                Item::Compute(node) => match &node.kind {
                    Kind::Primitive(Primitive::Reshape(_)) => block.lower_plainly(node),
                    Kind::Primitive(primitive) => self.compute_set(block, node, primitive)?,
                    _ => unreachable!("a basic block has only primitives"),
                },
                Item::Fetch(scalar, reader) => {
                    let mut value = block.value(scalar).cloned();
                    self.colocate(block.program, value.as_mut_slice(), &reader.origin)?;
                }
            }
        }
        Ok(())
    }

    fn shares_code(&self) -> bool {
        true
    }

    fn side_tables(&mut self) -> Option<&mut dyn Any> {
        Some(&mut self.placement.tables)
    }
}

impl<'a> IpuTarget<'a> {
    pub fn new(model: IpuModel, options: &'a IpuOptions) -> Self {
        let (implementations, chosen, copies, views) = Default::default();
        Self { options, implementations, chosen, placement: Placement::new(model, options), copies, views, key: None }
    }

    /// Maps what is left of the program that has been lowered, and gives its compute sets their kernels.
    pub fn finish(mut self, mut program: Program, pool: &ThreadPool) -> Result<(Executable, TileTables)> {
        if let Some(key) = self.key {
            rounding_key::fill_first(&mut program, key);
        }
        self.placement.finish(&program)?;
        super::streaming::move_off_chip(&mut program, &mut self.placement.tables);
        let (tables, kernel) = (self.placement.tables, &mut |task, _: &_| self.chosen[&task].kernel(pool));
        let is_laid_out_alike = |a, b| tables.mappings.get(&a) == tables.mappings.get(&b);
        Ok((Executable::new(Arc::new(program), kernel, &is_laid_out_alike)?, tables))
    }

    fn compute_set(&mut self, block: &mut BasicBlock<'_>, node: &Node, primitive: &Primitive) -> Result<()> {
        let bound = |input| block.value(*self.views.get(input).unwrap_or(input)).expect("an input is bound").clone();
        let (mut operands, origin): (Vec<_>, _) = (node.inputs.iter().map(bound).collect(), &node.origin);
        let ipu = self.colocate(block.program, &mut operands, origin)?;
        let result = block.program.temporary(block.graph.info(node.outputs[0]).clone(), origin);
        let problem = Problem {
            primitive: primitive.clone(),
            operands: operands.iter().map(|operand| operand.info.clone()).collect(),
            transposed: [0, 1].map(|side| node.inputs.get(side).is_some_and(|input| self.views.contains_key(input))),
            result: result.info,
            partials: origin.marks.partials,
            memory_proportion: origin.marks.memory_proportion,
        };
        let solve =
            |problem: &Problem| Arc::new(Implementation::new(problem.clone(), self.placement.model, self.options));
        let implementation = self.implementations.entry(problem).or_insert_with_key(solve).clone();
        let new_key = || block.program.temporary(rounding_key::info(), origin).buffer;
        let key = implementation.rounder.is_stochastic.then(|| *self.key.get_or_insert_with(new_key));
        let reads = operands.iter().map(|operand| operand.buffer).chain(key).collect();
        let writes = [result.buffer].into_iter().chain(key).collect();
        let task = block.program.run(Action::Compute(implementation.computation.clone()), reads, writes, origin);
        self.placement.schedule(block.program, task, &implementation, ipu, &operands);
        self.chosen.insert(task, implementation);
        block.bind(node.outputs[0], result.buffer);
        Ok(())
    }

    /// Chooses an op's chip, and replaces the operands that lie on others with copies.
    fn colocate(&mut self, program: &mut Program, operands: &mut [Value], origin: &Origin) -> Result<usize> {
        self.placement.catch_up(program)?;
        let ipu = self.placement.chip_for(program, origin, operands)?;
        for Value { buffer, .. } in operands {
            if self.placement.chip_of(program, *buffer)?.is_some_and(|chip| chip != ipu) {
                *buffer =
                    *self.copies.entry((*buffer, ipu)).or_insert_with(|| copy_to_chip(program, *buffer, ipu, origin));
            }
        }
        self.placement.catch_up(program).map(|()| ipu)
    }
}

/// The transposed matrices that only products read, each with the tensor that it is a view of.
fn transposed_views(block: &BasicBlock<'_>) -> FxHashMap<TensorId, TensorId> {
    let is_product = |node: &Node| {
        let has_terms = node.inputs.iter().all(|&input| block.graph.info(input).elements() > 0);
        matches!(node.kind, Kind::Primitive(Primitive::MatMul))
            && has_terms
            && is_ordered(block.graph.info(node.outputs[0]).data_type())
    };
    let read_by_others: FxHashSet<_> =
        block.nodes.iter().filter(|node| !is_product(node)).flat_map(|node| &node.inputs).collect();
    let views = block.nodes.iter().filter(|node| {
        let Kind::Primitive(Primitive::Transpose(order)) = &node.kind else { return false };
        let swaps =
            order.len().checked_sub(2).is_some_and(|row| order.iter().copied().eq((0..row).chain([row + 1, row])));
        swaps && !read_by_others.contains(&node.outputs[0]) && !block.is_needed_later(node.outputs[0])
    });
    views.map(|node| (node.outputs[0], node.inputs[0])).collect()
}

fn copy_to_chip(program: &mut Program, buffer: BufferId, ipu: usize, origin: &Origin) -> BufferId {
    let mut origin = origin.clone();
    origin.marks.ipu = Some(ipu as u16);
    let Value { buffer: copy, .. } = program.temporary(program[buffer].info.clone(), &origin);
    program.copy(buffer, copy, &origin);
    copy
}
