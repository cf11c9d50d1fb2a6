//! Lowering for the IPU: a compute set for each primitive.

use std::sync::Arc;

use popart_kernels::conv::ConvSpec;
use popart_kernels::matmul::MatMulSpec;
use popart_kernels::{Isa, Pool, ipu};
use rustc_hash::{FxHashMap, FxHashSet};

use super::IpuModel;
use super::arithmetic::{self, Ordered, Rounded, Rounder};
use super::options::{IpuOptions, ProductOptions};
use super::placement::Placement;
use super::planner::{self, Product};
use super::schedule::{Job, PlannedProduct};
use crate::ir::{self, Graph, Init, Kind, Node, Settings, TensorId, VariableKind};
use crate::lowering::{Run, Target};
use crate::primitives::{Function, Primitive, kernels};
use crate::program::{Action, BufferId, Kernel, Program, ProgramBuilder, Step, Storage, Task, TaskId, Value};
use crate::types::{DataType, Origin, Result, TensorData, TensorInfo, bail};

/// The variable whose value at the start of a run keys that run's stochastic rounding.
const ROUNDING_KEY: &str = "popart.rounding_key";

/// The graph with the variable that stochastic rounding needs, which each run moves on if it `advances`.
pub fn with_rounding_key(graph: &Graph, advances: bool) -> Result<Graph> {
    ir::trace(Settings::default(), || {
        let first = Init::from_fn(|_, seed| TensorData::from_slice([2], &[seed, 0]));
        let key = ir::variable(VariableKind::Random, ROUNDING_KEY, TensorInfo::new(DataType::U64, [2]), first);
        if advances {
            ir::assign(
                key,
                ir::primitive(Primitive::Map(Function::Add), &[key, ir::constant(ndarray::array![0u64, 1])]),
            );
        }
        let inputs: Vec<_> =
            graph.inputs.iter().map(|port| ir::input(&port.name, graph.info(port.tensor).clone())).collect();
        let outputs = ir::replay(graph, &inputs, &mut |_, _| None);
        graph.outputs.iter().zip(outputs).for_each(|(port, tensor)| ir::output(&port.name, tensor));
    })
}

pub(super) struct IpuTarget<'a> {
    model: IpuModel,
    options: &'a IpuOptions,
    pool: &'a Pool,
    placement: Placement,
    /// Each product with its kernel, by primitive, operands and which of those are transposed.
    products: FxHashMap<(Primitive, Vec<TensorInfo>, [bool; 2]), (Job, Arc<dyn Kernel>)>,
    /// The copy of the rounding key that kernels advance, once one needs it.
    key: Option<BufferId>,
}

/// Makes the kernel for a convolution.
type ConvKernel = fn(&ConvSpec, &ipu::Order, Isa, usize) -> ipu::Product;

impl Target for IpuTarget<'_> {
    fn lower(&mut self, run: &mut Run<'_>) -> Result<()> {
        let (views, mut copies) = (transposed_views(run), FxHashMap::default());
        for node in run.nodes.iter().filter(|node| !views.contains_key(&node.outputs[0])) {
            let Kind::Primitive(primitive) = &node.kind else { unreachable!("a run has only primitives") };
            if matches!(primitive, Primitive::Reshape(_)) {
                run.lower_plainly(node, self.pool);
                continue;
            }
            let bound = |input| run.value(*views.get(input).unwrap_or(input)).expect("an input is bound").clone();
            let mut operands: Vec<_> = node.inputs.iter().map(bound).collect();
            let transposed = [0, 1].map(|side| node.inputs.get(side).is_some_and(|input| views.contains_key(input)));
            self.placement.catch_up(run.program)?;
            let ipu = self.placement.chip_for(run.program, &node.origin, &operands)?;
            for operand in &mut operands {
                if self.placement.chip_of(run.program, operand.buffer).is_some_and(|chip| chip != ipu) {
                    let copy = || copy_to_chip(run.program, operand.buffer, ipu, &node.origin);
                    operand.buffer = *copies.entry((operand.buffer, ipu)).or_insert_with(copy);
                }
            }
            self.placement.catch_up(run.program)?;

            let result = run.graph.info(node.outputs[0]);
            let infos: Vec<_> = operands.iter().map(|operand| operand.info.clone()).collect();
            let (job, kernel, rounder) = self.kernel(primitive, infos, transposed, result);
            let buffer = run.program.temporary(result.clone(), &node.origin).buffer;
            let key = rounder.is_stochastic.then(|| self.key(run.program, &node.origin));
            let reads = operands.iter().map(|operand| operand.buffer).chain(key).collect();
            run.program.run(Action::Compute(kernel), reads, [buffer].into_iter().chain(key).collect(), &node.origin);
            self.placement.schedule(run.program, &job, ipu, &operands);
            run.bind(node.outputs[0], buffer);
        }
        Ok(())
    }

    fn shares_code(&self) -> bool {
        true
    }

    fn tiles(&self) -> Option<usize> {
        Some(self.model.tiles - self.options.io_tiles)
    }

    fn finish(&mut self, program: &mut Program) -> Result<()> {
        if let Some(key) = self.key {
            let is_key =
                |storage: &Storage| matches!(storage, Storage::Variable { name, .. } if &**name == ROUNDING_KEY);
            let Some((variable, _)) = program.buffers().find(|(_, buffer)| is_key(&buffer.storage)) else {
                bail!("stochastic rounding needs the variable '{ROUNDING_KEY}'");
            };
            let origin = program[key].origin.clone();
            program.steps.insert(0, Step::Run(TaskId(program.tasks.len())));
            program.tasks.push(Task {
                origin,
                action: Action::Copy,
                reads: vec![variable],
                writes: vec![key],
                work: None,
            });
        }
        self.placement.finish(program)
    }
}

