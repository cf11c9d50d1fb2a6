//! How each compute set is implemented: its plan on the tiles, and the host kernel that gives the same values.

use std::sync::{Arc, OnceLock};

use popart_kernels::conv::ConvSpec;
use popart_kernels::matmul::MatMulSpec;
use popart_kernels::{ThreadPool, ipu};

use super::arithmetic::{self, OrderedProduct, Problem, Rounded, Rounder};
use super::formula_kernels::{decoding_kernel, formula_kernel, rounded_terms};
use super::model::IpuModel;
use super::options::IpuOptions;
use super::planner::{self, ConvPass, Product, ProductPlan};
use crate::primitives::Primitive;
use crate::program::{Computation, Kernel, Operation, Strided};
use crate::runtime::kernels::{self, conv_spec};
use crate::types::{DataType, TensorInfo};

/// A problem's implementation, which all tasks with that problem share.
pub(super) struct Implementation {
    pub problem: Problem,
    /// Only a product that has terms has one.
    pub plan: Option<ProductPlan>,
    /// If this is stochastic, the task takes the rounding key too.
    pub rounder: Rounder,
    kernel: OnceLock<Arc<dyn Kernel>>,
}

impl Implementation {
    pub fn new(problem: Problem, model: IpuModel, options: &IpuOptions) -> Self {
        let (computation, plan) =
            (&problem.computation, ProductSpec::of(&problem).map(|it| it.plan(&problem, model, options)));
        let primitive_rounds = |primitive| plan.is_some() || arithmetic::rounds(&primitive, &problem.operands());
        let rounds = (computation.result.data_type() == DataType::F16
            && primitive(computation).is_some_and(primitive_rounds))
            || !rounded_terms(computation).is_empty();
        let has_elements = computation.result.elements() > 0;
        let rounder =
            Rounder { overflow: options.engine.overflow(), is_stochastic: options.engine.stochastic_rounding };
        Self {
            problem,
            plan,
            rounder: if rounds && has_elements { rounder } else { Rounder::default() },
            kernel: OnceLock::new(),
        }
    }

    /// The kernel that gives the values which the tiles would, for pools like `pool`.
    pub fn kernel(&self, pool: &ThreadPool) -> Arc<dyn Kernel> {
        let (Problem { computation, decoding, .. }, rounder) = (&self.problem, self.rounder);
        let is_fused = computation.formula.terms.len() > 1 && computation.result.elements() > 0;
        let make = || -> Arc<dyn Kernel> {
            match (&self.plan, ProductSpec::of(&self.problem), primitive(computation)) {
                (Some(plan), Some(spec), _) if is_ordered(plan.product.result_type()) => {
                    let product = Arc::new(OrderedProduct(spec.kernel(&arithmetic::order(plan), pool), rounder));
                    match decoding {
                        Some(decoding) => decoding_kernel(computation, decoding, product, rounder, pool),
                        None => product,
                    }
                }
                _ if is_fused => formula_kernel(computation, rounder, pool),
                (.., Some(primitive)) if rounder != Rounder::default() => {
                    Rounded::primitive(&primitive, &self.problem.operands(), &computation.result, rounder, pool)
                }
                _ => kernels::plain(computation, pool),
            }
        };
        self.kernel.get_or_init(make).clone()
    }
}

impl Problem {
    /// Its operands, as they lie.
    fn operands(&self) -> Vec<TensorInfo> {
        let mut views = self.computation.views.clone();
        for (view, _) in views.iter_mut().zip(self.transposed).filter(|&(_, is_transposed)| is_transposed) {
            let rank = view.layout.axes.len();
            view.layout.axes.swap(rank - 2, rank - 1);
        }
        views.iter().map(Strided::info).collect()
    }
}

/// The primitive of a computation that is no map.
fn primitive(computation: &Computation) -> Option<Primitive> {
    match &computation.operation {
        Operation::Primitive(primitive) => Some(primitive.clone()),
        Operation::Reduce { reduction, axes, .. } => {
            Some(Primitive::Reduce { reduction: *reduction, axes: axes.clone() })
        }
        _ => None,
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
    fn of(problem @ Problem { computation, transposed, decoding, .. }: &Problem) -> Option<Self> {
        let (Operation::Primitive(primitive), [_, _]) = (&computation.operation, &computation.views[..]) else {
            return None;
        };
        // The host multiplies what 8-bit floats stand for.
        let widen =
            |info: &TensorInfo| if decoding.is_some() { info.with_data_type(DataType::F32) } else { info.clone() };
        let operands = problem.operands();
        let [left, right, result] = &[&operands[0], &operands[1], &computation.result].map(widen);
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
        let operands = problem.operands();
        let (shapes, data_type) = ([0, 1].map(|side| operands[side].shape()), operands[0].data_type());
        let (product, mut options) = match self {
            Self::MatMul(_) => (Product::matmul(data_type, shapes, problem.transposed), session.matmul),
            Self::Conv(spec, pass) => {
                (Product::conv(&ConvSpec { data_type, ..spec.clone() }, *pass), session.convolution)
            }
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
