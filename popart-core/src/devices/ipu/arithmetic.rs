//! Host kernels that imitate the IPU's arithmetic: products that are summed in their plan's order, and `f16` results
//! with stochastic rounding or without overflow to infinity.

use std::ops::Range;
use std::sync::Arc;

use popart_kernels::ThreadPool;
use popart_kernels::ipu::{self, Overflow, Rounding, SummationOrder};

use super::planner::{Method, ProductPlan, Role, fan_ins};
use super::stages::{ALIGNMENT, List};
use crate::primitives::{Function, Primitive, Reduction};
use crate::program::{Computation, Formula, Kernel, Operands};
use crate::runtime::kernels;
use crate::tiles::machine::grid::Grid;
use crate::types::{DataType, Result, TensorInfo};

/// The terms that the AMP unit sums before it stores a partial.
const AMP_TERMS: usize = 16;

/// What a compute set computes, and how it was asked to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub computation: Arc<Computation>,
    /// Whether a matrix product takes the transposes of its operands.
    pub transposed: [bool; 2],
    /// Only a product of 8-bit floats has one.
    pub decoding: Option<Box<Decoding>>,
    /// Overrides of the session's options, from the op's [marks](crate::types::Marks).
    pub partials: Option<DataType>,
    pub memory_proportion: Option<u32>,
}

/// What the 8-bit floats that a product reads stand for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Decoding {
    /// Each operand as `f32`s, from the task's reads.
    pub formulas: [Formula; 2],
    /// The types of the reads after the two operands, which are scales and zero points.
    pub scalars: Vec<DataType>,
    /// Whether a scale may be other than a power of two, which is all that the AMP unit applies.
    pub rescales: bool,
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
    /// Whether rounding is stochastic. The kernel's last read and last write are then a key of `u64[2]`, which it
    /// advances.
    pub is_stochastic: bool,
}

impl Rounder {
    fn next(self, writes: &mut [&mut [u8]]) -> Rounding {
        let mut rounding = Rounding { overflow: self.overflow, key: None };
        if self.is_stochastic {
            let key: &mut [u64] = bytemuck::cast_slice_mut(writes[writes.len() - 1]);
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

/// Whether a function's result can be a value that its operands, the first of type `from`, don't have.
pub(super) fn function_rounds(function: Function, from: DataType) -> bool {
    use Function::*;
    match function {
        Cast(_) => from != DataType::F16,
        _ => !matches!(function, Neg | Abs | Sign | Floor | Ceil | Round | Bitcast(_) | Max | Min | Select),
    }
}

/// The same for a primitive, whose result must then be rounded.
pub(super) fn rounds(primitive: &Primitive, operands: &[TensorInfo]) -> bool {
    match primitive {
        Primitive::Map(function) => function_rounds(*function, operands[0].data_type()),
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

/// A kernel whose result is computed in `f32`, and then rounded to `f16`.
pub(super) struct Rounded {
    inner: Arc<dyn Kernel>,
    rounder: Rounder,
    /// For each operand, its bytes as `f32` if it is widened first.
    widened: Vec<Option<usize>>,
    result_bytes: usize,
}

impl Rounded {
    /// The kernel of a primitive, which is the host's plain one unless it [`rounds`] in another way than the host.
    pub fn primitive(
        primitive: &Primitive,
        operands: &[TensorInfo],
        result: &TensorInfo,
        rounder: Rounder,
        pool: &ThreadPool,
    ) -> Arc<dyn Kernel> {
        if rounder == Rounder::default() || result.data_type() != DataType::F16 || !rounds(primitive, operands) {
            return kernels::plain(&Computation::plain(primitive, operands, result), pool);
        }
        let widen = |info: &TensorInfo| (info.data_type() == DataType::F16).then(|| info.with_data_type(DataType::F32));
        let wide: Vec<_> = operands.iter().map(|info| widen(info).unwrap_or_else(|| info.clone())).collect();
        let (result, cast) = (result.with_data_type(DataType::F32), Primitive::Map(Function::Cast(DataType::F32)));
        let primitive = if matches!(primitive, Primitive::Map(Function::Cast(_))) { &cast } else { primitive };
        let widened = operands.iter().map(|info| widen(info).map(|info| info.bytes())).collect();
        let inner = kernels::plain(&Computation::plain(primitive, &wide, &result), pool);
        Arc::new(Self { inner, rounder, widened, result_bytes: result.bytes() })
    }

    /// Rounds the `elements` that a kernel of this many `reads` gives.
    pub fn after(inner: Arc<dyn Kernel>, reads: usize, elements: usize, rounder: Rounder) -> Self {
        Self { inner, rounder, widened: vec![None; reads], result_bytes: elements * size_of::<f32>() }
    }
}

impl Kernel for Rounded {
    fn run(&self, Operands { reads, shared, writes, mut scratch }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let mut take = |bytes: usize| {
            &mut scratch.split_off_mut(..bytes.next_multiple_of(ALIGNMENT)).expect("there is scratch space for it")
                [..bytes]
        };
        let mut wide = List::<&[u8]>::from_elem(&[], self.widened.len());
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
        let (reads, shared) = (&wide[..], &List::from_elem(None, wide.len()));
        self.inner.run(Operands { reads, shared, writes: &mut [&mut *singles], scratch }, pool)?;
        drop(wide);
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
