//! For each primitive: what the tiles do, and the kernel that computes the same values on the host.

use std::sync::Arc;

use popart_kernels::conv::ConvSpec;
use popart_kernels::matmul::MatMulSpec;
use popart_kernels::{ThreadPool, ipu};
use rustc_hash::FxHashMap;

use super::arithmetic::{self, Ordered, Rounded, Rounder};
use super::chip::Chip;
use super::options::{IpuOptions, ProductOptions};
use super::planner::{self, Product};
use super::schedule::{Job, PlannedProduct};
use crate::primitives::{Primitive, kernels};
use crate::program::Kernel;
use crate::types::{DataType, TensorInfo};

/// A primitive on operands of known types and shapes.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub primitive: Primitive,
    pub operands: Vec<TensorInfo>,
    /// Whether a matrix product takes the transposes of its operands.
    pub transposed: [bool; 2],
    pub result: TensorInfo,
    /// What its [marks](crate::types::Marks) put in place of the session's options.
    pub partials: Option<DataType>,
    pub memory_proportion: Option<u32>,
}

#[derive(Clone)]
pub(super) struct Recipe {
    pub job: Job,
    pub kernel: Arc<dyn Kernel>,
    /// Whether the kernel takes the rounding key.
    pub draws: bool,
}

/// Makes each recipe once.
pub(super) struct Recipes<'a> {
    chip: Chip,
    tiles: usize,
    options: &'a IpuOptions,
    pool: &'a ThreadPool,
    known: FxHashMap<Problem, Recipe>,
}

/// Whether products of a type are summed in their plan's order. That of integers makes no difference, and the chip has no
/// `f64` to imitate.
pub(super) fn is_ordered(data_type: DataType) -> bool {
    matches!(data_type, DataType::F16 | DataType::BF16 | DataType::F32)
}

impl<'a> Recipes<'a> {
    pub fn new(chip: Chip, tiles: usize, options: &'a IpuOptions, pool: &'a ThreadPool) -> Self {
        Self { chip, tiles, options, pool, known: FxHashMap::default() }
    }

    pub fn get(&mut self, problem: Problem) -> Recipe {
        self.known.get(&problem).cloned().unwrap_or_else(|| {
            let recipe = Form::of(&problem).map_or_else(|| self.other(&problem), |form| self.product(&problem, &form));
            self.known.insert(problem, recipe.clone());
            recipe
        })
    }

    fn product(&self, problem: &Problem, form: &Form) -> Recipe {
        let Problem { primitive, operands, result, .. } = problem;
        let (options, transposed) = match form {
            Form::MatMul(_) => (&self.options.matmul, problem.transposed),
            Form::Conv(_) => (&self.options.convolution, [false; 2]),
            Form::ConvTranspose(_) => (&self.options.convolution, [false, true]),
            Form::ConvWeights(_) => (&self.options.convolution, [true; 2]),
        };
        let options = &ProductOptions {
            partials: problem.partials.unwrap_or(options.partials),
            memory_proportion: problem
                .memory_proportion
                .map_or(options.memory_proportion, |it| f32::from_bits(it).into()),
            ..*options
        };
        let (product, rounder) = (form.product(problem), self.rounder(result));
        let plan = planner::plan(&product, self.chip, self.tiles, options);
        let kernel: Arc<dyn Kernel> = match is_ordered(result.data_type()) {
            true => Arc::new(Ordered(form.kernel(&arithmetic::order(&product, &plan), self.pool), rounder)),
            false => kernels::plain(primitive, operands, result, self.pool),
        };
        let job = Job::Product(Arc::new(PlannedProduct { product, plan, transposed }));
        Recipe { job, kernel, draws: rounder.is_stochastic }
    }

    fn other(&self, Problem { primitive, operands, result, .. }: &Problem) -> Recipe {
        let (job, rounder) = (Job::Primitive(primitive.clone()), self.rounder(result));
        if rounder == Rounder::default() || !arithmetic::rounds(primitive, operands) {
            return Recipe { job, kernel: kernels::plain(primitive, operands, result, self.pool), draws: false };
        }
        let kernel = Arc::new(Rounded::new(primitive, operands, result, rounder, self.pool));
        Recipe { job, kernel, draws: rounder.is_stochastic }
    }

    fn rounder(&self, result: &TensorInfo) -> Rounder {
        let engine = &self.options.engine;
        match result.data_type() {
            DataType::F16 => Rounder { overflow: engine.overflow(), is_stochastic: engine.stochastic_rounding },
            _ => Rounder::default(),
        }
    }
}

/// A product, as the host's kernels describe it.
enum Form {
    MatMul(MatMulSpec),
    Conv(ConvSpec),
    ConvTranspose(ConvSpec),
    ConvWeights(ConvSpec),
}

impl Form {
    /// Nothing, unless the problem is a product that has terms.
    fn of(Problem { primitive, operands, transposed, result, .. }: &Problem) -> Option<Self> {
        let [left, right] = &operands[..] else { return None };
        Some(match primitive {
            _ if [left, right, result].iter().any(|info| info.elements() == 0) => return None,
            Primitive::MatMul => {
                let spec = MatMulSpec::contiguous(result.data_type(), left.shape(), right.shape());
                let spec = if transposed[0] { spec.with_left_transposed() } else { spec };
                let rows = right.shape()[right.rank() - 2];
                Self::MatMul(if transposed[1] { spec.with_right_transposed(rows) } else { spec })
            }
            Primitive::Conv { window, groups } => Self::Conv(kernels::conv_spec(left, result, window, *groups)),
            Primitive::ConvTranspose { window, groups, .. } => {
                Self::ConvTranspose(kernels::conv_spec(result, left, window, *groups))
            }
            Primitive::ConvWeights { window, groups } => {
                Self::ConvWeights(kernels::conv_spec(left, right, window, *groups))
            }
            _ => return None,
        })
    }

    fn product(&self, Problem { operands, transposed, .. }: &Problem) -> Product {
        match self {
            Self::MatMul(spec) => Product::matmul(spec.result, [operands[0].shape(), operands[1].shape()], *transposed),
            Self::Conv(spec) => Product::conv(spec),
            Self::ConvTranspose(spec) => Product::conv_transpose(spec),
            Self::ConvWeights(spec) => Product::conv_weights(spec),
        }
    }

    fn kernel(&self, order: &ipu::Order, pool: &ThreadPool) -> ipu::Product {
        let (isa, threads) = (pool.isa(), pool.threads());
        match self {
            Self::MatMul(spec) => ipu::Product::matmul(spec, order, isa, threads),
            Self::Conv(spec) => ipu::Product::conv(spec, order, isa, threads),
            Self::ConvTranspose(spec) => ipu::Product::conv_transpose(spec, order, isa, threads),
            Self::ConvWeights(spec) => ipu::Product::conv_weights(spec, order, isa, threads),
        }
    }
}
