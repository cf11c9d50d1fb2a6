//! For each primitive: what the tiles do, and the kernel that computes the same values on the host.

use std::sync::{Arc, OnceLock};

use popart_kernels::conv::ConvSpec;
use popart_kernels::matmul::MatMulSpec;
use popart_kernels::{ThreadPool, ipu};
use rustc_hash::FxHashMap;

use super::arithmetic::{self, Ordered, Rounded, Rounder};
use super::options::{IpuOptions, ProductOptions};
use super::planner::{self, Product};
use super::schedule::{Job, PlannedProduct};
use crate::primitives::Primitive;
use crate::program::{Computation, Kernel};
use crate::runtime::kernels;
use crate::tiles::machine::chip::Chip;
use crate::types::{DataType, TensorInfo};

/// A primitive on operands of known types and shapes.
#[derive(Clone, PartialEq, Eq, Hash)]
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

/// How a problem is solved.
pub(super) struct Recipe {
    problem: Problem,
    /// What its task computes.
    pub computation: Arc<Computation>,
    /// What the tiles do.
    pub job: Job,
    /// If this is stochastic, the task takes the rounding key too.
    pub rounder: Rounder,
    kernel: OnceLock<Arc<dyn Kernel>>,
}

impl Recipe {
    /// The kernel that gives the values which the tiles would, for pools like `pool`.
    pub fn kernel(&self, pool: &ThreadPool) -> Arc<dyn Kernel> {
        let Problem { primitive, operands, result, .. } = &self.problem;
        let make = || -> Arc<dyn Kernel> {
            match (&self.job, Form::of(&self.problem)) {
                (Job::Product(it), Some(form)) if is_ordered(result.data_type()) => {
                    Arc::new(Ordered(form.kernel(&arithmetic::order(&it.product, &it.plan), pool), self.rounder))
                }
                _ if self.rounder == Rounder::default() => kernels::plain(&self.computation, pool),
                _ => Arc::new(Rounded::new(primitive, operands, result, self.rounder, pool)),
            }
        };
        self.kernel.get_or_init(make).clone()
    }
}

/// Makes each recipe once.
pub(super) struct Recipes<'a> {
    chip: Chip,
    tiles: usize,
    options: &'a IpuOptions,
    known: FxHashMap<Problem, Arc<Recipe>>,
}

/// Whether products of a type are summed in their plan's order. That of integers makes no difference, and the chip has no
/// `f64` to imitate.
pub(super) fn is_ordered(data_type: DataType) -> bool {
    matches!(data_type, DataType::F16 | DataType::BF16 | DataType::F32)
}

impl<'a> Recipes<'a> {
    pub fn new(chip: Chip, tiles: usize, options: &'a IpuOptions) -> Self {
        Self { chip, tiles, options, known: FxHashMap::default() }
    }

    pub fn get(&mut self, problem: Problem) -> Arc<Recipe> {
        if let Some(recipe) = self.known.get(&problem) {
            return recipe.clone();
        }
        let (Problem { primitive, operands, transposed, result, .. }, form) = (&problem, Form::of(&problem));
        let rounds = result.data_type() == DataType::F16 && (form.is_some() || arithmetic::rounds(primitive, operands));
        let engine = &self.options.engine;
        let rounder = Rounder { overflow: engine.overflow(), is_stochastic: engine.stochastic_rounding };
        let job = form.map_or_else(|| Job::Primitive(primitive.clone()), |form| self.product(&problem, &form));
        let mut computation = Computation::plain(primitive, operands, result);
        for (view, _) in computation.views.iter_mut().zip(transposed).filter(|(_, is_transposed)| **is_transposed) {
            let rank = view.layout.axes.len();
            view.layout.axes.swap(rank - 2, rank - 1);
        }
        let (computation, rounder) = (Arc::new(computation), if rounds { rounder } else { Rounder::default() });
        let recipe = Recipe { problem: problem.clone(), computation, job, rounder, kernel: OnceLock::new() };
        self.known.entry(problem).or_insert(Arc::new(recipe)).clone()
    }

    fn product(&self, problem: &Problem, form: &Form) -> Job {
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
        let product = form.product(problem);
        let plan = planner::plan(&product, self.chip, self.tiles, options);
        Job::Product(Arc::new(PlannedProduct { product, plan, transposed }))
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

    fn kernel(&self, order: &ipu::SummationOrder, pool: &ThreadPool) -> ipu::Product {
        let (isa, threads) = (pool.isa(), pool.threads());
        match self {
            Self::MatMul(spec) => ipu::Product::matmul(spec, order, isa, threads),
            Self::Conv(spec) => ipu::Product::conv(spec, order, isa, threads),
            Self::ConvTranspose(spec) => ipu::Product::conv_transpose(spec, order, isa, threads),
            Self::ConvWeights(spec) => ipu::Product::conv_weights(spec, order, isa, threads),
        }
    }
}
