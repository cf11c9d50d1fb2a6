//! How each primitive is implemented: its plan on the tiles, and the host kernel that gives the same values.

use std::sync::{Arc, OnceLock};

use popart_kernels::conv::ConvSpec;
use popart_kernels::matmul::MatMulSpec;
use popart_kernels::{ThreadPool, ipu};

use super::arithmetic::{self, OrderedProduct, Problem, RoundedPrimitive, Rounder};
use super::model::IpuModel;
use super::options::IpuOptions;
use super::planner::{self, ConvPass, Product, ProductPlan};
use crate::primitives::Primitive;
use crate::program::{Computation, Kernel};
use crate::runtime::kernels::{self, conv_spec};
use crate::types::DataType;

/// A problem's implementation, which all tasks with that problem share.
pub(super) struct Implementation {
    pub problem: Problem,
    /// What its task computes.
    pub computation: Arc<Computation>,
    /// Only a product that has terms has one.
    pub plan: Option<ProductPlan>,
    /// If this is stochastic, the task takes the rounding key too.
    pub rounder: Rounder,
    kernel: OnceLock<Arc<dyn Kernel>>,
}

impl Implementation {
    pub fn new(problem: Problem, model: IpuModel, options: &IpuOptions) -> Self {
        let (Problem { primitive, operands, transposed, result, .. }, spec) = (&problem, ProductSpec::of(&problem));
        let rounds = result.data_type() == DataType::F16 && (spec.is_some() || arithmetic::rounds(primitive, operands));
        let rounder =
            Rounder { overflow: options.engine.overflow(), is_stochastic: options.engine.stochastic_rounding };
        let plan = spec.map(|spec| spec.plan(&problem, model, options));
        let mut computation = Computation::plain(primitive, operands, result);
        for (view, _) in computation.views.iter_mut().zip(transposed).filter(|(_, is_transposed)| **is_transposed) {
            let rank = view.layout.axes.len();
            view.layout.axes.swap(rank - 2, rank - 1);
        }
        let (computation, rounder) = (Arc::new(computation), if rounds { rounder } else { Rounder::default() });
        Self { problem, computation, plan, rounder, kernel: OnceLock::new() }
    }

    /// The kernel that gives the values which the tiles would, for pools like `pool`.
    pub fn kernel(&self, pool: &ThreadPool) -> Arc<dyn Kernel> {
        let make = || -> Arc<dyn Kernel> {
            match (&self.plan, ProductSpec::of(&self.problem)) {
                (Some(plan), Some(spec)) if is_ordered(plan.product.data_type) => {
                    Arc::new(OrderedProduct(spec.kernel(&arithmetic::order(plan), pool), self.rounder))
                }
                _ if self.rounder == Rounder::default() => kernels::plain(&self.computation, pool),
                _ => Arc::new(RoundedPrimitive::new(&self.problem, self.rounder, pool)),
            }
        };
        self.kernel.get_or_init(make).clone()
    }
}

/// Whether products of a type are summed in their plan's order. Integer sums don't depend on the order, and the chip
/// has no `f64` to imitate.
pub(super) fn is_ordered(data_type: DataType) -> bool {
    matches!(data_type, DataType::F16 | DataType::BF16 | DataType::F32)
}

/// A product, as the host's kernels describe it.
enum ProductSpec {
    MatMul(MatMulSpec),
    Conv(ConvSpec, ConvPass),
}

impl ProductSpec {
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
            Primitive::Conv { window, groups } => {
                Self::Conv(conv_spec(left, result, window, *groups), ConvPass::Forward)
            }
            Primitive::ConvTranspose { window, groups, .. } => {
                Self::Conv(conv_spec(result, left, window, *groups), ConvPass::Backward)
            }
            Primitive::ConvWeights { window, groups } => {
                Self::Conv(conv_spec(left, right, window, *groups), ConvPass::WeightUpdate)
            }
            _ => return None,
        })
    }

    fn plan(&self, problem: &Problem, model: IpuModel, session: &IpuOptions) -> ProductPlan {
        let shapes = [0, 1].map(|side| problem.operands[side].shape());
        let (product, mut options) = match self {
            Self::MatMul(spec) => (Product::matmul(spec.result, shapes, problem.transposed), session.matmul),
            Self::Conv(spec, pass) => (Product::conv(spec, *pass), session.convolution),
        };
        let proportion = problem.memory_proportion.map(|bits| f32::from_bits(bits).into());
        options.memory_proportion = proportion.unwrap_or(options.memory_proportion);
        options.partials = problem.partials.unwrap_or(options.partials);
        planner::plan(&Arc::new(product), model.chip, model.tiles - session.io_tiles, &options)
    }

    fn kernel(&self, order: &ipu::SummationOrder, pool: &ThreadPool) -> ipu::Product {
        let (isa, threads) = (pool.isa(), pool.threads());
        match self {
            Self::MatMul(spec) => ipu::Product::matmul(spec, order, isa, threads),
            Self::Conv(spec, ConvPass::Forward) => ipu::Product::conv(spec, order, isa, threads),
            Self::Conv(spec, ConvPass::Backward) => ipu::Product::conv_transpose(spec, order, isa, threads),
            Self::Conv(spec, ConvPass::WeightUpdate) => ipu::Product::conv_weights(spec, order, isa, threads),
        }
    }
}
