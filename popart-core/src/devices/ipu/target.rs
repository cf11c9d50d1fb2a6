//! Lowering for the IPU: a compute set for each primitive.

use popart_kernels::ThreadPool;
use rustc_hash::{FxHashMap, FxHashSet};

use super::options::IpuOptions;
use super::order::{Turn, turns};
use super::placement::Placement;
use super::recipes::{Problem, Recipe, Recipes, is_ordered};
use super::{IpuModel, rounding_key};
use crate::ir::{Kind, Node, TensorId};
use crate::lowering::{Run, Target};
use crate::primitives::Primitive;
use crate::program::{Action, BufferId, Program, ProgramBuilder, Value};
use crate::types::{Origin, Result};

pub(super) struct IpuTarget<'a> {
    pool: &'a ThreadPool,
    /// Those of each chip that compute.
    tiles: usize,
    recipes: Recipes<'a>,
    placement: Placement,
    /// The copies that the present run has made of buffers on other chips.
    copies: FxHashMap<(BufferId, usize), BufferId>,
    /// The kernels' copy of the rounding key, once one needs it.
    key: Option<BufferId>,
}

impl Target for IpuTarget<'_> {
    fn lower(&mut self, run: &mut Run<'_>) -> Result<()> {
        self.copies.clear();
        let views = transposed_views(run);
        for turn in turns(run.graph, run.nodes) {
            match turn {
                Turn::Compute(node) if views.contains_key(&node.outputs[0]) => {}
                Turn::Compute(node) => match &node.kind {
                    Kind::Primitive(Primitive::Reshape(_)) => run.lower_plainly(node, self.pool),
                    Kind::Primitive(primitive) => self.compute_set(run, node, primitive, &views)?,
                    _ => unreachable!("a run has only primitives"),
                },
                Turn::Fetch(scalar, reader) => {
                    let mut value = run.value(scalar).cloned();
                    self.gather_on_one_chip(run.program, value.as_mut_slice(), &reader.origin)?;
                }
            }
        }
        Ok(())
    }

    fn shares_code(&self) -> bool {
        true
    }

    fn tiles(&self) -> Option<usize> {
        Some(self.tiles)
    }

    fn finish(&mut self, program: &mut Program) -> Result<()> {
        if let Some(key) = self.key {
            rounding_key::fill_first(program, key);
        }
        self.placement.finish(program)
    }
}

impl<'a> IpuTarget<'a> {
    pub fn new(model: IpuModel, options: &'a IpuOptions, pool: &'a ThreadPool) -> Self {
        let tiles = model.tiles - options.io_tiles;
        let (recipes, placement) = (Recipes::new(model.chip, tiles, options, pool), Placement::new(model, options));
        Self { pool, tiles, recipes, placement, copies: FxHashMap::default(), key: None }
    }

    fn compute_set(
        &mut self,
        run: &mut Run<'_>,
        node: &Node,
        primitive: &Primitive,
        views: &FxHashMap<TensorId, TensorId>,
    ) -> Result<()> {
        let bound = |input| run.value(*views.get(input).unwrap_or(input)).expect("an input is bound").clone();
        let (mut operands, origin): (Vec<_>, _) = (node.inputs.iter().map(bound).collect(), &node.origin);
        let ipu = self.gather_on_one_chip(run.program, &mut operands, origin)?;
        let result = run.program.temporary(run.graph.info(node.outputs[0]).clone(), origin);
        let Recipe { job, kernel, draws } = self.recipes.get(Problem {
            primitive: primitive.clone(),
            operands: operands.iter().map(|operand| operand.info.clone()).collect(),
            transposed: [0, 1].map(|side| node.inputs.get(side).is_some_and(|input| views.contains_key(input))),
            result: result.info,
            partials: origin.marks.partials,
            memory_proportion: origin.marks.memory_proportion,
        });
        let key =
            draws.then(|| *self.key.get_or_insert_with(|| run.program.temporary(rounding_key::info(), origin).buffer));
        let reads = operands.iter().map(|operand| operand.buffer).chain(key).collect();
        let task =
            run.program.run(Action::Compute(kernel), reads, [result.buffer].into_iter().chain(key).collect(), origin);
        self.placement.schedule(run.program, task, &job, ipu, &operands);
        run.bind(node.outputs[0], result.buffer);
        Ok(())
    }

    /// Chooses an op's chip, and replaces the operands that lie on others with copies.
    fn gather_on_one_chip(
        &mut self,
        program: &mut ProgramBuilder,
        operands: &mut [Value],
        origin: &Origin,
    ) -> Result<usize> {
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
fn transposed_views(run: &Run<'_>) -> FxHashMap<TensorId, TensorId> {
    let is_product = |node: &Node| {
        let has_terms = node.inputs.iter().all(|&input| run.graph.info(input).elements() > 0);
        matches!(node.kind, Kind::Primitive(Primitive::MatMul))
            && has_terms
            && is_ordered(run.graph.info(node.outputs[0]).data_type())
    };
    let read_by_others: FxHashSet<_> =
        run.nodes.iter().filter(|node| !is_product(node)).flat_map(|node| &node.inputs).collect();
    let views = run.nodes.iter().filter(|node| {
        let Kind::Primitive(Primitive::Transpose(order)) = &node.kind else { return false };
        let swaps =
            order.len().checked_sub(2).is_some_and(|row| order.iter().copied().eq((0..row).chain([row + 1, row])));
        swaps && !read_by_others.contains(&node.outputs[0]) && !run.is_needed_later(node.outputs[0])
    });
    views.map(|node| (node.outputs[0], node.inputs[0])).collect()
}

fn copy_to_chip(program: &mut ProgramBuilder, buffer: BufferId, ipu: usize, origin: &Origin) -> BufferId {
    let mut origin = origin.clone();
    origin.marks.ipu = Some(ipu as u16);
    let Value { buffer: copy, .. } = program.temporary(program[buffer].info.clone(), &origin);
    program.copy(buffer, copy, &origin);
    copy
}
