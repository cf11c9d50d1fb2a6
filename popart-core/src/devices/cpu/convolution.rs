//! Channels-last convolutions, which have their filters packed beforehand, with a following batch norm folded in.

use std::sync::Arc;

use popart_kernels::conv::ConvSpec;
use popart_kernels::conv::nhwc::{Algorithm, Conv};
use popart_kernels::matmul::Epilogue;
use popart_kernels::{Layout, ThreadPool};

use super::flow::{Anchor, Flow, Op, View};
use crate::primitives::Function;
use crate::primitives::kernels::planned;
use crate::types::{DataType, TensorInfo};

/// A planned convolution. Its node's operands are the images and the packed filters.
pub struct Convolution {
    plan: Conv,
    spec: ConvSpec,
    bf16_products: bool,
    /// The filters before they were packed.
    filters: View,
}

impl Anchor for Convolution {
    fn run(&self, pool: &ThreadPool, reads: &[&[u8]], result: &mut [u8], scratch: &mut [u8], epilogue: &Epilogue<'_>) {
        self.plan.run(pool, reads[0], reads[1], result, scratch, epilogue);
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes()
    }
}

impl Flow<'_> {
    /// Adds the convolution of whole channels-last images by a view of `[taps…, channels / groups, filters]`.
    pub fn convolution(&mut self, spec: ConvSpec, bf16_products: bool, [images, filters]: [View; 2]) -> View {
        let plan = Conv::new(
            &spec,
            Algorithm::best(&spec, bf16_products, self.pool.isa()),
            bf16_products,
            self.pool.isa(),
            self.pool.threads(),
        );
        let mut packed = self.whole(&filters);
        if let Some(pack) = plan.packing() {
            let (key, info) = (format!("{pack:?}"), TensorInfo::new(DataType::U8, [pack.bytes()]));
            let kernel = planned(0, move |pool, reads, packed, _| pack.run(pool, reads[0], packed));
            packed = self.add(Op::Kernel { kernel, key }, [packed], info);
        }
        let info = TensorInfo::new(DataType::F32, spec.output_shape());
        self.add(Op::Convolution(Arc::new(Convolution { plan, spec, bf16_products, filters })), [images, packed], info)
    }

    /// A convolution, or one plus a bias, combined with a weight for each filter: as another convolution plus a bias.
    pub fn folded(&mut self, function: Function, operands: &[View]) -> Option<View> {
        use Function::*;
        let (x, weight) = match (function, operands) {
            (Add | Mul, [weight, x]) if self[weight.node].derivation.is_some() => (x, weight),
            (Add | Sub | Mul | Div, [x, weight]) => (x, weight),
            _ => return None,
        };
        let (sums, bias) = match self.operands_of(Add, x).filter(|_| self[x.node].other_uses == 0) {
            Some([sums, bias]) => (sums.clone(), Some(self.per_filter(bias)?)),
            _ => (x.clone(), None),
        };
        let node =
            self.producer(&sums).filter(|node| node.other_uses == 0 && node.info.shape() == &x.layout.shape()[..])?;
        let Op::Convolution(conv) = &node.op else { return None };
        let (conv, images, origin) = (conv.clone(), node.operands[0].clone(), node.origin.clone());
        let weight = self.per_filter(weight).filter(|_| self[conv.filters.node].derivation.is_some())?;

        let bias = match (bias, function) {
            (Some(bias), _) => Some(self.map(function, &[bias, weight.clone()])),
            (None, Add) => return None,
            (None, Sub) => Some(self.map(Neg, std::slice::from_ref(&weight))),
            (None, _) => None,
        };
        let sums = if matches!(function, Mul | Div) {
            let (filters, outer) =
                (self.map(function, &[conv.filters.clone(), weight]), std::mem::replace(&mut self.origin, origin));
            let sums = self.convolution(conv.spec.clone(), conv.bf16_products, [images, filters]);
            self.origin = outer;
            sums
        } else {
            sums
        };
        Some(match bias {
            Some(bias) => self.map(Add, &[sums, bias]),
            None => sums,
        })
    }

    /// The last axis of a view that depends only on weights, and varies along that axis alone.
    fn per_filter(&self, view: &View) -> Option<View> {
        let (last, others) = view.layout.axes.split_last()?;
        let is_per_filter =
            self[view.node].derivation.is_some() && others.iter().all(|axis| axis.length == 1 || axis.stride == 0);
        is_per_filter.then(|| View { node: view.node, layout: Layout { axes: [*last][..].into(), ..view.layout } })
    }
}
