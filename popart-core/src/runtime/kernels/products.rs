//! The plain kernels of matrix products and sliding windows.

use std::sync::Arc;

use popart_kernels::conv::nhwc::PackFilters;
use popart_kernels::conv::{Conv, ConvSpec, ConvTranspose, ConvWeights, Fold, Pooling, Unfold, Unpool};
use popart_kernels::matmul::{MatMul, MatMulSpec};
use popart_kernels::memory::Operands;
use popart_kernels::{ThreadPool, Window};

use crate::primitives::Primitive;
use crate::program::Kernel;
use crate::types::{Result, TensorInfo, Unpack};

pub(super) fn plain(
    primitive: &Primitive,
    operands: &[TensorInfo],
    result: &TensorInfo,
    pool: &ThreadPool,
) -> Arc<dyn Kernel> {
    let (x, isa, threads) = (&operands[0], pool.isa(), pool.threads());
    let (data_type, spatial) = (x.data_type(), &x.shape()[2..]);
    match primitive {
        Primitive::MatMul => {
            let plan = MatMul::new(&MatMulSpec::contiguous(data_type, x.shape(), operands[1].shape()), isa, threads);
            planned(plan.scratch_bytes(), move |pool, reads, to, scratch| {
                plan.run(pool, reads[0], reads[1], to, scratch)
            })
        }
        Primitive::Conv { window, groups } => {
            let plan = Conv::new(&conv_spec(x, result, window, *groups), isa, threads);
            planned(plan.scratch_bytes(), move |pool, reads, to, scratch| {
                plan.run(pool, reads[0], reads[1], to, scratch)
            })
        }
        Primitive::ConvTranspose { window, groups, .. } => {
            let plan = ConvTranspose::new(&conv_spec(result, x, window, *groups), isa, threads);
            planned(plan.scratch_bytes(), move |pool, reads, to, scratch| {
                plan.run(pool, reads[0], reads[1], to, scratch)
            })
        }
        Primitive::ConvWeights { window, groups } => {
            let plan = ConvWeights::new(&conv_spec(x, &operands[1], window, *groups), isa, threads);
            planned(plan.scratch_bytes(), move |pool, reads, to, scratch| {
                plan.run(pool, reads[0], reads[1], to, scratch)
            })
        }
        Primitive::Pool { window, reduction } => {
            let plan = Pooling::new(data_type, *reduction, spatial, window, threads);
            planned(plan.scratch_bytes(), move |pool, reads, to, scratch| plan.run(pool, reads[0], to, scratch))
        }
        Primitive::Unpool { window } => {
            let plan = Unpool::new(data_type, spatial, window, threads);
            planned(plan.scratch_bytes(), move |pool, reads, to, scratch| {
                plan.run(pool, reads[0], reads[1], to, scratch)
            })
        }
        Primitive::Unfold { window } => {
            let plan = Unfold::new(data_type, spatial, window);
            planned(0, move |pool, reads, to, _| plan.run(pool, reads[0], reads[1], to))
        }
        Primitive::Fold { window, spatial } => {
            let plan = Fold::new(data_type, spatial, window, threads);
            planned(plan.scratch_bytes(), move |pool, reads, to, scratch| plan.run(pool, reads[0], to, scratch))
        }
        other => unreachable!("{other:?} has no plain kernel"),
    }
}

/// The convolution from `input` to `output`.
pub fn conv_spec(input: &TensorInfo, output: &TensorInfo, window: &Window, groups: usize) -> ConvSpec {
    let (shape, filters) = (input.shape(), output.shape()[1]);
    let (data_type, spatial, window) = (input.data_type(), shape[2..].into(), window.clone());
    ConvSpec { data_type, batch: shape[0], channels: shape[1], filters, groups, spatial, window }
}

/// A kernel of one write that can't fail, and calls `run(pool, reads, write, scratch)`.
pub fn planned(
    scratch_bytes: usize,
    run: impl Fn(&ThreadPool, &[&[u8]], &mut [u8], &mut [u8]) + Send + Sync + 'static,
) -> Arc<dyn Kernel> {
    struct Planned<F>(usize, F);

    impl<F: Fn(&ThreadPool, &[&[u8]], &mut [u8], &mut [u8]) + Send + Sync> Kernel for Planned<F> {
        fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
            self.1(pool, operands.reads, operands.writes[0], operands.scratch);
            Ok(())
        }

        fn scratch_bytes(&self) -> usize {
            self.0
        }
    }

    Arc::new(Planned(scratch_bytes, run))
}

impl Kernel for PackFilters {
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        self.run(pool, operands.reads[0], operands.writes[0], operands.scratch);
        Ok(())
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes()
    }

    fn inverse(&self) -> Option<Unpack> {
        let plan = self.is_lossless().then(|| self.clone())?;
        Some(Arc::new(move |packed, filters| plan.unpack(packed, filters)))
    }
}