impl<'a> IpuTarget<'a> {
    pub fn new(model: IpuModel, options: &'a IpuOptions, pool: &'a Pool) -> Self {
        Self {
            model,
            options,
            pool,
            placement: Placement::new(model, options),
            products: FxHashMap::default(),
            key: None,
        }
    }

    fn key(&mut self, program: &mut ProgramBuilder, origin: &Origin) -> BufferId {
        *self.key.get_or_insert_with(|| program.temporary(TensorInfo::new(DataType::U64, [2]), origin).buffer)
    }

    /// What the tiles do for a primitive, the kernel that computes its values, and how that rounds.
    fn kernel(
        &mut self,
        primitive: &Primitive,
        operands: Vec<TensorInfo>,
        transposed: [bool; 2],
        result: &TensorInfo,
    ) -> (Job, Arc<dyn Kernel>, Rounder) {
        let engine = &self.options.engine;
        let rounder = match result.data_type() {
            DataType::F16 => Rounder { overflow: engine.overflow(), is_stochastic: engine.stochastic_rounding },
            _ => Rounder::default(),
        };
        let key = (primitive.clone(), operands, transposed);
        if let Some((job, kernel)) = self.products.get(&key).cloned() {
            return (job, kernel, rounder);
        }
        let operands = &key.1;
        if let Some((job, kernel)) = self.product(primitive, operands, transposed, result, rounder) {
            self.products.insert(key, (job.clone(), kernel.clone()));
            return (job, kernel, rounder);
        }
        let job = Job::Primitive(primitive.clone());
        match rounder != Rounder::default() && arithmetic::rounds(primitive, operands) {
            true => (job, Arc::new(Rounded::new(primitive, operands, result, rounder, self.pool)), rounder),
            false => (job, kernels::plain(primitive, operands, result, self.pool), Rounder::default()),
        }
    }

    /// Plans a primitive, if it is a product that has terms.
    fn product(
        &self,
        primitive: &Primitive,
        operands: &[TensorInfo],
        transposed: [bool; 2],
        result: &TensorInfo,
        rounder: Rounder,
    ) -> Option<(Job, Arc<dyn Kernel>)> {
        let [left, right] = operands else { return None };
        if [left, right, result].iter().any(|info| info.elements() == 0) {
            return None;
        }
        let (isa, threads, data_type) = (self.pool.isa(), self.pool.threads(), result.data_type());
        let planned =
            |product: Product, options: &ProductOptions, transposed, kernel: &dyn Fn(&ipu::Order) -> ipu::Product| {
                let plan = planner::plan(&product, self.model.chip, self.model.tiles - self.options.io_tiles, options);
                let kernel: Arc<dyn Kernel> = match is_ordered(data_type) {
                    true => Arc::new(Ordered(kernel(&arithmetic::order(&product, &plan)), rounder)),
                    false => kernels::plain(primitive, operands, result, self.pool),
                };
                Some((Job::Product(Arc::new(PlannedProduct { product, plan, transposed })), kernel))
            };
        let conv = |spec: ConvSpec, product: fn(&ConvSpec) -> Product, kernel: ConvKernel, transposed| {
            planned(product(&spec), &self.options.convolution, transposed, &|order| kernel(&spec, order, isa, threads))
        };
        match primitive {
            Primitive::MatMul => {
                let product = Product::matmul(data_type, [left.shape(), right.shape()], transposed);
                let spec = matmul_spec([left, right], transposed);
                planned(product, &self.options.matmul, transposed, &|order| {
                    ipu::Product::matmul(&spec, order, isa, threads)
                })
            }
            Primitive::Conv { window, groups } => {
                conv(kernels::conv_spec(left, result, window, *groups), Product::conv, ipu::Product::conv, [false; 2])
            }
            Primitive::ConvTranspose { window, groups, .. } => {
                let spec = kernels::conv_spec(result, left, window, *groups);
                conv(spec, Product::conv_transpose, ipu::Product::conv_transpose, [false, true])
            }
            Primitive::ConvWeights { window, groups } => {
                let spec = kernels::conv_spec(left, right, window, *groups);
                conv(spec, Product::conv_weights, ipu::Product::conv_weights, [true; 2])
            }
            _ => None,
        }
    }
}

/// Whether products of a type are summed in their plan's order. That of integers makes no difference, and the chip has no
/// `f64` to imitate.
fn is_ordered(data_type: DataType) -> bool {
    matches!(data_type, DataType::F16 | DataType::BF16 | DataType::F32)
}

fn matmul_spec([left, right]: [&TensorInfo; 2], transposed: [bool; 2]) -> MatMulSpec {
    let mut spec = MatMulSpec::contiguous(left.data_type(), left.shape(), right.shape());
    if transposed[0] {
        spec = spec.with_left_transposed();
    }
    if transposed[1] { spec.with_right_transposed(right.shape()[right.rank() - 2]) } else { spec }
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
