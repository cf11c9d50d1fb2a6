//! Host kernels that imitate the IPU's arithmetic: products that are summed in their plan's order, and `f16` results
//! with stochastic rounding or without overflow to infinity.

use std::ops::Range;
use std::sync::Arc;

use popart_kernels::ThreadPool;
use popart_kernels::ipu::{self, Overflow, Rounding, SummationOrder};

use super::planner::{Method, ProductPlan, Role, fan_ins};
use crate::primitives::{Function, Primitive, Reduction};
use crate::program::{Computation, Kernel, Operands};
use crate::runtime::kernels;
use crate::tiles::machine::grid::Grid;
use crate::types::{DataType, Result, TensorInfo};

/// The terms that the AMP unit sums before it stores a partial.
const AMP_TERMS: usize = 16;

/// Scratch space is divided at multiples of this.
const ALIGNMENT: usize = 64;

/// A primitive on operands of known types and shapes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub primitive: Primitive,
    pub operands: Vec<TensorInfo>,
    /// Whether a matrix product takes the transposes of its operands.
    pub transposed: [bool; 2],
    pub result: TensorInfo,
    /// Overrides of the session's options, from the op's [marks](crate::types::Marks).
    pub partials: Option<DataType>,
    pub memory_proportion: Option<u32>,
}

/// The order in which a plan sums its product's depth.
pub(super) fn order(plan: &ProductPlan) -> SummationOrder {
    let span = plan.product.span(Role::Depth);
    let taps = if plan.product.sums_taps_last { 1 } else { span.taps };
    let terms = span.inner * taps;
    let mut passes = vec![Vec::new(); plan.serial_depth];
    let grid = Grid { splits: plan.splits[Role::Depth as usize].clone(), tiles: 1, offset: 0 };
    let slice = (grid.largest() * span.inner).div_ceil(plan.serial_depth) * taps;
    grid.for_each(|_, block| {
        // Deal the tile's terms out to the serial iterations in order, `slice` to each.
        let (mut slices, mut taken) = (vec![Vec::<Range<usize>>::new(); plan.serial_depth], 0);
        grid.for_each_interval(block, |interval| {
            let Range { mut start, end } = interval.start * terms..interval.end * terms;
            while start < end {
                let length = (end - start).min(slice - taken % slice);
                slices[taken / slice].push(start..start + length);
                (start, taken) = (start + length, taken + length);
            }
        });
        passes.iter_mut().zip(slices).filter(|(_, runs)| !runs.is_empty()).for_each(|(pass, runs)| pass.push(runs));
    });
    passes.retain(|tiles| !tiles.is_empty());
    let every = if matches!(plan.method, Method::Vmac) { 1 } else { AMP_TERMS };
    let half_every = (plan.partials == DataType::F16).then_some(every);
    SummationOrder { passes, fan_ins: fan_ins(plan.parts(Role::Depth)).to_vec(), half_every }
}

/// How a kernel's `f16` results are rounded.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Rounder {
    pub overflow: Overflow,
    /// Whether rounding is stochastic. The kernel's last read and second write are then a key of `u64[2]`, which it
    /// advances.
    pub is_stochastic: bool,
}

impl Rounder {
    fn next(self, writes: &mut [&mut [u8]]) -> Rounding {
        let mut rounding = Rounding { overflow: self.overflow, key: None };
        if self.is_stochastic {
            let key: &mut [u64] = bytemuck::cast_slice_mut(writes[1]);
            rounding = Rounding { key: Some(key[0]), ..rounding }.split(key[1]);
            key[0] = key[0].wrapping_add(1);
        }
        rounding
    }
}

/// A product, summed in the order of its plan.
pub(super) struct OrderedProduct(pub ipu::Product, pub Rounder);

impl Kernel for OrderedProduct {
    fn run(&self, Operands { reads, writes, scratch, .. }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let rounding = self.1.next(writes);
        self.0.run(pool, [reads[0], reads[1]], writes[0], scratch, rounding);
        Ok(())
    }

    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }
}

