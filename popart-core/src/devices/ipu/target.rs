//! Lowering for the IPU: a compute set for each primitive, or for each group of maps.

use std::any::Any;
use std::sync::Arc;

use popart_kernels::ThreadPool;
use rustc_hash::FxHashMap;

use super::arithmetic::Problem;
use super::fusion::{ComputeSet, Dataflow, Fusion, Op, groups};
use super::implementation::Implementation;
use super::model::IpuModel;
use super::options::IpuOptions;
use super::placement::{Placement, Unscheduled};
use super::rounding_key;
use super::streaming::move_off_chip;
use crate::lowering::{BasicBlock, Target};
use crate::passes::{BuiltIn, Switches};
use crate::program::{Action, BufferId, Custom, Program, TaskId, Value};
use crate::runtime::Executable;
use crate::tiles::machine::TileTables;
use crate::types::{Origin, Result};

pub(super) struct IpuTarget<'a> {
    options: &'a IpuOptions,
    pool: &'a ThreadPool,
    fusion: Fusion,
    /// Each distinct problem is planned once.
    implementations: FxHashMap<Problem, Arc<Implementation>>,
    /// The implementation of each compute set.
    chosen: FxHashMap<TaskId, Arc<Implementation>>,
    placement: Placement,
    /// The copies that the present block has made of buffers on other chips.
    copies: FxHashMap<(BufferId, usize), BufferId>,
    /// The kernels' copy of the rounding key, once one needs it.
    key: Option<BufferId>,
}

impl Target for IpuTarget<'_> {
    fn lower(&mut self, block: &mut BasicBlock<'_>) -> Result<()> {
        self.copies.clear();
        let flow = Dataflow::new(block, self.fusion);
        let given =
            |op: &Op<'_>| if let Op::Given(tensor) = op { block.value(*tensor).map(|it| it.buffer) } else { None };
        let mut buffers = Vec::from_iter(flow.nodes.iter().map(|node| given(&node.op)));
        for group in groups(&flow) {
            let value = |node: usize, info| Value { buffer: buffers[node].expect("an operand has memory"), info };
            let last = &flow.nodes[group.nodes[group.nodes.len() - 1]];
            if let Op::Fetch = last.op {
                self.colocate(block.program, &mut [value(last.operands[0].node, last.info.clone())], last.origin)?;
                continue;
            }
            let set = ComputeSet::new(&flow, &group);
            let mut operands = Vec::from_iter(set.reads.iter().map(|(node, info)| value(*node, info.clone())));
            let ipu = self.colocate(block.program, &mut operands, set.origin)?;
            let results = group.outputs.iter().map(|&id| {
                *buffers[id].insert(block.program.temporary(flow.nodes[id].info.clone(), flow.nodes[id].origin).buffer)
            });
            let results = results.collect();
            self.compute_set(block.program, set, ipu, operands, results);
        }
        self.placement.settle_all(block.program);
        for &(tensor, node) in &flow.tensors {
            buffers[node].inspect(|&buffer| block.bind(tensor, buffer));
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
    pub fn new(model: IpuModel, options: &'a IpuOptions, switches: Switches, pool: &'a ThreadPool) -> Self {
        let fusion = Fusion {
            maps: switches.has(BuiltIn::FuseElementwise),
            views: switches.has(BuiltIn::StridedViews),
            quarters: model.chip.multiplies_quarters() && switches.has(BuiltIn::QuantizedWeights),
            partials: [options.matmul.partials, options.convolution.partials],
            is_stochastic: options.engine.stochastic_rounding,
        };
        let (implementations, chosen, copies) = Default::default();
        Self {
            options,
            pool,
            fusion,
            implementations,
            chosen,
            placement: Placement::new(model, options),
            copies,
            key: None,
        }
    }

    /// Maps what is left of the program that has been lowered, and gives its compute sets their kernels.
    pub fn finish(mut self, mut program: Program) -> Result<(Executable, TileTables)> {
        if let Some(key) = self.key {
            rounding_key::fill_first(&mut program, key);
        }
        self.placement.finish(&program)?;
        move_off_chip(&mut program, &mut self.placement.tables, self.placement.model.chip.tile_bytes());
        let (tables, kernel) = (self.placement.tables, &mut |task, _: &_| self.chosen[&task].kernel(self.pool));
        let is_laid_out_alike =
            |a, b| tables.mappings.get(&a) == tables.mappings.get(&b) && tables.slices.get(&a) == tables.slices.get(&b);
        Ok((Executable::new(Arc::new(program), kernel, &is_laid_out_alike)?, tables))
    }

    fn compute_set(
        &mut self,
        program: &mut Program,
        ComputeSet { problem, origin, fused, .. }: ComputeSet<'_>,
        ipu: usize,
        operands: Vec<Value>,
        results: Vec<BufferId>,
    ) {
        let solve =
            |problem: &Problem| Arc::new(Implementation::new(problem.clone(), self.placement.model, self.options));
        let how = self.implementations.entry(problem).or_insert_with_key(solve).clone();
        let new_key = || program.temporary(rounding_key::info(), origin).buffer;
        let key = how.rounder.is_stochastic.then(|| *self.key.get_or_insert_with(new_key));
        let reads = operands.iter().map(|operand| operand.buffer).chain(key).collect();
        let writes = results.iter().copied().chain(key).collect();
        let Problem { computation, decoding, .. } = &how.problem;
        let action = match decoding {
            // No primitive takes 8-bit floats as they are.
            Some(_) => Action::Custom(Custom {
                name: format!("{}<8-bit>", computation.operation),
                kernel: how.kernel(self.pool),
            }),
            None => Action::Compute(computation.clone()),
        };
        let task = program.run(action, reads, writes, origin);
        program[task].fused = fused;
        self.chosen.insert(task, how.clone());
        self.placement.schedule(program, Unscheduled { task, how, ipu, operands, results });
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

fn copy_to_chip(program: &mut Program, buffer: BufferId, ipu: usize, origin: &Origin) -> BufferId {
    let mut origin = origin.clone();
    origin.marks.ipu = Some(ipu as u16);
    let Value { buffer: copy, .. } = program.temporary(program[buffer].info.clone(), &origin);
    program.copy(buffer, copy, &origin);
    copy
}