/// Whether a primitive's result can be a value that none of its operands has, so that it must be rounded.
pub(super) fn rounds(primitive: &Primitive, operands: &[TensorInfo]) -> bool {
    use Function::*;
    match primitive {
        Primitive::Map(Cast(_)) => operands[0].data_type() != DataType::F16,
        Primitive::Map(function) => {
            !matches!(function, Neg | Abs | Sign | Floor | Ceil | Round | Bitcast(_) | Max | Min | Select)
        }
        Primitive::Reduce { reduction, .. }
        | Primitive::Scan { scan: crate::primitives::Scan { reduction, .. }, .. }
        | Primitive::Pool { reduction, .. }
        | Primitive::Scatter { reduction: Some(reduction), .. } => {
            matches!(reduction, Reduction::Sum | Reduction::Product)
        }
        Primitive::Softmax { .. } | Primitive::Normalize { .. } | Primitive::Fold { .. } => true,
        _ => false,
    }
}

/// A primitive that [`rounds`] to `f16`, computed in `f32` and then rounded.
pub(super) struct RoundedPrimitive {
    inner: Arc<dyn Kernel>,
    rounder: Rounder,
    /// For each operand, its bytes as `f32` if it is `f16`.
    widened: Vec<Option<usize>>,
    result_bytes: usize,
}

impl RoundedPrimitive {
    pub fn new(Problem { primitive, operands, result, .. }: &Problem, rounder: Rounder, pool: &ThreadPool) -> Self {
        let widen = |info: &TensorInfo| (info.data_type() == DataType::F16).then(|| info.with_data_type(DataType::F32));
        let wide: Vec<_> = operands.iter().map(|info| widen(info).unwrap_or_else(|| info.clone())).collect();
        let (result, cast) = (result.with_data_type(DataType::F32), Primitive::Map(Function::Cast(DataType::F32)));
        let primitive = if matches!(primitive, Primitive::Map(Function::Cast(_))) { &cast } else { primitive };
        let widened = operands.iter().map(|info| widen(info).map(|info| info.bytes())).collect();
        let inner = kernels::plain(&Computation::plain(primitive, &wide, &result), pool);
        Self { inner, rounder, widened, result_bytes: result.bytes() }
    }
}

impl Kernel for RoundedPrimitive {
    fn run(&self, Operands { reads, shared, writes, mut scratch }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let mut take = |bytes: usize| {
            &mut scratch.split_off_mut(..bytes.next_multiple_of(ALIGNMENT)).expect("there is scratch space for it")
                [..bytes]
        };
        let (mut wide, count): ([&[u8]; 3], _) = ([&[]; 3], self.widened.len());
        for (index, widened) in self.widened.iter().enumerate() {
            // An operand that is updated in place is found among the writes.
            wide[index] = shared[index].map_or(reads[index], |write| &*writes[write]);
            if let Some(bytes) = *widened {
                let singles = take(bytes);
                ipu::widen(wide[index], singles);
                wide[index] = singles;
            }
        }
        let singles = take(self.result_bytes);
        let (reads, shared) = (&wide[..count], &[None; 3][..count]);
        self.inner.run(Operands { reads, shared, writes: &mut [&mut *singles], scratch }, pool)?;
        self.rounder.next(writes).narrow(singles, writes[0]);
        Ok(())
    }

    fn scratch_bytes(&self) -> usize {
        let own =
            self.widened.iter().flatten().chain([&self.result_bytes]).map(|bytes| bytes.next_multiple_of(ALIGNMENT));
        own.sum::<usize>() + self.inner.scratch_bytes()
    }

    fn can_run_in_place(&self, read: usize, write: usize) -> bool {
        write == 0 && read < self.widened.len() && self.inner.can_run_in_place(read, write)
    }

    fn can_fail(&self) -> bool {
        self.inner.can_fail()
    }
}
